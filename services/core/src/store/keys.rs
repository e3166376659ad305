//! API keys. The store sees only their hashes.

use sqlx::{FromRow, PgConnection, Row};
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes, column};
use super::events::NewEvent;
use super::paging::{Listing, Page, Select, SortBy};
use super::tenants::ensure_tenant;
use super::{Store, begin};
use crate::caller::Caller;
use crate::error::Result;
use crate::ids::KeyId;
use crate::states::Role;

pub(crate) type TokenHash = [u8; 32];

#[derive(sqlx::FromRow)]
pub(crate) struct Key {
    pub(crate) id: KeyId,
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    pub(crate) description: String,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) revoked_at: Option<OffsetDateTime>,
}

pub(crate) struct NewKey {
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    pub(crate) description: String,
}

/// So any number of calls with made-up keys take one connection.
impl Job for TokenHash {
    type Kind = ();
    type Id = Vec<u8>;
    type Outcome = Caller;

    fn kind(&self) {}

    fn id(&self) -> Vec<u8> {
        self.to_vec()
    }

    async fn run(
        connection: &mut PgConnection,
        hashes: &[Self],
        _: Mode,
    ) -> Result<Outcomes<Self>> {
        let select =
            sqlx::query("SELECT * FROM keys WHERE token_sha256 = ANY($1) AND revoked_at IS NULL");
        let rows = select.bind(column(hashes, |it| &it[..])).fetch_all(connection).await?;
        rows.iter().map(|row| Ok((row.try_get("token_sha256")?, Caller::from_row(row)?))).collect()
    }
}

impl Store {
    pub(crate) async fn insert_key(
        &self,
        actor: &str,
        new: NewKey,
        hash: TokenHash,
    ) -> Result<Key> {
        let mut tx = begin(&self.pool).await?;
        if let Some(tenant) = &new.tenant {
            ensure_tenant(&mut tx, tenant).await?;
        }
        let key: Key = sqlx::query_as(
            "INSERT INTO keys (id, tenant, role, description, token_sha256)
             VALUES ($1, $2, $3, $4, $5) RETURNING *",
        )
        .bind(KeyId::generate())
        .bind(new.tenant)
        .bind(new.role)
        .bind(new.description)
        .bind(hash)
        .fetch_one(&mut *tx)
        .await?;
        NewEvent {
            kind: "key_created",
            actor,
            reason: &key.role.to_string(),
            tenant: key.tenant.as_deref(),
            subject: Some(&key.id.to_string()),
            environment: None,
        }
        .record(&mut *tx)
        .await?;
        tx.commit().await?;
        Ok(key)
    }

    pub(crate) async fn caller_with_token(&self, hash: TokenHash) -> Result<Option<Caller>> {
        self.batchers.callers.read(hash).await
    }

    pub(crate) async fn list_keys(
        &self,
        tenant: Option<String>,
        page: Page<KeyId>,
    ) -> Result<Listing<Key>> {
        Select::new("SELECT * FROM keys WHERE true")
            .and(tenant.is_some(), "indexed_by('keys_of_tenant', id)")
            .filter("tenant =", tenant)
            .page(&self.pool, SortBy::Descending("id"), page, |key: &Key| key.id)
            .await
    }

    pub(crate) async fn revoke_key(&self, actor: &str, id: KeyId) -> Result<Option<Key>> {
        let revoke = sqlx::query_as(
            "WITH revoked AS (
                UPDATE keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $2 RETURNING *
            ), recorded AS (
                INSERT INTO new_events (type, actor, tenant, subject)
                SELECT 'key_revoked', $1, tenant, id::text FROM revoked WHERE revoked_at = now()
            )
            SELECT * FROM revoked",
        );
        Ok(revoke.bind(actor).bind(id).fetch_optional(&self.pool).await?)
    }
}
