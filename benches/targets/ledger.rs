//! What the core and Postgres can do when the provider takes no time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use leasehold_client::Client;
use leasehold_client::v1::*;
use tokio::task::JoinSet;

use crate::instant::INSTANT;
use crate::report::Figure::{PerSecond, Seconds};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::rig::{Rig, acquire, release};
use crate::timing::{p50, rounds, timed, until};

const CALLERS: usize = 64;
const CYCLES: usize = 10_000;
const PENDING: usize = 20_000;
const SLOW_DESTROY: Duration = Duration::from_millis(100);
/// The default of `--account-concurrency`.
const CONCURRENCY: f64 = 64.0;
const POOL: usize = 200;

/// Has the callers share `times` runs of `work`.
pub(crate) async fn in_parallel<F>(
    client: &Client,
    times: usize,
    work: fn(Client) -> F,
) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (begun, mut callers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for _ in 0..CALLERS {
        let (client, begun) = (client.clone(), begun.clone());
        callers.spawn(async move {
            while begun.fetch_add(1, Ordering::Relaxed) < times {
                work(client.clone()).await?;
            }
            Ok(())
        });
    }
    callers.join_all().await.into_iter().collect()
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
            let cycle = |client| async move {
                release(&client, acquire(&client, INSTANT).await?, true).await
            };
            in_parallel(&rig.caller, CYCLES, cycle).await?;
            flush_events(&rig).await
        };
        Ok([CYCLES as f64 / timed(cycles).await?.1, p])
    })
    .await?;
    let work = "Acquire, release and confirmed cleanup, 64 callers";
    report.compare(work, PerSecond(ours), ("P", PerSecond(p)), AtLeast(0.3));
    report.note_memory("cycle", &rig)
}

/// Cleanups a second, from the first claim until the last is committed and logged.
async fn drain_once(rig: &Rig, destroy_takes: Duration) -> Result<f64> {
    let worker = rig.start_instant(Duration::ZERO)?;
    until("the worker is ready", async || Ok(acquire(&rig.caller, INSTANT).await.is_ok())).await?;
    in_parallel(&rig.caller, PENDING - 1, |client| async move {
        acquire(&client, INSTANT).await.map(drop)
    })
    .await?;
    drop(worker);
    let request = ReleaseHolderLeasesRequest { holder: "bench".into(), ..Default::default() };
    ensure!(
        rig.caller.leases().release_holder_leases(request).await?.get_ref().lease_ids.len()
            == PENDING
    );
    flush_events(rig).await?;

    let mut database = rig.database().await?;
    let before: String = sqlx::query_scalar("SELECT now()::text").fetch_one(&mut database).await?;
    let _worker = rig.start_instant(destroy_takes)?;
    let is_done = "SELECT NOT EXISTS (SELECT FROM resources WHERE state = 'pending_cleanup')";
    until("no cleanup is pending", async || {
        Ok(sqlx::query_scalar(is_done).fetch_one(&mut database).await?)
    })
    .await?;
    let ((), logging) = timed(flush_events(rig)).await?;
    let span = "SELECT count(*), extract(epoch FROM max(ended_at) - min(started_at))::float8
                FROM cleanup_attempts WHERE started_at > $1::timestamptz AND error IS NULL";
    let (count, seconds): (i64, f64) =
        sqlx::query_as(span).bind(before).fetch_one(&mut database).await?;
    ensure!(count == PENDING as i64, "{count} cleanups were confirmed");
    Ok(PENDING as f64 / (seconds + logging))
}

pub(crate) async fn drain(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    drop(rig.instant().await?);
    let [p, ours] =
        rounds(async || Ok([rig.pgbench(8).await?, drain_once(&rig, Duration::ZERO).await?]))
            .await?;
    report.compare(
        "Draining 20,000 pending cleanups",
        PerSecond(ours),
        ("P", PerSecond(p)),
        AtLeast(1.5),
    );
    report.note_memory("drain", &rig)
}

pub(crate) async fn slow_drain(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    drop(rig.instant().await?);
    let [ours] = rounds(async || Ok([drain_once(&rig, SLOW_DESTROY).await?])).await?;
    let limit = ("64 at once", PerSecond(CONCURRENCY / SLOW_DESTROY.as_secs_f64()));
    report.compare("The same, when a destroy takes 100 ms", PerSecond(ours), limit, AtLeast(0.9));
    report.note_memory("slow-drain", &rig)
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
    report.compare("Acquire from a warm pool, p50", Seconds(ours), theirs, AtMost(4.0));
    report.note_memory("pool", &rig)
}
