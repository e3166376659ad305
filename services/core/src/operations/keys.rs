//! API keys, and the tokens that stand in for them: making them, and finding out whose one is.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use leasehold_transport::{ConsoleUrl, PreviewUrl, SHARE_PREFIX};
use moka::sync::Cache;
use sha2::{Digest, Sha256};
use time::OffsetDateTime;
use tokio::sync::Notify;
use uuid::Uuid;

use super::shares;
use crate::cache::{CAPACITY, Loads};
use crate::caller::{Caller, DEFAULT_TENANT, Scope, Session};
use crate::error::{Error, Reason, Result};
use crate::ids::{KeyId, LeaseId, PreviewId};
use crate::keyring::Keyring;
use crate::limits::ConcurrencyLimit;
use crate::share_tokens;
use crate::states::Role;
use crate::store::Store;
use crate::store::keys::{Key, NewKey, TokenHash};
use crate::store::previews::Preview;

const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const MAX_LOOKUPS: u32 = 256;
const SIGN_IN_TTL: Duration = Duration::from_mins(15);
const SESSION_TTL: Duration = Duration::from_hours(12);

pub(crate) struct Keys {
    store: Store,
    keyring: Keyring,
    callers: Loads<TokenHash, Caller, Error>,
    /// The keys that were valid when last looked up. Only other keys count against `lookups`, so a
    /// flood of made-up keys holds up neither Postgres nor the keys that are in use.
    known: Cache<TokenHash, ()>,
    lookups: Arc<ConcurrencyLimit>,
    tokens_revoked: Notify,
}

/// A token is at least 128 random bits, so a fast hash is enough.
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
    pub(crate) fn new(store: Store, keyring: Keyring) -> Self {
        let lookups = ConcurrencyLimit::new("key-lookups", "calls with unknown keys", MAX_LOOKUPS);
        Self {
            store,
            keyring,
            callers: Loads::new(Duration::from_secs(1)),
            known: Cache::new(CAPACITY),
            lookups: Arc::new(lookups),
            tokens_revoked: Notify::new(),
        }
    }

    pub(crate) async fn authenticate(&self, token: &str) -> Result<Caller> {
        let hash = hash(token);
        let load = || {
            let (store, keyring, token) =
                (self.store.clone(), self.keyring.clone(), token.to_owned());
            let (known, lookups) = (self.known.clone(), self.lookups.clone());
            async move {
                let _permit = (!known.contains_key(&hash))
                    .then(|| lookups.take(kind_of(&token)))
                    .transpose()?;
                let owner = match kind_of(&token) {
                    PreviewUrl::TOKEN_PREFIX => owner_of_preview(&store, hash).await,
                    SHARE_PREFIX => owner_of_share(&store, &keyring, &token).await,
                    ConsoleUrl::SIGN_IN_PREFIX | ConsoleUrl::SESSION_PREFIX => {
                        owner_of_session(&store, hash).await
                    }
                    _ => owner_of_key(&store, hash).await,
                };
                match &owner {
                    Ok(_) => known.insert(hash, ()),
                    Err(error) if is_refusal(error) => known.invalidate(&hash),
                    Err(_) => {}
                }
                owner
            }
        };
        self.callers.get(hash, load).await
    }

    /// Resolves once the key has been revoked. An outage revokes nothing.
    pub(crate) async fn wait_until_revoked(&self, token: &str) -> Error {
        loop {
            tokio::select! {
                () = tokio::time::sleep(RECHECK_INTERVAL) => {}
                () = self.tokens_revoked.notified(), if !kind_of(token).is_empty() => {}
            }
            match self.authenticate(token).await {
                Err(error) if is_refusal(&error) => return error,
                _ => {}
            }
        }
    }

    pub(crate) async fn revoke(&self, caller: &Caller, id: KeyId) -> Result<Key> {
        let key = self.store.revoke_key(&caller.actor(), id).await?;
        self.callers.entries.invalidate_all();
        key.ok_or_else(|| Error::not_found("key", id))
    }

    /// Returns the preview and its token, unless the lease is not active.
    pub(crate) async fn create_preview(
        &self,
        caller: &Caller,
        lease: LeaseId,
        port: u16,
    ) -> Result<Option<(Preview, String)>> {
        let token =
            format!("{}{}", PreviewUrl::TOKEN_PREFIX, hex::encode(rand::random::<[u8; 16]>()));
        let maker = (&*caller.actor(), caller.key);
        Ok(self.store.insert_preview(maker, lease, port, hash(&token)).await?.zip(Some(token)))
    }

    pub(crate) async fn revoke_previews(
        &self,
        caller: &Caller,
        lease: LeaseId,
        port: Option<u16>,
        id: Option<PreviewId>,
    ) -> Result<Vec<Preview>> {
        let revoked = self.store.delete_previews(&caller.actor(), lease, port, id).await?;
        for hash in revoked.iter().filter_map(|it| it.token_sha256.first_chunk()) {
            self.callers.entries.invalidate(hash);
            self.tokens_revoked.notify_waiters();
        }
        Ok(revoked)
    }

    pub(crate) async fn delete_share(&self, caller: &Caller, name: Uuid) -> Result<()> {
        self.store.delete_share(&caller.actor(), name).await?;
        self.callers.entries.invalidate_all();
        self.tokens_revoked.notify_waiters();
        Ok(())
    }

    /// Returns the token of a link, and when it expires.
    pub(crate) async fn create_sign_in(&self, caller: &Caller) -> Result<(String, OffsetDateTime)> {
        if caller.session.is_some() {
            let message = "a session cannot outlast itself by signing in again; use a key";
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        let token = new_token(ConsoleUrl::SIGN_IN_PREFIX);
        let expires_at = self.store.insert_sign_in(hash(&token), caller.key, SIGN_IN_TTL).await?;
        Ok((token, expires_at))
    }

    /// Returns the token of a session, and when it expires.
    pub(crate) async fn sign_in(&self, caller: &Caller) -> Result<(String, OffsetDateTime)> {
        let Some(Scope::SignIn(used)) = caller.scope else {
            return Err(Error::invalid(
                "authorization",
                "must be the token of a link from CreateSignIn",
            ));
        };
        let token = new_token(ConsoleUrl::SESSION_PREFIX);
        let expires_at = self.store.sign_in(used, hash(&token), SESSION_TTL).await?;
        Ok((token, expires_at.ok_or_else(no_session)?))
    }

    pub(crate) async fn end_session(&self, caller: &Caller) -> Result<()> {
        let session = caller
            .session
            .ok_or_else(|| Error::invalid("authorization", "must be a session's token"))?;
        self.store.delete_session(session.hash).await?;
        self.callers.entries.invalidate(&session.hash);
        Ok(())
    }
}

