//! Keeping sandboxes under a key, resuming them, and each state that a resume can meet.

use std::time::{Duration, SystemTime};

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{Capability, ErrorReason as Refusal, SandboxState};

use crate::harness::backend::State;
use crate::harness::{Behavior, Deployment, Op, time, until};

/// The id of a sandbox that is kept, stopped, under this key of `sim`.
async fn kept(deployment: &Deployment, key: &str) -> String {
    let lease = deployment.acquire(&format!("sim --reuse-key {key}")).await;
    deployment.ok(&format!("lease release {} --keep --wait", lease.id)).await;
    lease.sandbox_id
}

#[tokio::test]
async fn a_kept_sandbox_comes_back_with_its_files_and_if_kept_running_its_processes() {
    let (deployment, mut local) = Deployment::with_local("").await;
    for (mode, survivors) in [("stopped", 0), ("running", 1)] {
        deployment
            .ok(&format!(
                "run --reuse-key {mode} --keep {mode} -- sh -c 'echo work > file; sleep 300 &'"
            ))
            .await;
        until("it is kept", async || deployment.sandboxes(&[ResourceState::Idle]).await.len() == 1)
            .await;
        local.worker.process.kill();
        local.worker.revive().await;
        until("the core notices", async || deployment.cli("env probe local").await.code == Some(0))
            .await;

        let lease = deployment.acquire(&format!("local --reuse-key {mode}")).await;
        assert_eq!(lease.origin(), Origin::Resumed);
        assert_eq!(deployment.ok(&format!("exec {} -- cat file", lease.id)).await, "work");
        assert_eq!(crate::exec::sleepers(&deployment, &lease.id).await, survivors);
    }
    deployment.fails("run --reuse-key other -- cat file", &["No such file"]).await;
}

#[tokio::test]
async fn a_key_belongs_to_one_environment_and_one_lease_at_a_time() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env create other --provider sim").await;
    let lines = ["lease acquire sim --reuse-key k"; 8];
    let outcomes = futures::future::join_all(lines.map(|line| deployment.cli(line))).await;
    let (won, lost): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(|it| it.code == Some(0));
    assert_eq!(won.len(), 1);
    lost.into_iter().for_each(|it| it.fails_with(&["REUSE_KEY_BUSY"]));

    deployment.ok(&format!("lease release {} --keep", won[0].stdout)).await;
    assert_eq!(deployment.acquire("other --reuse-key k").await.origin(), Origin::Created);
    assert_eq!(deployment.acquire("sim --reuse-key k").await.origin(), Origin::Resumed);
}

#[tokio::test]
async fn keeping_needs_a_key_and_stopping_a_provider_that_can() {
    let deployment = Deployment::start().await;
    let _sim =
        deployment.simulated_with("sim", |world| world.withheld = vec![Capability::Stop]).await;
    let (keyless, keyed) =
        (deployment.acquire("sim").await, deployment.acquire("sim --reuse-key k").await);
    deployment.fails(&format!("lease release {} --keep", keyless.id), &["reuse_key"]).await;
    for line in [
        &format!("lease release {} --keep", keyed.id),
        "lease acquire sim --reuse-key j --on-expiry stopped",
    ] {
        deployment
            .fails(line, &["provider sim", "capability STOP", "CAPABILITY_UNSUPPORTED"])
            .await;
    }
    assert_eq!(deployment.sandboxes(&[ResourceState::Leased]).await.len(), 2);
    deployment.ok(&format!("lease release {} --keep=running", keyed.id)).await;
}

#[tokio::test]
async fn a_sandbox_is_kept_on_expiry_and_ends_after_its_keep_duration_or_by_its_key() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let expiring = deployment
        .ok("lease acquire sim --reuse-key expiring --on-expiry stopped --ttl 200ms")
        .await;
    let expiring = deployment.lease(&expiring).await;
    assert_eq!(expiring.on_expiry(), KeepMode::Stopped);
    let id = expiring.sandbox_id;
    deployment.until_row(&id, ResourceState::Idle).await;
    assert_eq!(sim.resource(&id).unwrap().state, State::Sandbox(SandboxState::Stopped));

    deployment.ok("env update sim --keep-duration 300ms").await;
    let brief = kept(&deployment, "brief").await;
    until("the brief one is gone", async || sim.resource(&brief).is_none()).await;

    assert!(deployment.ok("sandbox list --state idle --reuse-key expiring").await.contains(&id));
    deployment.ok("sandbox destroy --env sim --reuse-key expiring --wait").await;
    assert!(sim.ids().is_empty());
    deployment.fails("sandbox destroy --env sim --reuse-key expiring", &["NOT_FOUND"]).await;
}

