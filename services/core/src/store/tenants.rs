//! Tenants and their quotas.

use sqlx::PgConnection;

use super::events::NewEvent;
use super::paging::{Listing, Page, Select, SortBy};
use super::{Store, begin};
use crate::error::Result;

#[derive(sqlx::FromRow)]
pub(crate) struct Tenant {
    pub(crate) name: String,
    pub(crate) max_sandboxes: Option<i32>,
    pub(crate) sandboxes: i64,
}

macro_rules! select_tenants {
    ($condition:literal) => {
        concat!(
            "SELECT name, max_sandboxes, (
                SELECT count(*) FROM resources
                WHERE indexed_by('resources_of_tenant', id) AND tenant = t.name AND kind = 'sandbox' AND",
            costs_money!(),
            ") AS sandboxes FROM tenants t WHERE ",
            $condition
        )
    };
}

pub(super) async fn ensure_tenant(transaction: &mut PgConnection, name: &str) -> Result<()> {
    let insert = sqlx::query("INSERT INTO tenants (name) VALUES ($1) ON CONFLICT DO NOTHING");
    insert.bind(name).execute(transaction).await?;
    Ok(())
}

pub(super) async fn tenant(transaction: &mut PgConnection, name: &str) -> Result<Tenant> {
    Ok(sqlx::query_as(select_tenants!("name = $1")).bind(name).fetch_one(transaction).await?)
}

impl Store {
    pub(crate) async fn list_tenants(&self, page: Page<String>) -> Result<Listing<Tenant>> {
        let key = |tenant: &Tenant| tenant.name.clone();
        Select::new(select_tenants!("true"))
            .page(&self.pool, SortBy::Ascending("name"), page, key)
            .await
    }

    pub(crate) async fn set_tenant_quota(
        &self,
        actor: &str,
        name: &str,
        max_sandboxes: Option<i32>,
    ) -> Result<Tenant> {
        let mut tx = begin(&self.pool).await?;
        sqlx::query(
            "INSERT INTO tenants (name, max_sandboxes) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET max_sandboxes = $2",
        )
        .bind(name)
        .bind(max_sandboxes)
        .execute(&mut *tx)
        .await?;
        let reason = &max_sandboxes.map_or("no limit".into(), |max| format!("{max} sandboxes"));
        NewEvent {
            kind: "tenant_quota_set",
            actor,
            reason,
            tenant: Some(name),
            ..NewEvent::default()
        }
        .record(&mut *tx)
        .await?;
        let tenant = tenant(&mut tx, name).await?;
        tx.commit().await?;
        Ok(tenant)
    }
}
