//! What callers can ask for, in the core's own terms. An operation checks the rules, and calls the
//! store, the workers and the scheduler. It knows nothing of gRPC, and writes no SQL.
//!
//! Each module has one struct, whose fields are all that it depends on. `Replica` wires them up.

pub(crate) mod acquire;
pub(crate) mod agents;
pub(crate) mod audit;
pub(crate) mod budgets;
pub(crate) mod cleanups;
pub(crate) mod deletion;
pub(crate) mod detached;
pub(crate) mod environments;
pub(crate) mod exec;
pub(crate) mod files;
pub(crate) mod forks;
pub(crate) mod inventory;
pub(crate) mod keys;
pub(crate) mod leases;
pub(crate) mod ports;
pub(crate) mod queue;
pub(crate) mod resources;
pub(crate) mod sandbox_calls;
pub(crate) mod shares;
pub(crate) mod templates;
pub(crate) mod waking;
