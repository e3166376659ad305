//! Cleanups that fail, hang or land late, and what people can do about them.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{Capability, ErrorReason as Refusal};
use rustix::process::Signal;
use tonic::Code;

use crate::harness::{Behavior, Deployment, Gate, Op, request, time, until};

/// With these, a cleanup that has failed is not tried again unless someone asks.
pub(crate) const LONG_COOLDOWN: &str = "--cooldown 5m --max-cooldown 5m";

/// A released lease whose cleanup has failed once.
pub(crate) async fn failed_cleanup(
    deployment: &Deployment,
    sim: &crate::harness::Backend,
    acquire: &str,
) -> Lease {
    let lease = deployment.acquire(acquire).await;
    sim.once(Op::Destroy, Behavior::Fail(Refusal::Transient));
    deployment
        .fails(
            &format!("lease release {} --wait", lease.id),
            &["not been destroyed", "scripted failure"],
        )
        .await;
    lease
}

#[tokio::test]
async fn no_error_or_timeout_of_a_destroy_counts_as_gone() {
    let (deployment, sim) =
        Deployment::with_sim(&format!("{LONG_COOLDOWN} --call-timeout 2s")).await;
    let never = Gate::default();
    let table = [
        (Behavior::Fail(Refusal::Credentials), "PROVIDER_CREDENTIALS"),
        (Behavior::Fail(Refusal::Quota), "PROVIDER_QUOTA"),
        (Behavior::Fail(Refusal::Transient), "PROVIDER_UNAVAILABLE"),
        (Behavior::FailUntyped(Code::Internal), "PROVIDER_UNAVAILABLE"),
        (Behavior::FailUntyped(Code::NotFound), "PROVIDER_UNAVAILABLE"),
        (Behavior::FailUntyped(Code::Unimplemented), "TEARDOWN_UNSUPPORTED"),
        (Behavior::HoldBefore(never), "PROVIDER_UNAVAILABLE"),
    ];
    for (behavior, error) in table {
        let lease = deployment.acquire("sim").await;
        sim.once(Op::Destroy, behavior);
        deployment
            .fails(&format!("lease release {} --wait", lease.id), &["not been destroyed", error])
            .await;
        let row = deployment.row(&lease.sandbox_id).await;
        assert_eq!(
            (row.state(), row.attempts, row.waiting_for()),
            (ResourceState::PendingCleanup, 1, WaitingFor::Cooldown)
        );
        assert!(time(row.next_try_time) > SystemTime::now() + Duration::from_secs(150));
        let listing = deployment.ok("cleanup list").await;
        let line = listing.lines().find(|line| line.starts_with(&row.resource_id)).unwrap();
        assert!([" 1 ", "COOLDOWN", "in ", error].iter().all(|part| line.contains(part)), "{line}");
    }
    assert_eq!(sim.ids().len(), 7);
}

#[tokio::test]
async fn a_worker_that_is_down_or_hung_costs_no_attempt_however_long() {
    let (deployment, mut sim) = Deployment::with_sim("--attempt-cap 3").await;
    let clock = deployment.simulated("clock").await;
    for is_hung in [false, true] {
        let lease = deployment.acquire("sim").await;
        if is_hung {
            sim.worker.process.signal(Signal::STOP);
            deployment.until_prints("provider list", "no worker").await;
        } else {
            // The core still believes it to be ready, so the first attempt must be given back.
            sim.worker.process.kill();
        }
        deployment.release(&lease).await;

        // Meanwhile, another cleanup sits out every cooldown up to the cap, and more.
        clock.always(Op::Destroy, Behavior::Fail(Refusal::Transient));
        let ticking = deployment.acquire("clock").await;
        deployment.release(&ticking).await;
        until("all cooldowns have passed", async || {
            deployment.row(&ticking.sandbox_id).await.attempts > 8
        })
        .await;

        let row = deployment.row(&lease.sandbox_id).await;
        assert_eq!(
            (row.attempts, &*row.last_error, row.stuck, row.waiting_for()),
            (0, "", false, WaitingFor::Worker)
        );
        let retry = deployment.cli(&format!("cleanup retry {}", row.resource_id)).await;
        assert!(retry.code == Some(1) && retry.stdout.contains("WORKER_NOT_READY"), "{retry:?}");

        sim.worker.process.signal(Signal::CONT);
        sim.worker.revive().await;
        deployment.until_row(&row.resource_id, ResourceState::Destroyed).await;
        assert_eq!(deployment.row(&row.resource_id).await.attempts, 1);
    }
}

