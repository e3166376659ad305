//! `FileService` itself, and transfers that go wrong.

use std::os::unix::process::CommandExt;

use leasehold_client::command;
use leasehold_client::v1::sync_in_request::Part;
use leasehold_client::v1::*;
use leasehold_client::workspace::{Push, Source, SyncError};
use leasehold_proto::provider::v1::Capability;
use rustix::process::{Resource, Rlimit, prlimit};
use sha2::{Digest, Sha256};

use super::job::{Job, Site, names, on_every_route};
use crate::harness::{Deployment, Local, Outcome, reason, until};

const FULL_AT: Rlimit = Rlimit { current: Some(2_000_000), maximum: None };
const SUMS: &str = "ls -A | grep -vx .leasehold; sha256sum *";

/// Empty files, and links to `/tmp` where a name ends with `@`. Nothing checks the names.
fn archive(members: &[&str]) -> Vec<u8> {
    let header = |name: &&str| {
        let (mut header, plain) = (tar::Header::new_gnu(), name.trim_end_matches('@'));
        header.as_old_mut().name[..plain.len()].copy_from_slice(plain.as_bytes());
        if plain != *name {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_link_name("/tmp").unwrap();
        }
        header.set_size(0);
        header.set_mode(0o644);
        header.set_cksum();
        *header.as_bytes()
    };
    members.iter().flat_map(header).chain([0; 1024]).collect()
}

async fn sync_in(job: &Job, parts: Vec<Part>) -> Result<(), tonic::Status> {
    let start = Part::Start(SyncInStart { lease_id: job.lease.id.clone(), ..Default::default() });
    let requests = [start].into_iter().chain(parts).map(|part| SyncInRequest { part: Some(part) });
    job.client.files().sync_in(tokio_stream::iter(requests)).await.map(drop)
}

fn whole(archive: Vec<u8>) -> Vec<Part> {
    let digest = Sha256::digest(&archive).to_vec();
    vec![Part::Archive(archive.into()), Part::Sha256(digest.into())]
}

async fn read(job: &Job, path: &str) -> Result<ReadFileResponse, tonic::Status> {
    let request =
        ReadFileRequest { lease_id: job.lease.id.clone(), path: path.into(), ..Default::default() };
    Ok(job.client.files().read_file(request).await?.into_inner())
}

async fn write(job: &Job, path: &str, content: Vec<u8>) -> Result<(), tonic::Status> {
    let request = WriteFileRequest {
        lease_id: job.lease.id.clone(),
        path: path.into(),
        content: content.into(),
        mode: 0o600,
        ..Default::default()
    };
    job.client.files().write_file(request).await.map(drop)
}

/// A write past the size limit then fails, as on a full disk, and does not kill.
fn survive_a_full_disk(command: &mut std::process::Command, limit: Option<Rlimit>) {
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            Ok(limit.map_or(Ok(()), |limit| rustix::process::setrlimit(Resource::Fsize, limit))?)
        });
    }
}

