//! Leases on pods, through the core.

use leasehold_client::v1::{LeaseState, Origin};
use serde_json::json;

use super::namespace::{Namespace, images};
use crate::harness::until;
use crate::journeys::Project;

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn a_workspace_goes_in_survives_a_stop_and_comes_back_with_each_image() {
    let mut namespace = Namespace::new("").await;
    for image in images() {
        let deployment = namespace.deployment(json!({"image": image})).await;
        let first = deployment.acquire("pods --reuse-key project --no-wait").await;
        until("the create has begun", async || !namespace.objects().await.is_empty()).await;
        namespace.worker.process.kill();
        namespace.worker.revive().await;
        until("the lease is active", async || {
            deployment.lease(&first.id).await.state() == LeaseState::Active
        })
        .await;

        // The workspace is a mount, and not the user's own.
        let look = "id -u; stat -c %u .; grep -c \" $PWD \" /proc/mounts";
        assert_eq!(
            deployment.ok(&format!("exec {} -- sh -c '{look}'", first.id)).await,
            "1000\n0\n1"
        );
        let project = Project::push_and_run(&deployment, &first.id).await;
        deployment.ok(&format!("lease release {} --keep=stopped --wait", first.id)).await;
        assert!(!namespace.objects().await.contains("pod/"));

        let second = deployment.acquire("pods --reuse-key project").await;
        assert_eq!((second.origin(), second.recover_time), (Origin::Resumed, None));
        project.pull(&deployment, &second.id).await;
        deployment.release(&second).await;
        until("no object is left", async || namespace.objects().await.is_empty()).await;
    }
}

#[tokio::test]
#[ignore = "needs a cluster: set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES"]
async fn a_worker_killed_in_mid_create_leaks_nothing() {
    let mut namespace = Namespace::new("").await;
    // No node has this label, so the create is still waiting when the worker dies.
    let never = json!({"node_selector": {"no-such": "node"}, "schedule_timeout": "10m"});
    let deployment = namespace.deployment(never).await;
    let lease = deployment.acquire("pods --no-wait").await;
    until("the pod exists", async || namespace.objects().await.contains("pod/")).await;
    namespace.worker.process.kill();
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Acquiring);
    deployment.release(&lease).await;
    assert_eq!(namespace.objects().await.lines().count(), 3);
    namespace.worker.revive().await;
    until("no object is left", async || namespace.objects().await.is_empty()).await;
}