#[tokio::test]
async fn a_worker_with_no_health_service_counts_as_ready_and_one_with_no_destroy_gets_no_environment()
 {
    let (deployment, sim) = Deployment::with_sim("").await;
    deployment.register("bare", &deployment.backend_address("sim")).await;
    deployment.ok("run --env bare -- true").await;
    sim.until_empty().await;

    sim.always(Op::Destroy, Behavior::FailUntyped(Code::Unimplemented));
    deployment
        .fails("env create other --provider bare", &["TEARDOWN_UNSUPPORTED", "would leak"])
        .await;
}

#[tokio::test]
async fn a_create_that_lands_after_its_destroy_is_destroyed() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let lease = deployment.acquire("sim --no-wait").await;
    sim.until_calls(Op::Create, 1).await;
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert_eq!(deployment.row(&lease.sandbox_id).await.state(), ResourceState::Unconfirmed);
    until("it says why", async || {
        deployment.row(&lease.sandbox_id).await.waiting_for() == WaitingFor::SettleWindow
    })
    .await;

    gate.open();
    sim.until_empty().await;
    assert_eq!(
        sim.world().changes.iter().map(|change| change.op).collect::<Vec<_>>(),
        [Op::Create, Op::Destroy]
    );
}

#[tokio::test]
async fn a_first_create_that_lands_after_the_second_was_released_is_destroyed() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let first = sim.gate(Op::Create, Behavior::LandLate);
    let lease = deployment.acquire("sim").await;
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert_eq!(
        (sim.ids().len(), deployment.row(&lease.sandbox_id).await.state()),
        (0, ResourceState::Unconfirmed)
    );

    first.open();
    sim.until_empty().await;
    assert_eq!(sim.world().changes.len(), 4);
}

#[tokio::test]
async fn an_unconfirmed_row_ends_only_after_the_settle_window_and_holds_up_nothing() {
    let deployment = Deployment::with("--claim-ttl 1s").await;
    let sim = deployment
        .simulated_with("sim", |world| world.settle_window = Duration::from_secs(1))
        .await;
    let watched = deployment.simulated("watched").await;
    deployment.ok("env update watched --max-sandboxes 1").await;
    for (name, backend) in [("sim", &sim), ("watched", &watched)] {
        backend.once(Op::Create, Behavior::Fail(Refusal::Transient));
        let lease = deployment.acquire(name).await;
        deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    }
    deployment.ok("run --env watched -- true").await;
    deployment.ok("env delete watched --destroy-sandboxes").await;

    until("the short window closes", async || deployment.sandboxes(&[]).await.len() == 1).await;
    assert_eq!(deployment.sandboxes(&[ResourceState::Unconfirmed]).await[0].provider, "watched");
    let ended = deployment
        .sandboxes(&[ResourceState::Destroyed])
        .await
        .into_iter()
        .find(|it| it.provider == "sim")
        .unwrap();
    assert!(time(ended.state_time) >= time(ended.create_time) + Duration::from_secs(2));
}

#[tokio::test]
async fn past_the_attempt_cap_a_cleanup_is_stuck_and_visible_and_still_tried() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim").await;
    sim.always(Op::Destroy, Behavior::Fail(Refusal::Credentials));
    deployment.release(&lease).await;
    until("it is past the cap", async || deployment.row(&lease.sandbox_id).await.attempts > 12)
        .await;

    assert!(deployment.ok("cleanup list --stuck").await.contains(&lease.sandbox_id));
    assert_eq!(deployment.json("status").await["providers"][0]["stuck"], "1");
    assert!(deployment.ok("status").await.contains("PROVIDER_CREDENTIALS"));
    assert_eq!(deployment.events("cleanup_stuck").await.len(), 1);

    sim.always(Op::Destroy, Behavior::Normal);
    deployment.until_row(&lease.sandbox_id, ResourceState::Destroyed).await;
    let history = deployment.json(&format!("cleanup get {}", lease.sandbox_id)).await;
    let (last, earlier) = history["attempts"].as_array().unwrap().split_first().unwrap();
    assert!(
        last["error"].is_null()
            && earlier.iter().all(|it| it["error"].to_string().contains("scripted failure"))
    );
    assert_eq!(earlier.len() + 1, sim.calls(Op::Destroy));
    assert!(deployment.ok("status").await.contains("Nothing is leaking"));
}

#[tokio::test]
async fn a_cleanup_that_is_pending_too_long_is_stuck_without_any_attempt() {
    let (deployment, mut sim) = Deployment::with_sim("--stuck-after 200ms").await;
    let lease = deployment.acquire("sim").await;
    sim.worker.process.kill();
    deployment.release(&lease).await;
    until("it is stuck", async || deployment.row(&lease.sandbox_id).await.stuck).await;
    assert_eq!(deployment.events("cleanup_stuck").await.len(), 1);
}

