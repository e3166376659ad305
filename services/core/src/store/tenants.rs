//! Tenants and their quotas.

use sqlx::{PgConnection, query_file, query_file_as, query_file_scalar};

use super::connections::begin;
use super::events::NewEvent;
use super::paging::{Listing, Page};
use super::{Result, Store};

pub(crate) struct Tenant {
    pub(crate) name: String,
    pub(crate) max_sandboxes: Option<i32>,
    pub(crate) sandboxes: i64,
}

pub(super) async fn ensure_tenant(tx: &mut PgConnection, name: &str) -> Result<()> {
    query_file!("queries/tenants/insert.sql", name).execute(tx).await?;
    Ok(())
}

pub(super) async fn count_sandboxes(tx: &mut PgConnection, name: &str) -> Result<i64> {
    Ok(query_file_scalar!("queries/tenants/count_sandboxes.sql", name).fetch_one(tx).await?)
}

impl Store {
    pub(crate) async fn list_tenants(&self, page: Page<String>) -> Result<Listing<Tenant>> {
        let query = query_file_as!(Tenant, "queries/tenants/list.sql", page.after, page.limit());
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    pub(crate) async fn set_tenant_quota(
        &self,
        actor: &str,
        name: &str,
        max_sandboxes: Option<i32>,
    ) -> Result<Tenant> {
        let mut tx = begin(&self.pool).await?;
        query_file!("queries/tenants/set_quota.sql", name, max_sandboxes).execute(&mut *tx).await?;
        let reason = &max_sandboxes.map_or("no limit".into(), |max| format!("{max} sandboxes"));
        let (kind, tenant) = ("tenant_quota_set", Some(name));
        NewEvent { kind, actor, reason, tenant, ..NewEvent::default() }.record(&mut tx).await?;
        let sandboxes = count_sandboxes(&mut tx, name).await?;
        tx.commit().await?;
        Ok(Tenant { name: name.into(), max_sandboxes, sandboxes })
    }
}
