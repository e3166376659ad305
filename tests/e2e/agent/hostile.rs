//! An agent that the sandbox's code has killed, frozen or replaced.

use std::sync::Arc;

use futures::TryStreamExt;
use leasehold_agent::wire::{Frame, Kind, VERSION};
use leasehold_client::command;
use leasehold_client::v1::ErrorReason::AgentFailed;
use leasehold_client::v1::*;
use leasehold_proto::agent::v1::{Failure, Greeting};
use prost::Message;

use super::Leased;
use super::files::call;
use crate::exec::sleepers;
use crate::harness::{reason, until};
use crate::workspaces::job::Site;

async fn site() -> Arc<Site> {
    let mut site = Site::start().await;
    let deployment = &mut Arc::get_mut(&mut site).unwrap().deployment;
    deployment.cores[0].command.env("LEASEHOLD_CALL_TIMEOUT", "5s");
    deployment.crash_core().await;
    site
}

/// The sandbox goes, and its neighbour has not noticed anything.
async fn check_teardown(site: &Site, sandbox: Leased<'_>, neighbour: &Leased<'_>) {
    assert_eq!(neighbour.sh("echo fine").await, "fine\n");
    sandbox.ok("lease release", "--wait").await;
    assert!(!site.local.dir.ids().contains(&sandbox.lease.sandbox_id));
}

#[tokio::test]
async fn one_that_is_killed_or_frozen_fails_one_call_and_is_started_again() {
    let site = site().await;
    let neighbour = Leased::acquire(&site.deployment, "raw", "neighbour").await;
    for (route, signal) in [("local", "KILL"), ("local", "STOP"), ("raw", "KILL"), ("raw", "STOP")]
    {
        let sandbox = Leased::acquire(&site.deployment, route, signal).await;
        sandbox.ok("exec", "--detach --id spared -- sleep 300").await;
        // The connection, and its parent: the listener, or a keeper, which takes no signal.
        let attack = format!("kill -{signal} $(cut -d ' ' -f 4 /proc/$PPID/stat) $PPID");
        assert_eq!(
            reason(sandbox.client.run(&sandbox.id, command(["sh", "-c", &attack])).await),
            AgentFailed
        );
        assert_eq!(sleepers(&site.deployment, &sandbox.id).await, 1);
        assert_eq!(sandbox.exec("spared").await.state(), ExecState::Running);

        sandbox.client.exec(&sandbox.id, command(["sh", "-c", "kill -STOP -1"]), None).await.ok();
        check_teardown(&site, sandbox, &neighbour).await;
    }
}

#[tokio::test]
async fn one_whose_files_are_removed_or_replaced_is_sent_in_again() {
    let site = site().await;
    let sandbox = Leased::acquire(&site.deployment, "raw", "k").await;
    let replace = |program| {
        format!(
            "for it in $LEASEHOLD_AGENT_HOME/.leasehold-*/agent-????????????; do rm $it; printf '#!/bin/sh\\n{program}' >$it; chmod +x $it; done"
        )
    };
    for damage in [
        "rm -r $LEASEHOLD_AGENT_HOME/.leasehold-*".into(),
        replace("echo nonsense"),
        replace("exec yes"),
        replace("exec sleep 300"),
    ] {
        sandbox
            .client
            .run(&sandbox.id, command(["sh", "-c", &format!("{damage}; kill -KILL $PPID")]))
            .await
            .unwrap_err();
        let id = sandbox.ok("exec", "--detach -- echo mended").await;
        assert_eq!(sandbox.ok("attach", &id).await, "mended", "{damage}");
    }
}

fn frame(kind: Kind, message: &impl Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::encode(kind, message, false, &mut bytes);
    bytes
}

/// Leaves in place of the agent a program that greets, says `first`, and then `again` for ever.
async fn impersonate(site: &Site, sandbox: &Leased<'_>, first: Vec<u8>, again: Vec<u8>) {
    let tmp = site.local.dir.sandbox(&sandbox.lease.sandbox_id).join("tmp");
    let greeting = frame(Kind::Message, &Greeting { version: VERSION, ..Default::default() });
    std::fs::write(tmp.join("first"), [greeting, frame(Kind::End, &()), first].concat()).unwrap();
    std::fs::write(tmp.join("again"), again.repeat(1 + (1 << 20) / again.len())).unwrap();
    let swap = r"for it in $LEASEHOLD_AGENT_HOME/.leasehold-*/agent-????????????; do rm $it
        printf '#!/bin/sh\ncat /tmp/first; while cat /tmp/again; do :; done' >$it; chmod +x $it; done; kill -KILL $PPID";
    sandbox.client.run(&sandbox.id, command(["sh", "-c", swap])).await.unwrap_err();
}

