//! The registry of providers.

use sqlx::{query_file, query_file_as};
use time::OffsetDateTime;

use super::connections::{begin, with_timeout};
use super::dependents::{Dependency, ensure_unused};
use super::error::violated;
use super::events::NewEvent;
use super::paging::{Listing, Page};
use super::{Error, Result, Store};

/// Where a provider's workers are, and the credentials for them.
#[derive(Clone)]
pub(crate) struct Provider {
    pub(crate) name: String,
    pub(crate) endpoints: Vec<String>,
    pub(crate) sealed_token: Option<Vec<u8>>,
    pub(crate) ca_cert: Option<String>,
    pub(crate) client_cert: Option<String>,
    pub(crate) sealed_client_key: Option<Vec<u8>>,
    pub(crate) allow_plaintext: bool,
    /// The database sets these two.
    pub(crate) created_at: OffsetDateTime,
    pub(crate) updated_at: OffsetDateTime,
}

impl Provider {
    /// One with no endpoint and no credentials.
    pub(crate) fn named(name: String) -> Self {
        Self {
            name,
            endpoints: Vec::new(),
            sealed_token: None,
            ca_cert: None,
            client_cert: None,
            sealed_client_key: None,
            allow_plaintext: false,
            created_at: OffsetDateTime::UNIX_EPOCH,
            updated_at: OffsetDateTime::UNIX_EPOCH,
        }
    }
}

fn event<'a>(kind: &'static str, actor: &'a str, provider: &'a str) -> NewEvent<'a> {
    NewEvent { kind, actor, subject: Some(provider), ..NewEvent::default() }
}

impl Store {
    pub(crate) async fn provider(&self, name: &str) -> Result<Option<Provider>> {
        let query = query_file_as!(Provider, "queries/providers/get.sql", name);
        with_timeout(query.fetch_optional(&self.reserve)).await
    }

    pub(crate) async fn list_providers(&self, page: Page<String>) -> Result<Listing<Provider>> {
        let query =
            query_file_as!(Provider, "queries/providers/list.sql", page.after, page.limit());
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    pub(crate) async fn insert_provider(&self, actor: &str, new: Provider) -> Result<Provider> {
        let mut tx = begin(&self.pool).await?;
        let query = query_file_as!(
            Provider,
            "queries/providers/insert.sql",
            new.name,
            &new.endpoints,
            new.sealed_token,
            new.ca_cert,
            new.client_cert,
            new.sealed_client_key,
            new.allow_plaintext,
        );
        let provider = match query.fetch_one(&mut *tx).await {
            Err(error) if violated(&error) == Some("providers_pkey") => {
                return Err(Error::AlreadyExists("provider", new.name));
            }
            provider => provider?,
        };
        event("provider_created", actor, &new.name).record(&mut tx).await?;
        tx.commit().await?;
        Ok(provider)
    }

    /// Replaces a provider by what `edit` makes of it, unless that refuses.
    pub(crate) async fn update_provider<E>(
        &self,
        actor: &str,
        name: &str,
        edit: impl FnOnce(Provider) -> Result<Provider, E>,
    ) -> Result<Result<Provider, E>> {
        let mut tx = begin(&self.pool).await?;
        let lock = query_file_as!(Provider, "queries/providers/lock.sql", name);
        let old = lock.fetch_optional(&mut *tx).await?;
        let new = match edit(old.ok_or_else(|| Error::NotFound("provider", name.into()))?) {
            Ok(new) => new,
            refusal => return Ok(refusal),
        };
        let query = query_file_as!(
            Provider,
            "queries/providers/update.sql",
            name,
            &new.endpoints,
            new.sealed_token,
            new.ca_cert,
            new.client_cert,
            new.sealed_client_key,
            new.allow_plaintext,
        );
        let provider = query.fetch_one(&mut *tx).await?;
        event("provider_updated", actor, name).record(&mut tx).await?;
        tx.commit().await?;
        Ok(Ok(provider))
    }

    pub(crate) async fn delete_provider(&self, actor: &str, name: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let delete = query_file!("queries/providers/delete.sql", name);
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::NotFound("provider", name.into()));
        }
        ensure_unused(&mut tx, Dependency::Provider(name)).await?;
        event("provider_deleted", actor, name).record(&mut tx).await?;
        Ok(tx.commit().await?)
    }
}
