//! End-to-end tests. Each module drives the real `leasehold` binary.
//!
//! They read `/proc`, and expect local sandboxes to be confined.
#![cfg(target_os = "linux")]

mod access;
mod agent;
mod apply;
mod audit;
mod bad_input;
mod budgets;
mod cleanup;
mod conformance;
mod counts;
mod crash;
mod databases;
mod daytona;
mod deletion;
mod detached;
mod dev;
mod events;
mod exec;
mod forks;
mod gateway;
mod harness;
mod inventory;
mod journeys;
mod kubernetes;
mod late_answers;
mod leases;
mod limits;
mod lists;
mod local;
mod machine;
mod malformed_answers;
mod manual;
mod outages;
mod plans;
mod pools;
mod ports;
mod python;
mod queue;
mod restarts;
mod reuse;
mod secrets;
mod settings;
mod shares;
mod shipping;
mod sleep;
mod snapshots;
mod streams;
mod telemetry;
mod templates;
mod tls;
mod upgrades;
mod usage;
mod workspaces;
