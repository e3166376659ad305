//! Acquiring, renewing, releasing and expiring.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use leasehold_client::Client;
use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{Capability, ErrorReason as Refusal};
use leasehold_transport::Address;
use rustix::process::Signal;
use sqlx::Executor;

use crate::harness::{
    Behavior, Deployment, Gate, Link, Op, WAIT_TIMEOUT, reason, request, time, until,
};

#[tokio::test]
async fn the_row_is_committed_before_the_provider_hears_of_it() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let lease = deployment.acquire("sim --no-wait --holder me --label team=a").await;
    sim.until_calls(Op::Create, 1).await;
    assert_eq!(lease.state(), LeaseState::Acquiring);
    let heard_of = sim.world().calls[0].id.clone();
    assert_eq!(deployment.row(&heard_of).await.state(), ResourceState::Creating);
    deployment
        .fails(&format!("exec {} -- true", lease.id), &["LEASE_NOT_ACTIVE", "WaitLease"])
        .await;

    gate.open();
    deployment.ok(&format!("lease wait {}", lease.id)).await;
    let lease = deployment.lease(&lease.id).await;
    assert_eq!(
        (lease.origin(), &*lease.work_dir, &*lease.shell),
        (Origin::Created, "/work", "/bin/sh")
    );
    assert_eq!(sim.ids(), [&*lease.sandbox_id]);

    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert!(sim.ids().is_empty());
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert_eq!((sim.calls(Op::Destroy), deployment.events("lease_ended").await.len()), (1, 1));
}

#[tokio::test]
async fn five_lost_replies_to_a_create_make_one_sandbox() {
    let (deployment, sim) = Deployment::with_sim("").await;
    (0..5).for_each(|_| sim.once(Op::Create, Behavior::LoseReply));
    let lease = deployment.acquire("sim").await;
    assert_eq!((sim.calls(Op::Create), sim.ids()), (6, vec![lease.sandbox_id.clone()]));
    deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    assert!(sim.ids().is_empty());
}

#[tokio::test]
async fn a_create_is_never_repeated_to_a_provider_that_is_not_idempotent() {
    let deployment = Deployment::start().await;
    let sim =
        deployment.simulated_with("sim", |world| world.disable(Capability::IdempotentCreate)).await;
    sim.once(Op::Create, Behavior::LoseReply);
    deployment.fails("lease acquire sim", &["PROVIDER_UNAVAILABLE"]).await;
    sim.until_empty().await;
    assert_eq!(sim.calls(Op::Create), 1);
}

#[tokio::test]
async fn a_failed_acquire_gives_the_providers_reason_and_goes_to_cleanup() {
    let (deployment, sim) = Deployment::with_sim("--acquire-attempts 3").await;
    let table = [
        (Refusal::Quota, ErrorReason::ProviderQuota, 1),
        (Refusal::BadConfig, ErrorReason::InvalidConfig, 1),
        (Refusal::Transient, ErrorReason::ProviderUnavailable, 3),
    ];
    for (refusal, expected, creates) in table {
        sim.always(Op::Create, Behavior::Fail(refusal));
        sim.world().calls.clear();
        let gate = sim.gate(Op::Destroy, Behavior::HoldBefore);
        let error = leasehold_client::Error::from(
            deployment.client.leases().acquire_lease(request("sim")).await.unwrap_err(),
        );
        assert_eq!((error.reason(), sim.calls(Op::Create)), (Some(expected), creates));
        let lease = deployment.lease(&error.metadata("lease_id").unwrap()).await;
        assert_eq!(lease.end_reason(), EndReason::Failed);
        assert_eq!(deployment.row(&lease.sandbox_id).await.state(), ResourceState::PendingCleanup);
        gate.open();
        // Only a create that may yet land needs watching.
        let rest = if creates == 1 { ResourceState::Destroyed } else { ResourceState::Unconfirmed };
        deployment.until_row(&lease.sandbox_id, rest).await;
    }
}

#[tokio::test]
async fn an_acquire_that_takes_too_long_fails() {
    let (deployment, sim) =
        Deployment::with_sim("--acquire-timeout 500ms --acquire-attempts 1000").await;
    sim.always(Op::Create, Behavior::Fail(Refusal::Transient));
    deployment.fails("lease acquire sim", &["not ready in time", "PROVIDER_TIMEOUT"]).await;
}

