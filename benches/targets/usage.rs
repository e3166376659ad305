//! Reports of usage over a long history.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use leasehold_client::v1::*;

use crate::report::Figure::{PerSecond, Seconds};
use crate::report::Report;
use crate::rig::{Rig, acquire};
use crate::timing::{rounds, timed};

const LEASES: i32 = 1_000_000;
const RUNNING: usize = 10_000;
const DAY: Duration = Duration::from_hours(24);

/// The spans of `$1` leases over 29 days, each leased for up to 20 minutes and then owed for a second.
/// There are 20 environments and 50 teams, and each lease has a holder of its own.
const SPANS: &str = "
    INSERT INTO new_usage (sandbox_id, tenant, environment, environment_id, holder, labels, phase, cpu, gib, began_at, ended_at)
    SELECT id, 'default', 'env-' || n % 20, id, 'run-' || n, jsonb_build_object('team', 'team-' || n % 100 / 2), phase, 2, 4, began_at, ended_at
    FROM environments, generate_series(1, $1) n,
        LATERAL (SELECT now() - interval '29 days' * (1 - n::float8 / $1) - interval '1 second' AS released) lease,
        LATERAL (VALUES ('leased'::usage_phase, released - interval '1 second' * (1 + n % 1200), released),
            ('owed', released, released + interval '1 second')) span (phase, began_at, ended_at)
    ORDER BY n";

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _worker = rig.instant().await?;
    let mut database = rig.database().await?;
    let lease =
        |client, _| async move { acquire(&client, crate::instant::INSTANT).await.map(drop) };
    crate::ledger::in_parallel(&rig.caller, RUNNING, lease).await?;
    sqlx::query(SPANS).bind(LEASES).execute(&mut database).await?;
    let add_up = async {
        while sqlx::query("SELECT FROM new_usage ORDER BY id DESC LIMIT 1")
            .fetch_optional(&mut database)
            .await?
            .is_some()
        {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    };
    report.without_target(
        "Adding up the usage of 1,000,000 leases",
        PerSecond(f64::from(LEASES) / timed(add_up).await?.1),
    );
    sqlx::raw_sql("VACUUM ANALYZE").execute(&mut database).await?;

    for (work, group_by, days) in [
        ("Their usage over 28 days, with 10,000 more running, by environment", "environment", 28),
        ("By day", "day", 28),
        ("By a label with 50 values", "label:team", 28),
        ("By holder, of which each lease has its own", "holder", 28),
        ("By holder, over one day", "holder", 1),
    ] {
        let start_time = Some((SystemTime::now() - DAY * days).into());
        let request =
            GetUsageRequest { start_time, group_by: group_by.into(), ..Default::default() };
        let ask = async || {
            ensure!(
                rig.operator.usage().get_usage(request.clone()).await?.get_ref().rows.len() > 20
            );
            Ok(())
        };
        let [seconds] = rounds(async || Ok([timed(ask()).await?.1])).await?;
        report.without_target(work, Seconds(seconds));
    }
    report.note_memory("usage", &rig)
}
