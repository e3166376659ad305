//! Whether a full database slows the common calls down.

use std::sync::Arc;

use anyhow::{Result, ensure};
use leasehold_client::v1::*;

use crate::instant::INSTANT;
use crate::ledger::{flush_events, hold, renew_any, renewal_rate};
use crate::report::Figure::{PerSecond, Seconds};
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire, release};
use crate::timing::{p50, rounds, timed};

const ACTIVE: usize = 1_000_000;
const FINISHED: i32 = 1_000_000;
const CALLS: usize = 300;
const PAGE: usize = 100;
const WORK: [&str; 5] = [
    "Acquire",
    "Acquire under a quota",
    "Renew",
    "List a page by environment and holder",
    "`status`",
];

/// Copies the one finished lease and its sandbox `$1` times, under ids that sort before the live ones.
/// The triggers give each copy its event.
const COPY_FINISHED: &str = "
    WITH copies AS (
        SELECT lpad(to_hex(n), 32, '0')::uuid AS id FROM generate_series(1, $1) n
    ), sandboxes AS (
        INSERT INTO resources
        SELECT copy.* FROM copies, resources r,
            jsonb_populate_record(r, jsonb_build_object('id', copies.id, 'lease_id', copies.id)) copy
    )
    INSERT INTO leases
    SELECT copy.* FROM copies, leases l, jsonb_populate_record(l, jsonb_build_object(
        'id', copies.id, 'sandbox_id', copies.id, 'request_id', md5(copies.id::text))) copy";

/// Acquires that many leases, which last for longer than the benchmark, and returns their ids.
async fn fill(rig: &Rig, finished: i32, active: usize) -> Result<Arc<[String]>> {
    release(&rig.caller, acquire(&rig.caller, INSTANT).await?, true).await?;
    let mut database = rig.database().await?;
    sqlx::query(COPY_FINISHED).bind(finished).execute(&mut database).await?;
    let default_ttl = Some(prost_types::Duration { seconds: 7200, nanos: 0 });
    let spec = Some(EnvironmentSpec { default_ttl, ..Default::default() });
    let update = UpdateEnvironmentRequest { name: INSTANT.into(), spec, ..Default::default() };
    rig.operator.environments().update_environment(update).await?;
    let (leases, seconds) = timed(hold(rig, active)).await?;
    eprintln!("  {active} acquires took {seconds:.0} s");
    // In real use, autovacuum and checkpoints would have run while this history grew.
    flush_events(rig).await?;
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        sqlx::raw_sql(statement).execute(&mut database).await?;
    }
    Ok(leases)
}

/// The p50 of an acquire, with this as the tenant's quota. It leaves no lease behind.
async fn acquires(rig: &Rig, max_sandboxes: i32) -> Result<f64> {
    let quota = SetTenantQuotaRequest { name: "default".into(), max_sandboxes };
    rig.operator.tenants().set_tenant_quota(quota).await?;
    let (client, mut leases) = (&rig.caller, Vec::new());
    let seconds =
        p50(CALLS, async || acquire(client, INSTANT).await.map(|it| leases.push(it))).await?;
    for lease in leases {
        release(client, lease, true).await?;
    }
    Ok(seconds)
}

/// The p50 of each kind of work.
async fn calls(rig: &Rig, leases: &[String]) -> Result<[f64; WORK.len()]> {
    let list = async || {
        let (environment, holder) = (INSTANT.into(), "bench".into());
        let request = ListLeasesRequest { environment, holder, ..Default::default() };
        ensure!(rig.caller.leases().list_leases(request).await?.get_ref().leases.len() == PAGE);
        Ok(())
    };
    let status = async || {
        let status = rig.operator.status().get_status(GetStatusRequest::default()).await?;
        ensure!(status.get_ref().providers[0].leased == leases.len() as i64);
        Ok(())
    };
    Ok([
        acquires(rig, 0).await?,
        acquires(rig, 2 * ACTIVE as i32).await?,
        p50(CALLS, async || renew_any(&rig.caller, leases).await).await?,
        p50(CALLS, list).await?,
        p50(CALLS, status).await?,
    ])
}

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let (empty, full) = (Rig::start().await?, Rig::start().await?);
    let _workers = (empty.instant().await?, full.instant().await?);
    // The empty one has a whole page to list.
    let (few, many) = (fill(&empty, 0, PAGE).await?, fill(&full, FINISHED, ACTIVE).await?);
    let figures: [f64; 2 * WORK.len()] = rounds(async || {
        let both = [calls(&empty, &few).await?, calls(&full, &many).await?];
        Ok(both.as_flattened().try_into()?)
    })
    .await?;
    for (n, call) in WORK.iter().enumerate() {
        let work = format!("{call}, with 1,000,000 active leases and as many finished, p50");
        report.compare(
            &work,
            Seconds(figures[n + WORK.len()]),
            ("empty", Seconds(figures[n])),
            AtMost(1.5),
        );
    }
    let [rate] = rounds(async || Ok([renewal_rate(&full, many.clone()).await?])).await?;
    report.without_target("Renewals of those leases, 64 callers", PerSecond(rate));
    report.note_memory("scale", &full)
}