#[tokio::test]
async fn a_kept_sandbox_outlasts_every_change_to_its_environment_without_retire_kept() {
    let deployment = Deployment::start().await;
    let keys = ["k1", "k2"].map(|key| (key.into(), "main".into()));
    let sim = deployment.simulated_with("sim", |world| world.keys = keys.into()).await;
    deployment.set_secret("cloud", "k1").await;
    deployment.ok("env update sim --secret key=cloud").await;
    let id = kept(&deployment, "k").await;
    deployment.set_secret("cloud", "k2").await;
    deployment.ok("env update sim --max-ttl 2h --secret key=cloud --retire-kept").await;
    assert_eq!(kept(&deployment, "k").await, id);

    let in_use = deployment.acquire("sim --reuse-key j").await;
    std::fs::write(deployment.path("new.yaml"), "size: 2").unwrap();
    assert_eq!(
        deployment.json("env update sim --config new.yaml").await["outdatedKeptSandboxes"],
        "2"
    );
    deployment.ok(&format!("lease release {} --keep --wait", in_use.id)).await;
    assert_eq!(kept(&deployment, "k").await, id);

    let in_use = deployment.acquire("sim --reuse-key j").await;
    assert_eq!(in_use.origin(), Origin::Resumed);
    let retired = deployment.json("env update sim --config new.yaml --retire-kept").await;
    assert_eq!(
        (&retired["retiredKeptSandboxes"], &retired["outdatedKeptSandboxes"]),
        (&"1".into(), &"1".into())
    );
    until("the kept one is gone", async || sim.ids() == [&*in_use.sandbox_id]).await;
}

#[tokio::test]
async fn a_release_can_keep_a_sandbox_under_a_new_key_that_is_free() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let taken = kept(&deployment, "taken").await;
    let lease = deployment.acquire("sim").await;
    let keep = |key| format!("lease release {} --keep --reuse-key {key} --wait", lease.id);
    deployment.fails(&keep("taken"), &["REUSE_KEY_BUSY", "lives on"]).await;
    assert_eq!(deployment.lease(&lease.id).await.state(), LeaseState::Active);

    for _ in 0..2 {
        deployment.ok(&keep("new")).await;
    }
    assert_eq!(deployment.acquire("sim --reuse-key new").await.sandbox_id, lease.sandbox_id);
    assert_eq!(kept(&deployment, "taken").await, taken);

    let gone = deployment.acquire("sim").await;
    deployment.release(&gone).await;
    deployment
        .fails(&format!("lease release {} --keep --reuse-key late", gone.id), &["not kept"])
        .await;
}

#[tokio::test]
async fn a_resume_starts_recovers_or_replaces_as_the_sandboxs_state_calls_for() {
    use SandboxState::*;
    let (deployment, sim) = Deployment::with_sim("").await;
    let table = [
        (Some(Running), "", Origin::Resumed, ""),
        (Some(Stopped), "", Origin::Resumed, ""),
        (Some(InTransition), "", Origin::Resumed, ""),
        (Some(Recoverable), "the disk is full", Origin::Resumed, ""),
        (Some(Unrecoverable), "the disk is gone", Origin::Replaced, "the disk is gone"),
        (Some(Unrecoverable), "", Origin::Replaced, "unknown error"),
        (None, "", Origin::Replaced, "the provider no longer has it"),
    ];
    for (n, (state, reason, origin, replace_reason)) in table.into_iter().enumerate() {
        let id = kept(&deployment, &format!("k{n}")).await;
        state.map_or_else(|| sim.vanish(&id), |state| sim.set_state(&id, state, reason));
        let starts = sim.calls(Op::Start);
        let lease = deployment.acquire(&format!("sim --reuse-key k{n}")).await;
        assert_eq!((lease.origin(), &*lease.replace_reason), (origin, replace_reason), "{state:?}");
        assert_eq!(lease.recover_time.is_some(), state == Some(Recoverable));
        assert_eq!(lease.sandbox_id == id, origin == Origin::Resumed);
        assert_eq!(sim.resource(&lease.sandbox_id).unwrap().state, State::Sandbox(Running));
        if origin == Origin::Replaced {
            deployment.until_row(&id, ResourceState::Destroyed).await;
        }
        assert_eq!(sim.calls(Op::Start), starts + 1);
    }
}

