//! Loading into a cache, for loads that must not depend on the caller who happened to start them.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use moka::future::Cache;

pub(crate) const CAPACITY: u64 = 10_000;

pub(crate) fn with_ttl<K, V>(ttl: Duration) -> Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    Cache::builder().max_capacity(CAPACITY).time_to_live(ttl).build()
}

/// The cached value, or else the outcome of `load`, which must have a time limit. Callers share one
/// load, and failures are not cached. It is spawned, so that a caller who leaves does not cancel it.
pub(crate) async fn get_or_load<K, V, E, F>(
    cache: &Cache<K, V>,
    key: K,
    load: impl FnOnce() -> F,
) -> Result<V, E>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Clone + Send + Sync + 'static,
    F: Future<Output = Result<V, E>> + Send + 'static,
{
    if let Some(value) = cache.get(&key).await {
        return Ok(value);
    }
    let (cache, load) = (cache.clone(), load());
    match tokio::spawn(async move { cache.try_get_with(key, load).await }).await {
        Ok(outcome) => outcome.map_err(Arc::unwrap_or_clone),
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
