//! The core's metrics. Their labels are providers' names, which operators choose, and words from
//! fixed lists: never a tenant, an environment or an id.

use std::sync::Arc;
use std::time::Duration;

use leasehold_telemetry::{durations, meter};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, Counter, Histogram};
use parking_lot::Mutex;

use crate::states::{BudgetState, Origin};
use crate::store::status::ProviderCounts;

/// `None` while Postgres is away, since old figures would pass for good news.
pub(crate) type Snapshot = Option<Counts>;

pub(crate) struct Counts {
    /// Each with whether a worker of it is ready.
    pub(crate) providers: Vec<(ProviderCounts, bool)>,
    pub(crate) budgets: Vec<(BudgetState, i64)>,
}

pub(crate) struct Metrics {
    acquires: Histogram<f64>,
    attempts: Counter<u64>,
    snapshot: Arc<Mutex<Snapshot>>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let meter = meter();
        let attempts = meter.u64_counter("leasehold.teardown.attempts");
        let metrics = Self {
            acquires: durations(
                "leasehold.acquire.duration",
                "How long leases took to become active.",
            ),
            attempts: attempts.with_description("Cleanup attempts that have ended.").build(),
            snapshot: Arc::default(),
        };
        metrics.register_gauges();
        metrics
    }

    pub(crate) fn acquired(&self, provider: &str, origin: Origin, took: Duration) {
        let origin = KeyValue::new("origin", origin.to_string().to_lowercase());
        self.acquires.record(took.as_secs_f64(), &[label(provider), origin]);
    }

    pub(crate) fn attempt_ended(&self, provider: &str, outcome: &'static str) {
        self.attempts.add(1, &[label(provider), KeyValue::new("outcome", outcome)]);
    }

    pub(crate) fn publish(&self, snapshot: Snapshot) {
        *self.snapshot.lock() = snapshot;
    }

    fn register_gauges(&self) {
        self.gauge(
            "leasehold.database.up",
            "",
            "1 if this replica can read the ledger.",
            |snapshot, gauge| {
                gauge.observe(snapshot.is_some().into(), &[]);
            },
        );
        self.gauge(
            "leasehold.sandboxes",
            "",
            "Unfinished sandboxes and templates, by state.",
            |snapshot, gauge| {
                for (it, _) in snapshot.iter().flat_map(|it| &it.providers) {
                    for (state, count) in [
                        ("creating", it.creating),
                        ("leased", it.leased),
                        ("idle", it.idle),
                        ("pending_cleanup", it.pending_cleanup),
                        ("unconfirmed", it.unconfirmed),
                        ("abandoned", it.abandoned),
                    ] {
                        gauge.observe(count, &[label(&it.provider), KeyValue::new("state", state)]);
                    }
                }
            },
        );
        self.gauge(
            "leasehold.budgets",
            "",
            "Budgets, by how much of them is spent.",
            |snapshot, gauge| {
                for (state, count) in snapshot.iter().flat_map(|it| &it.budgets) {
                    gauge.observe(
                        *count,
                        &[KeyValue::new("state", state.to_string().to_lowercase())],
                    );
                }
            },
        );

        type Read = fn(&ProviderCounts, bool) -> i64;
        let by_provider: [(_, _, _, Read); 5] = [
            (
                "leasehold.teardown.oldest_age",
                "s",
                "How long the oldest cleanup has been pending.",
                |it, _| {
                    it.oldest_pending_at.map_or(0, |since| (it.read_at - since).whole_seconds())
                },
            ),
            ("leasehold.teardown.stuck", "", "Pending cleanups that are stuck.", |it, _| it.stuck),
            ("leasehold.orphans", "", "What a provider has and the ledger does not.", |it, _| {
                it.orphans
            }),
            (
                "leasehold.inventory.failing",
                "",
                "1 if an account's last inventory failed.",
                |it, _| it.inventory_error.is_some().into(),
            ),
            (
                "leasehold.worker.ready",
                "",
                "1 if this replica reaches a ready worker.",
                |_, is_ready| is_ready.into(),
            ),
        ];
        for (name, unit, about, read) in by_provider {
            self.gauge(name, unit, about, move |snapshot, gauge| {
                for (counts, is_ready) in snapshot.iter().flat_map(|it| &it.providers) {
                    gauge.observe(read(counts, *is_ready), &[label(&counts.provider)]);
                }
            });
        }
    }

    fn gauge(
        &self,
        name: &'static str,
        unit: &'static str,
        about: &'static str,
        observe: impl Fn(&Snapshot, &dyn AsyncInstrument<i64>) + Send + Sync + 'static,
    ) {
        let (meter, snapshot) = (meter(), self.snapshot.clone());
        let gauge = meter.i64_observable_gauge(name).with_unit(unit).with_description(about);
        gauge.with_callback(move |gauge| observe(&snapshot.lock(), gauge)).build();
    }
}

fn label(provider: &str) -> KeyValue {
    KeyValue::new("provider", provider.to_owned())
}
