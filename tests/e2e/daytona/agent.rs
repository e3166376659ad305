//! The agent, through a tunnel in one of Daytona's terminals.

use leasehold_client::{Output, command};

use super::fake::{Effect, Fake};
use super::rig::Rig;
use crate::agent::{self, Subject};
use crate::exec::sleepers;
use crate::harness::{Deployment, until};

async fn deployed(flags: &str) -> (Rig, Deployment) {
    let (rig, deployment) =
        tokio::join!(Rig::before(Fake::start().await, flags), Deployment::start());
    deployment.register("daytona", &rig.worker.address).await;
    (rig, deployment)
}

#[tokio::test]
async fn it_gives_processes_files_and_sync_and_none_of_that_needs_a_session() {
    let (rig, deployment) = deployed("").await;
    rig.fake.on("POST /toolbox/*/process/session", usize::MAX, Effect::Refuse(500, "no sessions"));
    let (deployment, environment) = (&deployment, "daytona");
    agent::check(Subject { deployment, environment, has_tools: true, has_templates: true }).await;
    crate::sleep::check_stop(deployment, environment).await;
}

#[tokio::test]
async fn a_command_loses_no_byte_when_the_terminal_drops_its_reader() {
    let (rig, deployment) = deployed("").await;
    let lease = deployment.acquire("daytona").await.id;
    rig.fake.world().terminals_break_after = Some(700_000);
    let bytes = bytes::Bytes::from_iter(std::iter::repeat_with(rand::random::<u8>).take(4 << 20));
    let (input, mut output) = deployment.client.exec(&lease, command(["cat"]), None).await.unwrap();
    let feed = async {
        input.write(bytes.clone()).await;
        input.close().await;
    };
    let mut echoed = Vec::new();
    let read = async {
        while let Output::Stdout(chunk) = output.next().await.unwrap() {
            echoed.extend(chunk);
        }
    };
    tokio::join!(feed, read);
    assert!(echoed == bytes);
}

#[tokio::test]
async fn a_command_whose_worker_has_died_is_killed_after_the_window() {
    let (mut rig, deployment) = deployed("--reconnect-window 2s").await;
    let lease = deployment.acquire("daytona").await.id;
    let _running = deployment.client.exec(&lease, command(["sleep", "300"]), None).await.unwrap();
    assert_eq!(sleepers(&deployment, &lease).await, 1);
    rig.restart().await;
    until("it is killed", async || sleepers(&deployment, &lease).await == 0).await;
}

#[tokio::test]
async fn if_its_upload_does_not_arrive_the_core_sends_it_in_through_a_session() {
    let (rig, deployment) = deployed("").await;
    rig.fake.world().uploads_are_ignored = true;
    let lease = deployment.acquire("daytona").await.id;
    let id = deployment.ok(&format!("exec {lease} --detach -- echo there")).await;
    assert_eq!(deployment.ok(&format!("attach {lease} {id}")).await, "there");
}

#[tokio::test]
async fn a_command_outlasts_an_emptying_of_tmp() {
    let (_rig, deployment) = deployed("").await;
    let lease = deployment.acquire("daytona").await.id;
    let script = "sh -c 'echo a; find /tmp -mindepth 1 -delete; echo b'";
    assert_eq!(deployment.ok(&format!("exec {lease} -- {script}")).await, "a\nb");
    let id = deployment.ok(&format!("exec {lease} --detach -- {script}")).await;
    assert_eq!(deployment.ok(&format!("attach {lease} {id}")).await, "a\nb");
}
