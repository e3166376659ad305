//! Overload, deadlines, sizes, and a replica that is told to stop.

use std::time::Duration;

use futures::future::join_all;
use leasehold_client::v1::*;
use leasehold_client::{Client, Error, command};
use rustix::process::Signal;
use sqlx::PgConnection;
use tonic::{Code, Status, Streaming};

use crate::harness::{Behavior, Deployment, Gate, Op, WAIT_TIMEOUT, reason, request, until};

/// The limit that a call met.
#[track_caller]
fn shed_by<T: std::fmt::Debug>(outcome: Result<T, Status>) -> String {
    let error = Error::from(outcome.unwrap_err());
    assert_eq!(error.reason(), Some(ErrorReason::Overloaded), "{error}");
    assert_eq!(error.status().code(), Code::ResourceExhausted);
    assert!(error.retry_delay().unwrap() >= Duration::from_millis(500));
    error.metadata("limit").unwrap()
}

async fn follow(client: &Client) -> Result<Streaming<FollowEventsResponse>, Status> {
    Ok(client.events().follow_events(FollowEventsRequest::default()).await?.into_inner())
}

/// Until the connection is dropped, calls that list secrets wait in Postgres.
async fn lock_secrets(deployment: &Deployment) -> PgConnection {
    let mut database = deployment.database().await;
    sqlx::raw_sql("BEGIN; LOCK secrets").execute(&mut database).await.unwrap();
    database
}

async fn list_secrets(client: Client) -> Result<(), Status> {
    client.secrets().list_secrets(ListSecretsRequest::default()).await.map(drop)
}

#[tokio::test]
async fn streams_are_limited_for_each_tenant_and_in_all_and_an_ended_one_makes_room() {
    let deployment = Deployment::with("--max-tenant-streams 2 --max-streams 3").await;
    let (a, b) =
        (deployment.client_of("a", "admin").await, deployment.client_of("b", "admin").await);
    let (first, _second) = (follow(&a).await.unwrap(), follow(&a).await.unwrap());
    assert_eq!(shed_by(follow(&a).await), "--max-tenant-streams");
    let _third = follow(&b).await.unwrap();
    assert_eq!(shed_by(follow(&b).await), "--max-streams");
    list_secrets(a.clone()).await.unwrap();
    drop(first);
    until("there is room again", async || follow(&a).await.is_ok()).await;
}

#[tokio::test]
async fn renewals_expiry_and_cleanup_go_on_while_every_other_call_is_shed() {
    let flags = "--max-tenant-requests 6 --max-tenant-streams 1 --database-connections 4";
    let (deployment, sim) = Deployment::with_sim(flags).await;
    let client = deployment.client_of("default", "admin").await;
    let (renewed, expiring) = (deployment.acquire("sim").await, deployment.acquire("sim").await);

    let _stream = follow(&client).await.unwrap();
    assert_eq!(
        shed_by(client.leases().acquire_lease(request("sim")).await),
        "--max-tenant-streams"
    );
    // These take every connection that ordinary calls have, and every slot.
    let _lock = lock_secrets(&deployment).await;
    let flood = client.clone();
    let _flood = [(); 7].map(|()| {
        let client = flood.clone();
        tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            let set =
                SetSecretRequest { name: "a".into(), value: "b".into(), ..Default::default() };
            while client.secrets().set_secret(set.clone()).await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }))
    });
    let get = || GetLeaseRequest { lease_id: renewed.id.clone() };
    until("the pool is taken and calls are shed", async || {
        let blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
        let blocked: i64 =
            sqlx::query_scalar(blocked).fetch_one(&mut deployment.database().await).await.unwrap();
        let answer = client.leases().get_lease(get()).await;
        blocked == 2 && answer.is_err() && shed_by(answer) == "--max-tenant-requests"
    })
    .await;

    for (lease, ttl) in
        [(&renewed, Duration::from_secs(600)), (&expiring, Duration::from_millis(1))]
    {
        let renew = RenewLeaseRequest { lease_id: lease.id.clone(), ttl: ttl.try_into().ok() };
        client.leases().renew_lease(renew).await.unwrap();
    }
    let release =
        ReleaseLeaseRequest { lease_id: renewed.id.clone(), wait: true, ..Default::default() };
    client.leases().release_lease(release).await.unwrap();
    sim.until_empty().await;
}