on_every_route! {
    async fn an_archive_that_leads_outside_is_refused_whole(job: Job) {
        for members in [&["ok", "../tmp/escaped"][..], &["ok", "/tmp/escaped"], &["ok", "out@", "out/escaped"]] {
            assert_eq!(reason(sync_in(&job, whole(archive(members))).await), ErrorReason::InvalidArgument);
            assert_eq!(job.in_sandbox("ls -A; ls /tmp").await, "");
        }

        job.in_sandbox("ln -s /tmp planted; ln -s /tmp other; echo 1 >/tmp/victim").await;
        let deletions = Part::Deletions(Deletions { paths: vec!["other/victim".into()] });
        sync_in(&job, [vec![deletions], whole(archive(&["planted/file"]))].concat()).await.unwrap();
        assert_eq!(job.in_sandbox("ls /tmp; find . -type f").await, "victim\n./planted/file\n");
        if !job.has_agent() {
            assert_eq!(reason(read(&job, "other/victim").await), ErrorReason::FileNotFound);
            assert_eq!(reason(write(&job, "other/new", vec![1]).await), ErrorReason::FileError);
        }
    }

    async fn a_cut_transfer_is_an_error_changes_nothing_and_can_be_run_again(job: Job) {
        let parts = whole(archive(&["a", "b"]));
        for damaged in [vec![parts[0].clone()], vec![Part::Archive(archive(&["a"]).into()), parts[1].clone()]] {
            assert_eq!(reason(sync_in(&job, damaged).await), ErrorReason::TransferIncomplete);
            assert_eq!(job.in_sandbox("ls -A").await, "");
        }

        let (fill, sums) = ("for f in a b c; do head -c 1500000 /dev/urandom >$f; done", SUMS);
        job.on_host(fill);
        job.wire.cut_after(2_500_000);
        job.client.push(&job.lease.id, job.workspace(), &job.options).await.unwrap_err();
        until("the half is cleared away", async || job.in_sandbox("ls -A").await.is_empty()).await;
        job.push().await;
        let pushed = job.on_host(sums);
        assert_eq!(job.in_sandbox(sums).await, pushed);

        job.in_sandbox(fill).await;
        job.wire.cut_after(2_500_000);
        job.client.pull(&job.lease.id, &job.dir, &job.options).await.unwrap_err();
        assert_eq!(job.on_host(sums), pushed);
        assert!(job.pull().await.changes.conflicts.is_empty());
        assert_eq!(job.on_host(sums), job.in_sandbox(sums).await);
    }

    async fn one_small_file_is_read_and_written_whole(job: Job) {
        let content: Vec<u8> = (0..=255).cycle().take(2 << 20).collect();
        write(&job, "new dir/file", content.clone()).await.unwrap();
        let file = read(&job, "new dir/file").await.unwrap();
        assert!(file.content == content && file.mode == 0o600);

        job.in_sandbox("echo >>'new dir/file'").await;
        assert_eq!(reason(read(&job, "new dir/file").await), ErrorReason::SyncLimitExceeded);
        assert_eq!(reason(write(&job, "big", vec![0; 3 << 20]).await), ErrorReason::SyncLimitExceeded);
        assert_eq!(reason(read(&job, "missing").await), ErrorReason::FileNotFound);
        if !job.has_agent() {
            assert_eq!(reason(write(&job, "new dir", vec![]).await), ErrorReason::FileError);
            assert_eq!(reason(read(&job, "new dir").await), ErrorReason::InvalidArgument);
            for path in ["../x", "/etc/passwd"] {
                assert_eq!(reason(read(&job, path).await), ErrorReason::CapabilityUnsupported, "{path}");
            }
        }
        job.site.deployment.release(&job.lease).await;
        assert_eq!(reason(read(&job, "missing").await), ErrorReason::LeaseEnded);
    }

    async fn a_tree_past_the_limit_is_refused_before_it_is_read(job: Job) {
        job.on_host("truncate -s 21G huge");
        job.cli(&["push"]).await.fails_with(&["20 GiB", "huge"]);
        job.on_host("rm huge");
        job.in_sandbox("truncate -s 21G huge").await;
        job.cli(&["pull"]).await.fails_with(&["20 GiB", "SYNC_LIMIT_EXCEEDED"]);
        job.cli(&["pull", "--exclude", "huge"]).await.ok();
    }

    async fn a_failed_source_stops_no_other_and_a_failed_command_stops_the_rest(job: Job) {
        job.on_host("mkdir -p work lib/.git lib/build lib/src; for f in work/w lib/.git/HEAD lib/build/o lib/src/s model; do echo $f >$f; done");
        let sh = |script| command(["sh", "-c", script]);
        let source = |dir| Source::new(job.dir.join(dir));
        let mut broken = source("lib/src");
        broken.commands = vec![sh("test ! -e s")];
        let mut push = Push::new(job.dir.join("work"));
        push.assets = [("model".into(), job.dir.join("model"))].into();
        push.sources = [("../an id/1".into(), source("lib")), ("missing".into(), source("nowhere")), ("broken".into(), broken)].into();
        push.commands = vec![sh("echo 1 >>log"), sh("echo 2 >>log")];
        let pushed = job.client.push(&job.lease.id, push.clone(), &job.options).await.unwrap();
        assert!(pushed.sources["missing"].is_err() && pushed.sources["broken"].is_err());
        let (asset, lib) = (&pushed.assets["model"].directory, &pushed.sources["../an id/1"].as_ref().unwrap().directory);
        let listed = job.in_sandbox(&format!("cat log {asset}/*; cd {lib}; find . -type f; echo edit >>src/s")).await;
        assert_eq!(listed, "1\n2\nmodel\n./src/s\n");
        let pulled = job.client.pull(&job.lease.id, &job.dir.join("work"), &job.options).await.unwrap();
        assert_eq!(names(&pulled.changes.written), ["log"]);
        let again = job.client.push(&job.lease.id, push.clone(), &job.options).await.unwrap();
        assert!(again.assets["model"].changes.written.is_empty());

        push.commands = vec![sh(": >log"), sh("echo oops $KEY >&2; exit 3"), sh("echo 3 >>log")];
        push.commands[1].env.insert("KEY".into(), "hunter2".into());
        let error = job.client.push(&job.lease.id, push.clone(), &job.options).await.unwrap_err().to_string();
        assert!(error.contains("command 2 exited with 3") && error.contains("oops *******"), "{error}");
        assert_eq!(job.in_sandbox("cat log").await, "");

        push.assets.insert("absent".into(), job.dir.join("nowhere"));
        assert!(matches!(job.client.push(&job.lease.id, push, &job.options).await, Err(SyncError::Asset(..))));
    }
}

