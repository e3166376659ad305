//! The inventory, orphans, lost sandboxes, and a restore from a backup.

use std::process::Command;

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{ErrorReason as Refusal, SandboxState, TemplateState};

use crate::harness::backend::{Resource, State};
use crate::harness::{Behavior, Deployment, Op, Outcome, until};

async fn reconcile(deployment: &Deployment) -> InventoryReport {
    let reports = deployment
        .client
        .sandboxes()
        .run_inventory(RunInventoryRequest::default())
        .await
        .unwrap()
        .into_inner()
        .reports;
    assert_eq!((reports.len(), &*reports[0].error), (1, ""));
    reports[0].clone()
}

fn stranger(like: &Resource) -> Resource {
    Resource { id: uuid::Uuid::new_v4().to_string(), ..like.clone() }
}

#[tokio::test]
async fn a_listing_alone_changes_nothing() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let deleted = deployment.acquire("sim").await;
    reconcile(&deployment).await;
    deployment.ok(&format!("lease release {} --wait", deleted.id)).await;
    let live = deployment.acquire("sim").await;

    // The stale listing has the deleted sandbox, and lacks the live one.
    sim.once(Op::List, Behavior::Stall);
    let report = reconcile(&deployment).await;
    assert_eq!((report.listed, report.reopened, report.lost, sim.calls(Op::Get)), (1, 0, 0, 2));
    assert_eq!(deployment.row(&deleted.sandbox_id).await.state(), ResourceState::Destroyed);

    // Nor is a failure to confirm any evidence.
    sim.vanish(&live.sandbox_id);
    sim.once(Op::Get, Behavior::Fail(Refusal::Transient));
    let incomplete = deployment.cli("sandbox reconcile").await;
    assert!(
        incomplete.code == Some(1) && deployment.ok("status").await.contains("the inventory fails")
    );
    assert_eq!(deployment.lease(&live.id).await.state(), LeaseState::Active);
}

#[tokio::test]
async fn a_sandbox_that_is_seen_again_goes_to_cleanup_again() {
    let (deployment, sim) = Deployment::with_sim("--inventory-interval 100ms").await;
    let lease = deployment.acquire("sim").await;
    let resource = sim.resource(&lease.sandbox_id).unwrap();
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    sim.world().add(resource);
    sim.until_empty().await;
    until("its row ends again", async || deployment.events("sandbox_destroyed").await.len() == 2)
        .await;
}

#[tokio::test]
async fn of_three_pages_only_the_orphans_go_and_only_on_an_operators_word() {
    let deployment = Deployment::start().await;
    let sim = deployment.simulated_with("sim", |world| world.page_size = 2).await;
    let (mut orphans, mut innocent) = (Vec::new(), Vec::new());
    for _page in 0..3 {
        let leased = sim.resource(&deployment.acquire("sim").await.sandbox_id).unwrap();
        let foreign =
            Resource { deployment: uuid::Uuid::new_v4().to_string(), ..stranger(&leased) };
        let orphan = stranger(&leased);
        innocent.extend([leased.id, foreign.id.clone()]);
        orphans.push(orphan.id.clone());
        sim.world().add(foreign);
        sim.world().add(orphan);
    }
    let template = Resource {
        state: State::Template(TemplateState::Ready),
        ..stranger(&sim.resource(&innocent[0]).unwrap())
    };
    orphans.push(template.id.clone());
    sim.world().add(template);

    for _ in 0..2 {
        let report = reconcile(&deployment).await;
        assert_eq!((report.listed, report.orphans, report.lost), (7, 4, 0));
    }
    assert_eq!((sim.calls(Op::Destroy), deployment.events("orphan_found").await.len()), (0, 4));

    let admin = deployment.client_of("default", "admin").await;
    let request = DestroySandboxRequest { sandbox_id: orphans[0].clone(), ..Default::default() };
    assert_eq!(
        crate::harness::reason(admin.sandboxes().destroy_sandbox(request).await),
        ErrorReason::NotFound
    );

    sim.vanish(&orphans.remove(0));
    reconcile(&deployment).await;
    let listing = deployment.ok("sandbox orphans").await;
    assert!(
        listing.lines().count() == 4 && orphans.iter().all(|id| listing.contains(id)),
        "{listing}"
    );
    for id in &orphans {
        deployment.ok(&format!("sandbox destroy {id} --wait")).await;
    }
    assert_eq!(sim.ids(), innocent);
}

#[tokio::test]
async fn with_a_grace_period_orphans_go_by_themselves() {
    let (deployment, sim) =
        Deployment::with_sim("--inventory-interval 100ms --orphan-grace 300ms").await;
    let leased = sim.resource(&deployment.acquire("sim").await.sandbox_id).unwrap();
    sim.world().add(stranger(&leased));
    until("the orphan is gone", async || sim.ids() == [&*leased.id]).await;
}

#[tokio::test]
async fn a_sandbox_that_vanished_or_died_ends_its_lease_as_lost() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let mut leases = Vec::new();
    for _ in 0..3 {
        leases.push(deployment.acquire("sim").await);
    }
    let kept = deployment.acquire("sim --reuse-key k").await;
    deployment.ok(&format!("lease release {} --keep --wait", kept.id)).await;
    sim.vanish(&leases[0].sandbox_id);
    sim.set_state(&leases[1].sandbox_id, SandboxState::Unrecoverable, "the disk is gone");
    sim.set_state(&leases[2].sandbox_id, SandboxState::Recoverable, "the disk is full");
    sim.vanish(&kept.sandbox_id);

    assert_eq!(reconcile(&deployment).await.lost, 3);
    for (lease, detail) in leases.iter().zip(["the provider no longer has it", "the disk is gone"])
    {
        let ended = deployment.lease(&lease.id).await;
        assert_eq!((ended.end_reason(), &*ended.end_detail), (EndReason::Lost, detail));
    }
    until("only the recoverable one is left", async || deployment.sandboxes(&[]).await.len() == 1)
        .await;
    assert_eq!(sim.ids(), [&*leases[2].sandbox_id]);
}

