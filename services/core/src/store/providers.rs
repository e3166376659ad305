//! The registry of providers.

use sqlx::Postgres;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryAs;
use time::OffsetDateTime;

use super::events::NewEvent;
use super::needs::{Needed, first_need};
use super::paging::{Listing, Page, Select, SortBy};
use super::{Store, begin, promptly, violates};
use crate::error::{Error, Reason, Result};

#[derive(Clone, sqlx::FromRow)]
pub(crate) struct Provider {
    pub(crate) name: String,
    #[sqlx(flatten)]
    pub(crate) reach: Reach,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) updated_at: OffsetDateTime,
}

/// Where a provider's workers are, and the credentials for them.
#[derive(Clone, Default, sqlx::FromRow)]
pub(crate) struct Reach {
    pub(crate) endpoints: Vec<String>,
    pub(crate) sealed_token: Option<Vec<u8>>,
    pub(crate) ca_cert: Option<String>,
    pub(crate) client_cert: Option<String>,
    pub(crate) sealed_client_key: Option<Vec<u8>>,
    pub(crate) allow_plaintext: bool,
}

impl Reach {
    /// `$1` is the provider's name, and the rest are the fields in order.
    fn write<'a>(
        &'a self,
        sql: &'static str,
        name: &'a str,
    ) -> QueryAs<'a, Postgres, Provider, PgArguments> {
        sqlx::query_as(sql)
            .bind(name)
            .bind(&self.endpoints)
            .bind(&self.sealed_token)
            .bind(&self.ca_cert)
            .bind(&self.client_cert)
            .bind(&self.sealed_client_key)
            .bind(self.allow_plaintext)
    }
}

fn event<'a>(kind: &'static str, actor: &'a str, provider: &'a str) -> NewEvent<'a> {
    NewEvent { kind, actor, subject: Some(provider), ..NewEvent::default() }
}

impl Store {
    pub(crate) async fn provider(&self, name: &str) -> Result<Option<Provider>> {
        let select = sqlx::query_as("SELECT * FROM providers WHERE name = $1");
        promptly(select.bind(name).fetch_optional(&self.reserve)).await
    }

    pub(crate) async fn list_providers(&self, page: Page<String>) -> Result<Listing<Provider>> {
        Select::new("SELECT * FROM providers WHERE true")
            .page(&self.pool, SortBy::Ascending("name"), page, |it: &Provider| it.name.clone())
            .await
    }

    pub(crate) async fn insert_provider(
        &self,
        actor: &str,
        name: &str,
        reach: &Reach,
    ) -> Result<Provider> {
        let mut tx = begin(&self.pool).await?;
        let insert = "INSERT INTO providers (name, endpoints, sealed_token, ca_cert, client_cert,
                          sealed_client_key, allow_plaintext)
                      VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *";
        let inserted = reach.write(insert, name).fetch_one(&mut *tx).await;
        if inserted.as_ref().is_err_and(|error| violates(error, "providers_pkey")) {
            let message = format!("the provider {name} exists; update it, or choose another name");
            return Err(Error::new(Reason::AlreadyExists, message));
        }
        let provider = inserted?;
        event("provider_created", actor, name).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(provider)
    }

    pub(crate) async fn update_provider(
        &self,
        actor: &str,
        name: &str,
        edit: impl FnOnce(Reach) -> Result<Reach>,
    ) -> Result<Provider> {
        let mut tx = begin(&self.pool).await?;
        let select = sqlx::query_as("SELECT * FROM providers WHERE name = $1 FOR NO KEY UPDATE");
        let reach = select.bind(name).fetch_optional(&mut *tx).await?;
        let reach = edit(reach.ok_or_else(|| Error::not_found("provider", name))?)?;
        let update = "UPDATE providers SET endpoints = $2, sealed_token = $3, ca_cert = $4,
                          client_cert = $5, sealed_client_key = $6, allow_plaintext = $7, updated_at = now()
                      WHERE name = $1 RETURNING *";
        let provider = reach.write(update, name).fetch_one(&mut *tx).await?;
        event("provider_updated", actor, name).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(provider)
    }

    pub(crate) async fn delete_provider(&self, actor: &str, name: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        // Deleting first waits for those who are about to use it, so the check below sees them.
        let delete = sqlx::query("DELETE FROM providers WHERE name = $1").bind(name);
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("provider", name));
        }
        let need = first_need(&mut tx, Needed::Provider(name)).await?;
        if let Some(need) = need {
            return Err(Error::new(
                Reason::InUse,
                format!("the provider {name} is needed by {need}"),
            ));
        }
        event("provider_deleted", actor, name).record(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
