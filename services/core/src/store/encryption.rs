//! Finding and replacing what is sealed under an old encryption key.

use secrecy::ExposeSecret;
use sqlx::{query_file, query_file_scalar};

use super::connections::begin;
use super::events::NewEvent;
use super::{BATCH, Result, Store};
use crate::keyring::{Keyring, Owner};

impl Store {
    /// The fingerprints of the encryption keys under which anything is sealed.
    pub(crate) async fn key_fingerprints_in_use(&self) -> Result<Vec<Vec<u8>>> {
        Ok(query_file_scalar!("queries/encryption/fingerprints.sql").fetch_all(&self.pool).await?)
    }

    /// Seals a batch of values anew under the keyring's first key, and says how many there were.
    pub(crate) async fn reseal_batch(&self, actor: &str, keyring: &Keyring) -> Result<i64> {
        let fingerprint = &keyring.first()?.0[..];
        let reseal = |owner: Owner<'_>, sealed: &[u8]| {
            keyring.seal(owner, keyring.open(owner, sealed)?.expose_secret())
        };
        let mut tx = begin(&self.pool).await?;
        let lock = query_file!("queries/encryption/lock_providers.sql", fingerprint, BATCH);
        let providers = lock.fetch_all(&mut *tx).await?;
        for provider in &providers {
            let name = &provider.name;
            let token = provider.sealed_token.as_ref().map(|it| reseal(Owner::Token(name), it));
            let token = token.transpose()?;
            let key = provider.sealed_client_key.as_ref();
            let key = key.map(|it| reseal(Owner::ClientKey(name), it)).transpose()?;
            let update = query_file!("queries/encryption/reseal_provider.sql", name, token, key);
            update.execute(&mut *tx).await?;
        }
        let lock = query_file!("queries/encryption/lock_secret_versions.sql", fingerprint, BATCH);
        let versions = lock.fetch_all(&mut *tx).await?;
        for it in &versions {
            let sealed = reseal(Owner::Secret { tenant: &it.tenant, name: &it.name }, &it.sealed)?;
            let update = query_file!("queries/encryption/reseal_secret_version.sql", it.id, sealed);
            update.execute(&mut *tx).await?;
        }
        let count = (providers.len() + versions.len()) as i64;
        if count > 0 {
            let reason = &format!("{count} values, under the key {}", hex::encode(fingerprint));
            let event =
                NewEvent { kind: "secrets_reencrypted", actor, reason, ..NewEvent::default() };
            event.record(&mut tx).await?;
        }
        tx.commit().await?;
        Ok(count)
    }
}