#[tokio::test]
async fn a_command_starts_or_recovers_its_sandbox_first_and_an_unrecoverable_one_ends_the_lease() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim --reuse-key k --on-expiry stopped").await;
    let run = async || deployment.client.run(&lease.id, leasehold_client::command(["true"])).await;
    run().await.unwrap();
    assert_eq!(sim.calls(Op::Start), 0);
    for (state, was_recovered) in
        [(SandboxState::Stopped, false), (SandboxState::Recoverable, true)]
    {
        sim.set_state(&lease.sandbox_id, state, "");
        run().await.unwrap();
        assert_eq!(deployment.lease(&lease.id).await.recover_time.is_some(), was_recovered);
    }

    sim.set_state(&lease.sandbox_id, SandboxState::Unrecoverable, "the disk is gone");
    let error = run().await.unwrap_err();
    assert_eq!(error.reason(), Some(ErrorReason::SandboxUnrecoverable));
    assert_eq!(
        [error.metadata("sandbox_id").unwrap(), error.metadata("provider_reason").unwrap()],
        [&lease.sandbox_id, "the disk is gone"]
    );
    assert_eq!(run().await.unwrap_err().metadata("end_reason").unwrap(), "LOST");
    sim.until_empty().await;
    assert_eq!(sim.calls(Op::Start), 3, "it is never tried again");
}

#[tokio::test]
async fn an_outage_never_costs_the_kept_sandbox() {
    let (deployment, sim) = Deployment::with_sim("--acquire-attempts 3").await;
    let id = kept(&deployment, "k").await;
    for refusal in [Refusal::Transient, Refusal::Quota, Refusal::Credentials] {
        sim.always(Op::Start, Behavior::Fail(refusal));
        deployment.fails("run --env sim --reuse-key k -- true", &["scripted failure"]).await;
        assert_eq!(deployment.row(&id).await.state(), ResourceState::Idle);
    }
    sim.always(Op::Start, Behavior::Normal);
    sim.once(Op::Start, Behavior::LoseReply);
    assert_eq!(deployment.acquire("sim --reuse-key k").await.sandbox_id, id);
    assert_eq!(sim.calls(Op::Destroy), 0);
}

#[tokio::test]
async fn a_kept_sandbox_too_near_its_deadline_is_not_handed_out() {
    let deployment = Deployment::start().await;
    let sim = deployment
        .simulated_with("sim", |world| world.max_lifetime = Some(Duration::from_secs(1000)))
        .await;
    deployment.ok("env update sim --default-ttl 1m").await;
    let old = kept(&deployment, "k").await;
    // A new sandbox can give exactly this long, and so this one no longer can.
    let lease = deployment.acquire("sim --reuse-key k --min-lifetime 900s").await;
    assert!(lease.origin() == Origin::Replaced && lease.replace_reason.contains("hard deadline"));
    until("the old one is gone", async || sim.resource(&old).is_none()).await;
}

#[tokio::test]
async fn an_unanswered_stop_cannot_land_under_the_next_lease() {
    let deployment = Deployment::with("--claim-ttl 1s").await;
    let sim = deployment
        .simulated_with("sim", |world| world.settle_window = Duration::from_secs(2))
        .await;
    let first = deployment.acquire("sim --reuse-key k").await;
    let late_stop = sim.gate(Op::Stop, Behavior::LandLate);
    let released_at = SystemTime::now();
    deployment.ok(&format!("lease release {} --keep", first.id)).await;
    until("a second stop has succeeded", async || {
        sim.world().changes.iter().any(|change| change.op == Op::Stop)
    })
    .await;

    let mut second = String::new();
    until("the key is free", async || {
        second = deployment.cli("lease acquire sim --reuse-key k").await.stdout;
        !second.is_empty()
    })
    .await;
    let second = deployment.lease(&second).await;
    assert_eq!(second.sandbox_id, first.sandbox_id);
    assert!(
        time(second.expire_time) - Duration::from_secs(900) > released_at + Duration::from_secs(3),
        "it was handed out inside the window"
    );
    late_stop.open();
    until("the first stop is over", async || sim.world().in_flight == 0).await;
    assert_eq!(
        sim.resource(&first.sandbox_id).unwrap().state,
        State::Sandbox(SandboxState::Running)
    );
}

