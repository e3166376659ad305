//! Cores, workers and Postgres that die or freeze at chosen moments. `crash` does it at random ones.

use std::time::{Duration, SystemTime};

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::{Capability, ErrorReason as Refusal};
use rustix::process::Signal;

use crate::harness::{Behavior, Deployment, Gate, Op, Process, time, until};

const SHORT_CLAIMS: &str = "--claim-ttl 1500ms";

#[derive(Clone, Copy, Debug)]
enum Victim {
    Core,
    Worker,
}

/// Kills the victim during each provider call of a lease's life, before it takes effect and after.
async fn every_step_settles(victim: Victim, is_idempotent: bool) {
    let mut deployment = Deployment::with(SHORT_CLAIMS).await;
    let mut sim = deployment
        .simulated_with("sim", |world| {
            world.settle_window = Duration::from_secs(1);
            world.capabilities.retain(|&it| is_idempotent || it != Capability::IdempotentCreate);
        })
        .await;
    let moments: [fn(Gate) -> Behavior; 2] = [Behavior::HoldBefore, Behavior::HoldAfter];
    for (op, hold) in [Op::Create, Op::Stop, Op::Start, Op::Destroy]
        .into_iter()
        .flat_map(|op| moments.map(|it| (op, it)))
    {
        let (calls, gate) = (sim.calls(op), sim.gate(op, hold));
        let (client, backend) = (deployment.client.clone(), sim.backend.clone());
        let life = live_twice(&client);
        let crash = async {
            backend.until_calls(op, calls + 1).await;
            match victim {
                Victim::Core => deployment.cores[0].kill(),
                Victim::Worker => sim.worker.process.kill(),
            }
            gate.open();
            deployment.revive_core(0).await;
            sim.worker.revive().await;
        };
        tokio::join!(life, crash);
        sim.until_empty().await;
    }
    until("every row is final", async || deployment.sandboxes(&[]).await.is_empty()).await;
    assert!(sim.ids().is_empty());
}

/// Acquires, keeps, resumes and releases, trying each again until it is answered.
async fn live_twice(client: &leasehold_client::Client) {
    let (mut leases, reuse_key) = (client.leases(), uuid::Uuid::new_v4().to_string());
    for keep in [KeepMode::Stopped, KeepMode::Unspecified] {
        let mut request =
            AcquireLeaseRequest { reuse_key: reuse_key.clone(), ..crate::harness::request("sim") };
        let mut lease_id = String::new();
        until("a lease is active", async || {
            if request.request_id.is_empty() {
                request.request_id = uuid::Uuid::new_v4().to_string();
            }
            match leases.acquire_lease(request.clone()).await.map_err(leasehold_client::Error::from)
            {
                Ok(answer) => lease_id = answer.into_inner().lease.unwrap().id,
                Err(failed) if failed.metadata("end_reason").is_some() => {
                    request.request_id.clear()
                }
                Err(_) => {}
            }
            !lease_id.is_empty()
        })
        .await;
        let request = ReleaseLeaseRequest { lease_id, keep: keep.into(), ..Default::default() };
        until("it is released", async || leases.release_lease(request.clone()).await.is_ok()).await;
    }
}

#[tokio::test]
async fn it_settles_wherever_the_core_is_killed() {
    tokio::join!(every_step_settles(Victim::Core, true), every_step_settles(Victim::Core, false));
}

#[tokio::test]
async fn it_settles_wherever_the_worker_is_killed() {
    tokio::join!(
        every_step_settles(Victim::Worker, true),
        every_step_settles(Victim::Worker, false)
    );
}

#[tokio::test]
async fn it_settles_if_the_core_is_killed_between_a_commit_and_the_call_that_follows() {
    let (mut deployment, mut sim) = Deployment::with_sim(SHORT_CLAIMS).await;
    let released = deployment.acquire("sim").await;
    let gate = sim.gate(Op::Create, Behavior::HoldUnread);
    let acquiring = deployment.acquire("sim --no-wait").await;
    sim.until_calls(Op::Create, 2).await;
    sim.worker.process.kill();
    deployment.release(&released).await;

    deployment.crash_core().await;
    sim.worker.revive().await;
    deployment.ok(&format!("lease wait {}", acquiring.id)).await;
    gate.open();
    until("only the live sandbox is left", async || sim.ids() == [&*acquiring.sandbox_id]).await;
}

#[tokio::test]
async fn a_replica_that_wakes_past_its_claim_has_its_create_refused_and_its_writes_ignored() {
    let (mut deployment, sim) = Deployment::with_sim(SHORT_CLAIMS).await;
    let unread = sim.gate(Op::Create, Behavior::HoldUnread);
    let late = deployment.acquire("sim --no-wait").await;
    sim.until_calls(Op::Create, 1).await;
    // This one's answer is a refusal, on which its replica would end the lease.
    let answer = Gate::default();
    sim.once(Op::Create, Behavior::After(answer.clone(), Box::new(Behavior::Fail(Refusal::Quota))));
    let refused = deployment.acquire("sim --no-wait").await;
    sim.until_calls(Op::Create, 2).await;

    deployment.cores[0].signal(Signal::STOP);
    answer.open();
    let other = deployment.add_core().await;
    for lease in [&late, &refused] {
        other.leases().wait_lease(WaitLeaseRequest { lease_id: lease.id.clone() }).await.unwrap();
    }
    let release =
        ReleaseLeaseRequest { lease_id: late.id.clone(), wait: true, ..Default::default() };
    other.leases().release_lease(release).await.unwrap();

    unread.open();
    until("the stale create is refused", async || sim.world().too_late == 1).await;
    // It finishes the steps that it has before it exits.
    deployment.cores[0].signal(Signal::CONT);
    deployment.cores[0].signal(Signal::TERM);
    assert!(deployment.cores[0].exit().await.success());
    assert!(
        deployment.cores[0].log().contains("could not be made ready"),
        "the stale write was never tried"
    );

    deployment.revive_core(0).await;
    assert_eq!(deployment.lease(&refused.id).await.state(), LeaseState::Active);
    assert_eq!(deployment.row(&late.sandbox_id).await.state(), ResourceState::Unconfirmed);
    assert_eq!(sim.ids(), [refused.sandbox_id]);
}

