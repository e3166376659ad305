//! The heartbeat by which an outage of Leasehold's own is told from a caller who stopped renewing.
//!
//! An outage is one row, however many leases it touches. Each gets its fresh TTL when it falls due.

use std::time::Duration;

use super::identity::Identity;
use super::{BATCH, Store, promptly};
use crate::error::Result;

#[derive(sqlx::FromRow)]
pub(crate) struct Beat {
    pub(crate) ends_outage: bool,
    /// Whether any lease or row may have run out of time. Asking here spares an idle replica its writes.
    pub(crate) has_overdue: bool,
    #[sqlx(flatten)]
    pub(crate) identity: Identity,
}

impl Store {
    /// Records that a replica can take renewals, and an outage if none could for longer than `outage`.
    /// A copy of the database records neither.
    ///
    /// Expiry goes by the heartbeat and not by the clock, so it cannot run ahead of this.
    pub(crate) async fn heartbeat(&self, outage: Duration) -> Result<Beat> {
        let beat = sqlx::query_as::<_, Beat>(
            "WITH deployed AS MATERIALIZED (
                SELECT id AS deployment_id, is_another_database(identity) AS is_unconfirmed FROM deployment
            ), last AS (
                SELECT heartbeat_at FROM deployment
                WHERE heartbeat_at < now() AND NOT (SELECT is_unconfirmed FROM deployed)
                FOR UPDATE SKIP LOCKED
            ), beat AS (
                UPDATE deployment SET heartbeat_at = now() WHERE EXISTS (SELECT FROM last)
            ), outage AS (
                INSERT INTO outages (began_at, ended_at)
                SELECT heartbeat_at, now() FROM last WHERE heartbeat_at < now() - $1
                RETURNING began_at
            ), recorded AS (
                INSERT INTO new_events (type, actor, reason)
                SELECT 'outage_ended', 'system', format(
                    'no replica could take a renewal for %s; the leases that were live get a fresh TTL',
                    date_trunc('second', now() - began_at))
                FROM outage
            )
            SELECT deployment_id, is_unconfirmed, EXISTS (SELECT FROM outage) AS ends_outage, coalesce(least(
                (SELECT expires_at FROM leases
                 WHERE indexed_by('expiring_leases', id) AND state <> 'ended' ORDER BY expires_at LIMIT 1),
                (SELECT expires_at FROM resources
                 WHERE indexed_by('expiring_resources', id) AND expires_at IS NOT NULL ORDER BY expires_at LIMIT 1)
            ) <= now(), false) AS has_overdue
            FROM deployed",
        );
        let beat = promptly(beat.bind(outage).fetch_one(&self.reserve)).await?;
        self.note_identity(beat.identity);
        Ok(beat)
    }

    /// Gives their fresh TTL to those of the next due leases that an outage touched.
    pub(crate) async fn grant_grace(&self) -> Result<u64> {
        let grant = sqlx::query(
            "UPDATE leases l SET expires_at = graced_expiry(l)
             WHERE id = ANY(ARRAY(
                SELECT id FROM leases WHERE indexed_by('expiring_leases', id) AND state <> 'ended' AND expires_at <= now()
                ORDER BY expires_at LIMIT (SELECT $1) FOR NO KEY UPDATE SKIP LOCKED))
                AND graced_expiry(l) > expires_at",
        );
        Ok(promptly(grant.bind(BATCH).execute(&self.reserve)).await?.rows_affected())
    }
}
