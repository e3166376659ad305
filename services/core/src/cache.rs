//! A moka cache whose entries are loads, finished or not. So callers share one load, a caller who
//! leaves does not cancel it, and invalidating a key also discards a load that is under way.

use std::hash::Hash;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

pub(crate) const CAPACITY: u64 = 10_000;

pub(crate) struct Loads<K, V, E> {
    pub(crate) entries: moka::sync::Cache<K, Shared<BoxFuture<'static, Result<V, E>>>>,
}

impl<K, V, E> Loads<K, V, E>
where
    K: Clone + Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
    E: Clone + Send + Sync + 'static,
{
    /// An entry lasts for `ttl` from when its load began. A failure does not last.
    pub(crate) fn new(ttl: Duration) -> Self {
        Self {
            entries: moka::sync::Cache::builder().max_capacity(CAPACITY).time_to_live(ttl).build(),
        }
    }

    /// `load` must have a time limit.
    pub(crate) async fn get<F>(&self, key: K, load: impl FnOnce() -> F) -> Result<V, E>
    where
        F: Future<Output = Result<V, E>> + Send + 'static,
    {
        let entry = self.entries.entry_by_ref(&key).or_insert_with(|| {
            let (entries, key) = (self.entries.clone(), key.clone());
            let forget_failure =
                move |it: Result<V, E>| it.inspect_err(|_| entries.invalidate(&key));
            load().map(forget_failure).boxed().shared()
        });
        if entry.is_fresh() {
            tokio::spawn(entry.value().clone());
        }
        entry.into_value().await
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_load_is_shared_unless_it_failed_or_was_invalidated() {
        let loads = Loads::<&str, u8, u8>::new(Duration::from_hours(1));
        assert_eq!(loads.get("k", || ready(Err(0))).await, Err(0));
        assert_eq!(loads.get("k", pending).now_or_never(), None);
        assert_eq!(loads.get("k", || ready(Ok(1))).now_or_never(), None);
        loads.entries.invalidate("k");
        assert_eq!(loads.get("k", || ready(Ok(2))).await, Ok(2));
        assert_eq!(loads.get("k", || ready(Ok(3))).await, Ok(2));
    }
}
