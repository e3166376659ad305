//! Tells waiting calls that a row of the ledger may have changed, so that they read it again.
//!
//! Changes made by this replica are announced at once. Those of other replicas are found by one
//! query for all watched rows, on a timer. Every change of a lease's state changes its sandbox's row.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::Result;
use crate::ids::ResourceId;
use crate::store::Store;

/// Holds the version that the timer last saw of each watched row.
#[derive(Default)]
pub(crate) struct Watcher {
    rows: Mutex<HashMap<ResourceId, watch::Sender<Option<i64>>>>,
}

/// Subscribe, then read, then wait: in that order no change is missed.
pub(crate) struct Subscription(watch::Receiver<Option<i64>>);

impl Subscription {
    pub(crate) async fn changed(&mut self) {
        // The sender stays in the map for as long as it has a receiver.
        self.0.changed().await.ok();
    }
}

impl Watcher {
    pub(crate) fn subscribe(&self, id: ResourceId) -> Subscription {
        Subscription(self.rows.lock().entry(id).or_default().subscribe())
    }

    pub(crate) fn announce(&self, id: ResourceId) {
        if let Some(row) = self.rows.lock().get(&id) {
            row.send_modify(|_| ());
        }
    }

    pub(crate) async fn poll(&self, store: &Store) -> Result<()> {
        let watched: Vec<_> = {
            let mut rows = self.rows.lock();
            rows.retain(|_, row| row.receiver_count() > 0);
            rows.keys().copied().collect()
        };
        if watched.is_empty() {
            return Ok(());
        }
        let versions = store.resource_versions(&watched).await?;
        let rows = self.rows.lock();
        for (id, version) in versions {
            if let Some(row) = rows.get(&id) {
                row.send_if_modified(|seen| seen.replace(version) != Some(version));
            }
        }
        Ok(())
    }
}