fn new_token(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 32]>()))
}

fn no_session() -> Error {
    let message =
        "the link or the session is used up, or has ended; `leasehold console` prints a new link";
    Error::new(Reason::Unauthenticated, message)
}

/// Its prefix, or nothing for a key.
fn kind_of(token: &str) -> &'static str {
    let mut prefixes = [
        PreviewUrl::TOKEN_PREFIX,
        SHARE_PREFIX,
        ConsoleUrl::SIGN_IN_PREFIX,
        ConsoleUrl::SESSION_PREFIX,
    ]
    .into_iter();
    prefixes.find(|it| token.starts_with(it)).unwrap_or_default()
}

fn is_refusal(error: &Error) -> bool {
    matches!(error.reason, Reason::Unauthenticated | Reason::NotFound)
}

async fn owner_of_key(store: &Store, hash: TokenHash) -> Result<Caller> {
    let caller =
        |Key { id, role, tenant, .. }| Caller { key: id, role, tenant, scope: None, session: None };
    let unknown = "the key is unknown or revoked; `leasehold key create` makes a new one";
    store
        .key_with_token(hash)
        .await?
        .map(caller)
        .ok_or_else(|| Error::new(Reason::Unauthenticated, unknown))
}

async fn owner_of_preview(store: &Store, hash: TokenHash) -> Result<Caller> {
    let caller = |Preview { key_id, tenant, lease_id, port, .. }| Caller {
        key: key_id,
        role: Role::Caller,
        tenant: Some(tenant),
        scope: Some(Scope::Preview(lease_id, port as u16)),
        session: None,
    };
    let unknown = "the preview is unknown, or has ended; `leasehold url` makes a new one";
    store
        .preview_with_token(hash)
        .await?
        .map(caller)
        .ok_or_else(|| Error::new(Reason::Unauthenticated, unknown))
}

async fn owner_of_session(store: &Store, hash: TokenHash) -> Result<Caller> {
    let found = store.session_with_token(hash).await?.ok_or_else(no_session)?;
    Ok(Caller {
        key: found.key_id,
        role: found.role,
        tenant: found.tenant,
        scope: (!found.is_signed_in).then_some(Scope::SignIn(hash)),
        session: found.is_signed_in.then_some(Session { hash, expires_at: found.expires_at }),
    })
}

async fn owner_of_share(store: &Store, keyring: &Keyring, token: &str) -> Result<Caller> {
    let name = share_tokens::name_in(token).ok_or_else(shares::not_found)?;
    share_tokens::verify(keyring, store.share(name).await?.ok_or_else(shares::not_found)?, token)
}
