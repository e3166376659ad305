//! Checks the usage that Leasehold reports against the event log, and against what the backends did.

use std::collections::HashMap;
use std::time::SystemTime;

use leasehold_client::v1::GetUsageRequest;
use leasehold_gateway::usage_amounts;
use time::OffsetDateTime;

use super::rig::Rig;
use crate::harness::Op;
use crate::usage::report;

/// For each sandbox up to $1: when its spans begin and end, their sum, and whether those ends are the event log's.
const SANDBOXES: &str = "WITH spans AS (
        SELECT sandbox_id AS id, during FROM usage_spans
        UNION ALL SELECT sandbox_id, tstzrange(began_at, ended_at) FROM new_usage
        UNION ALL SELECT id, tstzrange(metered_at, NULL) FROM resources WHERE kind = 'sandbox' AND state <= 'pending_cleanup'
    ), logged AS (
        SELECT resource_id AS id, min(created_at) FILTER (WHERE type = 'sandbox_creating') AS born,
            max(created_at) FILTER (WHERE reason <> 'no late create landed') AS last_change,
            bool_or(type IN ('sandbox_destroyed', 'sandbox_unconfirmed')) AS is_gone
        FROM (SELECT type, reason, resource_id, created_at FROM events
            UNION ALL SELECT type, reason, resource_id, created_at FROM new_events) log
        WHERE starts_with(type, 'sandbox_') GROUP BY 1
    )
    SELECT id::text, min(lower(part)), max(upper(part)), sum(extract(epoch FROM upper(part) - lower(part)))::float8,
        coalesce((min(lower(part)), max(upper(part))) = (born, CASE WHEN is_gone THEN least(last_change, $1) ELSE $1 END), false)
    FROM spans JOIN logged USING (id), LATERAL (SELECT during * tstzrange(NULL, $1) AS part) cut
    WHERE NOT isempty(part) GROUP BY id, born, last_change, is_gone";

/// Call it once nothing is left but the pools.
pub(super) async fn violations(rig: &Rig) -> Vec<String> {
    let end = OffsetDateTime::now_utc().truncate_to_millisecond();
    let rows: Vec<(String, OffsetDateTime, OffsetDateTime, f64, bool)> =
        sqlx::query_as(SANDBOXES).bind(end).fetch_all(&mut rig.database().await).await.unwrap();
    let (mut found, mut counted, mut sum) = (Vec::new(), HashMap::new(), 0.0);
    for (id, from, to, seconds, agrees_with_log) in rows {
        if !agrees_with_log || (seconds - (to - from).as_seconds_f64()).abs() > 1e-7 {
            found.push(format!(
                "usage has a gap, or counts twice: {id} has {seconds} s from {from} to {to}"
            ));
        }
        counted.insert(id, SystemTime::from(from)..SystemTime::from(to));
        sum += seconds;
    }

    let (mut lived, mut created) = (0.0, HashMap::new());
    for change in rig.backends.iter().flat_map(|backend| backend.world().changes.clone()) {
        let since = match change.op {
            Op::Create => *created.entry(change.id.clone()).or_insert(change.time),
            Op::Destroy if let Some(since) = created.remove(&change.id) => since,
            _ => continue,
        };
        lived += change.time.duration_since(since).unwrap_or_default().as_secs_f64();
        if !counted.get(&change.id).is_some_and(|it| it.contains(&change.time)) {
            found.push(format!("usage misses a time at which the backend had it: {change:?}"));
        }
    }

    // Without an end it is read from the totals, and has only the pools' time more.
    for (end_time, group_by) in
        [(Some(SystemTime::from(end).into()), "tenant"), (None, "environment"), (None, "holder")]
    {
        let request = GetUsageRequest { end_time, group_by: group_by.into(), ..Default::default() };
        let report = report(&rig.deployment, request).await;
        let more =
            crate::harness::time(report.end_time).duration_since(end.into()).unwrap().as_secs_f64();
        let pools = rig.deployment.sandboxes(&[]).await.len() as f64;
        let groups = report.rows.iter().map(|it| it.usage).chain([report.rest]);
        let reported: f64 = groups.map(|it| usage_amounts(it)[0][0]).sum();
        if (reported - sum - pools * more).abs() > 0.01 {
            found.push(format!("usage by {group_by} is {reported} s, and its spans are {sum} s"));
        }
    }
    println!("usage: {sum:.0} sandbox-seconds, of which the backends' record has {lived:.0}");
    found
}
