//! End-to-end tests. Each module drives the real `leasehold` binary.

#[allow(dead_code, unused_imports)]
mod harness;

mod cleanup;
mod crash;
mod deletion;
#[cfg(target_os = "linux")]
mod detached;
mod events;
#[cfg(target_os = "linux")]
mod exec;
mod inventory;
mod leases;
#[cfg(target_os = "linux")]
mod local;
mod pools;
mod restarts;
mod reuse;
#[cfg(target_os = "linux")]
mod secrets;
mod templates;
