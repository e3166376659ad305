//! Counts of what is unfinished.

use sqlx::{query_file, query_file_as};
use time::OffsetDateTime;

use super::{Result, Store};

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
    pub(crate) oldest_pending_at: Option<OffsetDateTime>,
    pub(crate) read_at: OffsetDateTime,
    pub(crate) cleanup_error: Option<String>,
    pub(crate) inventory_error: Option<String>,
}

impl Store {
    pub(crate) async fn add_up_counts(&self) -> Result<()> {
        query_file!("queries/deployment/add_up_counts.sql").execute(&self.pool).await?;
        Ok(())
    }

    /// One row for each provider that is registered or has unfinished rows. Orphans and the
    /// inventory belong to no tenant, so they show only without one.
    pub(crate) async fn counts_by_provider(
        &self,
        tenant: Option<&str>,
    ) -> Result<Vec<ProviderCounts>> {
        let query =
            query_file_as!(ProviderCounts, "queries/deployment/count_by_provider.sql", tenant);
        Ok(query.fetch_all(&self.pool).await?)
    }
}
