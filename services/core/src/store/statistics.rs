//! Makes Postgres drop the plans that it made for a much smaller table.
//!
//! To read a table of a few pages whole is the best plan, and a prepared statement keeps its plan until
//! the table is next analyzed. Autovacuum may take minutes to do that, or be off.

use sqlx::AssertSqlSafe;

use super::Store;
use crate::error::Result;

impl Store {
    /// Analyzes each table that has doubled since it last was.
    pub(crate) async fn analyze_grown_tables(&self) -> Result<()> {
        let select = sqlx::query_scalar::<_, String>(
            "SELECT 'SET LOCAL client_min_messages = error; ANALYZE (SKIP_LOCKED) ' || oid::regclass
             FROM pg_class
             WHERE oid = ANY('{leases, lease_labels, resources, cleanup_attempts, orphans, events, new_events,
                    event_marks, environments, revisions, accounts, keys}'::regclass[])
                AND pg_relation_size(oid) / current_setting('block_size')::int > 2 * greatest(relpages, 10)",
        );
        for analyze in select.fetch_all(&self.pool).await? {
            sqlx::raw_sql(AssertSqlSafe(analyze)).execute(&self.pool).await?;
        }
        Ok(())
    }
}