#[tokio::test]
async fn a_destroy_that_never_finishes_is_polled_under_one_attempt_and_keeps_its_quota() {
    let (deployment, sim) =
        Deployment::with_sim(&format!("{LONG_COOLDOWN} --attempt-timeout 3s")).await;
    deployment.ok("env update sim --max-sandboxes 1").await;
    let lease = deployment.acquire("sim").await;
    sim.always(Op::Destroy, Behavior::Stall);
    deployment.release(&lease).await;

    until("the attempt fails", async || {
        !deployment.row(&lease.sandbox_id).await.last_error.is_empty()
    })
    .await;
    let row = deployment.row(&lease.sandbox_id).await;
    assert!(row.last_error.starts_with("PROVIDER_TIMEOUT") && sim.calls(Op::Destroy) > 1);
    assert_eq!((row.state(), row.attempts), (ResourceState::PendingCleanup, 1));
    deployment.fails("lease acquire sim", &["QUOTA_EXCEEDED", "1 of its 1"]).await;
    assert!(
        deployment
            .cli(&format!("cleanup retry {}", row.resource_id))
            .await
            .stdout
            .contains("IN_PROGRESS")
    );
}

#[tokio::test]
async fn hung_and_stuck_cleanups_delay_no_other_provider_or_account_and_no_create() {
    let deployment = Deployment::with("--attempt-cap 2 --call-timeout 1h").await;
    let hung = deployment
        .simulated_with("hung", |world| world.keys = [("k2".into(), "second".into())].into())
        .await;
    let healthy = deployment.simulated("healthy").await;
    deployment.set_secret("second", "k2").await;
    deployment.ok("env create second --provider hung --secret key=second").await;
    let fill = async |environment: &str, count| {
        let acquire = async |_| {
            deployment
                .client
                .leases()
                .acquire_lease(AcquireLeaseRequest {
                    holder: environment.into(),
                    ..request(environment)
                })
                .await
        };
        for _ in 0..count / 20 {
            join_all((0..20).map(acquire))
                .await
                .into_iter()
                .for_each(|answer| drop(answer.unwrap()));
        }
    };
    tokio::join!(fill("hung", 1000), fill("healthy", 20));

    let stuck = healthy.ids();
    healthy.world().chaos = Some(Box::new(move |call| match call.op {
        Op::Destroy if stuck.contains(&call.id) => Behavior::Fail(Refusal::Credentials),
        _ => Behavior::Normal,
    }));
    hung.world().calls.clear();
    hung.world().chaos = Some(Box::new(|call| match call.op {
        Op::Destroy if call.secrets.is_empty() => Behavior::HoldBefore(Gate::default()),
        _ => Behavior::Normal,
    }));
    deployment.ok("lease release --holder hung").await;
    deployment.ok("lease release --holder healthy").await;
    hung.until_calls(Op::Destroy, 64).await;
    until("20 rows are stuck", async || deployment.events("cleanup_stuck").await.len() == 20).await;

    // The hung calls never end, so whatever finishes here did not wait for them.
    for environment in ["healthy", "second"] {
        let lease = deployment.acquire(environment).await;
        deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    }
    hung.once(Op::Create, Behavior::Fail(Refusal::Transient));
    deployment.acquire("hung").await;
    assert_eq!(hung.calls(Op::Destroy), 64 + 1, "an account has 64 calls at once");
}

#[tokio::test]
async fn cleanups_that_were_claimed_ahead_are_given_back_when_the_backend_hangs() {
    let (deployment, sim) = Deployment::with_sim("--account-concurrency 2 --call-timeout 1h").await;
    let leases = join_all((0..9).map(|_| deployment.acquire("sim --holder all"))).await;
    // A quick destroy makes the lane claim ahead.
    deployment.ok(&format!("lease release {} --wait", leases[0].id)).await;
    let gate = sim.gate(Op::Destroy, Behavior::HoldBefore);
    sim.always(Op::Destroy, Behavior::HoldBefore(gate.clone()));
    deployment.ok("lease release --holder all").await;
    sim.until_calls(Op::Destroy, 3).await;
    let rows = async || join_all(leases[1..].iter().map(|it| deployment.row(&it.sandbox_id))).await;
    until("only the rows with a call are claimed", async || {
        rows()
            .await
            .iter()
            .filter(|it| (it.waiting_for(), it.attempts) == (WaitingFor::Turn, 0))
            .count()
            == 6
    })
    .await;
    gate.open();
    until("all are gone", async || deployment.sandboxes(&[]).await.is_empty()).await;
    assert!(rows().await.iter().all(|it| it.attempts == 1));
}

