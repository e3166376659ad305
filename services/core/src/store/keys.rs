//! API keys. The store sees only their hashes.

use sqlx::{PgConnection, query_file_as};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes};
use super::connections::begin;
use super::events::NewEvent;
use super::paging::{Listing, Page};
use super::tenants::ensure_tenant;
use super::{Result, Store};
use crate::ids::KeyId;
use crate::states::Role;

pub(crate) type TokenHash = [u8; 32];

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) id: KeyId,
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    pub(crate) description: String,
    token_sha256: Vec<u8>,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) revoked_at: Option<OffsetDateTime>,
}

pub(crate) struct NewKey {
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    pub(crate) description: String,
}

/// Batched, so that any number of calls with made-up keys take one connection.
impl Job for TokenHash {
    type Kind = ();
    type Id = Vec<u8>;
    type Outcome = Key;

    fn kind(&self) {}

    fn id(&self) -> Vec<u8> {
        self.to_vec()
    }

    async fn run(connection: &mut PgConnection, hashes: &[Self]) -> Result<Outcomes<Self>> {
        let query = query_file_as!(Key, "queries/keys/get_by_token.sql", hashes as _);
        let keys = query.fetch_all(connection).await?;
        Ok(keys.into_iter().map(|key| (key.token_sha256.clone(), key)).collect())
    }
}

impl Store {
    pub(crate) async fn insert_key(
        &self,
        actor: &str,
        NewKey { tenant, role, description }: NewKey,
        hash: TokenHash,
    ) -> Result<Key> {
        let (mut tx, id, tenant) = (begin(&self.pool).await?, KeyId::generate(), tenant.as_deref());
        if let Some(tenant) = tenant {
            ensure_tenant(&mut tx, tenant).await?;
        }
        let query =
            query_file_as!(Key, "queries/keys/insert.sql", id.0, tenant, role, description, &hash);
        let key = query.fetch_one(&mut *tx).await?;
        let (reason, subject) = (&role.to_string(), Some(&*id.to_string()));
        let event =
            NewEvent { kind: "key_created", actor, reason, tenant, subject, environment: None };
        event.record(&mut tx).await?;
        tx.commit().await?;
        Ok(key)
    }

    /// `None` if it is unknown or revoked.
    pub(crate) async fn key_with_token(&self, hash: TokenHash) -> Result<Option<Key>> {
        self.batchers.keys.read(hash).await
    }

    pub(crate) async fn list_keys(
        &self,
        tenant: Option<String>,
        page: Page<KeyId>,
    ) -> Result<Listing<Key>> {
        let query =
            query_file_as!(Key, "queries/keys/list.sql", page.after as _, page.limit(), tenant);
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    pub(crate) async fn revoke_key(&self, actor: &str, id: KeyId) -> Result<Option<Key>> {
        let query = query_file_as!(Key, "queries/keys/revoke.sql", id.0, actor);
        Ok(query.fetch_optional(&self.pool).await?)
    }
}
