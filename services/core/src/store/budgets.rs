//! Budgets, and what was last counted against them. A trigger writes the events of their thresholds.

use std::time::Duration;

use sqlx::{query_file, query_file_as};
use time::OffsetDateTime;

use super::connections::begin;
use super::paging::{Listing, Page};
use super::tenants::ensure_tenant;
use super::{Error, Result, Store, Written};
use crate::states::{BudgetPeriod, BudgetState};

/// What a budget is for.
pub(crate) struct BudgetKey {
    pub(crate) tenant: String,
    /// Empty for the whole tenant.
    pub(crate) environment: String,
    pub(crate) period: BudgetPeriod,
}

pub(crate) struct Budget {
    pub(crate) tenant: String,
    pub(crate) environment: String,
    pub(crate) period: BudgetPeriod,
    pub(crate) amount: f64,
    pub(crate) spent: f64,
    pub(crate) ends_at: OffsetDateTime,
    pub(crate) state: BudgetState,
}

impl Budget {
    pub(crate) fn page_key(&self) -> String {
        format!("{}/{}/{}", self.tenant, self.environment, self.period.to_string().to_lowercase())
    }
}

impl Store {
    pub(crate) async fn set_budget(&self, actor: &str, key: &BudgetKey, amount: f64) -> Result<()> {
        let (BudgetKey { tenant, environment, period }, mut tx) = (key, begin(&self.pool).await?);
        ensure_tenant(&mut tx, tenant).await?;
        let query =
            query_file!("queries/budgets/set.sql", tenant, environment, *period, amount, actor);
        match query.execute(&mut *tx).await?.into() {
            Written::Applied => Ok(tx.commit().await?),
            Written::Stale => Err(Error::NotFound("environment", environment.clone())),
        }
    }

    pub(crate) async fn delete_budget(&self, actor: &str, key: &BudgetKey) -> Result<Written> {
        let query = query_file!(
            "queries/budgets/delete.sql",
            key.tenant,
            key.environment,
            key.period,
            actor
        );
        Ok(query.execute(&self.pool).await?.into())
    }

    pub(crate) async fn list_budgets(
        &self,
        tenant: Option<&str>,
        page: Page<String>,
    ) -> Result<Listing<Budget>> {
        let (after, limit) = (page.after.as_deref(), page.limit());
        let query =
            query_file_as!(Budget, "queries/budgets/list.sql", tenant, None::<&str>, after, limit);
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    /// Those that hold for an environment: its own, and its tenant's.
    pub(crate) async fn budgets_over(
        &self,
        tenant: &str,
        environment: &str,
    ) -> Result<Vec<Budget>> {
        let query = query_file_as!(
            Budget,
            "queries/budgets/list.sql",
            tenant,
            environment,
            None::<&str>,
            None::<i64>
        );
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub(crate) async fn claim_due_budget(&self, claim_ttl: Duration) -> Result<Option<BudgetKey>> {
        let query = query_file_as!(BudgetKey, "queries/budgets/claim_due.sql", claim_ttl);
        Ok(query.fetch_optional(&self.pool).await?)
    }

    pub(crate) async fn record_spent(
        &self,
        BudgetKey { tenant, environment, period }: &BudgetKey,
        (spent, until): (f64, OffsetDateTime),
        due_in: Duration,
    ) -> Result<()> {
        let query = query_file!(
            "queries/budgets/record.sql",
            tenant,
            environment,
            *period,
            spent,
            until,
            due_in
        );
        query.execute(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn count_budgets(&self) -> Result<Vec<(BudgetState, i64)>> {
        let query =
            query_file!("queries/budgets/count_by_state.sql").map(|it| (it.state, it.count));
        Ok(query.fetch_all(&self.pool).await?)
    }
}
