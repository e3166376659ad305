//! Counts what is open, so that one more can be refused at once rather than queued.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Counter;
use parking_lot::Mutex;

use crate::error::{Error, Reason, Result};

type Counts = Arc<Mutex<HashMap<String, u32>>>;

/// A limit on how many things each owner may have open.
pub(crate) struct ConcurrencyLimit {
    /// The flag that sets it, or else a name for it.
    name: &'static str,
    /// What is counted, and for whom. It completes "too many ...".
    what: String,
    limit: u32,
    counts: Counts,
    shed: Counter<u64>,
}

/// One open thing. Dropping it makes room for another.
pub(crate) struct Permit {
    owner: String,
    counts: Counts,
}

impl ConcurrencyLimit {
    pub(crate) fn new(name: &'static str, what: impl Into<String>, limit: u32) -> Self {
        let meter = leasehold_telemetry::meter();
        let shed = meter.u64_counter("leasehold.calls.shed");
        let shed = shed.with_description("Calls refused for overload, by the limit that they met.");
        Self { name, what: what.into(), limit, counts: Counts::default(), shed: shed.build() }
    }

    pub(crate) fn take(&self, owner: &str) -> Result<Permit> {
        let mut counts = self.counts.lock();
        let count = counts.entry(owner.to_owned()).or_default();
        if *count < self.limit {
            *count += 1;
            return Ok(Permit { owner: owner.to_owned(), counts: self.counts.clone() });
        }
        drop(counts);
        self.shed.add(1, &[KeyValue::new("limit", self.name)]);
        let Self { name, what, limit, .. } = self;
        let message = format!("there are too many {what} ({name} is {limit}); try again shortly");
        // Spread out, so that those who were refused together do not return together.
        let delay = Duration::from_millis(rand::random_range(500..1500));
        Err(Error::new(Reason::Overloaded, message).with("limit", name).with_details(|details| {
            details.set_retry_info(Some(delay));
        }))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        match counts.get_mut(&self.owner) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&self.owner)),
        }
    }
}
