//! What the core and Postgres can do when the provider takes no time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use leasehold_client::Client;
use leasehold_client::v1::*;
use tokio::task::JoinSet;

use crate::instant::INSTANT;
use crate::report::Figure::{PerSecond, Seconds};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::rig::{Rig, acquire, acquire_request};
use crate::timing::{p50, rounds, timed, until};

const CALLERS: usize = 64;
const CYCLES: usize = 10_000;
const RENEWALS: usize = 30_000;
const POOL: usize = 200;

/// Has the callers share `times` runs of `work`, each of which is given its number. The results are in no order.
pub(crate) async fn in_parallel<T: Send + 'static, F>(
    client: &Client,
    times: usize,
    work: impl Fn(Client, usize) -> F + Clone + Send + 'static,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>> + Send,
{
    let (begun, mut callers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for _ in 0..CALLERS {
        let (client, begun, work) = (client.clone(), begun.clone(), work.clone());
        callers.spawn(async move {
            let mut results = Vec::new();
            loop {
                match begun.fetch_add(1, Ordering::Relaxed) {
                    n if n < times => results.push(work(client.clone(), n).await?),
                    _ => return anyhow::Ok(results),
                }
            }
        });
    }
    let shares: Result<Vec<_>> = callers.join_all().await.into_iter().collect();
    Ok(shares?.into_iter().flatten().collect())
}

/// Acquires leases, and returns their ids.
pub(crate) async fn hold(rig: &Rig, count: usize) -> Result<Arc<[String]>> {
    let acquire = |client, _| async move { Ok(acquire(&client, INSTANT).await?.id) };
    Ok(in_parallel(&rig.caller, count, acquire).await?.into())
}

pub(crate) async fn renew_any(client: &Client, leases: &[String]) -> Result<()> {
    let lease_id = leases[rand::random_range(0..leases.len())].clone();
    client.leases().renew_lease(RenewLeaseRequest { lease_id, ttl: None }).await?;
    Ok(())
}

/// Renewals a second, of leases that are picked at random.
pub(crate) async fn renewal_rate(rig: &Rig, leases: Arc<[String]>) -> Result<f64> {
    let renew = move |client, _| {
        let leases = leases.clone();
        async move { renew_any(&client, &leases).await }
    };
    Ok(RENEWALS as f64 / timed(in_parallel(&rig.caller, RENEWALS, renew)).await?.1)
}

/// Makes the event log catch up, which a read does, so that this work is included in the time.
pub(crate) async fn flush_events(rig: &Rig) -> Result<()> {
    let request = ListEventsRequest { page_size: 1, ..Default::default() };
    let mut database = rig.database().await?;
    while sqlx::query_scalar("SELECT EXISTS (SELECT FROM new_events)")
        .fetch_one(&mut database)
        .await?
    {
        rig.operator.events().list_events(request.clone()).await?;
    }
    Ok(())
}

pub(crate) async fn cycle(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _worker = rig.instant().await?;
    let [ours, p] = rounds(async || {
        let p = rig.pgbench(8).await?;
        let cycles = async {
            let cycle = |client: Client, _| async move {
                Ok(client
                    .acquire(acquire_request(INSTANT))
                    .await?
                    .release_and_wait()
                    .await
                    .map(drop)?)
            };
            in_parallel(&rig.caller, CYCLES, cycle).await?;
            flush_events(&rig).await
        };
        Ok([CYCLES as f64 / timed(cycles).await?.1, p])
    })
    .await?;
    let work = "Acquire, release and confirmed cleanup, 64 callers";
    report.compare(work, PerSecond(ours), ("P", PerSecond(p)), AtLeast(0.5));
    report.note_memory("cycle", &rig)
}

pub(crate) async fn renew(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _worker = rig.instant().await?;
    let leases = hold(&rig, CYCLES).await?;
    let round = async || Ok([rig.pgbench(8).await?, renewal_rate(&rig, leases.clone()).await?]);
    let [p, ours] = rounds(round).await?;
    report.compare(
        "Renewals of 10,000 leases, 64 callers",
        PerSecond(ours),
        ("P", PerSecond(p)),
        AtLeast(2.0),
    );
    report.note_memory("renew", &rig)
}

/// The pool is refilled meanwhile, as it would be in use.
pub(crate) async fn pool(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _worker = rig.instant().await?;
    let spec = EnvironmentSpec {
        provider: INSTANT.into(),
        warm_pool_size: POOL as i32,
        ..Default::default()
    };
    rig.add_environment("pooled", spec).await?;
    let is_full = async || {
        let status = rig.operator.status().get_status(GetStatusRequest::default()).await?;
        Ok(status.get_ref().providers[0].idle == POOL as i64)
    };
    let [theirs, ours] = rounds(async || {
        until("the pool is full", is_full).await?;
        let take = async || {
            ensure!(acquire(&rig.caller, "pooled").await?.origin() == Origin::Pool);
            Ok(())
        };
        Ok([1.0 / rig.pgbench(1).await?, p50(POOL, take).await?])
    })
    .await?;
    let theirs = ("one pgbench cycle", Seconds(theirs));
    report.compare("Acquire from a warm pool, p50", Seconds(ours), theirs, AtMost(3.0));
    report.note_memory("pool", &rig)
}
