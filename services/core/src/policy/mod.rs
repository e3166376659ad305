//! The decisions, as pure functions. Nothing here reads, writes, calls or waits.

mod backoff;
pub(crate) mod lease_end;
pub(crate) mod recipes;
pub(crate) mod revisions;
pub(crate) mod sandboxes;
pub(crate) mod sleep;
pub(crate) mod usage;
