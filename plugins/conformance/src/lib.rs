//! Tests a worker from outside, as the core would use it and as crashes would abuse it.
//!
//! The suite knows nothing but `provider.proto`, so the worker may be in any language. It works
//! under deployment ids of its own making, and destroys all that it asked for.

mod archive;
mod command;
mod failure;
mod report;
mod requirements;
mod sandbox;
mod suite;
mod worker;

pub use report::{Line, Outcome};
pub use suite::{Options, SetupError, run};