#[tokio::test]
async fn a_create_that_lands_during_an_inventory_keeps_its_lease() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let create = sim.gate(Op::Create, Behavior::HoldBefore);
    let lease = deployment.acquire("sim --no-wait").await;
    let listing = sim.gate(Op::List, Behavior::HoldAfter);
    let (report, ()) = tokio::join!(reconcile(&deployment), async {
        sim.until_calls(Op::List, 1).await;
        until("the empty listing is made", async || sim.world().in_flight == 1).await;
        create.open();
        deployment.ok(&format!("lease wait {}", lease.id)).await;
        listing.open();
    });
    assert_eq!((report.listed, report.lost), (0, 0));
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Active);
}

#[tokio::test]
async fn evidence_about_a_row_that_has_changed_since_is_not_acted_on() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let first = deployment.acquire("sim --reuse-key k").await;
    let resource = sim.resource(&first.sandbox_id).unwrap();
    let resources = std::mem::take(&mut sim.world().resources);
    let not_found = sim.gate(Op::Get, Behavior::HoldAfter);
    let (report, second) = tokio::join!(reconcile(&deployment), async {
        until("\"not found\" is on its way", async || {
            sim.calls(Op::Get) == 1 && sim.world().in_flight == 0
        })
        .await;
        sim.world().resources = resources;
        deployment.ok(&format!("lease release {} --keep=running", first.id)).await;
        let second = deployment.acquire("sim --reuse-key k").await;
        not_found.open();
        second
    });
    assert_eq!((report.lost, &second.sandbox_id), (0, &resource.id));
    assert_eq!(deployment.lease(&second.id).await.state(), LeaseState::Active);
}

/// Dumps the database, and returns what puts that dump back.
pub(crate) async fn back_up(deployment: &Deployment) -> impl AsyncFnOnce(&mut Deployment) + use<> {
    let tool = |name: &str| Command::new(deployment.postgres.bin_dir().join(name));
    let (mut dump, mut restore) = (tool("pg_dump"), tool("pg_restore"));
    dump.args(["--format=custom", deployment.postgres.url()]);
    restore.args(["--clean", "--single-transaction", "--dbname", deployment.postgres.url()]);
    let backup = Outcome::of(dump, b"").await;
    assert_eq!(backup.code, Some(0), "{}", backup.stderr);
    async move |deployment: &mut Deployment| {
        deployment.cores[0].kill();
        Outcome::of(restore, &backup.bytes).await.ok();
        deployment.revive_core(0).await;
    }
}

#[tokio::test]
async fn after_a_restore_one_command_cleans_up_the_pools_and_finds_what_the_ledger_forgot() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env create pooled --provider sim --warm-pool 1").await;
    let (survivor, released) = (deployment.acquire("sim").await, deployment.acquire("sim").await);
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 1
    })
    .await;
    let restore = back_up(&deployment).await;

    deployment.ok(&format!("lease release {} --wait", released.id)).await;
    let (used, forgotten) = (deployment.acquire("pooled").await, deployment.acquire("sim").await);
    restore(&mut deployment).await;
    assert_eq!(deployment.row(&used.sandbox_id).await.state(), ResourceState::Idle);

    assert_eq!(
        deployment.json("sandbox reconcile --after-restore").await["retiredPoolSandboxes"],
        "1"
    );
    assert_ne!(deployment.acquire("pooled").await.sandbox_id, used.sandbox_id);
    assert_eq!(deployment.lease(&released.id).await.end_reason(), EndReason::Lost);
    assert_eq!(deployment.lease(&survivor.id).await.state(), LeaseState::Active);
    assert!(deployment.ok("sandbox orphans").await.contains(&forgotten.sandbox_id));
    deployment.until_row(&used.sandbox_id, ResourceState::Destroyed).await;
}

#[tokio::test]
async fn a_closed_account_can_be_given_up_so_that_its_provider_can_be_removed() {
    let (deployment, sim) = Deployment::with_sim(crate::cleanup::LONG_COOLDOWN).await;
    sim.once(Op::Create, Behavior::Fail(Refusal::Transient));
    let unconfirmed = deployment.acquire("sim").await;
    deployment.ok("env delete sim --revoke-leases").await;
    sim.always(Op::List, Behavior::Fail(Refusal::Credentials));

    let give_up = "sandbox abandon-account sim main --reason closed";
    deployment.fails(give_up, &["IN_USE"]).await;
    deployment.ok(&format!("cleanup abandon {} --reason closed", unconfirmed.sandbox_id)).await;
    deployment.fails("provider remove sim", &["abandon-account"]).await;
    deployment.ok(give_up).await;
    assert_eq!(deployment.events("account_abandoned").await[0].reason, "main: closed");

    // Only a restore brings it back.
    assert_eq!(deployment.ok("sandbox reconcile --json").await, "{}");
    assert!(
        deployment
            .cli("sandbox reconcile --after-restore")
            .await
            .stdout
            .contains("PROVIDER_CREDENTIALS")
    );
    deployment.ok(give_up).await;
    deployment.ok("provider remove sim").await;
}