#[tokio::test]
async fn an_acquire_that_is_cut_ends_as_its_create_did_meanwhile() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let (near, far) = (deployment.path("link"), deployment.path("core-0"));
    let link = Link::new(&near, far.clone(), Duration::MAX);
    let client = Client::new(Address::Unix(near), &deployment.token).unwrap();
    let client = client.with_patience(WAIT_TIMEOUT);
    let mut outcomes = Vec::new();
    for (creates, behavior) in [(1, Behavior::Normal), (2, Behavior::Fail(Refusal::Quota))] {
        let gate = Gate::default();
        sim.once(Op::Create, Behavior::After(gate.clone(), behavior.into()));
        let cut = async {
            sim.until_calls(Op::Create, creates).await;
            link.redirect(deployment.path("nowhere"));
            link.cut();
            gate.open();
            until("the create has ended", async || {
                !deployment.ok("lease list").await.contains("ACQUIRING")
            })
            .await;
            link.redirect(far.clone());
        };
        outcomes.push(tokio::join!(client.acquire(request("sim")), cut).0);
    }
    assert_eq!(outcomes[0].as_ref().unwrap().state(), LeaseState::Active);
    assert_eq!(outcomes[1].as_ref().unwrap_err().reason(), Some(ErrorReason::ProviderQuota));
    assert_eq!(sim.calls(Op::Create), 2);
}

#[tokio::test]
async fn a_request_id_gives_one_lease_on_any_replica_even_while_the_first_is_in_flight() {
    let (mut deployment, sim) = Deployment::with_sim("").await;
    // So that a twin which is taken for a new request is refused.
    deployment.ok("env update sim --max-sandboxes 1").await;
    let clients = [deployment.client.clone(), deployment.add_core().await];
    let first =
        AcquireLeaseRequest { request_id: "r1".into(), reuse_key: "k".into(), ..request("sim") };

    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let twins = join_all((0..16).map(|n| {
        let (mut leases, request) =
            (clients[n % 2].leases(), AcquireLeaseRequest { no_wait: n > 0, ..first.clone() });
        let gate = &gate;
        async move {
            let lease = leases.acquire_lease(request).await.unwrap().into_inner().lease.unwrap();
            gate.open();
            lease.id
        }
    }));
    let ids = twins.await;
    assert!(ids.iter().all(|id| *id == ids[0]) && sim.ids().len() == 1, "{ids:?}");

    let other = AcquireLeaseRequest { holder: "other".into(), ..first.clone() };
    let refusal = clients[0].leases().acquire_lease(other).await.unwrap_err();
    assert_eq!(
        (refusal.code(), reason(Err::<(), _>(refusal))),
        (tonic::Code::AlreadyExists, ErrorReason::RequestIdReused)
    );

    deployment.ok(&format!("lease release {}", ids[0])).await;
    let ended =
        leasehold_client::Error::from(clients[1].leases().acquire_lease(first).await.unwrap_err());
    assert_eq!(ended.status().code(), tonic::Code::FailedPrecondition);
    assert_eq!(
        [ended.metadata("lease_id").unwrap(), ended.metadata("end_reason").unwrap()],
        [&ids[0], "RELEASED"]
    );
}

#[tokio::test]
async fn a_repeat_is_answered_while_the_worker_is_frozen() {
    let (deployment, mut sim) = Deployment::with_sim("").await;
    let first = deployment.acquire("sim --request-id r1").await;
    sim.worker.process.signal(Signal::STOP);
    deployment.until_prints("provider list", "no worker").await;
    assert_eq!(deployment.acquire("sim --request-id r1").await.id, first.id);
}

#[tokio::test]
async fn an_acquire_goes_by_what_another_replica_has_just_changed() {
    let (mut deployment, _sim) = Deployment::with_sim("").await;
    let other = deployment.add_core().await;
    let acquire = async |seconds| {
        let ttl = Some(prost_types::Duration { seconds, nanos: 0 });
        other.leases().acquire_lease(AcquireLeaseRequest { ttl, ..request("sim") }).await
    };
    acquire(7200).await.unwrap();
    deployment.ok("env update sim --max-ttl 1h").await;
    assert_eq!(reason(acquire(7200).await), ErrorReason::InvalidArgument);
    acquire(60).await.unwrap();
    deployment.ok("env update sim --max-ttl 2h").await;
    acquire(7200).await.unwrap();

    acquire(60).await.unwrap();
    deployment.ok("tenant quota default 4").await;
    assert_eq!(reason(acquire(60).await), ErrorReason::QuotaExceeded);

    deployment.ok("env delete sim --revoke-leases --destroy-sandboxes").await;
    assert_eq!(reason(acquire(60).await), ErrorReason::NotFound);
    deployment.ok("env create sim --provider sim").await;
    acquire(60).await.unwrap();
}

