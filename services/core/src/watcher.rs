//! Tells waiting calls that a row of the ledger may have changed, so that they read it again.
//!
//! Changes made by this replica are passed on at once. Those of other replicas are found by one
//! query for all watched rows, on a timer. Every change of a lease's state changes its sandbox's row.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::Result;
use crate::ids::ResourceId;
use crate::store::Store;
use crate::store::leases::Lease;

#[derive(Default)]
pub(crate) struct Watcher {
    rows: Mutex<HashMap<ResourceId, watch::Sender<Row>>>,
}

#[derive(Default)]
struct Row {
    /// As the timer last saw it.
    version: Option<i64>,
    result: Option<StepResult>,
}

/// What a step has just committed. It only saves the waiting call a read.
#[derive(Clone)]
pub(crate) enum StepResult {
    Active(Arc<Lease>),
    Gone,
}

/// Subscribe, then read, then wait: in that order no change is missed.
pub(crate) struct Subscription(watch::Receiver<Row>);

impl Subscription {
    /// Any result is from after the subscription began.
    pub(crate) async fn changed(&mut self) -> Option<StepResult> {
        // The sender stays in the map for as long as it has a receiver.
        self.0.changed().await.ok();
        self.0.borrow().result.clone()
    }
}

impl Watcher {
    pub(crate) fn subscribe(&self, id: ResourceId) -> Subscription {
        let mut rows = self.rows.lock();
        let row = rows.entry(id).or_default();
        row.send_if_modified(|row| row.result.take().is_some());
        Subscription(row.subscribe())
    }

    pub(crate) fn notify(&self, id: ResourceId) {
        if let Some(row) = self.rows.lock().get(&id) {
            row.send_modify(|_| ());
        }
    }

    pub(crate) fn notify_with(&self, id: ResourceId, result: StepResult) {
        if let Some(row) = self.rows.lock().get(&id) {
            row.send_modify(|row| row.result = Some(result));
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
                row.send_if_modified(|row| row.version.replace(version) != Some(version));
            }
        }
        Ok(())
    }
}
