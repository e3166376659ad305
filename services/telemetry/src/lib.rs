//! Logs, traces and metrics for Leasehold's processes.
