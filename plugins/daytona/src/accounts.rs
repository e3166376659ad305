//! What the worker remembers of keys and organizations, to save requests. It may forget any of it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use leasehold_sdk::Result;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::config::Config;
use crate::wire::{Api, Identity, Key, Limits, Pacer};

const MAX_REMEMBERED: usize = 4096;

/// An organization at one API, as one key reaches it.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) api: Api,
    /// Older servers do not say which one a key is of.
    pub(crate) organization: Option<String>,
    key_fingerprint: u64,
    shared: Arc<Shared>,
}

/// What all keys of one organization have in common.
struct Shared {
    pacer: Arc<Pacer>,
    /// Recipes whose sandboxes Daytona has refused to capture.
    uncapturable: Mutex<HashSet<[Option<String>; 3]>>,
}

impl Account {
    pub(crate) fn name(&self) -> Option<String> {
        Some(format!("{}#{}", self.api.url(), self.organization.as_ref()?))
    }

    /// Where the organization is unknown, only the same key is sure to see the same sandboxes.
    pub(crate) fn name_by_key(&self) -> String {
        format!("{}#key-{:016x}", self.api.url(), self.key_fingerprint)
    }

    pub(crate) fn note_uncapturable(&self, config: &Config) {
        let mut recipes = self.shared.uncapturable.lock();
        if recipes.len() < MAX_REMEMBERED {
            recipes.insert(recipe(config));
        }
    }

    pub(crate) fn is_uncapturable(&self, config: &Config) -> bool {
        self.shared.uncapturable.lock().contains(&recipe(config))
    }
}

/// What decides a sandbox's region and class.
fn recipe(config: &Config) -> [Option<String>; 3] {
    [&config.target, &config.snapshot, &config.image].map(Clone::clone)
}

pub(crate) struct Accounts {
    client: Client,
    limits: Limits,
    by_key: Memo<(Url, [u8; 32]), OnceCell<Account>>,
    by_organization: Memo<(Url, String), Shared>,
}

impl Accounts {
    pub(crate) fn new(client: Client, limits: Limits) -> Self {
        Self { client, limits, by_key: Memo::new(), by_organization: Memo::new() }
    }

    /// A key never moves to another organization, so Daytona is asked once.
    pub(crate) async fn of(&self, url: &Url, key: Key) -> Result<Account> {
        let digest = Sha256::digest(key.expose()).into();
        let known = self.by_key.get((url.clone(), digest), OnceCell::new);
        known.get_or_try_init(|| self.meet(url, key)).await.cloned()
    }

    async fn meet(&self, url: &Url, key: Key) -> Result<Account> {
        let api = |pacer| Api::new(self.client.clone(), url.clone(), key.clone(), pacer);
        let pacer = Arc::new(Pacer::new(self.limits));
        let Identity { organization_id, user_id, .. } = api(pacer.clone()).identity().await?;
        let owner = (url.clone(), organization_id.clone().unwrap_or(user_id));
        let new = || Shared { pacer, uncapturable: Mutex::default() };
        let shared = self.by_organization.get(owner, new);
        let key_fingerprint = Sha256::digest(key.expose())[..8]
            .iter()
            .fold(0, |all, &byte| all << 8 | u64::from(byte));
        Ok(Account {
            api: api(shared.pacer.clone()),
            organization: organization_id,
            key_fingerprint,
            shared,
        })
    }
}

/// A map that, when it is full, forgets what nobody else holds.
struct Memo<K, V>(Mutex<HashMap<K, Arc<V>>>);

impl<K: Eq + Hash, V> Memo<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut map = self.0.lock();
        if map.len() >= MAX_REMEMBERED {
            map.retain(|_, value| Arc::strong_count(value) > 1);
        }
        map.entry(key).or_insert_with(|| Arc::new(make())).clone()
    }
}
