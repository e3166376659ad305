//! Secrets and their versions. The store sees them only sealed.

use sqlx::PgConnection;
use time::OffsetDateTime;

use super::events::NewEvent;
use super::migration_steps::old_replicas_would;
use super::needs::{Needed, first_need};
use super::paging::{Listing, Page, Select, SortBy};
use super::providers::Provider;
use super::tenants::ensure_tenant;
use super::{BATCH, Store, begin};
use crate::error::{Error, Reason, Result};
use crate::ids::SecretId;
use crate::keyring::Keyring;

#[derive(sqlx::FromRow)]
pub(crate) struct Secret {
    pub(crate) id: SecretId,
    pub(crate) tenant: String,
    pub(crate) name: String,
    pub(crate) version: i32,
    pub(crate) updated_at: OffsetDateTime,
    pub(crate) closed_to_callers: bool,
    pub(crate) is_credential: bool,
}

#[derive(sqlx::FromRow)]
pub(crate) struct SecretVersion {
    pub(crate) id: i64,
    pub(crate) name: String,
    pub(crate) is_newest: bool,
    pub(crate) sealed: Vec<u8>,
}

/// What a secret's values are sealed for.
pub(crate) fn secret_owner(tenant: &str, name: &str) -> String {
    format!("the secret {tenant}/{name}")
}

/// What a provider's token is sealed for.
pub(crate) fn token_owner(provider: &str) -> String {
    format!("the token of the provider {provider}")
}

/// What a provider's TLS key is sealed for.
pub(crate) fn client_key_owner(provider: &str) -> String {
    format!("the client key of the provider {provider}")
}

fn event<'a>(kind: &'static str, actor: &'a str, tenant: &'a str, name: &'a str) -> NewEvent<'a> {
    NewEvent { kind, actor, tenant: Some(tenant), subject: Some(name), ..NewEvent::default() }
}

async fn secret(tx: &mut PgConnection, tenant: &str, name: &str) -> Result<Secret> {
    let select =
        sqlx::query_as("SELECT * FROM secrets_with_access WHERE tenant = $1 AND name = $2");
    let found = select.bind(tenant).bind(name).fetch_optional(tx).await?;
    found.ok_or_else(|| Error::not_found("secret", name))
}