#[tokio::test]
async fn a_live_replica_keeps_its_claim_and_a_stopping_one_hands_it_back() {
    let (mut deployment, sim) = Deployment::with_sim("--claim-ttl 1h").await;
    let lease = deployment.acquire("sim").await;
    let _never = sim.gate(Op::Destroy, Behavior::HoldBefore);
    deployment.release(&lease).await;
    sim.until_calls(Op::Destroy, 1).await;
    deployment.add_core().await;
    assert_eq!(sim.calls(Op::Destroy), 1);

    deployment.cores[0].signal(Signal::TERM);
    assert!(deployment.cores[0].exit().await.success());
    until("the other replica destroys it", async || sim.ids().is_empty()).await;
}

#[tokio::test]
async fn a_claim_is_renewed_for_as_long_as_its_call_takes() {
    let (deployment, sim) = Deployment::with_sim("--claim-ttl 3s").await;
    sim.once(Op::Create, Behavior::Slowly(Duration::from_secs(5), Box::default()));
    deployment.acquire("sim").await;
    assert_eq!(sim.calls(Op::Create), 1);
}

#[tokio::test]
async fn after_postgres_was_down_for_longer_than_every_ttl_holders_can_renew() {
    let (deployment, sim) = Deployment::with_sim("--outage-threshold 1s").await;
    let (renewed, forgotten) =
        (deployment.acquire("sim --ttl 5s").await, deployment.acquire("sim --ttl 5s").await);
    deployment.postgres.crash().await.unwrap();

    deployment.fails("lease acquire sim", &["DATABASE_UNAVAILABLE", "check that it runs"]).await;
    assert_eq!(sim.calls(Op::Create), 2, "nothing is created without the ledger");
    until("both are long due", async || {
        SystemTime::now() > time(forgotten.expire_time) + Duration::from_secs(1)
    })
    .await;
    deployment.postgres.restart().await.unwrap();

    until("the reconcilers are back", async || {
        deployment.cli("events --type outage_ended").await.stdout.contains("fresh TTL")
    })
    .await;
    deployment.ok(&format!("lease renew {} --ttl 1h", renewed.id)).await;
    assert_eq!(deployment.until_ended(&forgotten).await.end_reason(), EndReason::Expired);
    until("only the renewed sandbox is left", async || sim.ids() == [&*renewed.sandbox_id]).await;
}

#[tokio::test]
async fn replicas_that_start_together_migrate_once_and_a_newer_schema_is_refused() {
    let mut deployment = Deployment::start().await;
    deployment.cores.clear();
    let mut database = deployment.database().await;
    sqlx::raw_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        .execute(&mut database)
        .await
        .unwrap();

    let mut replicas: Vec<_> = (0..4)
        .map(|n| Process::spawn(deployment.serve(n), deployment.path(&format!("{n}.log"))))
        .collect();
    for replica in &mut replicas {
        until("it listens", async || {
            assert!(replica.is_running(), "{}", replica.log());
            replica.log().contains("listens on")
        })
        .await;
    }
    let deployments: i64 = sqlx::query_scalar("SELECT count(*) FROM deployment")
        .fetch_one(&mut database)
        .await
        .unwrap();
    assert_eq!(deployments, 1);

    let newer = "INSERT INTO _sqlx_migrations VALUES (9999, 'from the future', now(), true, '', 0)";
    sqlx::raw_sql(newer).execute(&mut database).await.unwrap();
    crate::harness::Outcome::of(deployment.serve(4), b"")
        .await
        .fails_with(&["migration 9999", "run a newer Leasehold"]);
}

#[tokio::test]
async fn a_replica_works_on_when_a_newer_one_adds_columns() {
    let (deployment, sim) = Deployment::with_sim("").await;
    let live = async || {
        let lease = deployment.acquire("sim").await;
        deployment.ok(&format!("lease renew {}", lease.id)).await;
        deployment.ok(&format!("lease release {} --wait", lease.id)).await;
    };
    // Often enough for each connection to have prepared its statements.
    for _ in 0..10 {
        live().await;
    }
    let mut database = deployment.database().await;
    for migration in ["ALTER TABLE leases ADD later text", "ALTER TABLE resources ADD later text"] {
        sqlx::raw_sql(migration).execute(&mut database).await.unwrap();
    }
    for _ in 0..10 {
        live().await;
    }
    assert!(sim.ids().is_empty());
}
