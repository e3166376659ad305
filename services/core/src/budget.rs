//! Counts what is open, so that one more can be refused at once rather than queued.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Reason, Result};
use crate::metrics::Metrics;

type Counts = Arc<Mutex<HashMap<String, u32>>>;

/// A limit on how many things each owner may have open.
pub(crate) struct Budget {
    /// The flag that sets it, or else a name for it.
    name: &'static str,
    /// What is counted, and for whom. It completes "too many ...".
    what: &'static str,
    limit: u32,
    counts: Counts,
}

/// One open thing. Dropping it makes room for another.
pub(crate) struct Slot {
    owner: String,
    counts: Counts,
}

impl Budget {
    pub(crate) fn new(name: &'static str, what: &'static str, limit: u32) -> Self {
        Self { name, what, limit, counts: Counts::default() }
    }

    pub(crate) fn take(&self, owner: &str, metrics: &Metrics) -> Result<Slot> {
        let mut counts = self.counts.lock();
        let count = counts.entry(owner.to_owned()).or_default();
        if *count < self.limit {
            *count += 1;
            return Ok(Slot { owner: owner.to_owned(), counts: self.counts.clone() });
        }
        drop(counts);
        metrics.shed(self.name);
        let Self { name, what, limit, .. } = self;
        let message = format!("there are too many {what} ({name} is {limit}); try again shortly");
        // Spread out, so that those who were refused together do not return together.
        let delay = Duration::from_millis(rand::random_range(500..1500));
        Err(Error::new(Reason::Overloaded, message).with("limit", name).with_details(|details| {
            details.set_retry_info(Some(delay));
        }))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        match counts.get_mut(&self.owner) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&self.owner)),
        }
    }
}
