//! Answers that stay good for a moment, so that a thousand callers ask the question once.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::Instant;

/// When a cache reaches this size it drops its failures, and if that frees too little, everything.
const CAPACITY: usize = 10_000;

/// An answer and when it goes stale.
type Pending<V> = Shared<BoxFuture<'static, (V, Instant)>>;

pub(crate) struct Cache<K, V> {
    entries: Mutex<HashMap<K, Option<Pending<V>>>>,
    /// How long an answer stays good.
    lifetime: fn(&V) -> Duration,
}

impl<K: Hash + Eq, V: Clone + Send + Sync + 'static> Cache<K, V> {
    pub(crate) fn new(lifetime: fn(&V) -> Duration) -> Self {
        Self { entries: Mutex::default(), lifetime }
    }

    /// The answer for `key`: a fresh one, the one on its way, or that of `ask`, which must have a
    /// time limit. It runs to its end even if the caller leaves.
    pub(crate) async fn get<F>(&self, key: K, ask: impl FnOnce() -> F) -> V
    where
        F: Future<Output = V> + Send + 'static,
    {
        let pending = {
            let mut entries = self.entries.lock();
            let is_good = |it: &&Pending<V>| it.peek().is_none_or(|(_, end)| *end > Instant::now());
            entries.get(&key).and_then(Option::as_ref).filter(is_good).cloned().unwrap_or_else(
                || {
                    let lifetime = self.lifetime;
                    let answer = ask().map(move |value| {
                        let stale_at = Instant::now() + lifetime(&value);
                        (value, stale_at)
                    });
                    let pending = answer.boxed().shared();
                    tokio::spawn(pending.clone());
                    if entries.len() >= CAPACITY {
                        entries.retain(|_, entry| self.is_worth_keeping(entry));
                        if entries.len() >= CAPACITY / 2 {
                            entries.clear();
                        }
                    }
                    entries.insert(key, Some(pending.clone()));
                    pending
                },
            )
        };
        pending.await.0
    }

    /// Whether there is an answer that was worth keeping, however stale, or one is on its way.
    pub(crate) fn knows(&self, key: &K) -> bool {
        self.entries.lock().get(key).is_some_and(|entry| self.is_worth_keeping(entry))
    }

    fn is_worth_keeping(&self, entry: &Option<Pending<V>>) -> bool {
        entry.as_ref().and_then(Shared::peek).is_none_or(|(it, _)| !(self.lifetime)(it).is_zero())
    }

    pub(crate) fn forget(&self, key: &K) {
        self.entries.lock().remove(key);
    }

    /// Makes every answer stale.
    pub(crate) fn expire(&self) {
        self.entries.lock().values_mut().for_each(|entry| *entry = None);
    }
}

/// A lifetime under which failures are not remembered.
pub(crate) fn if_ok<T, E, const MILLIS: u64>(answer: &Result<T, E>) -> Duration {
    if answer.is_ok() { Duration::from_millis(MILLIS) } else { Duration::ZERO }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_success_is_shared_while_fresh_and_a_failure_never() {
        let cache = Cache::<&str, Result<u8, u8>>::new(if_ok::<_, _, 1000>);
        assert_eq!(cache.get("k", || async { Err(0) }).await, Err(0));
        let both =
            tokio::join!(cache.get("k", || async { Ok(1) }), cache.get("k", || async { Ok(2) }));
        assert_eq!(both, (Ok(1), Ok(1)));
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(cache.get("k", || async { Ok(3) }).await, Ok(3));
    }
}
