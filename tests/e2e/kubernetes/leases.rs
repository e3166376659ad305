//! Leases on pods, through the core.

use leasehold_client::v1::LeaseState;
use serde_json::json;

use super::namespace::Namespace;
use crate::harness::until;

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