impl Store {
    pub(crate) async fn insert_secret_version(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        sealed: Vec<u8>,
        closes: bool,
    ) -> Result<Secret> {
        self.ensure_closable(closes).await?;
        let mut tx = begin(&self.pool).await?;
        ensure_tenant(&mut tx, tenant).await?;
        sqlx::query(
            "WITH secret AS (
                INSERT INTO secrets (id, tenant, name) VALUES ($1, $2, $3)
                ON CONFLICT (tenant, name)
                    DO UPDATE SET version = secrets.version + 1, updated_at = now()
                RETURNING id, version
            ), closed AS (
                INSERT INTO secret_closures SELECT id, 'admin' FROM secret WHERE $5 ON CONFLICT DO NOTHING
            )
            INSERT INTO secret_versions (secret_id, version, sealed) SELECT id, version, $4 FROM secret",
        )
        .bind(SecretId::generate())
        .bind(tenant)
        .bind(name)
        .bind(sealed)
        .bind(closes)
        .execute(&mut *tx)
        .await?;
        let secret = secret(&mut tx, tenant, name).await?;
        let reason = &format!("version {}", secret.version);
        NewEvent { reason, ..event("secret_set", actor, tenant, name) }.record(&mut *tx).await?;
        tx.commit().await?;
        Ok(secret)
    }

    pub(crate) async fn close_secret(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        is_closed: bool,
    ) -> Result<Secret> {
        self.ensure_closable(is_closed).await?;
        let mut tx = begin(&self.pool).await?;
        let update = sqlx::query(
            "WITH secret AS (
                SELECT id FROM secrets WHERE tenant = $1 AND name = $2 FOR NO KEY UPDATE
            ), opened AS (
                DELETE FROM secret_closures WHERE secret_id = (SELECT id FROM secret) AND cause = 'admin' AND NOT $3
            )
            INSERT INTO secret_closures SELECT id, 'admin' FROM secret WHERE $3 ON CONFLICT DO NOTHING",
        );
        update.bind(tenant).bind(name).bind(is_closed).execute(&mut *tx).await?;
        let secret = secret(&mut tx, tenant, name).await?;
        let kind = if is_closed { "secret_closed" } else { "secret_opened" };
        event(kind, actor, tenant, name).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(secret)
    }

    async fn ensure_closable(&self, closes: bool) -> Result<()> {
        if closes && self.has_old_replicas().await? {
            return Err(old_replicas_would("give a closed secret to callers"));
        }
        Ok(())
    }

    /// One of the named secrets that callers may not use.
    pub(crate) async fn first_closed_secret(
        &self,
        tenant: &str,
        names: &[&String],
    ) -> Result<Option<Secret>> {
        let select = sqlx::query_as(
            "SELECT * FROM secrets_with_access WHERE tenant = $1 AND name = ANY($2) AND (closed_to_callers OR is_credential) LIMIT 1",
        );
        Ok(select.bind(tenant).bind(names).fetch_optional(&self.reserve).await?)
    }

    /// The newest version of each named secret, and those of them that are pinned.
    pub(crate) async fn secret_versions(
        &self,
        tenant: &str,
        names: &[&str],
        pinned: &[i64],
    ) -> Result<Vec<SecretVersion>> {
        let select = sqlx::query_as(
            "SELECT v.id, s.name, v.version = s.version AS is_newest, v.sealed
             FROM secrets s JOIN secret_versions v ON v.secret_id = s.id
             WHERE s.tenant = $1 AND s.name = ANY($2) AND (v.version = s.version OR v.id = ANY($3))",
        );
        Ok(select.bind(tenant).bind(names).bind(pinned).fetch_all(&self.reserve).await?)
    }

    pub(crate) async fn list_secrets(
        &self,
        tenant: Option<String>,
        page: Page<SecretId>,
    ) -> Result<Listing<Secret>> {
        Select::new("SELECT * FROM secrets_with_access WHERE true")
            .filter("tenant =", tenant)
            .page(&self.pool, SortBy::Descending("id"), page, |secret: &Secret| secret.id)
            .await
    }

    pub(crate) async fn delete_secret(&self, actor: &str, tenant: &str, name: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        // Deleting first waits for those who are about to use it, so the check below sees them.
        let delete = sqlx::query("DELETE FROM secrets WHERE tenant = $1 AND name = $2");
        if delete.bind(tenant).bind(name).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("secret", name));
        }
        if let Some(need) = first_need(&mut tx, Needed::Secret { tenant, name }).await? {
            return Err(Error::new(
                Reason::InUse,
                format!("the secret {name} is needed by {need}"),
            ));
        }
        event("secret_deleted", actor, tenant, name).record(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// The fingerprints of the encryption keys under which anything is sealed.
    pub(crate) async fn key_fingerprints_in_use(&self) -> Result<Vec<Vec<u8>>> {
        let select = sqlx::query_scalar(
            "SELECT substring(sealed FOR 8) FROM secret_versions
             UNION SELECT substring(sealed FOR 8)
                FROM providers, unnest(ARRAY[sealed_token, sealed_client_key]) sealed WHERE sealed IS NOT NULL",
        );
        Ok(select.fetch_all(&self.pool).await?)
    }

    /// Seals a batch of values anew under the keyring's first key, and says how many there were.
    pub(crate) async fn reseal_batch(&self, actor: &str, keyring: &Keyring) -> Result<i64> {
        let (fingerprint, _) = keyring.first()?;
        let reseal = |owner: String, sealed: &[u8]| {
            keyring
                .seal(&owner, secrecy::ExposeSecret::expose_secret(&keyring.open(&owner, sealed)?))
        };
        let mut tx = begin(&self.pool).await?;
        let providers: Vec<Provider> = sqlx::query_as(
            "SELECT * FROM providers
             WHERE substring(sealed_token FOR 8) <> $1 OR substring(sealed_client_key FOR 8) <> $1
             ORDER BY name LIMIT $2 FOR NO KEY UPDATE",
        )
        .bind(fingerprint)
        .bind(BATCH)
        .fetch_all(&mut *tx)
        .await?;
        for Provider { name, reach, .. } in &providers {
            let token = reach.sealed_token.as_ref().map(|it| reseal(token_owner(name), it));
            let key = reach.sealed_client_key.as_ref().map(|it| reseal(client_key_owner(name), it));
            let update =
                "UPDATE providers SET sealed_token = $2, sealed_client_key = $3 WHERE name = $1";
            let update =
                sqlx::query(update).bind(name).bind(token.transpose()?).bind(key.transpose()?);
            update.execute(&mut *tx).await?;
        }
        let versions: Vec<(i64, String, String, Vec<u8>)> = sqlx::query_as(
            "SELECT v.id, s.tenant, s.name, v.sealed
             FROM secret_versions v JOIN secrets s ON s.id = v.secret_id
             WHERE substring(v.sealed FOR 8) <> $1 ORDER BY v.id LIMIT $2 FOR UPDATE OF v",
        )
        .bind(fingerprint)
        .bind(BATCH)
        .fetch_all(&mut *tx)
        .await?;
        for (id, tenant, name, sealed) in &versions {
            let update =
                sqlx::query("UPDATE secret_versions SET sealed = $2 WHERE id = $1").bind(id);
            update.bind(reseal(secret_owner(tenant, name), sealed)?).execute(&mut *tx).await?;
        }
        let count = (providers.len() + versions.len()) as i64;
        if count > 0 {
            let reason = &format!("{count} values, under the key {}", hex::encode(fingerprint));
            NewEvent { kind: "secrets_reencrypted", actor, reason, ..NewEvent::default() }
                .record(&mut *tx)
                .await?;
        }
        tx.commit().await?;
        Ok(count)
    }
}