#[tokio::test]
async fn an_explicit_retry_makes_one_counted_attempt_at_each_row_in_its_scope_and_no_other() {
    let deployment = Deployment::with(LONG_COOLDOWN).await;
    let (a, b) = (deployment.simulated("a").await, deployment.simulated("b").await);
    deployment.ok("env create a2 --provider a").await;
    let mut leases = Vec::new();
    for (backend, acquire) in [(&a, "a --holder x"), (&a, "a"), (&a, "a2 --holder x"), (&b, "b")] {
        leases.push(failed_cleanup(&deployment, backend, acquire).await);
    }
    for backend in [&a, &b] {
        backend.always(Op::Destroy, Behavior::Fail(Refusal::Transient));
    }

    let mut expected = [1; 4];
    let scopes = [
        (leases[1].sandbox_id.clone(), vec![1]),
        (format!("--lease {}", leases[3].id), vec![3]),
        ("--holder x".into(), vec![0, 2]),
        ("--env a".into(), vec![0, 1]),
        ("--provider a".into(), vec![0, 1, 2]),
    ];
    for (scope, covered) in scopes {
        let retry = deployment.cli(&format!("cleanup retry {scope} --reason 'key mended'")).await;
        assert_eq!(
            (retry.code, retry.stdout.matches("FAILED").count()),
            (Some(1), covered.len()),
            "{scope}"
        );
        covered.iter().for_each(|&n| expected[n] += 1);
        let attempts = join_all(
            leases.iter().map(async |lease| deployment.row(&lease.sandbox_id).await.attempts),
        )
        .await;
        assert_eq!(attempts, expected, "{scope}");
    }
    let events = deployment.events("cleanup_retried").await;
    assert!(
        events.len() == 9
            && events.iter().all(|it| it.reason == "key mended" && it.actor.starts_with("key:"))
    );

    a.always(Op::Destroy, Behavior::Normal);
    assert_eq!(deployment.ok("cleanup retry --provider a").await.matches("GONE").count(), 3);
    assert_eq!((a.ids().len(), b.ids().len()), (0, 1));
}

#[tokio::test]
async fn an_explicit_retry_never_takes_over_a_live_claim() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim").await;
    let gate = sim.gate(Op::Destroy, Behavior::HoldBefore);
    deployment.release(&lease).await;
    sim.until_calls(Op::Destroy, 1).await;

    assert!(deployment.cli("cleanup retry --env sim").await.stdout.contains("IN_FLIGHT"));
    assert_eq!(deployment.row(&lease.sandbox_id).await.waiting_for(), WaitingFor::Attempt);
    gate.open();
    deployment.until_row(&lease.sandbox_id, ResourceState::Destroyed).await;
    assert_eq!((sim.calls(Op::Destroy), deployment.events("cleanup_retried").await.len()), (1, 0));
}

#[tokio::test]
async fn an_abandoned_cleanup_has_its_reason_on_record_and_returns_only_by_name() {
    let (deployment, sim) = Deployment::with_sim(LONG_COOLDOWN).await;
    let live = deployment.acquire("sim").await;
    deployment
        .fails(
            &format!("cleanup abandon {} --reason x", live.sandbox_id),
            &["is LEASED", "WRONG_STATE"],
        )
        .await;
    let id = failed_cleanup(&deployment, &sim, "sim").await.sandbox_id;
    deployment.fails(&format!("cleanup abandon {id} --reason ' '"), &["reason is required"]).await;

    deployment.ok(&format!("cleanup abandon {id} --reason 'the account was closed'")).await;
    assert_eq!(deployment.events("sandbox_abandoned").await[0].reason, "the account was closed");
    deployment.ok("cleanup retry --provider sim").await;
    deployment.ok("sandbox reconcile").await;
    assert_eq!(deployment.row(&id).await.state(), ResourceState::Abandoned);

    assert!(deployment.ok(&format!("cleanup retry {id}")).await.contains("GONE"));
    assert_eq!(sim.ids(), [live.sandbox_id]);
}

#[tokio::test]
async fn a_retry_at_a_provider_that_was_removed_runs_and_fails() {
    let deployment = Deployment::with(&format!("{LONG_COOLDOWN} --lifetime 2s")).await;
    let sim = deployment.simulated_with("sim", |world| world.disable(Capability::List)).await;
    let id = failed_cleanup(&deployment, &sim, "sim").await.sandbox_id;
    deployment.fails("provider remove sim", &["the environment sim", "IN_USE"]).await;
    deployment.ok(&format!("cleanup abandon {id} --reason gone")).await;
    deployment.ok("env delete sim").await;
    deployment.fails("provider remove sim", &["the inventory", "IN_USE"]).await;
    until("the account has left the round", async || {
        deployment.cli("sandbox reconcile").await;
        deployment.cli("provider remove sim").await.code == Some(0)
    })
    .await;

    assert!(
        deployment
            .cli(&format!("cleanup retry {id}"))
            .await
            .stdout
            .contains("no worker registered")
    );
    assert_eq!(deployment.row(&id).await.attempts, 2);
}
