//! End-to-end tests. Each module drives the real `leasehold` binary.
//!
//! They read `/proc`, and expect local sandboxes to be confined.
#![cfg(target_os = "linux")]

mod access;
mod bad_input;
mod cleanup;
mod conformance;
mod crash;
mod databases;
mod daytona;
mod deletion;
mod detached;
mod dev;
mod events;
mod evidence;
mod exec;
mod harness;
mod inventory;
mod journeys;
mod kubernetes;
mod leases;
mod limits;
mod lists;
mod local;
mod manual;
mod nonsense;
mod outages;
mod plans;
mod pools;
mod python;
mod restarts;
mod reuse;
mod secrets;
mod shipping;
mod streams;
mod telemetry;
mod templates;
mod tls;
mod upgrades;
mod workspaces;
