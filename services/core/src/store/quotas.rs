//! Locking an environment's and a tenant's quotas while sandboxes are added under them.

use sqlx::{PgConnection, query_file_scalar};

use super::environments::Environment;
use super::tenants::count_sandboxes;
use super::{Quota, Result};

/// Proof that whoever else could add a sandbox under the same quotas is waiting.
pub(super) struct Quotas {
    of_tenant: Option<i32>,
}

/// Locks the tenant's row if any quota applies. Without quotas, acquires do not wait for each other.
pub(super) async fn lock_quotas(tx: &mut PgConnection, it: &Environment) -> Result<Quotas> {
    let has_own = it.revision.spec.max_sandboxes.is_some();
    if !it.tenant_has_quota && !has_own {
        return Ok(Quotas { of_tenant: None });
    }
    let lock = query_file_scalar!("queries/tenants/lock.sql", it.revision.tenant, has_own);
    Ok(Quotas { of_tenant: lock.fetch_optional(tx).await?.flatten() })
}

impl Quotas {
    /// The quota with the least room, if there is any.
    pub(super) async fn tightest(
        &self,
        tx: &mut PgConnection,
        it: &Environment,
    ) -> Result<Option<Quota>> {
        let (tenant, mut quotas) = (&it.revision.tenant, Vec::new());
        if let Some(max) = it.revision.spec.max_sandboxes {
            let count = query_file_scalar!("queries/environments/count_sandboxes.sql", it.id.0);
            let used = count.fetch_one(&mut *tx).await?;
            quotas.push(Quota {
                kind: "environment",
                name: it.name.clone(),
                max: max.into(),
                used,
            });
        }
        if let Some(max) = self.of_tenant {
            let used = count_sandboxes(tx, tenant).await?;
            quotas.push(Quota { kind: "tenant", name: tenant.clone(), max: max.into(), used });
        }
        Ok(quotas.into_iter().min_by_key(Quota::room))
    }
}

impl Quota {
    /// How many more sandboxes fit.
    pub(super) fn room(&self) -> usize {
        (self.max - self.used).try_into().unwrap_or(0)
    }
}
