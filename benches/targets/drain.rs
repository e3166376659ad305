//! How fast a backlog of cleanups goes once its worker is back.

use std::time::Duration;

use anyhow::{Result, ensure};
use leasehold_client::v1::*;
use serde_json::json;

use crate::instant::INSTANT;
use crate::ledger::{flush_events, in_parallel};
use crate::report::Figure::PerSecond;
use crate::report::Report;
use crate::report::Target::AtLeast;
use crate::rig::{Rig, acquire, output};
use crate::timing::{rounds, timed, until};

const PENDING: usize = 20_000;
const SLOW_DESTROY: Duration = Duration::from_millis(100);
const ACCOUNTS: usize = 8;
/// The default of `--account-concurrency`.
const CONCURRENCY: f64 = 64.0;
const NO_GRAPHILE: &str = "graphile-worker is missing: `npm install graphile-worker`, and name its `node_modules` in NODE_PATH";

/// A rig whose worker is down, with an environment in each of several accounts.
async fn rig() -> Result<Rig> {
    let rig = Rig::start().await?;
    let _worker = rig.instant().await?;
    for account in 0..ACCOUNTS {
        let config = leasehold_transport::json::to_struct(
            [("account".into(), json!(account))].into_iter().collect(),
        );
        let spec = EnvironmentSpec {
            provider: INSTANT.into(),
            config: Some(config),
            ..Default::default()
        };
        rig.add_environment(&format!("account-{account}"), spec).await?;
    }
    Ok(rig)
}

/// Cleanups a second, from the first claim until the last is committed and logged.
async fn rate(rig: &Rig, pending: usize, accounts: usize, destroy_takes: Duration) -> Result<f64> {
    let worker = rig.start_instant(Duration::ZERO)?;
    until("the worker is ready", async || Ok(acquire(&rig.caller, INSTANT).await.is_ok())).await?;
    in_parallel(&rig.caller, pending - 1, move |client, n| async move {
        acquire(&client, &format!("account-{}", n % accounts)).await.map(drop)
    })
    .await?;
    drop(worker);
    let request = ReleaseHolderLeasesRequest { holder: "bench".into(), ..Default::default() };
    let released = rig.caller.leases().release_holder_leases(request).await?;
    ensure!(released.get_ref().lease_ids.len() == pending);
    flush_events(rig).await?;

    let mut database = rig.database().await?;
    until("the leases' usage is added up", async || {
        Ok(sqlx::query_scalar("SELECT NOT EXISTS (TABLE new_usage)")
            .fetch_one(&mut database)
            .await?)
    })
    .await?;
    let before: String = sqlx::query_scalar("SELECT now()::text").fetch_one(&mut database).await?;
    let _worker = rig.start_instant(destroy_takes)?;
    let is_done = "SELECT sum(count) = 0 FROM counted_resources WHERE state = 'pending_cleanup'";
    until("no cleanup is pending", async || {
        Ok(sqlx::query_scalar::<_, Option<bool>>(is_done).fetch_one(&mut database).await?
            != Some(false))
    })
    .await?;
    let ((), logging) = timed(flush_events(rig)).await?;
    let span = "SELECT count(*), extract(epoch FROM max(ended_at) - min(started_at))::float8
                FROM cleanup_attempts WHERE started_at > $1::timestamptz AND error IS NULL";
    let (count, seconds): (i64, f64) =
        sqlx::query_as(span).bind(before).fetch_one(&mut database).await?;
    ensure!(count == pending as i64, "{count} cleanups were confirmed");
    Ok(pending as f64 / (seconds + logging))
}

/// Jobs a second, on the rig's own Postgres.
async fn graphile_worker(rig: &Rig) -> Result<f64> {
    let mut node = tokio::process::Command::new("node");
    node.args(["--input-type=module", "--eval", include_str!("graphile.mjs")])
        .env("JOBS", PENDING.to_string());
    Ok(output(node.env("DATABASE_URL", rig.postgres.url())).await?.trim().parse()?)
}

pub(crate) async fn instant(report: &mut Report) -> Result<()> {
    let rig = rig().await?;
    let mut probe = tokio::process::Command::new("node");
    let has_peer = output(probe.args(["--eval", "require('graphile-worker')"])).await.is_ok();
    let [p, peer, ours] = rounds(async || {
        let peer = if has_peer { graphile_worker(&rig).await? } else { f64::NAN };
        Ok([rig.pgbench(8).await?, peer, rate(&rig, PENDING, 1, Duration::ZERO).await?])
    })
    .await?;
    let (work, ours) = ("Draining 20,000 pending cleanups", PerSecond(ours));
    report.compare(work, ours, ("P", PerSecond(p)), AtLeast(2.5));
    match has_peer {
        true => report.beside(work, ours, ("graphile-worker", PerSecond(peer))),
        false => report.unjudged(work, ours, NO_GRAPHILE),
    }
    report.note_memory("drain", &rig)
}

pub(crate) async fn slow(report: &mut Report) -> Result<()> {
    let rig = rig().await?;
    let [one, many] = rounds(async || {
        Ok([
            rate(&rig, PENDING / ACCOUNTS, 1, SLOW_DESTROY).await?,
            rate(&rig, PENDING, ACCOUNTS, SLOW_DESTROY).await?,
        ])
    })
    .await?;
    let limit = ("64 at once", PerSecond(CONCURRENCY / SLOW_DESTROY.as_secs_f64()));
    report.compare(
        "Cleanups whose destroy takes 100 ms, in one account",
        PerSecond(one),
        limit,
        AtLeast(0.9),
    );
    report.state("The same over 8 accounts", PerSecond(many), AtLeast(3000.0));
    report.note_memory("slow-drain", &rig)
}
