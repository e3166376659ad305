//! The record of commands.

use leasehold_client::command;
use leasehold_client::v1::*;

use crate::harness::{Deployment, until};

/// Each event of a command as its program and its reason, oldest first. Generated ids are left out.
async fn record(deployment: &Deployment, kind: &str) -> Vec<String> {
    let line = |it: Event| format!("{}: {}", it.subject, it.reason.split_once(": ").unwrap().1);
    deployment.events(kind).await.into_iter().rev().map(line).collect()
}

#[tokio::test]
async fn it_has_who_ran_what_with_which_secrets_and_how_it_ended_and_no_more() {
    let (deployment, _local) = Deployment::with_local("").await;
    deployment.set_secret("everywhere", "private-1").await;
    deployment.set_secret("once", "private-2").await;
    deployment.ok("env update local --secret-env A=everywhere").await;
    let (lease, key) =
        (deployment.acquire("local").await, deployment.json("key create --role caller").await);
    let caller =
        leasehold_client::Client::new(deployment.core_address(0), key["token"].as_str().unwrap())
            .unwrap();
    let (secret_env, env) =
        ([("B".into(), "once".into())].into(), [("C".into(), "private-3".into())].into());
    let first =
        Command { secret_env, env, ..command(["sh", "-c", "echo $A $B $C private-4; exit 3"]) };
    caller.run(&lease.id, first).await.unwrap();
    for rest in ["--timeout 50ms -- sleep 300", "-- 'missing private-5' private-6"] {
        deployment.cli(&format!("exec {} {rest}", lease.id)).await;
    }
    drop(caller.exec(&lease.id, command(["tail", "-f", "/dev/null"]), None).await.unwrap());
    until("the last has ended", async || record(&deployment, "command_ended").await.len() == 4)
        .await;
    std::fs::create_dir(deployment.path("empty")).unwrap();
    deployment.ok(&format!("push {} empty --no-git --then true", lease.id)).await;

    let (starts, ends) =
        (record(&deployment, "command_started").await, record(&deployment, "command_ended").await);
    assert_eq!(
        starts[..2],
        ["sh: with the secrets everywhere, once", "sleep: with the secrets everywhere"]
    );
    let expected = [
        "sh: it exited with 3",
        "sleep: it timed out",
        "missing: the call failed with PROGRAM_NOT_FOUND",
        "tail: its caller went away",
    ];
    assert_eq!((&ends[..4], starts.len(), ends.len()), (&expected.map(String::from)[..], 5, 5));
    let event = deployment.events("command_started").await.pop().unwrap();
    assert_eq!(
        (event.actor, event.lease_id),
        (format!("key:{}", key["key"]["id"].as_str().unwrap()), lease.id)
    );
    assert!(!deployment.ok("events --json").await.contains("private"));
}

#[tokio::test]
async fn a_detached_command_has_one_start_and_one_end_whatever_is_repeated_or_crashes() {
    let (mut deployment, _local) = Deployment::with_local("").await;
    let lease = deployment.acquire("local").await;
    let id = &lease.id;
    deployment
        .fails(&format!("exec {id} --detach --id seen -- missing"), &["PROGRAM_NOT_FOUND"])
        .await;
    for _ in 0..2 {
        deployment.ok(&format!("exec {id} --detach --id seen -- true")).await;
        deployment.ok(&format!("exec {id} --detach --id unseen -- sleep 300")).await;
        deployment.crash_core().await;
        deployment.ok(&format!("attach {id} seen")).await;
        deployment.ok(&format!("execs {id}")).await;
    }
    let forget = format!("rm -r $LEASEHOLD_AGENT_HOME/.leasehold-{}/*/{id}/seen", lease.sandbox_id);
    deployment.ok(&format!("exec {id} -- sh -c '{forget}'")).await;
    until("that is on record", async || record(&deployment, "command_ended").await.len() == 3)
        .await;
    deployment.fails(&format!("exec {id} --detach --id seen -- false"), &["ALREADY_EXISTS"]).await;
    deployment.release(&lease).await;
    assert_eq!(
        record(&deployment, "command_started").await,
        ["missing", "true", "sleep", "sh"].map(|it| format!("{it}: with no secrets"))
    );
    let expected = [
        "missing: the call failed with PROGRAM_NOT_FOUND",
        "true: it exited with 0",
        "sh: it exited with 0",
        "sleep: its lease ended before anyone had read its result",
    ];
    assert_eq!(record(&deployment, "command_ended").await, expected);
}

#[tokio::test]
async fn no_caller_hears_of_a_command_that_is_not_on_record() {
    let (mut deployment, _local) = Deployment::with_local("").await;
    let (lease, mut database) = (deployment.acquire("local").await, deployment.database().await);
    for _ in 0..3 {
        deployment.client.run(&lease.id, command(["true"])).await.unwrap();
        deployment.crash_core().await;
    }
    assert_eq!(record(&deployment, "command_started").await, ["true: with no secrets"; 3]);

    let refuse = "ALTER TABLE new_events ADD CHECK (subject <> 'echo')";
    sqlx::query(refuse).execute(&mut database).await.unwrap();
    let unrecorded = deployment.cli(&format!("exec {} -- echo heard", lease.id)).await;
    assert_eq!(unrecorded.stdout, "");
    unrecorded.fails_with(&[]);
}
