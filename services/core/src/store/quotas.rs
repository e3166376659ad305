//! Holding an environment's and a tenant's quotas while sandboxes are added under them.

use sqlx::PgConnection;

use super::environments::Environment;
use super::tenants;
use crate::error::{Error, Reason, Result};

/// Proof that whoever else could add a sandbox under the same quotas is waiting.
pub(super) struct Quotas {
    apply: bool,
}

/// Locks the tenant's row if any quota applies. Without quotas, acquires do not wait for each other.
pub(super) async fn hold_quotas(
    tx: &mut PgConnection,
    environment: &Environment,
) -> Result<Quotas> {
    let lock = sqlx::query(
        "SELECT FROM tenants WHERE name = $1 AND (max_sandboxes IS NOT NULL OR $2) FOR NO KEY UPDATE",
    );
    let revision = &environment.revision;
    let lock = lock.bind(&revision.tenant).bind(revision.spec.max_sandboxes.is_some());
    Ok(Quotas { apply: lock.execute(tx).await?.rows_affected() > 0 })
}

impl Quotas {
    /// How many more sandboxes the tighter quota allows, and which quota that is.
    pub(super) async fn room(
        &self,
        tx: &mut PgConnection,
        it: &Environment,
    ) -> Result<Option<(i64, String)>> {
        if !self.apply {
            return Ok(None);
        }
        let count = sqlx::query_scalar(concat!(
            "SELECT count(*) FROM resources WHERE environment_id = $1 AND kind = 'sandbox' AND",
            costs_money!()
        ));
        let in_environment: i64 = count.bind(it.id).fetch_one(&mut *tx).await?;
        let tenant = tenants::tenant(tx, &it.revision.tenant).await?;
        let quotas = [
            ("environment", &it.name, it.revision.spec.max_sandboxes, in_environment),
            ("tenant", &tenant.name, tenant.max_sandboxes, tenant.sandboxes),
        ];
        let rooms = quotas.into_iter().filter_map(|(kind, name, max, used)| {
            max.map(|max| {
                (i64::from(max) - used, format!("the {kind} {name} has {used} of its {max}"))
            })
        });
        Ok(rooms.min())
    }

    /// How many more fit. It fails if none does.
    pub(super) async fn ensure_room(
        &self,
        tx: &mut PgConnection,
        environment: &Environment,
    ) -> Result<usize> {
        match self.room(tx, environment).await? {
            Some((..=0, quota)) => Err(Error::new(
                Reason::QuotaExceeded,
                format!(
                    "{quota} sandboxes, counting idle ones and owed teardowns; release a lease, \
                     see `leasehold cleanup list`, or raise max_sandboxes"
                ),
            )),
            room => Ok(room.and_then(|(room, _)| room.try_into().ok()).unwrap_or(usize::MAX)),
        }
    }
}
