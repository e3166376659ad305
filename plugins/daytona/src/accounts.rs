//! Caches the organization of each API key, to save requests. Any entry may be evicted.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use leasehold_sdk::Result;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::config::Config;
use crate::wire::{Api, Key, KeyInfo, Limits, RateLimiter};

const MAX_CACHED: usize = 4096;

/// A Daytona organization, and an API client with one of its keys.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) api: Api,
    /// None on older servers, which do not report a key's organization.
    pub(crate) organization: Option<String>,
    key_fingerprint: u64,
    shared: Arc<Shared>,
}

/// What all keys of one organization have in common.
struct Shared {
    limiter: Arc<RateLimiter>,
    /// The kinds of sandbox that Daytona has refused to capture.
    uncapturable: Mutex<HashSet<[Option<String>; 3]>>,
}

impl Account {
    pub(crate) fn name(&self) -> Option<String> {
        Some(format!("{}#{}", self.api.url(), self.organization.as_ref()?))
    }

    /// For an unknown organization: only the same key is then sure to see the same sandboxes.
    pub(crate) fn name_by_key(&self) -> String {
        format!("{}#key-{:016x}", self.api.url(), self.key_fingerprint)
    }

    pub(crate) fn mark_uncapturable(&self, config: &Config) {
        let mut classes = self.shared.uncapturable.lock();
        if classes.len() < MAX_CACHED {
            classes.insert(config.class());
        }
    }

    pub(crate) fn is_uncapturable(&self, config: &Config) -> bool {
        self.shared.uncapturable.lock().contains(&config.class())
    }
}

pub(crate) struct Accounts {
    client: Client,
    limits: Limits,
    by_key: Cache<(Url, [u8; 32]), OnceCell<Account>>,
    by_organization: Cache<(Url, String), Shared>,
}

impl Accounts {
    pub(crate) fn new(client: Client, limits: Limits) -> Self {
        Self { client, limits, by_key: Cache::new(), by_organization: Cache::new() }
    }

    /// A key never moves to another organization, so Daytona is asked once.
    pub(crate) async fn of(&self, url: &Url, key: Key) -> Result<Account> {
        let digest = Sha256::digest(key.expose()).into();
        let known = self.by_key.get((url.clone(), digest), OnceCell::new);
        known.get_or_try_init(|| self.look_up(url, key, digest)).await.cloned()
    }

    async fn look_up(&self, url: &Url, key: Key, digest: [u8; 32]) -> Result<Account> {
        let api = |limiter| Api::new(self.client.clone(), url.clone(), key.clone(), limiter);
        let limiter = Arc::new(RateLimiter::new(self.limits));
        let KeyInfo { organization_id, user_id, .. } = api(limiter.clone()).key_info().await?;
        let owner = (url.clone(), organization_id.clone().unwrap_or(user_id));
        let new = || Shared { limiter, uncapturable: Mutex::default() };
        let shared = self.by_organization.get(owner, new);
        let key_fingerprint = digest[..8].iter().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let api = api(shared.limiter.clone());
        Ok(Account { api, organization: organization_id, key_fingerprint, shared })
    }
}

/// A map that, when it is full, evicts the values that are not in use.
struct Cache<K, V>(Mutex<HashMap<K, Arc<V>>>);

impl<K: Eq + Hash, V> Cache<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut map = self.0.lock();
        if map.len() >= MAX_CACHED {
            map.retain(|_, value| Arc::strong_count(value) > 1);
        }
        map.entry(key).or_insert_with(|| Arc::new(make())).clone()
    }
}
