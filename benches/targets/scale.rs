//! Whether a full database slows the common calls down.

use anyhow::{Result, ensure};
use leasehold_client::v1::*;

use crate::instant::INSTANT;
use crate::ledger::in_parallel;
use crate::report::Figure::Seconds;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire, release};
use crate::timing::{p50, rounds};

const ACTIVE: usize = 100_000;
const FINISHED: i32 = 1_000_000;
const CALLS: usize = 300;
/// So that the empty database has a whole page to list too.
const PAGE: usize = 100;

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

async fn fill(rig: &Rig) -> Result<()> {
    release(&rig.caller, acquire(&rig.caller, INSTANT).await?, true).await?;
    let mut database = rig.database().await?;
    sqlx::query(COPY_FINISHED).bind(FINISHED).execute(&mut database).await?;
    let fresh = EnvironmentSpec {
        default_ttl: Some(prost_types::Duration { seconds: 7200, nanos: 0 }),
        ..Default::default()
    };
    let update =
        UpdateEnvironmentRequest { name: INSTANT.into(), spec: Some(fresh), ..Default::default() };
    rig.operator.environments().update_environment(update).await?;
    in_parallel(
        &rig.caller,
        ACTIVE,
        |client| async move { acquire(&client, INSTANT).await.map(drop) },
    )
    .await?;
    // In real use, autovacuum and checkpoints would have run while this history grew.
    crate::ledger::flush_events(rig).await?;
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        sqlx::raw_sql(statement).execute(&mut database).await?;
    }
    Ok(())
}

/// The p50s of an acquire, a renewal and a page of the list. It leaves no lease behind.
async fn calls(rig: &Rig) -> Result<[f64; 3]> {
    let (client, mut leases) = (&rig.caller, Vec::new());
    let acquire =
        p50(CALLS, async || acquire(client, INSTANT).await.map(|it| leases.push(it))).await?;
    let mut ids = leases.iter().map(|it| it.id.clone());
    let renew = p50(CALLS, async || {
        let request = RenewLeaseRequest { lease_id: ids.next().unwrap_or_default(), ttl: None };
        Ok(client.leases().renew_lease(request).await.map(drop)?)
    });
    let renew = renew.await?;
    let list = p50(CALLS, async || {
        ensure!(
            client.leases().list_leases(ListLeasesRequest::default()).await?.get_ref().leases.len()
                == PAGE
        );
        Ok(())
    });
    let list = list.await?;
    for lease in leases {
        release(client, lease, true).await?;
    }
    Ok([acquire, renew, list])
}

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let (empty, full) = (Rig::start().await?, Rig::start().await?);
    let _workers = (empty.instant().await?, full.instant().await?);
    fill(&full).await?;
    let figures = rounds(async || {
        let ([a, b, c], [d, e, f]) = (calls(&empty).await?, calls(&full).await?);
        Ok([a, b, c, d, e, f])
    });
    let figures = figures.await?;
    for (n, call) in ["Acquire", "Renew", "List"].iter().enumerate() {
        let work = format!("{call} with 100,000 active leases and 1,000,000 finished, p50");
        report.compare(&work, Seconds(figures[n + 3]), ("empty", Seconds(figures[n])), AtMost(1.5));
    }
    report.note_memory("scale", &full)
}
