//! Files in and out: what moves, what stays, and what conflicts.

use leasehold_client::workspace::{ConflictKind, Notice};

use super::job::{Job, names, on_every_route};

/// Describes a tree with tools that know nothing of Leasehold.
const FINGERPRINT: &str = r#"
    find . -mindepth 1 -name .git -prune -o -name .leasehold -prune -o -exec sh -c '
        for p; do
            { printf %s "$p"; stat -c " %f" "$p"; if [ -L "$p" ]; then readlink "$p"; elif [ -f "$p" ]; then cat "$p"; fi; } | sha256sum
        done' sh {} + | LC_ALL=C sort"#;

/// Fills the directory `$1` with all that is legal and awkward.
const AWKWARD_TREE: &str = r#"
    mkdir "$1"; cd "$1"
    for name in -rf ' a b ' "it's" '"$(x)"' '*' '{}' 'back\slash\n' .hidden ..dots ü "$(printf 'new\nline')" \
        "$(printf 'cr\r')" "$(printf '\201\202\203\210\377')" "$(printf %0255d 1)"
    do
        mkdir -- "$name"; printf %s "$name" >"./$name/$name"; ln -s -- "$name/$name" "./l$(printf %s "$name" | head -c 200)"
    done
    mkdir -p empty/inner private locked; : >nothing; echo x >locked/file
    head -c 300000 /dev/urandom >binary; ln binary hard; echo true >tool; ln -s missing dangling
    chmod 755 tool; chmod 400 nothing; chmod 700 private; chmod 555 locked; chmod 777 empty"#;