#[tokio::test]
async fn a_refusal_before_the_commit_needs_no_cleanup_and_leaves_the_request_id_unused() {
    let (deployment, mut sim) = Deployment::with_sim("").await;
    sim.worker.process.kill();
    deployment.until_prints("provider list", "no worker").await;
    deployment.fails("lease acquire sim --request-id r1", &["WORKER_NOT_READY", "start one"]).await;
    assert_eq!(deployment.sandboxes(&[]).await, []);

    sim.worker.revive().await;
    until("the core notices", async || deployment.cli("env probe sim").await.code == Some(0)).await;
    deployment.acquire("sim --request-id r1 --holder other-content").await;
}

#[tokio::test]
async fn a_caller_who_goes_away_does_not_cancel_the_lease() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let mut leases = deployment.client.leases();
    tokio::select! {
        answer = leases.acquire_lease(request("sim")) => panic!("{answer:?}"),
        () = sim.until_calls(Op::Create, 1) => gate.open(),
    }
    deployment.until_prints("lease list", "ACTIVE").await;
}

#[tokio::test]
async fn a_renewal_at_the_deadline_holds_or_is_refused_whole_and_a_restart_changes_neither() {
    let (mut deployment, sim) = Deployment::with_sim("--outage-threshold 1h").await;
    let (renewed, expired) = (deployment.acquire("sim").await, deployment.acquire("sim").await);
    let mut database = deployment.database().await;
    let fall_due = |lease: &Lease| {
        sqlx::query("UPDATE leases SET expires_at = now() WHERE id::text = $1")
            .bind(lease.id.clone())
    };

    // The renewal first: it queues for the row, and has it the moment that the lease is due.
    database.execute("BEGIN").await.unwrap();
    fall_due(&renewed).execute(&mut database).await.unwrap();
    let line = format!("lease renew {} --ttl 1h", renewed.id);
    let (renewal, ()) = tokio::join!(deployment.cli(&line), async {
        deployment.until_blocked(Some("leases")).await;
        database.execute("COMMIT").await.unwrap();
    });
    // The expiry first.
    fall_due(&expired).execute(&mut database).await.unwrap();
    assert_eq!(deployment.until_ended(&expired).await.end_reason(), EndReason::Expired);
    deployment.fails(&format!("lease renew {}", expired.id), &["EXPIRED", "LEASE_ENDED"]).await;

    deployment.crash_core().await;
    let after = deployment.lease(&renewed.id).await;
    if renewal.code == Some(0) {
        assert!(
            after.state() == LeaseState::Active
                && time(after.expire_time) > SystemTime::now() + Duration::from_secs(3000)
        );
        until("only the renewed sandbox is left", async || sim.ids() == [&*renewed.sandbox_id])
            .await;
    } else {
        // The expiry can still slip in as the row is handed over.
        assert_eq!(after.end_reason(), EndReason::Expired);
        sim.until_empty().await;
    }
}

#[tokio::test]
async fn of_many_renewals_around_the_deadline_each_holds_or_is_refused() {
    let (deployment, sim) = Deployment::with_sim("--outage-threshold 1h").await;
    // The first renews long before its deadline, and the last only after its end.
    let race = async |n: u64| {
        let mut leases = deployment.client.leases();
        let lease = leases.acquire_lease(request("sim")).await.unwrap().into_inner().lease.unwrap();
        let renew_for = |millis| RenewLeaseRequest {
            lease_id: lease.id.clone(),
            ttl: Duration::from_millis(millis).try_into().ok(),
        };
        if n > 0 {
            let short = leases.renew_lease(renew_for(300)).await.unwrap().into_inner().lease;
            let moment = time(short.unwrap().expire_time) - Duration::from_millis(200)
                + Duration::from_millis(10 * n);
            tokio::time::sleep(moment.duration_since(SystemTime::now()).unwrap_or_default()).await;
        }
        if n == 39 {
            deployment.until_ended(&lease).await;
        }
        match leases.renew_lease(renew_for(3_600_000)).await {
            Ok(_) => Some(lease.sandbox_id),
            refused => {
                assert_eq!(reason(refused), ErrorReason::LeaseEnded);
                None
            }
        }
    };
    let outcomes = join_all((0..40).map(race)).await;
    assert!(outcomes[0].is_some() && outcomes[39].is_none());
    let mut held: Vec<_> = outcomes.into_iter().flatten().collect();
    held.sort();
    until("exactly the renewed sandboxes are left", async || {
        let mut left = sim.ids();
        left.sort();
        left == held
    })
    .await;
    assert_eq!(deployment.sandboxes(&[ResourceState::Leased]).await.len(), held.len());
}

