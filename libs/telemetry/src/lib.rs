//! Logs, traces and metrics for Leasehold's processes.
//!
//! Libraries use [`ObserveCalls`] and [`TraceParent`], which cost next to nothing in a process that
//! has set up no telemetry. A binary sets it up with `Telemetry`, of the feature `export`.

mod calls;
#[cfg(feature = "export")]
mod export;
mod propagation;

use std::sync::atomic::{AtomicBool, Ordering};

use opentelemetry::metrics::{Histogram, Meter};

pub use crate::calls::{ObserveCalls, Observed, ObservedBody};
#[cfg(feature = "export")]
pub use crate::export::{LogFormat, StartError, Telemetry, TelemetryArgs};
pub use crate::propagation::{TraceParent, propagate};

const SECONDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 180.0, 600.0];

static HAS_METRICS: AtomicBool = AtomicBool::new(false);

/// Whether anything reads this process's metrics, so that costly ones are worth gathering.
pub fn has_metrics() -> bool {
    HAS_METRICS.load(Ordering::Relaxed)
}

/// Makes instruments. Those made before the process has set up its telemetry record nothing.
pub fn meter() -> Meter {
    opentelemetry::global::meter("leasehold")
}

/// A histogram of seconds, from a millisecond to ten minutes.
pub fn durations(name: &'static str, description: &'static str) -> Histogram<f64> {
    let meter = meter();
    let histogram = meter.f64_histogram(name).with_description(description).with_unit("s");
    histogram.with_boundaries(SECONDS.to_vec()).build()
}
