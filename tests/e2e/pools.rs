//! Warm pools and quotas.

use std::collections::HashSet;

use futures::future::join_all;
use leasehold_client::Client;
use leasehold_client::v1::*;
use leasehold_proto::provider::v1::ErrorReason as Refusal;

use crate::harness::{Behavior, Deployment, Gate, Op, reason, request, time, until};

async fn until_pooled(deployment: &Deployment, count: usize) -> Vec<String> {
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == count
    })
    .await;
    deployment.sandboxes(&[ResourceState::Idle]).await.into_iter().map(|it| it.id).collect()
}

/// Acquires all at once, spread over the clients and environments.
async fn stampede(
    clients: &[Client],
    environments: &[&str],
    count: usize,
) -> Vec<Result<Lease, tonic::Status>> {
    join_all((0..count).map(async |n| {
        let request = request(environments[n / clients.len() % environments.len()]);
        Ok(clients[n % clients.len()]
            .leases()
            .acquire_lease(request)
            .await?
            .into_inner()
            .lease
            .unwrap())
    }))
    .await
}

#[tokio::test]
async fn a_hundred_acquires_through_two_replicas_share_ten_warm_sandboxes_and_none_twice() {
    let (mut deployment, sim) = Deployment::with_sim("").await;
    let clients = [deployment.client.clone(), deployment.add_core().await];
    deployment.ok("env update sim --warm-pool 10").await;
    let warm = until_pooled(&deployment, 10).await;
    assert_eq!(sim.calls(Op::Create), 10, "two replicas must not both fill it");

    let leases: Vec<_> =
        stampede(&clients, &["sim"], 100).await.into_iter().map(Result::unwrap).collect();
    let sandboxes: HashSet<_> = leases.iter().map(|lease| &lease.sandbox_id).collect();
    assert_eq!(sandboxes.len(), 100);
    assert!(warm.iter().all(|id| {
        leases.iter().any(|lease| lease.sandbox_id == *id && lease.origin() == Origin::Pool)
    }));
    let rows = deployment.sandboxes(&[ResourceState::Leased]).await;
    assert_eq!(
        rows.iter().map(|row| &row.lease_id).collect::<HashSet<_>>(),
        leases.iter().map(|it| &it.id).collect()
    );

    until_pooled(&deployment, 10).await;
    assert_eq!(sim.ids().len(), 110);
}

#[tokio::test]
async fn a_pool_follows_its_size_and_config_and_takes_no_used_sandbox_back() {
    let (deployment, sim) = Deployment::with_sim("").await;
    deployment.ok("env update sim --warm-pool 3").await;
    let first = until_pooled(&deployment, 3).await;
    deployment.ok("env update sim --warm-pool 2").await;
    until("one has gone", async || sim.ids().len() == 2).await;
    assert!(sim.ids().iter().all(|id| first.contains(id)));

    std::fs::write(deployment.path("new.toml"), "size = 2").unwrap();
    deployment.ok("env update sim --config new.toml").await;
    let second = until_pooled(&deployment, 2).await;
    until("the old ones have gone", async || sim.ids().iter().all(|id| second.contains(id))).await;
    assert!(second.iter().all(|id| !first.contains(id)));

    let lease = deployment.acquire("sim").await;
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert!(lease.origin() == Origin::Pool && sim.resource(&lease.sandbox_id).is_none());
    assert_eq!(
        deployment.acquire("sim --reuse-key k --min-lifetime 6d23h55m").await.origin(),
        Origin::Created,
        "no warm one lasts that long"
    );
}

#[tokio::test]
async fn a_pool_backs_off_while_creates_fail_and_fills_when_they_work() {
    let (deployment, sim) = Deployment::with_sim("--cooldown 200ms --max-cooldown 800ms").await;
    sim.always(Op::Create, Behavior::Fail(Refusal::Quota));
    deployment.ok("env update sim --warm-pool 4").await;
    sim.until_calls(Op::Create, 4 + 3).await;
    let mut begun: Vec<_> = deployment
        .events("sandbox_creating")
        .await
        .into_iter()
        .map(|it| time(it.create_time))
        .collect();
    begun.reverse();
    for pair in begun[4..].windows(2) {
        assert!(pair[1].duration_since(pair[0]).unwrap().as_millis() >= 300, "{begun:?}");
    }
    assert!(
        deployment.events("sandbox_pending_cleanup").await[0].reason.starts_with("PROVIDER_QUOTA")
    );

    sim.always(Op::Create, Behavior::Normal);
    until_pooled(&deployment, 4).await;
}

#[tokio::test]
async fn quotas_are_exact_under_concurrency_and_count_pending_cleanups() {
    let (mut deployment, sim) = Deployment::with_sim("").await;
    let clients = [deployment.client.clone(), deployment.add_core().await];
    deployment.ok("env create small --provider sim --max-sandboxes 5").await;
    let granted = async |environments: &[&str]| {
        let (granted, refused): (Vec<_>, Vec<_>) =
            stampede(&clients, environments, 40).await.into_iter().partition(Result::is_ok);
        refused
            .into_iter()
            .for_each(|refusal| assert_eq!(reason(refusal), ErrorReason::QuotaExceeded));
        granted.into_iter().map(Result::unwrap).collect::<Vec<_>>()
    };
    let leases = granted(&["small"]).await;
    assert_eq!(leases.len(), 5);
    deployment.ok("env create other --provider sim").await;
    deployment.ok("tenant quota default 12").await;
    assert_eq!(granted(&["sim", "other"]).await.len(), 7);

    let gate = Gate::default();
    sim.always(Op::Destroy, Behavior::HoldBefore(gate.clone()));
    deployment.release(&leases[0]).await;
    deployment
        .fails("lease acquire sim", &["the tenant default has 12 of its 12", "cleanup list"])
        .await;
    gate.open();
    deployment.until_row(&leases[0].sandbox_id, ResourceState::Destroyed).await;

    // A pool stays inside the quota, and what it holds can be leased at the limit.
    deployment.ok("env update sim --warm-pool 5").await;
    until_pooled(&deployment, 1).await;
    assert_eq!(granted(&["sim"]).await.len(), 1);
    assert_eq!(sim.ids().len(), 12);
}
