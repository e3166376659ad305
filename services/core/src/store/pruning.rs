//! Deleting what finished long ago. Abandoned rows are never pruned: they may still exist.

use std::time::Duration;

use super::{BATCH, Store};
use crate::error::Result;

/// Each deletes up to `$2` rows that have been finished for `$1`. Those that refer come first.
const PRUNINGS: [&str; 5] = [
    "DELETE FROM leases WHERE id = ANY(ARRAY(
        SELECT id FROM leases WHERE state = 'ended' AND ended_at < now() - $1
            AND (request_id IS NULL OR created_at < now() - interval '7 days')
        LIMIT $2 FOR UPDATE SKIP LOCKED))",
    "DELETE FROM resources WHERE id = ANY(ARRAY(
        SELECT id FROM resources r WHERE state = 'destroyed' AND state_changed_at < now() - $1
            AND NOT EXISTS (SELECT FROM leases WHERE sandbox_id = r.id)
        LIMIT $2 FOR UPDATE SKIP LOCKED))",
    "DELETE FROM environments WHERE id = ANY(ARRAY(
        SELECT id FROM environments e WHERE state = 'deleted' AND deleted_at < now() - $1
            AND NOT EXISTS (
                SELECT FROM revisions v JOIN accounts a ON a.id = v.account_id
                WHERE v.environment_id = e.id AND (
                    EXISTS (SELECT FROM resources WHERE revision_id = v.id)
                    OR EXISTS (SELECT FROM orphans WHERE revision_id = v.id)
                    OR a.inventory_due_at IS NOT NULL
                        AND NOT EXISTS (SELECT FROM revisions WHERE account_id = a.id AND id > v.id)))
        LIMIT $2 FOR UPDATE SKIP LOCKED))",
    // A TTL that an outage granted can outlast a short retention.
    "DELETE FROM outages WHERE began_at = ANY(ARRAY(
        SELECT began_at FROM outages WHERE began_at < now() - $1 - interval '1 year'
            AND ended_at < now() - interval '1 year'
        LIMIT $2))",
    // Only the oldest are looked at, which spares the log an index on time.
    "DELETE FROM events WHERE created_at < now() - $1 AND position = ANY(ARRAY(
        SELECT position FROM events ORDER BY position LIMIT $2 FOR UPDATE SKIP LOCKED))",
];

impl Store {
    /// Prunes one batch of each kind, and returns the size of the largest.
    pub(crate) async fn prune(&self, retention: Duration) -> Result<u64> {
        let mut largest = 0;
        for pruning in PRUNINGS {
            let pruned =
                sqlx::query(pruning).bind(retention).bind(BATCH).execute(&self.pool).await?;
            largest = largest.max(pruned.rows_affected());
        }
        Ok(largest)
    }
}