#[tokio::test]
async fn whatever_should_be_running_outlasts_the_providers_idle_timer() {
    let deployment = Deployment::start().await;
    let sim = deployment
        .simulated_with("sim", |world| {
            world.capabilities.push(Capability::KeepAlive);
            world.idle_timer = Some(Duration::from_secs(4));
        })
        .await;
    let (leased, running) =
        (deployment.acquire("sim").await, deployment.acquire("sim --reuse-key running").await);
    deployment.ok(&format!("lease release {} --keep=running", running.id)).await;
    let stopped = kept(&deployment, "stopped").await;
    deployment.ok("env update sim --warm-pool 1").await;
    until("the pool is full", async || sim.ids().len() == 4).await;

    // One that Leasehold does not know shows when the timer has run out.
    let unknown = crate::harness::backend::Resource {
        id: "unknown".into(),
        last_activity: SystemTime::now(),
        ..sim.resource(&leased.sandbox_id).unwrap()
    };
    let (ids, _) = (sim.ids(), sim.world().add(unknown));
    sim.world().calls.clear();
    let runs = |id: &str| sim.resource(id).unwrap().state == State::Sandbox(SandboxState::Running);
    until("the idle timer has run out", async || !runs("unknown")).await;
    assert!(ids.iter().all(|id| runs(id) == (*id != stopped)));
    assert!(sim.world().calls.iter().all(|call| call.op == Op::KeepAlive && call.id != stopped));

    sim.vanish(&leased.sandbox_id);
    assert_eq!(deployment.until_ended(&leased).await.end_reason(), EndReason::Lost);
}

#[tokio::test]
async fn slow_creates_hold_up_no_keep_alive() {
    let deployment = Deployment::with("--account-concurrency 2").await;
    let sim = deployment
        .simulated_with("sim", |world| world.capabilities.push(Capability::KeepAlive))
        .await;
    deployment.acquire("sim").await;
    sim.always(Op::Create, Behavior::HoldBefore(Default::default()));
    deployment.ok("env update sim --warm-pool 5").await;
    sim.until_calls(Op::Create, 3).await;
    sim.until_calls(Op::KeepAlive, sim.calls(Op::KeepAlive) + 3).await;
}

#[tokio::test]
async fn neither_an_abandoned_resume_nor_an_impossible_ttl_or_stop_costs_the_kept_sandbox() {
    let deployment = Deployment::start().await;
    let sim = deployment
        .simulated_with("sim", |world| world.max_lifetime = Some(Duration::from_secs(7200)))
        .await;
    sim.once(Op::Stop, Behavior::Fail(Refusal::Unsupported));
    let id = kept(&deployment, "k").await;
    deployment.fails("lease acquire sim --reuse-key k --ttl 2h", &["ttl is more than"]).await;

    let gate = sim.gate(Op::Start, Behavior::HoldBefore);
    let request = AcquireLeaseRequest {
        reuse_key: "k".into(),
        on_expiry: KeepMode::Running.into(),
        ttl: Duration::from_secs(1).try_into().ok(),
        ..crate::harness::request("sim")
    };
    let waits = async {
        sim.until_calls(Op::Start, 1).await;
        deployment.ok("lease list").await
    };
    tokio::select! {
        guard = deployment.client.acquire(request) => panic!("{guard:?}"),
        _ = waits => gate.open(),
    }
    until("it is kept again", async || deployment.events("sandbox_idle").await.len() == 2).await;
    assert_eq!(sim.ids(), [id]);
}

#[tokio::test]
async fn a_kept_sandbox_is_kept_again_if_its_next_lease_lapses_or_its_holder_is_released() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let id = kept(&deployment, "k").await;
    deployment.until_ended(&deployment.acquire("sim --reuse-key k --ttl 200ms").await).await;
    assert_eq!(deployment.acquire("sim --reuse-key k --holder h").await.sandbox_id, id);

    let asked = deployment.acquire("sim --reuse-key j --holder h --on-expiry running").await;
    let plain = deployment.acquire("sim --reuse-key i --holder h").await;
    deployment.ok("lease release --holder h --wait").await;
    for (id, state) in [
        (&id, ResourceState::Idle),
        (&asked.sandbox_id, ResourceState::Idle),
        (&plain.sandbox_id, ResourceState::Destroyed),
    ] {
        assert_eq!(deployment.row(id).await.state(), state);
    }
}

#[tokio::test]
async fn a_sandbox_from_the_pool_lasts_a_week_with_a_reuse_key_and_a_day_without() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    deployment.ok("env update sim --warm-pool 2").await;
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 2
    })
    .await;
    for (flags, hours) in [("--reuse-key k", 167), ("", 23)] {
        let lease = deployment.acquire(&format!("sim {flags}")).await;
        let lasts = time(lease.max_expire_time).duration_since(time(lease.create_time)).unwrap();
        assert_eq!((lease.origin(), lasts.as_secs() / 3600), (Origin::Pool, hours));
    }
}
