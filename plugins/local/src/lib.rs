//! The local provider: a sandbox is a directory and a tree of processes on the worker's machine.
//!
//! ```text
//! worker ──▶ starter ──fork──▶ watcher ──fork──▶ keeper ──fork──▶ agent, one for each connection
//!                              (outside)         (inside)  └────▶ monitor ──▶ command, for a plain exec
//! ```
//!
//! The worker keeps nothing in memory except caches. A sandbox's files and record are in the state
//! directory. Its processes belong to its *keeper*, the first process of the namespaces that confine
//! it. Its *watcher* stays outside them, and holds it to its limits and its egress. Both outlive any
//! worker. An unconfined sandbox has only a keeper.

// Most of this describes a confinement that only Linux has.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod agent;
mod agent_home;
mod cgroup;
mod confinement;
mod control;
mod error;
mod exec;
mod flags;
mod helper;
mod images;
mod keeper;
mod layers;
mod lock;
mod output;
mod policy;
mod provider;
mod record;
mod room;
mod sandbox;
mod starter;
mod store;
mod sweep;
mod template;
mod tree;
mod users;
#[cfg(target_os = "linux")]
mod watcher;
mod worker;

pub use flags::SandboxFlags;
pub use helper::run_helper_if_asked;
pub use store::share_images;
pub use sweep::destroy_all;
pub use worker::{Args, StartError, is_in_memory, run};