#[tokio::test]
async fn a_provider_whose_creates_hang_ties_up_only_its_own_share() {
    let deployment = Deployment::with("--max-provider-acquires 4").await;
    let (hung, _well) = (deployment.simulated("hung").await, deployment.simulated("well").await);
    let gate = Gate::default();
    hung.always(Op::Create, Behavior::HoldBefore(gate.clone()));
    for tenant in ["default", "b", "c"] {
        deployment.ok(&format!("env create mine --provider hung --tenant {tenant}")).await;
    }
    for tenant in ["default", "default", "b", "b"] {
        deployment.acquire(&format!("mine --no-wait --tenant {tenant}")).await;
    }
    let of_third = AcquireLeaseRequest { tenant: "c".into(), ..request("mine") };
    assert_eq!(
        shed_by(deployment.client.leases().acquire_lease(of_third).await),
        "--max-provider-acquires"
    );
    let refused = AcquireLeaseRequest { request_id: "once".into(), ..request("hung") };
    let answer = deployment.client.leases().acquire_lease(refused.clone()).await;
    assert_eq!(shed_by(answer), "tenant-acquires");
    assert_eq!(deployment.sandboxes(&[]).await.len(), 4);
    deployment.acquire("well").await;

    // The client waits as it is told to, and the request's id is still good.
    let (acquired, ()) = tokio::join!(deployment.client.acquire(refused), async { gate.open() });
    assert_eq!(acquired.unwrap().request_id, "once");
}

#[tokio::test]
async fn a_quick_call_has_a_deadline_although_its_caller_set_none_and_a_stream_has_not() {
    let deployment = Deployment::with("--request-timeout 2s").await;
    let mut stream = follow(&deployment.client).await.unwrap();
    let lock = lock_secrets(&deployment).await;
    assert_eq!(
        reason(list_secrets(deployment.client.clone()).await),
        ErrorReason::DeadlineExceeded
    );
    drop(lock);
    deployment.set_secret("word", "x").await;
    assert!(stream.message().await.unwrap().is_some());
}

#[tokio::test]
async fn a_message_has_a_limit_and_a_page_of_large_items_stays_under_it() {
    let (deployment, _sim) = Deployment::with_sim("").await;
    let huge = AcquireLeaseRequest { holder: "x".repeat(4 << 20), ..request("sim") };
    assert_eq!(
        deployment.client.leases().acquire_lease(huge).await.unwrap_err().code(),
        Code::OutOfRange
    );

    let labels = (0..64).map(|n| (format!("{n:0256}"), "v".repeat(256))).collect();
    let large = AcquireLeaseRequest { labels, ..request("sim") };
    let acquire =
        |_| async { deployment.client.leases().acquire_lease(large.clone()).await.unwrap() };
    join_all((0..140).map(acquire)).await;
    let mut list = ListLeasesRequest { page_size: 1000, ..Default::default() };
    let first = deployment.client.leases().list_leases(list.clone()).await.unwrap().into_inner();
    list.page_token = first.next_page_token;
    let rest = deployment.client.leases().list_leases(list).await.unwrap().into_inner();
    assert_eq!((first.leases.len() + rest.leases.len(), &*rest.next_page_token), (140, ""));
}

#[tokio::test]
async fn on_sigterm_a_replica_takes_nothing_new_and_finishes_what_it_has() {
    let (mut deployment, sim) = Deployment::with_sim("--drain-timeout 1h").await;
    let gate = sim.gate(Op::Create, Behavior::HoldBefore);
    let mut leases = deployment.client.leases();
    let acquiring = tokio::spawn(async move { leases.acquire_lease(request("sim")).await });
    sim.until_calls(Op::Create, 1).await;

    deployment.cores[0].signal(Signal::TERM);
    let socket = deployment.path("core-0");
    until("it takes no connections", async || {
        tokio::net::UnixStream::connect(&socket).await.is_err()
    })
    .await;
    gate.open();
    assert_eq!(
        acquiring.await.unwrap().unwrap().into_inner().lease.unwrap().state(),
        LeaseState::Active
    );
    assert!(deployment.cores[0].exit().await.success());
}

#[tokio::test]
async fn what_outlasts_the_drain_is_told_why_and_a_detached_command_goes_on() {
    let (mut deployment, _local) = Deployment::with_local("--drain-timeout 100ms").await;
    let lease = deployment.acquire("local").await;
    let script = "echo early; until test -e go; do sleep 0.05; done; echo late";
    let start = StartExecRequest {
        lease_id: lease.id.clone(),
        exec_id: "job".into(),
        command: Some(command(["sh", "-c", script])),
        ..Default::default()
    };
    deployment.client.execs().start_exec(start).await.unwrap();
    let attach = AttachExecRequest {
        lease_id: lease.id.clone(),
        exec_id: "job".into(),
        ..Default::default()
    };
    let mut output = deployment.client.execs().attach_exec(attach).await.unwrap().into_inner();
    output.message().await.unwrap();

    deployment.cores[0].signal(Signal::TERM);
    let end = tokio::time::timeout(WAIT_TIMEOUT, output.message()).await.unwrap();
    assert_eq!(reason(end), ErrorReason::ShuttingDown);
    assert!(deployment.cores[0].exit().await.success());
    deployment.revive_core(0).await;
    deployment.ok(&format!("exec {} -- touch go", lease.id)).await;
    assert_eq!(deployment.ok(&format!("attach {} job", lease.id)).await, "early\nlate");
}
