//! A pull on a host that is in use, or whose directory is not one plain file system.

use std::io::Write;
use std::process::Command;

use leasehold_client::workspace::{ConflictKind, Notice};

use super::git::{INIT, commit};
use super::job::{Job, Site, on_every_route};
use crate::harness::Outcome;

/// Runs a script in a mount namespace of its own, in the job's directory. `leasehold` there runs
/// the CLI's command with the job's lease and directory.
async fn with_mounts(job: &Job, script: &str) -> Outcome {
    let cli = job.site.deployment.command("");
    let mut command = Command::new("unshare");
    let script = format!(r#"leasehold() {{ "$0" "$1" {} "$PWD"; }}; {script}"#, job.lease.id);
    command.args(["--mount", "--map-root-user", "sh", "-ec", &script]).arg(cli.get_program());
    command
        .envs(cli.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(&job.dir);
    Outcome::of(command, b"").await
}

#[tokio::test]
async fn a_file_that_the_host_is_writing_is_neither_replaced_nor_deleted() {
    let job = Site::start().await.job("local", false).await;
    job.on_host("echo base >replaced; echo base >deleted");
    job.push().await;
    job.in_sandbox("echo sandbox >replaced; rm deleted").await;
    let open = |name| std::fs::File::options().append(true).open(job.dir.join(name)).unwrap();
    let writers = ["replaced", "deleted"].map(open);
    let conflicts = job.pull().await.changes.conflicts;
    writers.iter().for_each(|mut file| file.write_all(b"late\n").unwrap());

    let kinds = Vec::from_iter(conflicts.iter().map(|conflict| conflict.kind));
    assert_eq!(kinds, [ConflictKind::DeletedInSandbox, ConflictKind::BothChanged]);
    assert_eq!(
        job.on_host("cat replaced deleted replaced.sandbox-*"),
        "base\nlate\nbase\nlate\nsandbox\n"
    );
}

#[tokio::test]
async fn an_append_while_a_pull_reads_a_large_file_is_a_conflict() {
    let job = Site::start().await.job("local", false).await;
    job.on_host("truncate -s 200M large");
    job.push().await;
    job.in_sandbox("echo sandbox >large").await;
    let large = job.dir.join("large");
    // Once the download is staged, the next to open the file is the last check.
    let is_being_checked = || {
        let is_staged = std::fs::read_dir(&job.dir).unwrap().count() > 1;
        let mut open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        is_staged && open.any(|fd| std::fs::read_link(fd.path()).is_ok_and(|file| file == large))
    };
    let append = async {
        crate::harness::until("the pull reads it", async || is_being_checked()).await;
        std::fs::File::options().append(true).open(&large).unwrap().write_all(b"late\n").unwrap();
    };
    let (pulled, ()) = tokio::join!(job.pull(), append);
    assert_eq!(pulled.changes.conflicts.len(), 1);
    assert_eq!(job.on_host("tail -c 5 large; cat large.sandbox-*"), "late\nsandbox\n");
}

#[tokio::test]
async fn changes_arrive_below_a_mount_point_and_one_that_cannot_stops_no_other() {
    let job = Site::start().await.job("local", false).await;
    job.on_host("mkdir disk bound fixed; mkdir ../elsewhere; echo 1 >../elsewhere/edited; echo 1 >fixed/f; echo 1 >z");
    let edit = "cd /workspace; for f in disk/edited bound/edited fixed/f z; do echo 2 >$f; done; rm -r disk/gone; mkdir disk/new; ln -s ../edited disk/new/link";
    let pulled = with_mounts(&job, &format!(
        r#"mount -t tmpfs none disk; mount --bind ../elsewhere bound; mount --bind fixed fixed; mount -o remount,bind,ro fixed
        mkdir disk/gone; echo 1 >disk/gone/f; echo 1 >disk/edited
        leasehold push >&2; "$0" exec {} -- sh -c '{edit}'
        ! leasehold pull; cat disk/new/link bound/edited fixed/f z; ls -A disk"#,
        job.lease.id
    )).await;
    assert!(pulled.stderr.contains("skipped fixed/f"), "{pulled:?}");
    assert_eq!(pulled.ok(), "2\n2\n1\n2\nedited\nnew");
}

#[tokio::test]
async fn a_sync_needs_no_tmpdir_and_a_private_stack_says_that_it_does() {
    let job = Site::start().await.job("local", false).await;
    job.on_host(&format!(
        "{INIT}; mkdir ../small; head -c 6000000 /dev/urandom >a; {}",
        commit("a")
    ));
    for tmpdir in ["../small", "../missing"] {
        let work = "head -c 6000000 /dev/urandom >a; git commit -qam work";
        let job = job.afresh_in("").await;
        let ran = with_mounts(
            &job,
            &format!(
                r#"mount -t tmpfs -o size=4m none ../small; export TMPDIR=$PWD/{tmpdir}
            leasehold push; "$0" exec {} -- sh -c '{work}'; leasehold pull
            unset LEASEHOLD_ADDR LEASEHOLD_TOKEN; ! "$0" run --workspace . -- true"#,
                job.lease.id
            ),
        )
        .await;
        assert!(ran.stderr.contains("fast-forwarded") && ran.stderr.contains("TMPDIR"), "{ran:?}");
        ran.ok();
    }
}

on_every_route! {
    async fn a_pushed_file_comes_back_even_if_the_sandbox_then_ignores_it(job: Job) {
        job.on_host("mkdir d; echo 1 >d/edited; echo 1 >d/deleted; echo 1 >f");
        job.push().await;
        job.in_sandbox("printf 'd\\nf\\n' >.gitignore; echo 2 >d/edited; echo 2 >f; rm d/deleted; echo junk >d/built").await;
        assert!(job.pull().await.is_complete());
        assert_eq!(job.on_host("ls d; cat d/edited f"), "edited\n2\n2\n");
    }

    async fn a_file_above_the_pushed_directory_is_work_that_stays_behind(job: Job) {
        job.on_host(&format!("{INIT}; mkdir app; {}", commit("app/f")));
        let mut job = job.afresh_in("app").await;
        // Only the agent can tell it from work.
        if job.has_agent() {
            job.in_sandbox("echo 1 >from-the-template").await;
            job = job.afresh_from_its_template().await;
        }
        job.push().await;
        job.in_sandbox("echo 1 >above; mkdir node_modules; echo 1 >node_modules/m").await;
        let pulled = job.pull().await;
        assert!(!pulled.is_complete());
        assert!(matches!(&pulled.changes.notices[..], [Notice::Outside(path)] if path.as_bytes() == b"above"), "{pulled:?}");
    }
}
