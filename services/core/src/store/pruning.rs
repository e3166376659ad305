//! Deleting what finished long ago. Abandoned rows are never pruned: they may still exist.

use std::time::Duration;

use super::{BATCH, Store};
use crate::error::Result;

/// Each deletes up to `$2` rows that have been finished for `$1`. Those that refer come first.
const PRUNINGS: [&str; 6] = [
    "DELETE FROM leases WHERE id = ANY(ARRAY(
        SELECT old.id FROM (VALUES (false, $1), (true, greatest($1, interval '7 days'))) kept (has_request, span),
            LATERAL (SELECT id FROM leases WHERE indexed_by('ended_leases', id) AND state = 'ended'
                    AND (request_id IS NOT NULL) = has_request AND ended_at < now() - span
                ORDER BY ended_at LIMIT (SELECT $2) FOR UPDATE SKIP LOCKED) old))",
    // A lease with a request id can hold its sandbox's row back. So that such rows are not read over and
    // over, it looks at the two ends: the rows that have just fallen due, and those that have waited longest.
    "WITH due AS NOT MATERIALIZED (
        SELECT id, state_changed_at FROM resources
        WHERE indexed_by('destroyed_resources', id) AND state = 'destroyed' AND state_changed_at < now() - $1
    )
    DELETE FROM resources WHERE id = ANY(ARRAY(
        SELECT id FROM resources r WHERE state = 'destroyed' AND id = ANY(ARRAY(
                (SELECT id FROM due ORDER BY state_changed_at LIMIT (SELECT $2))
                UNION (SELECT id FROM due ORDER BY state_changed_at DESC LIMIT (SELECT $2))))
            AND (SELECT true FROM leases WHERE sandbox_id = r.id LIMIT 1) IS NULL
        FOR UPDATE SKIP LOCKED))",
    "DELETE FROM environments WHERE id = ANY(ARRAY(
        SELECT id FROM environments e WHERE state = 'deleted' AND deleted_at < now() - $1
            AND NOT EXISTS (
                SELECT FROM revisions v JOIN accounts a ON a.id = v.account_id
                WHERE v.environment_id = e.id AND (
                    (SELECT true FROM resources WHERE revision_id = v.id LIMIT 1) IS NOT NULL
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
        SELECT position FROM events ORDER BY position LIMIT (SELECT $2) FOR UPDATE SKIP LOCKED))",
    "DELETE FROM event_marks WHERE marked_at < now() - $1 AND position = ANY(ARRAY(
        SELECT position FROM event_marks ORDER BY position LIMIT (SELECT $2) FOR UPDATE SKIP LOCKED))",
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
