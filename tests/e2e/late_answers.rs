//! Workers whose answers come too late, or are about something else.

use std::time::Duration;

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{Capability, SandboxState};

use crate::harness::{Behavior, Deployment, Op};

#[tokio::test]
async fn what_is_made_after_its_settle_window_is_destroyed_though_nothing_can_list_it() {
    let deployment = Deployment::with("--claim-ttl 2s").await;
    let sim = deployment
        .simulated_with("sim", |world| {
            world.disable(Capability::List);
            (world.settle_window, world.breaks_its_window) = (Duration::from_millis(100), true);
        })
        .await;
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let lease = deployment.acquire("sim --no-wait").await;
    sim.until_calls(Op::Create, 1).await;
    deployment.release(&lease).await;
    deployment.until_row(&lease.sandbox_id, ResourceState::Destroyed).await;

    gate.open();
    sim.until_empty().await;
    assert_eq!(
        Vec::from_iter(sim.world().changes.iter().map(|change| change.op)),
        [Op::Create, Op::Destroy]
    );
}

#[tokio::test]
async fn an_answer_about_another_id_ends_no_lease() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim").await;
    sim.always(Op::List, Behavior::Stall);
    sim.world().misreport = |it| {
        (it.id, it.state) = (uuid::Uuid::new_v4().to_string(), SandboxState::Unrecoverable.into());
    };
    assert!(deployment.cli("sandbox reconcile").await.stdout.contains("another id"));
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Active);
}

#[tokio::test]
async fn a_create_that_answers_with_a_dead_sandbox_or_another_fails_the_acquire() {
    let deployment = Deployment::start().await;
    let sim = deployment
        .simulated_with("sim", |world| {
            world.disable(Capability::IdempotentCreate);
        })
        .await;
    sim.world().misreport = |it| it.state = SandboxState::Unrecoverable.into();
    deployment.fails("lease acquire sim", &["does not run"]).await;
    sim.world().misreport = |it| it.id = uuid::Uuid::new_v4().to_string();
    deployment.fails("lease acquire sim", &["not the one"]).await;
    sim.until_empty().await;
}