on_every_route! {
    async fn a_round_trip_without_changes_leaves_the_host_untouched(job: Job) {
        job.on_host("echo 1 >._x; echo 2 >a.log; mkdir -p d node_modules/m; echo 3 >d/f; echo 4 >node_modules/m/i");
        let stamps = "find . -exec stat -c '%n %i %y %z' {} + | sort";
        let before = job.on_host(stamps);
        job.cli(&["push", "--exclude", "*.log"]).await.ok();
        assert_eq!(job.in_sandbox("find . -name .leasehold -prune -o -type f -print | sort").await, "./._x\n./d/f\n");
        job.in_sandbox("echo sandbox >a.log").await;
        job.cli(&["pull"]).await.ok();
        assert_eq!(job.on_host(stamps), before);
    }

    async fn what_a_push_excluded_stays_out_until_it_is_taken_back(job: Job) {
        job.on_host("echo 1 >key; echo 2 >code");
        job.cli(&["push", "--exclude", "key"]).await.ok();
        job.push().await;
        assert_eq!(job.in_sandbox("ls").await, "code\n");
        job.cli(&["push", "--exclude", "!key"]).await.ok();
        assert_eq!(job.in_sandbox("ls").await, "code\nkey\n");
        job.cli(&["push", "--exclude", "key"]).await.ok();
        job.on_host("echo changed >key");
        job.push().await;
        assert_eq!(job.in_sandbox("cat key").await, "1\n");
    }

    async fn any_name_mode_link_and_empty_directory_survives_both_ways(job: Job) {
        job.on_host(&format!("set -- in; {AWKWARD_TREE}"));
        job.push().await;
        assert_eq!(job.in_sandbox(FINGERPRINT).await, job.on_host(FINGERPRINT));
        assert_eq!(job.in_sandbox("find . ! -user $(id -u) | wc -l").await.trim(), "0");

        job.in_sandbox(&format!("set -- out; {AWKWARD_TREE}")).await;
        assert!(job.pull().await.changes.conflicts.is_empty());
        assert_eq!(job.on_host(FINGERPRINT), job.in_sandbox(FINGERPRINT).await);

        let rework = r#"find "$1" -type f ! -name nothing -exec sh -c 'for f; do echo more >>"$f"; done' sh {} +
            chmod u+w "$2/locked"; rm -rf "$2""#;
        job.on_host(&format!("set -- in out; {rework}"));
        job.push().await;
        assert_eq!(job.in_sandbox(FINGERPRINT).await, job.on_host(FINGERPRINT));
        job.in_sandbox("chmod u+w in/locked; rm -rf in").await;
        job.pull().await;
        assert_eq!(job.on_host("ls -A"), "");
    }

    async fn the_hosts_edit_survives_and_a_real_conflict_keeps_both(job: Job) {
        job.on_host("for f in both mode gone revived; do echo base >$f; done");
        job.push().await;
        job.on_host("for f in both mode gone; do echo host >$f; done; rm revived");
        job.in_sandbox("echo sandbox >both; chmod 755 mode; rm gone; echo sandbox >revived").await;

        job.cli(&["push"]).await.fails_with(&["pull first"]);
        assert_eq!(job.in_sandbox("cat both").await, "sandbox\n");

        job.cli(&["pull"]).await.fails_with(&["both.sandbox-"]);
        assert_eq!(job.on_host("cat both mode gone *.sandbox-*; stat -c %a mode"), "host\nhost\nhost\nsandbox\nsandbox\n755\n");

        job.cli(&["pull"]).await.ok();
        job.cli(&["push"]).await.ok();
        assert_eq!(job.in_sandbox(FINGERPRINT).await, job.on_host(FINGERPRINT));
    }

    async fn a_file_in_place_of_a_directory_conflicts_with_what_the_host_added_there(job: Job) {
        job.on_host("mkdir d e; echo 1 >d/old; echo 1 >e/old; echo 1 >f");
        job.push().await;
        job.on_host("echo host >d/new");
        job.in_sandbox("rm -r d e f; echo sandbox >d; echo file >e; mkdir f; echo inner >f/g").await;
        let conflicts = job.pull().await.changes.conflicts;
        assert_eq!(conflicts.iter().map(|it| (it.path.to_string(), it.kind)).collect::<Vec<_>>(), [("d".into(), ConflictKind::BothChanged)]);
        assert_eq!(job.on_host("cat d/new d.sandbox-* e f/g"), "host\nsandbox\nfile\ninner\n");

        job.on_host("rm -r e f; mkdir e; echo inner >e/g; ln -s e f");
        job.push().await;
        assert_eq!(job.in_sandbox(FINGERPRINT).await, job.on_host(FINGERPRINT));
    }

    async fn only_what_changed_crosses_the_wire(job: Job) {
        job.on_host("for i in $(seq 100); do head -c 50000 /dev/urandom >f$i; done");
        job.push().await;
        let whole = job.wire.take_count();
        assert!(whole > 5_000_000, "{whole}");

        job.on_host("echo edit >>f1; touch f2");
        assert_eq!(names(&job.push().await.written), ["f1"]);
        assert!(job.wire.take_count() < whole / 60);
        job.in_sandbox("echo edit >>f3; touch f4").await;
        assert_eq!(names(&job.pull().await.changes.written), ["f3"]);
        assert!(job.wire.take_count() < whole / 60);
    }

    async fn each_sides_ignore_files_count_and_the_senders_decide(job: Job) {
        job.on_host("echo /out >.gitignore; mkdir out; echo host >out/mine");
        job.push().await;
        job.in_sandbox("echo /out/mine >.gitignore; mkdir -p out app/target __pycache__; echo target >app/.gitignore
            echo work >out/theirs; echo junk >app/target/big; echo junk >__pycache__/c").await;
        let changes = job.pull().await.changes;
        assert_eq!(names(&changes.written), [".gitignore", "app", "app/.gitignore", "out/theirs"]);
        assert_eq!(names(&changes.excluded), ["__pycache__", "app/target"]);
        assert_eq!(job.on_host("cat out/*"), "host\nwork\n");

        job.cli(&["pull", "--no-default-excludes"]).await.ok();
        assert_eq!(job.on_host("cat __pycache__/c"), "junk\n");
    }

    async fn pipes_and_outward_links_are_skipped_with_a_notice(job: Job) {
        job.on_host("mkfifo pipe; ln -s /etc/hostname ours");
        assert!(matches!(&job.push().await.notices[..], [Notice::Special(_)]));
        assert_eq!(job.in_sandbox("ls; readlink ours").await, "ours\n/etc/hostname\n");

        job.in_sandbox("mkfifo fifo; ln -s /etc abs; ln -s ../x up; mkdir -p sub/.git; echo x >sub/.git/config").await;
        let pulled = job.pull().await;
        assert!(!pulled.is_complete());
        let notices = pulled.changes.notices;
        assert!(matches!(&notices[..], [Notice::Special(_), Notice::OutwardLink(_), Notice::OutwardLink(_)]), "{notices:?}");
        assert_eq!(job.on_host("find . | LC_ALL=C sort"), ".\n./ours\n./pipe\n./sub\n");
    }

    async fn what_cannot_be_read_is_not_taken_for_deleted(job: Job) {
        job.on_host("mkdir d; echo 1 >d/f; echo 2 >g");
        job.push().await;
        job.in_sandbox("chmod 000 d g").await;
        let pulled = job.pull().await;
        // A worker that is root reads them all the same, and only their modes change.
        assert_eq!(pulled.is_complete(), !pulled.changes.written.is_empty());
        assert_eq!(job.on_host("chmod 700 d g; cat d/f g"), "1\n2\n");
    }

    async fn a_dry_run_lists_the_changes_and_makes_none(job: Job) {
        job.on_host("echo 1 >old");
        let listed = job.cli(&["push", "--dry-run"]).await.ok();
        assert!(listed.contains("old"));
        assert_eq!(job.in_sandbox("ls -A").await, "");

        job.push().await;
        job.in_sandbox("mv old new").await;
        let listed = job.cli(&["pull", "--dry-run"]).await.ok();
        assert!(listed.contains("delete old") && listed.contains("write new"), "{listed:?}");
        assert_eq!(job.on_host("ls -A"), "old\n");
        job.pull().await;
        assert_eq!(job.on_host("ls -A"), "new\n");
    }
}
