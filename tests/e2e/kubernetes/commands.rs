//! What commands in a pod must do beyond the conformance suite, with each image's own shell.

use std::process::Stdio;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::namespace::{Namespace, images};
use crate::exec::sleepers;
use crate::harness::until;
use crate::journeys;

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn running_out_of_memory_is_reported_as_such_and_the_lease_lives_on() {
    let namespace = Namespace::new("").await;
    let deployment =
        namespace.deployment(json!({"resources": {"limits": {"memory": "64Mi"}}})).await;
    let lease = deployment.acquire("pods").await;
    let exec =
        async |script| deployment.cli(&format!("exec {} -- sh -c '{script}'", lease.id)).await;
    let killed = exec("kill -9 $$").await;
    assert_eq!((killed.code, &*killed.stderr), (Some(137), ""));
    exec("x=x; while :; do x=$x$x; done").await.fails_with(&["ran out of memory"]);
    assert_eq!(exec("echo alive").await.ok(), "alive");
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn processes_end_when_they_must_and_only_then() {
    let mut namespace = Namespace::new("").await;
    for image in images() {
        let deployment = namespace.deployment(json!({"image": image})).await;
        let lease = deployment.acquire("pods").await;
        let exec =
            |flags: &str, script: &str| format!("exec {} {flags} -- sh -c '{script}'", lease.id);
        let pod = format!("leasehold-{}", lease.sandbox_id);

        // An orphan in a new session that has cleared its environment still falls to the timeout.
        let escape = r#"(setsid env -i "$(command -v sh)" -c "exec sleep 300" &); sleep 300"#;
        assert_eq!(deployment.cli(&exec("--timeout 1s", escape)).await.code, Some(124));
        until("all is killed", async || sleepers(&deployment, &lease.id).await == 0).await;

        // A child may write on, long after the result and far more than a pipe holds.
        let writer =
            "(until [ -e write ]; do sleep 0.1; done; seq 1000000 && touch wrote) & echo hi";
        assert_eq!(deployment.ok(&exec("", writer)).await, "hi");
        deployment.ok(&exec("", "touch write; until [ -e wrote ]; do sleep 0.1; done")).await;

        // A worker's death kills the command, and is not the end of its input.
        let copy = deployment.command(&exec("", "sleep 300 & cat > half && touch whole"));
        let mut copy = tokio::process::Command::from(copy);
        let mut copy =
            copy.stdin(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        let mut stdin = copy.stdin.take().unwrap();
        stdin.write_all(b"half").await.unwrap();
        deployment.ok(&exec("", "until [ -s half ]; do sleep 0.1; done")).await;
        namespace.worker.process.kill();
        assert!(!copy.wait().await.unwrap().success());
        until("nothing is left of any command", async || {
            let look = r#"grep -lsa "leasehol[d]/" /proc/[0-9]*/cmdline; ls /run/leasehol?"#;
            namespace.kubectl(&format!("exec {pod} -- sh -c '{look}'")).await.is_empty()
        })
        .await;
        namespace.worker.revive().await;
        assert_eq!(sleepers(&deployment, &lease.id).await, 0, "{image}");
        assert_eq!(deployment.ok(&exec("", "ls")).await, "half\nwrite\nwrote", "{image}");

        journeys::detach_across_a_crash(&deployment, &lease.id, &mut namespace.worker).await;
    }
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn a_detached_command_is_lost_with_its_pod_and_does_not_start_again() {
    let namespace = Namespace::new("").await;
    for image in images() {
        let deployment = namespace.deployment(json!({"image": image})).await;
        let lease = deployment.acquire("pods").await;
        let start = format!(
            "exec {} --detach --id once -- sh -c 'echo ran | tee -a log; sleep 300'",
            lease.id
        );
        deployment.ok(&start).await;
        until("it runs", async || sleepers(&deployment, &lease.id).await == 1).await;
        namespace.kubectl(&format!("delete pod leasehold-{}", lease.sandbox_id)).await;

        deployment.ok(&start).await;
        let lost = deployment.cli(&format!("attach {} once", lease.id)).await;
        assert_eq!(lost.stdout, "ran");
        lost.fails_with(&["EXEC_LOST"]);
        assert_eq!(
            deployment.ok(&format!("exec {} -- sh -c 'ls -A; cat log'", lease.id)).await,
            "log\nran"
        );
    }
}
