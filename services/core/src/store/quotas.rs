//! Locking an environment's and a tenant's quotas while sandboxes are added under them.

use sqlx::{PgConnection, query_file, query_file_scalar};

use super::connections::begin;
use super::environments::Environment;
use super::tenants::count_sandboxes;
use super::{Quota, Result, Store};

/// The position of whoever is not in the queue: behind all who are.
pub(crate) const UNQUEUED: i64 = i64::MAX;

/// Proof that whoever else could add a sandbox under the same quotas is waiting.
pub(super) struct Quotas {
    of_tenant: Option<i32>,
}

/// Locks the tenant's row if any quota applies. Without quotas, acquires do not wait for each other.
pub(super) async fn lock_quotas(tx: &mut PgConnection, it: &Environment) -> Result<Quotas> {
    let has_own = it.revision.spec.max_sandboxes.is_some();
    if !it.has_quota() {
        return Ok(Quotas { of_tenant: None });
    }
    let lock = query_file_scalar!("queries/tenants/lock.sql", it.revision.tenant, has_own);
    Ok(Quotas { of_tenant: lock.fetch_optional(tx).await?.flatten() })
}

impl Quotas {
    /// The quota with the least room for whoever is at `position` in the queue, if there is any.
    pub(super) async fn tightest(
        &self,
        tx: &mut PgConnection,
        it: &Environment,
        position: i64,
    ) -> Result<Option<Quota>> {
        if !it.has_quota() {
            return Ok(None);
        }
        let (tenant, mut quotas) = (&it.revision.tenant, Vec::new());
        let ahead = query_file!("queries/queue/count_ahead.sql", tenant, it.name, position);
        let ahead = ahead.fetch_one(&mut *tx).await?;
        if let Some(max) = it.revision.spec.max_sandboxes.map(i64::from) {
            let count =
                query_file_scalar!("queries/environments/count_sandboxes.sql", tenant, it.id.0);
            let (used, queued) = (count.fetch_one(&mut *tx).await?, ahead.at_environment);
            quotas.push(Quota { kind: "environment", name: it.name.clone(), max, used, queued });
        }
        if let Some(max) = self.of_tenant.map(i64::from) {
            let (used, queued) = (count_sandboxes(tx, tenant).await?, ahead.at_tenant);
            quotas.push(Quota { kind: "tenant", name: tenant.clone(), max, used, queued });
        }
        Ok(quotas.into_iter().min_by_key(Quota::room))
    }
}

impl Quota {
    /// How many more sandboxes fit.
    pub(super) fn room(&self) -> usize {
        (self.max - self.used - self.queued).try_into().unwrap_or(0)
    }
}

impl Store {
    /// The quota that has no room for `count` more sandboxes just now, if there is one.
    pub(crate) async fn quota_short_of(
        &self,
        it: &Environment,
        count: usize,
    ) -> Result<Option<Quota>> {
        if !it.has_quota() {
            return Ok(None);
        }
        let mut tx = begin(&self.pool).await?;
        let quota = lock_quotas(&mut tx, it).await?.tightest(&mut tx, it, UNQUEUED).await?;
        Ok(quota.filter(|quota| quota.room() < count))
    }
}
