//! The registry of providers.

use time::OffsetDateTime;

use super::events::NewEvent;
use super::needs::{Needed, first_need};
use super::paging::{Listing, Order, Page, Select};
use super::{Store, promptly, violates};
use crate::error::{Error, Reason, Result};

#[derive(Clone, sqlx::FromRow)]
pub(crate) struct Provider {
    pub(crate) name: String,
    pub(crate) endpoints: Vec<String>,
    pub(crate) sealed_token: Option<Vec<u8>>,
    pub(crate) created_at: OffsetDateTime,
}

fn event<'a>(kind: &'static str, actor: &'a str, provider: &'a str) -> NewEvent<'a> {
    NewEvent { kind, actor, subject: Some(provider), ..NewEvent::default() }
}

impl Store {
    pub(crate) async fn provider(&self, name: &str) -> Result<Option<Provider>> {
        let select = sqlx::query_as("SELECT * FROM providers WHERE name = $1");
        promptly(select.bind(name).fetch_optional(&self.pool)).await
    }

    pub(crate) async fn list_providers(&self, page: Page<String>) -> Result<Listing<Provider>> {
        Select::new("SELECT * FROM providers WHERE true")
            .page(&self.pool, Order::Ascending("name"), page, |it: &Provider| it.name.clone())
            .await
    }

    pub(crate) async fn insert_provider(
        &self,
        actor: &str,
        name: &str,
        endpoints: &[String],
        sealed_token: Option<Vec<u8>>,
    ) -> Result<Provider> {
        let mut tx = self.pool.begin().await?;
        let inserted = sqlx::query_as(
            "INSERT INTO providers (name, endpoints, sealed_token) VALUES ($1, $2, $3) RETURNING *",
        )
        .bind(name)
        .bind(endpoints)
        .bind(sealed_token)
        .fetch_one(&mut *tx)
        .await;
        if inserted.as_ref().is_err_and(|error| violates(error, "providers_pkey")) {
            let message = format!("the provider {name} exists; update it, or choose another name");
            return Err(Error::new(Reason::AlreadyExists, message));
        }
        let provider = inserted?;
        event("provider_created", actor, name).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(provider)
    }

    /// `None` leaves a field as it is.
    pub(crate) async fn update_provider(
        &self,
        actor: &str,
        name: &str,
        endpoints: Option<Vec<String>>,
        sealed_token: Option<Option<Vec<u8>>>,
    ) -> Result<Provider> {
        let mut tx = self.pool.begin().await?;
        let provider = sqlx::query_as(
            "UPDATE providers SET endpoints = coalesce($2, endpoints),
                sealed_token = CASE WHEN $3 THEN $4 ELSE sealed_token END
             WHERE name = $1 RETURNING *",
        )
        .bind(name)
        .bind(endpoints)
        .bind(sealed_token.is_some())
        .bind(sealed_token.flatten())
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| Error::not_found("provider", name))?;
        event("provider_updated", actor, name).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(provider)
    }

    pub(crate) async fn delete_provider(&self, actor: &str, name: &str) -> Result<()> {
        let mut tx = self.pool.begin().await?;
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
