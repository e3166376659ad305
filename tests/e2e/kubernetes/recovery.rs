//! Sandboxes of which the cluster or an administrator has removed a part.

use std::time::{Duration, SystemTime};

use leasehold_proto::provider::v1::{DestroyOutcome, ErrorReason, SandboxState};
use serde_json::json;

use super::namespace::{KINDS, Namespace, assert_refused};
use crate::harness::until;

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn a_lost_pod_is_recoverable_for_as_long_as_its_claim_is_there() {
    let namespace = Namespace::new("").await;
    let id = namespace.create(json!({})).await.unwrap();
    let name = format!("leasehold-{id}");
    namespace.kubectl(&format!("exec {name} -- sh -c 'echo kept > file'")).await;

    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let pod = format!("/api/v1/namespaces/{}/pods/{name}", namespace.name);
    for loss in [
        format!("create --raw {pod}/eviction --filename -"),
        format!("delete pod,networkpolicy {name}"),
        format!("exec {name} -- sh -c '(sleep 0.5; kill 1) >/dev/null 2>&1 &'"),
    ] {
        namespace.kubectl_with(&loss, &eviction).await;
        until(&format!("it is recoverable after `{loss}`"), async || {
            namespace.get(&id).await.state() == SandboxState::Recoverable
        })
        .await;
        assert!(namespace.start(&id).await.unwrap(), "{loss}");
        assert_eq!(namespace.kubectl(&format!("exec {name} -- cat file")).await, "kept");
        assert_eq!(namespace.objects().await.lines().count(), KINDS.len());
    }

    namespace.kubectl(&format!("delete pvc {name} --cascade=orphan --wait=false")).await;
    assert_eq!(namespace.get(&id).await.state(), SandboxState::Running);
    namespace.kubectl(&format!("delete pod {name}")).await;
    assert_eq!(namespace.get(&id).await.state(), SandboxState::Unrecoverable);
    assert_refused(namespace.start(&id).await, ErrorReason::Unrecoverable, "claim was deleted");
    namespace.destroy_all().await;
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn any_one_object_keeps_a_sandbox_listed_and_its_destroy_in_progress() {
    let namespace = Namespace::new("").await;
    let patch = async |kind: &str, id: &str, metadata: serde_json::Value| {
        let patch = json!({"metadata": metadata});
        namespace.kubectl(&format!("patch {kind} leasehold-{id} --type merge -p '{patch}'")).await;
    };
    let leave_only = async |kind: &str| {
        let id = namespace.create(json!({})).await.unwrap();
        patch(kind, &id, json!({"finalizers": ["example.com/hold"], "ownerReferences": null}))
            .await;
        let others: Vec<_> = KINDS.into_iter().filter(|other| *other != kind).collect();
        let others = format!("{} leasehold-{id} --ignore-not-found", others.join(","));
        namespace.kubectl(&format!("delete {others} --wait=false")).await;
        if kind == "pod" {
            patch("pvc", &id, json!({"finalizers": null})).await;
        }
        until("one object is left", async || namespace.objects().await.matches(&id).count() == 1)
            .await;

        assert!(namespace.list().await.contains(&id), "{kind}");
        assert_eq!(namespace.destroy(&id).await.unwrap(), DestroyOutcome::InProgress, "{kind}");
        assert_eq!(namespace.get(&id).await.state(), SandboxState::Unrecoverable, "{kind}");
        patch(kind, &id, json!({"finalizers": null})).await;
        namespace.until_gone(&id).await;
    };
    futures::future::join_all(KINDS.map(leave_only)).await;
    assert_eq!(namespace.objects().await, "");
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn the_hard_deadline_ends_a_sandbox_with_no_worker_running() {
    let mut namespace = Namespace::new("").await;
    // If the deadline passes before the pod runs, the next one is further off.
    let mut lifetime = Duration::from_secs(8);
    let id = loop {
        let (mut request, deadline) =
            (namespace.create_request(json!({})), SystemTime::now() + lifetime);
        request.hard_deadline = Some(deadline.into());
        match namespace.client().create(request.clone()).await {
            Ok(_) => break request.sandbox_id,
            Err(status) => {
                assert!(deadline < SystemTime::now() + Duration::from_secs(1), "{status}")
            }
        }
        lifetime *= 2;
    };
    namespace.worker.process.kill();
    until("the pod has ended", async || {
        let pod = namespace.object("pod", &id).await;
        assert!(pod["spec"]["activeDeadlineSeconds"].as_u64().unwrap() <= lifetime.as_secs());
        ["Failed", "Succeeded"].contains(&pod["status"]["phase"].as_str().unwrap())
    })
    .await;
    namespace.worker.revive().await;
    assert_refused(namespace.start(&id).await, ErrorReason::Unrecoverable, "hard deadline");
    namespace.destroy_all().await;
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn a_command_outlasts_an_emptying_of_tmp_on_a_claim_of_the_first_release() {
    let namespace = Namespace::new("").await;
    let deployment = namespace.deployment(json!({})).await;
    let lease = deployment.acquire("pods --reuse-key k").await;
    deployment.ok(&format!("lease release {} --keep=stopped --wait", lease.id)).await;
    namespace
        .kubectl(&format!("annotate pvc leasehold-{} leasehold/subpaths-", lease.sandbox_id))
        .await;
    let lease = deployment.acquire("pods --reuse-key k").await;
    let script = "echo a; rm -rf /tmp/.leasehold-* /var/tmp/.leasehold-*; echo b";
    let id = deployment.ok(&format!("exec {} --detach -- sh -c '{script}'", lease.id)).await;
    assert_eq!(deployment.ok(&format!("attach {} {id}", lease.id)).await, "a\nb");
    deployment.release(&lease).await;
}
