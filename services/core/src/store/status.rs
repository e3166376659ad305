//! Counts of what is unfinished.

use time::OffsetDateTime;

use super::Store;
use crate::error::Result;

#[derive(sqlx::FromRow)]
pub(crate) struct ProviderCounts {
    pub(crate) provider: String,
    pub(crate) creating: i64,
    pub(crate) leased: i64,
    pub(crate) idle: i64,
    pub(crate) pending_cleanup: i64,
    pub(crate) stuck: i64,
    pub(crate) unconfirmed: i64,
    pub(crate) abandoned: i64,
    pub(crate) orphans: i64,
    pub(crate) oldest_owed_at: Option<OffsetDateTime>,
    pub(crate) now: OffsetDateTime,
    pub(crate) cleanup_error: Option<String>,
    pub(crate) inventory_error: Option<String>,
}

impl Store {
    /// One row for each provider that is registered or has unfinished rows. Orphans and the
    /// inventory belong to no tenant, so they show only without one.
    pub(crate) async fn counts_by_provider(
        &self,
        tenant: Option<&str>,
    ) -> Result<Vec<ProviderCounts>> {
        let select = sqlx::query_as(
            "WITH open AS NOT MATERIALIZED (
                SELECT * FROM resources WHERE state < 'destroyed'
                UNION ALL SELECT * FROM resources WHERE state > 'destroyed'
            ), counts AS (
                SELECT provider,
                    count(*) FILTER (WHERE state = 'creating') AS creating,
                    count(*) FILTER (WHERE state = 'leased') AS leased,
                    count(*) FILTER (WHERE state IN ('parking', 'idle')) AS idle,
                    count(*) FILTER (WHERE state = 'pending_cleanup') AS pending_cleanup,
                    count(*) FILTER (WHERE state = 'pending_cleanup' AND stuck_at IS NOT NULL) AS stuck,
                    count(*) FILTER (WHERE state = 'unconfirmed') AS unconfirmed,
                    count(*) FILTER (WHERE state = 'abandoned') AS abandoned,
                    min(state_changed_at) FILTER (WHERE state = 'pending_cleanup') AS oldest_owed_at,
                    (array_agg(last_error ORDER BY state_changed_at)
                        FILTER (WHERE state = 'pending_cleanup' AND last_error IS NOT NULL))[1] AS cleanup_error
                FROM (
                    SELECT provider, state, stuck_at, state_changed_at, last_error FROM open
                    WHERE indexed_by('resources_in_state', id) AND $1 IS NULL
                    UNION ALL SELECT provider, state, stuck_at, state_changed_at, last_error FROM open
                    WHERE indexed_by('resources_of_tenant', id) AND tenant = $1
                    UNION ALL SELECT name, NULL, NULL, NULL, NULL FROM providers
                ) counted
                GROUP BY provider
            )
            SELECT *, now(),
                (SELECT count(*) FROM orphans o JOIN revisions v ON v.id = o.revision_id
                 WHERE v.provider = counts.provider AND $1 IS NULL) AS orphans,
                (SELECT min(inventory_error) FROM accounts
                 WHERE provider = counts.provider AND $1 IS NULL) AS inventory_error
            FROM counts ORDER BY provider",
        );
        Ok(select.bind(tenant).fetch_all(&self.pool).await?)
    }
}
