//! The local provider: a sandbox is a directory and a tree of processes on the worker's machine.
//!
//! ```text
//! worker ──socket──▶ keeper ──fork──▶ agent, one for each of the core's connections
//!                           └─fork──▶ monitor ──spawn──▶ command, for a plain exec
//! ```
//!
//! The worker keeps nothing in memory except a cache of file hashes. A sandbox's files and record
//! are in the state directory, and its processes belong to its *keeper*, which outlives any worker.
//! On Linux the keeper is the first process of the namespaces that confine the sandbox.

mod agent;
mod control;
mod error;
mod exec;
mod keeper;
mod output;
mod policy;
mod provider;
mod sandbox;
mod store;
mod template;
mod tree;
mod worker;

pub use keeper::run_helper_if_asked;
pub use worker::{Args, StartError, destroy_all, run};
