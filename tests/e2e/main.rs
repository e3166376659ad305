//! End-to-end tests. Each module drives the real `leasehold` binary.

#[cfg(target_os = "linux")]
mod local;
