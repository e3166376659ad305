//! API keys: making them, and finding out whose one is.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use moka::sync::Cache;
use sha2::{Digest, Sha256};

use crate::cache::{CAPACITY, Loads};
use crate::caller::{Caller, DEFAULT_TENANT};
use crate::error::{Error, Reason, Result};
use crate::ids::KeyId;
use crate::limits::ConcurrencyLimit;
use crate::states::Role;
use crate::store::Store;
use crate::store::keys::{Key, NewKey, TokenHash};

const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const MAX_LOOKUPS: u32 = 256;

pub(crate) struct Keys {
    store: Store,
    callers: Loads<TokenHash, Caller, Error>,
    /// The keys that were valid when last looked up. Only other keys count against `lookups`, so a
    /// flood of made-up keys holds up neither Postgres nor the keys that are in use.
    known: Cache<TokenHash, ()>,
    lookups: Arc<ConcurrencyLimit>,
}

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

impl Keys {
    pub(crate) fn new(store: Store) -> Self {
        let lookups = ConcurrencyLimit::new("key-lookups", "calls with unknown keys", MAX_LOOKUPS);
        Self {
            store,
            callers: Loads::new(Duration::from_secs(1)),
            known: Cache::new(CAPACITY),
            lookups: Arc::new(lookups),
        }
    }

    pub(crate) async fn authenticate(&self, token: &str) -> Result<Caller> {
        let hash = hash(token);
        let load = || {
            let (store, known, lookups) =
                (self.store.clone(), self.known.clone(), self.lookups.clone());
            async move {
                let _permit = (!known.contains_key(&hash)).then(|| lookups.take("")).transpose()?;
                let Some(Key { id, role, tenant, .. }) = store.key_with_token(hash).await? else {
                    known.invalidate(&hash);
                    let message =
                        "the key is unknown or revoked; `leasehold key create` makes a new one";
                    return Err(Error::new(Reason::Unauthenticated, message));
                };
                known.insert(hash, ());
                Ok(Caller { key: id, role, tenant })
            }
        };
        self.callers.get(hash, load).await
    }

    /// Resolves once the key has been revoked. An outage revokes nothing.
    pub(crate) async fn wait_until_revoked(&self, token: &str) -> Error {
        loop {
            tokio::time::sleep(RECHECK_INTERVAL).await;
            match self.authenticate(token).await {
                Err(error) if error.reason == Reason::Unauthenticated => return error,
                _ => {}
            }
        }
    }

    pub(crate) async fn revoke(&self, caller: &Caller, id: KeyId) -> Result<Key> {
        let key = self.store.revoke_key(&caller.actor(), id).await?;
        self.callers.entries.invalidate_all();
        key.ok_or_else(|| Error::not_found("key", id))
    }
}
