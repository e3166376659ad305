//! Traces, logs, metrics, alerts and `leasehold status`.

mod metrics;
mod receiver;
mod traces;
