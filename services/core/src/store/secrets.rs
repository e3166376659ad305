//! Secrets and their versions. The store sees them only sealed.

use sqlx::{PgConnection, query_file, query_file_as};
use time::OffsetDateTime;

use super::connections::begin;
use super::dependents::{Dependency, ensure_unused};
use super::events::NewEvent;
use super::paging::{Listing, Page};
use super::tenants::ensure_tenant;
use super::{Error, Result, Store};
use crate::ids::SecretId;

pub(crate) struct Secret {
    pub(crate) id: SecretId,
    pub(crate) tenant: String,
    pub(crate) name: String,
    pub(crate) version: i32,
    pub(crate) updated_at: OffsetDateTime,
    pub(crate) closed_to_callers: bool,
    pub(crate) is_credential: bool,
}

pub(crate) struct SecretVersion {
    pub(crate) id: i64,
    pub(crate) name: String,
    pub(crate) is_newest: bool,
    pub(crate) sealed: Vec<u8>,
}

fn event<'a>(kind: &'static str, actor: &'a str, tenant: &'a str, name: &'a str) -> NewEvent<'a> {
    NewEvent { kind, actor, tenant: Some(tenant), subject: Some(name), ..NewEvent::default() }
}

async fn get(tx: &mut PgConnection, tenant: &str, name: &str) -> Result<Secret> {
    let query = query_file_as!(Secret, "queries/secrets/get.sql", tenant, &[name.to_owned()]);
    query.fetch_optional(tx).await?.ok_or_else(|| Error::NotFound("secret", name.into()))
}

impl Store {
    pub(crate) async fn insert_secret_version(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        sealed: &[u8],
        closes: bool,
    ) -> Result<Secret> {
        let (mut tx, id) = (begin(&self.pool).await?, SecretId::generate());
        ensure_tenant(&mut tx, tenant).await?;
        query_file!("queries/secrets/insert_version.sql", id.0, tenant, name, sealed, closes)
            .execute(&mut *tx)
            .await?;
        let secret = get(&mut tx, tenant, name).await?;
        let reason = &format!("version {}", secret.version);
        NewEvent { reason, ..event("secret_set", actor, tenant, name) }.record(&mut tx).await?;
        tx.commit().await?;
        Ok(secret)
    }

    pub(crate) async fn set_secret_closed(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        is_closed: bool,
    ) -> Result<Secret> {
        let mut tx = begin(&self.pool).await?;
        let query = query_file!("queries/secrets/set_closed.sql", tenant, name, is_closed);
        query.execute(&mut *tx).await?;
        let secret = get(&mut tx, tenant, name).await?;
        let kind = if is_closed { "secret_closed" } else { "secret_opened" };
        event(kind, actor, tenant, name).record(&mut tx).await?;
        tx.commit().await?;
        Ok(secret)
    }

    /// Those of the named secrets that exist.
    pub(crate) async fn secrets(&self, tenant: &str, names: &[String]) -> Result<Vec<Secret>> {
        let query = query_file_as!(Secret, "queries/secrets/get.sql", tenant, names);
        Ok(query.fetch_all(&self.reserve).await?)
    }

    /// The newest version of each named secret, and those of its versions that are pinned.
    pub(crate) async fn secret_versions(
        &self,
        tenant: &str,
        names: &[String],
        pinned: &[i64],
    ) -> Result<Vec<SecretVersion>> {
        let query = query_file_as!(
            SecretVersion,
            "queries/secrets/get_versions.sql",
            tenant,
            names,
            pinned
        );
        Ok(query.fetch_all(&self.reserve).await?)
    }

    pub(crate) async fn list_secrets(
        &self,
        tenant: Option<String>,
        page: Page<SecretId>,
    ) -> Result<Listing<Secret>> {
        let (after, limit) = (page.after, page.limit());
        let query = query_file_as!(Secret, "queries/secrets/list.sql", after as _, limit, tenant);
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    pub(crate) async fn delete_secret(&self, actor: &str, tenant: &str, name: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let delete = query_file!("queries/secrets/delete.sql", tenant, name);
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::NotFound("secret", name.into()));
        }
        ensure_unused(&mut tx, Dependency::Secret { tenant, name }).await?;
        event("secret_deleted", actor, tenant, name).record(&mut tx).await?;
        Ok(tx.commit().await?)
    }
}
