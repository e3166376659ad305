//! End-to-end tests. Each module drives the real `leasehold` binary.

#[allow(dead_code, unused_imports)]
mod harness;

#[cfg(target_os = "linux")]
mod exec;
#[cfg(target_os = "linux")]
mod local;
