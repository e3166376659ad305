//! The heartbeat by which an outage of Leasehold's own is told from a caller who stopped renewing.

use std::time::Duration;

use super::Store;
use crate::error::Result;

#[derive(sqlx::FromRow)]
pub(crate) struct Beat {
    /// How many leases got a fresh TTL.
    pub(crate) graced: i64,
    /// Whether any lease or row may have run out of time. Asking here spares an idle replica two writes.
    pub(crate) has_overdue: bool,
}

impl Store {
    /// Records that a replica can reach the database. If none has for longer than `outage`, the
    /// leases that were live at the last heartbeat get a fresh TTL.
    ///
    /// Expiry goes by the heartbeat and not by the clock, so it cannot run ahead of this.
    pub(crate) async fn heartbeat(&self, outage: Duration) -> Result<Beat> {
        let beat = sqlx::query_as(
            "WITH last AS (
                SELECT heartbeat_at FROM deployment WHERE heartbeat_at < now() FOR UPDATE SKIP LOCKED
            ), beat AS (
                UPDATE deployment SET heartbeat_at = now() WHERE EXISTS (SELECT FROM last)
            ), outage AS (
                SELECT heartbeat_at AS began_at FROM last WHERE heartbeat_at < now() - $1
            ), live AS (
                SELECT id FROM leases
                WHERE EXISTS (SELECT FROM outage) AND state <> 'ended'
                    AND expires_at > (SELECT began_at FROM outage)
                ORDER BY id FOR UPDATE
            ), graced AS (
                UPDATE leases SET expires_at = least(greatest(expires_at, now() + ttl), max_expires_at)
                WHERE id IN (SELECT id FROM live) RETURNING id
            ), recorded AS (
                INSERT INTO new_events (type, actor, reason)
                SELECT 'outage_ended', 'system', format(
                    'no replica reached the database for %s; %s leases got a fresh TTL',
                    date_trunc('second', now() - began_at), (SELECT count(*) FROM graced))
                FROM outage
            )
            SELECT (SELECT count(*) FROM graced) AS graced, coalesce(least(
                (SELECT min(expires_at) FROM leases WHERE state <> 'ended'),
                (SELECT min(expires_at) FROM resources)) <= now(), false) AS has_overdue",
        );
        Ok(beat.bind(outage).fetch_one(&self.reserve).await?)
    }
}