#[tokio::test]
async fn a_renewal_writes_to_no_index_and_a_shorter_ttl_takes_effect() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let (lease, mut database) = (deployment.acquire("sim").await, deployment.database().await);
    let renew = "UPDATE leases SET ttl = '16min', expires_at = now() + '16min'";
    let heap_only = "SELECT n_tup_hot_upd FROM pg_stat_xact_user_tables WHERE relname = 'leases'";
    let mut tx = sqlx::Connection::begin(&mut database).await.unwrap();
    sqlx::query(renew).execute(&mut *tx).await.unwrap();
    assert_eq!(sqlx::query_scalar::<_, i64>(heap_only).fetch_one(&mut *tx).await.unwrap(), 1);
    tx.commit().await.unwrap();

    deployment.ok(&format!("lease renew {} --ttl 1s", lease.id)).await;
    assert_eq!(deployment.until_ended(&lease).await.end_reason(), EndReason::Expired);
}

#[tokio::test]
async fn no_renewal_passes_the_margin_before_the_hard_deadline() {
    let deployment = Deployment::start().await;
    let _sim = deployment
        .simulated_with("sim", |world| world.max_lifetime = Some(Duration::from_secs(1000)))
        .await;
    let lease = deployment.acquire("sim --ttl 1m").await;
    let life = time(lease.max_expire_time).duration_since(time(lease.create_time)).unwrap();
    assert_eq!(life, Duration::from_secs(900));
    deployment.ok(&format!("lease renew {} --ttl 1h", lease.id)).await;
    assert_eq!(deployment.lease(&lease.id).await.expire_time, lease.max_expire_time);
    deployment.fails("lease acquire sim --min-lifetime 1h", &["min_lifetime", "15m"]).await;
}

#[tokio::test]
async fn a_guard_renews_its_lease_and_releases_it_when_dropped() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let short =
        AcquireLeaseRequest { ttl: Duration::from_secs(4).try_into().ok(), ..request("sim") };
    let guard = deployment.client.acquire(short.clone()).await.unwrap();
    let (id, first_expiry) = (guard.id.clone(), time(guard.expire_time));
    until("it is renewed", async || time(deployment.lease(&id).await.expire_time) > first_expiry)
        .await;
    drop(guard);
    sim.until_empty().await;
    assert_eq!(deployment.lease(&id).await.end_reason(), EndReason::Released);

    let guard = deployment.client.acquire(short).await.unwrap();
    deployment.ok(&format!("sandbox destroy {} --revoke-lease", guard.sandbox_id)).await;
    assert_eq!(guard.lost().await.metadata("end_reason").unwrap(), "REVOKED");
}

#[tokio::test]
async fn a_holders_leases_are_released_together_and_nobody_elses() {
    let (deployment, sim) = Deployment::with_sim("").await;
    deployment.ok("env create sim --provider sim --tenant other").await;
    let mine =
        [deployment.acquire("sim --holder me").await, deployment.acquire("sim --holder me").await];
    let others = [
        deployment.acquire("sim --holder you").await,
        deployment.acquire("sim --holder me --tenant other").await,
    ];

    let released = deployment.ok("lease release --holder me --wait").await;
    assert!(mine.iter().all(|lease| released.contains(&lease.id)) && released.lines().count() == 2);
    assert_eq!(sim.ids(), others.map(|lease| lease.sandbox_id));
}

#[tokio::test]
async fn lists_filter_and_page_newest_first() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let mut ids = Vec::new();
    for n in 0..5 {
        ids.insert(
            0,
            deployment
                .acquire(&format!("sim --label 'odd={}' --holder \"it's; {n}\"", n % 2))
                .await
                .id,
        );
    }
    let listed = async |flags: &str| {
        let page = deployment.json(&format!("lease list {flags}")).await;
        let ids = page["leases"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it["id"].as_str().unwrap().to_owned());
        (ids.collect::<Vec<_>>(), page["nextPageToken"].as_str().map(String::from))
    };
    let (first, token) = listed("--limit 3").await;
    assert_eq!(first, ids[..3]);
    assert_eq!(
        listed(&format!("--page-token {}", token.unwrap())).await,
        (ids[3..].to_vec(), None)
    );
    assert_eq!(listed("--label odd=1").await.0, [&*ids[1], &*ids[3]]);
    assert_eq!(listed("--holder \"it's; 4\"").await.0, ids[..1]);

    deployment.ok(&format!("lease release {}", ids[0])).await;
    assert_eq!((listed("").await.0, listed("--all").await.0), (ids[1..].to_vec(), ids));
}

#[tokio::test]
async fn a_guard_that_takes_over_late_in_a_ttl_renews_in_time() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let lease = deployment.acquire("sim --ttl 1h").await;
    let _guard = deployment
        .client
        .guard(Lease { expire_time: Some(SystemTime::now().into()), ..lease.clone() });
    until("it is renewed", async || {
        deployment.lease(&lease.id).await.expire_time != lease.expire_time
    })
    .await;
}
