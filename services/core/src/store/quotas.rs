//! Holding an environment's and a tenant's quotas while sandboxes are added under them.

use sqlx::PgConnection;

use super::environments::Environment;
use super::tenants;
use crate::error::{Error, Reason, Result};

/// Proof that whoever else could add a sandbox under the same quotas is waiting.
pub(super) struct Quotas {
    of_tenant: Option<i32>,
}

/// How many more sandboxes fit, and the refusal for any beyond those.
pub(super) struct Room {
    pub(super) left: usize,
    pub(super) refusal: Error,
}

/// Locks the tenant's row if any quota applies. Without quotas, acquires do not wait for each other.
pub(super) async fn hold_quotas(
    tx: &mut PgConnection,
    environment: &Environment,
) -> Result<Quotas> {
    if !environment.tenant_has_quota && environment.revision.spec.max_sandboxes.is_none() {
        return Ok(Quotas { of_tenant: None });
    }
    let lock = sqlx::query_scalar::<_, Option<i32>>(
        "SELECT max_sandboxes FROM tenants WHERE name = $1 AND (max_sandboxes IS NOT NULL OR $2) FOR NO KEY UPDATE",
    );
    let revision = &environment.revision;
    let lock = lock.bind(&revision.tenant).bind(revision.spec.max_sandboxes.is_some());
    Ok(Quotas { of_tenant: lock.fetch_optional(tx).await?.flatten() })
}

impl Quotas {
    /// Under the tighter quota. `None` if there is none.
    pub(super) async fn room(
        &self,
        tx: &mut PgConnection,
        it: &Environment,
    ) -> Result<Option<Room>> {
        let (tenant, mut rooms) = (&it.revision.tenant, Vec::new());
        if let Some(max) = it.revision.spec.max_sandboxes {
            let count = sqlx::query_scalar(concat!(
                "SELECT count(*) FROM resources
                 WHERE indexed_by('resources_of_environment', id) AND environment_id = $1 AND kind = 'sandbox' AND",
                costs_money!()
            ));
            rooms.push(Room::under(
                "environment",
                &it.name,
                max,
                count.bind(it.id).fetch_one(&mut *tx).await?,
            ));
        }
        if let Some(max) = self.of_tenant {
            rooms.push(Room::under(
                "tenant",
                tenant,
                max,
                tenants::tenant(tx, tenant).await?.sandboxes,
            ));
        }
        Ok(rooms.into_iter().min_by_key(|room| room.left))
    }
}

impl Room {
    fn under(kind: &str, name: &str, max: i32, used: i64) -> Self {
        let message = format!(
            "the {kind} {name} has {} of its {max} sandboxes, counting idle ones and owed teardowns; \
             release a lease, see `leasehold cleanup list`, or raise max_sandboxes",
            used.max(max.into())
        );
        let left = (i64::from(max) - used).try_into().unwrap_or(0);
        Self { left, refusal: Error::new(Reason::QuotaExceeded, message) }
    }
}