#[tokio::test]
async fn a_full_disk_on_either_side_is_an_error_and_a_rerun_under_a_new_lease_completes() {
    let mut site = Site::start().await;
    let worker = &mut std::sync::Arc::get_mut(&mut site).unwrap().local.worker;
    worker.process.kill();
    survive_a_full_disk(&mut worker.process.command, None);
    worker.revive().await;
    // The worker's only child forks each sandbox.
    let worker = site.local.worker.process.pid().as_raw_nonzero().to_string();
    let starter = super::job::sh("/".as_ref(), &format!("cat /proc/{worker}/task/*/children"));
    let starter = rustix::process::Pid::from_raw(starter.trim().parse().unwrap());
    let limit_worker = |limit| prlimit(starter, Resource::Fsize, limit).unwrap();

    for route in ["local", "raw", "base64"] {
        // A sandbox inherits the limit when it starts.
        let before = limit_worker(FULL_AT);
        let mut job = site.job(route, false).await;
        let (fill, sums) = ("date +%N >a; head -c 3000000 /dev/urandom >b", SUMS);
        job.on_host(fill);
        job.cli(&["push"]).await.fails_with(&["FILE_ERROR"]);
        assert_eq!(job.in_sandbox("ls -A").await, "");
        limit_worker(before);
        job.keep_and_resume().await;
        job.push().await;

        job.in_sandbox(fill).await;
        job.keep_and_resume().await;
        let (pushed, mut pull) = (job.on_host(sums), job.command(&["pull"]));
        survive_a_full_disk(&mut pull, Some(FULL_AT));
        Outcome::of(pull, b"").await.fails_with(&["cannot write `b`"]);
        assert_eq!(job.on_host(sums), pushed);
        job.cli(&["pull"]).await.ok();
        assert_eq!(job.on_host(sums), job.in_sandbox(sums).await);
    }
}

#[tokio::test]
async fn an_archive_from_a_sandboxs_own_tar_cannot_write_outside_or_unasked() {
    let site = Site::start().await;
    for route in ["script", "script64"] {
        let job = site.job(route, false).await;
        let escaped = site.deployment.path("escaped");
        job.in_sandbox("echo 1 >work; mkdir -p ~/.local/bin").await;
        for members in [
            &["../escaped"][..],
            &[escaped.to_str().unwrap()],
            &["work@", "work/escaped"],
            &["work", ".git/config"],
        ] {
            let bytes: String = archive(members).iter().map(|byte| format!(r"\{byte:o}")).collect();
            job.in_sandbox(&format!(
                "cd ~/.local/bin; cat >tar <<'END'\n#!/bin/sh\nprintf '{bytes}'\nEND\nchmod +x tar"
            ))
            .await;
            job.cli(&["pull"]).await.fails_with(&["refused"]);
            assert!(job.on_host("ls -A").is_empty() && !escaped.exists());
        }
    }
}

#[tokio::test]
async fn each_call_finds_its_own_route_and_with_none_nothing_is_staged() {
    // Only an unconfined worker has transfers of its own.
    let (deployment, local) = tokio::join!(Deployment::start(), Local::with(&["--unconfined"]));
    super::job::sh(deployment.dir.path(), "mkdir project empty; echo 1 >project/file");
    for (name, withheld) in
        [("mixed", &[Capability::SyncIn][..]), ("neither", &[Capability::SyncIn, Capability::Exec])]
    {
        let proxy = deployment.proxy(name, &local.worker.address, withheld).await;
        deployment.register(name, &proxy.address).await;
        let lease = deployment.acquire(name).await;
        let pushed = deployment.cli(&format!("push {} project", lease.id)).await;
        let staged = deployment.ok(&format!("pull {} empty --dry-run", lease.id)).await;
        if name == "mixed" {
            assert_eq!((pushed.ok(), staged), (lease.work_dir, "write file".into()));
        } else {
            pushed.fails_with(&["neither", "SYNC_IN", "SYNC_UNSUPPORTED"]);
            assert_eq!(staged, "");
        }
    }
}

#[tokio::test]
async fn a_workers_own_transfers_merge_both_ways() {
    let (deployment, local) = tokio::join!(Deployment::start(), Local::with(&["--unconfined"]));
    deployment.register("local", &local.worker.address).await;
    let on_host = |script| super::job::sh(deployment.dir.path(), script);
    let lease = deployment.acquire("local").await.id;
    on_host(
        "mkdir -p project/d; cd project; for f in both gone ours d/theirs; do echo 1 >$f; done",
    );
    deployment.ok(&format!("push {lease} project")).await;

    let edits = "rm gone; echo sandbox | tee both d/theirs; ln -s both link";
    deployment.ok(&format!("exec {lease} -- sh -c '{edits}'")).await;
    on_host("echo host | tee project/both project/ours");
    deployment.cli(&format!("push {lease} project")).await.fails_with(&["both"]);
    assert_eq!(deployment.ok(&format!("exec {lease} -- cat both ours")).await, "sandbox\nhost");
    deployment.cli(&format!("pull {lease} project")).await.fails_with(&["both"]);
    let look = "cd project; cat both both.sandbox-* d/theirs; readlink link; test ! -e gone";
    assert_eq!(on_host(look), "host\nsandbox\nsandbox\nboth\n");
}