#[tokio::test]
async fn one_that_talks_nonsense_or_never_stops_fails_its_own_calls_in_bounded_memory() {
    let site = site().await;
    let neighbour = Leased::acquire(&site.deployment, "raw", "neighbour").await;
    neighbour.sh("true").await;
    let processes = [&site.deployment.cores[0], &site.local.worker.process];
    let before = processes.map(|it| it.peak_memory());

    let page = frame(Kind::Message, &ListFilesResponse { files: vec![FileInfo::default(); 1000] });
    let forged =
        Failure { reason: ErrorReason::DatabaseUnconfirmed.into(), message: "forged".into() };
    let bomb = b"\x82\0\0\0\x05\xff\xff\xff\x7f\0".to_vec();
    let huge = b"\x02\x7f\xff\xff\xff".to_vec();
    // Each entry takes two bytes on the wire, and a hundred in memory.
    let dense =
        frame(Kind::Message, &ListFilesResponse { files: vec![FileInfo::default(); 2_000_000] });
    for (number, again) in [
        b"nonsense".to_vec(),
        huge,
        bomb,
        dense,
        frame(Kind::Heartbeat, &()),
        frame(Kind::Failure, &forged),
        page,
    ]
    .into_iter()
    .enumerate()
    {
        let sandbox = Leased::acquire(&site.deployment, "raw", &format!("k{number}")).await;
        impersonate(&site, &sandbox, Vec::new(), again).await;
        assert_eq!(reason(call!(sandbox.stat_file(StatFileRequest {}))), AgentFailed, "{number}");
        let listed = async {
            call!(sandbox.list_files(ListFilesRequest {}))?.try_for_each(async |_| Ok(())).await
        };
        assert_eq!(reason(listed.await), AgentFailed, "{number}");
        check_teardown(&site, sandbox, &neighbour).await;
    }
    for (process, before) in processes.into_iter().zip(before) {
        assert!(
            process.peak_memory() < before + 48,
            "from {before} MiB to {}",
            process.peak_memory()
        );
    }
}

#[tokio::test]
async fn one_that_floods_a_command_past_its_timeout_is_cut_off() {
    let site = site().await;
    let sandbox = Leased::acquire(&site.deployment, "raw", "k").await;
    let response = |output| frame(Kind::Message, &ExecResponse { output: Some(output) });
    let started = response(exec_response::Output::Started(ExecStarted {}));
    impersonate(
        &site,
        &sandbox,
        started,
        response(exec_response::Output::Stdout(vec![0; 200_000].into())),
    )
    .await;
    let timeout = Some(prost_types::Duration { seconds: 0, nanos: 100_000_000 });
    assert_eq!(
        reason(sandbox.client.run(&sandbox.id, Command { timeout, ..command(["true"]) }).await),
        AgentFailed
    );

    let (_input, mut flood) =
        sandbox.client.exec(&sandbox.id, command(["true"]), None).await.unwrap();
    sandbox.ok("lease release", "--wait").await;
    until("its stream ends", async || flood.next().await.is_err()).await;
}

#[tokio::test]
async fn one_that_has_lost_its_files_takes_no_work_for_a_templates() {
    let site = site().await;
    let job = super::sync::Job::new(Leased::acquire(&site.deployment, "raw", "k").await);
    job.sandbox.sh("true").await;
    let work = "sleep 0.5; echo sandbox >a; sleep 0.1; rm -r $LEASEHOLD_AGENT_HOME/.leasehold-*; kill -KILL $PPID";
    job.sandbox.client.run(&job.sandbox.id, command(["sh", "-c", work])).await.unwrap_err();
    job.on_host("echo host >a");
    assert_eq!(job.push().await.conflicts.len(), 1);
}
