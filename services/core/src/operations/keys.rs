//! API keys: making them, and finding out whose one is.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::Core;
use crate::caller::{Caller, DEFAULT_TENANT};
use crate::error::{Error, Reason, Result};
use crate::ids::KeyId;
use crate::states::Role;
use crate::store::Store;
use crate::store::keys::{Key, NewKey, TokenHash};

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
        let look_up = || async move {
            store.caller_with_token(hash).await?.ok_or_else(|| {
                let message =
                    "the key is unknown or revoked; `leasehold key create` makes a new one";
                Error::new(Reason::Unauthenticated, message)
            })
        };
        self.callers.get(hash, look_up).await
    }

    pub(crate) async fn revoke_key(&self, caller: &Caller, id: KeyId) -> Result<Key> {
        let key = self.store.revoke_key(&caller.actor(), id).await?;
        self.callers.clear();
        key.ok_or_else(|| Error::not_found("key", id))
    }
}
