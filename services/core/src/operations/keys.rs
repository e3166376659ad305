//! API keys: making them, and finding out whose one is.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::Core;
use crate::caller::{Caller, DEFAULT_TENANT};
use crate::error::{Error, Reason, Result};
use crate::ids::KeyId;
use crate::states::Role;
use crate::store::Store;
use crate::store::keys::{Key, NewKey, TokenHash};

const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

/// A token is 256 random bits, so a fast hash is enough.
fn hash(token: &str) -> TokenHash {
    Sha256::digest(token).into()
}

/// Returns the key and its token. It needs no running core, since the first key comes before one.
pub(crate) async fn create_key(
    store: &Store,
    actor: &str,
    mut new: NewKey,
) -> Result<(Key, String)> {
    match (new.role, &new.tenant) {
        (Role::Operator, Some(_)) => {
            return Err(Error::invalid(
                "tenant",
                "must be empty: an operator's key reaches every tenant",
            ));
        }
        (Role::Caller | Role::Admin, None) => new.tenant = Some(DEFAULT_TENANT.into()),
        _ => {}
    }
    let token = format!("lh_{}", BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()));
    Ok((store.insert_key(actor, new, hash(&token)).await?, token))
}

impl Core {
    pub(crate) async fn authenticate(&self, token: &str) -> Result<Caller> {
        let (store, hash) = (self.store.clone(), hash(token));
        // A flood of made-up keys can then hold up neither Postgres nor the keys that are in use.
        let is_new = !self.callers.knows(&hash);
        let slot = is_new.then(|| self.key_lookups.take("", &self.metrics)).transpose()?;
        let look_up = || async move {
            let _slot = slot;
            store.caller_with_token(hash).await?.ok_or_else(|| {
                let message =
                    "the key is unknown or revoked; `leasehold key create` makes a new one";
                Error::new(Reason::Unauthenticated, message)
            })
        };
        self.callers.get(hash, look_up).await
    }

    /// Resolves once the key has been revoked. An outage revokes nothing.
    pub(crate) async fn revocation(&self, token: &str) -> Error {
        loop {
            tokio::time::sleep(RECHECK_INTERVAL).await;
            match self.authenticate(token).await {
                Err(error) if error.reason == Reason::Unauthenticated => return error,
                _ => {}
            }
        }
    }

    pub(crate) async fn revoke_key(&self, caller: &Caller, id: KeyId) -> Result<Key> {
        let key = self.store.revoke_key(&caller.actor(), id).await?;
        self.callers.expire();
        key.ok_or_else(|| Error::not_found("key", id))
    }
}
