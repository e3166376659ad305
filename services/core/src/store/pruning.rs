//! Deleting what finished long ago. Abandoned rows are never pruned: they may still exist.

use std::time::Duration;

use sqlx::query_file;

use super::{BATCH, Result, Store};

impl Store {
    /// Prunes one batch of each kind, and returns the size of the largest. Leases that have a request
    /// id are kept for `of_requests`.
    pub(crate) async fn prune(&self, retention: Duration, of_requests: Duration) -> Result<u64> {
        // Rows go before those that they refer to.
        let queries = [
            query_file!("queries/pruning/leases.sql", retention, BATCH, of_requests),
            query_file!("queries/pruning/resources.sql", retention, BATCH),
            query_file!("queries/pruning/environments.sql", retention, BATCH),
            query_file!("queries/pruning/outages.sql", retention, BATCH),
            query_file!("queries/pruning/events.sql", retention, BATCH),
            query_file!("queries/pruning/event_marks.sql", retention, BATCH),
            query_file!("queries/pruning/usage_spans.sql", retention, BATCH),
            query_file!("queries/pruning/sessions.sql", BATCH),
            query_file!("queries/pruning/counts.sql"),
        ];
        let mut largest = 0;
        for query in queries {
            largest = largest.max(query.execute(&self.pool).await?.rows_affected());
        }
        Ok(largest)
    }
}
