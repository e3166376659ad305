//! What callers can ask for, in the core's own terms. An operation checks the rules and calls the
//! store and the workers. It knows nothing of gRPC, and writes no SQL.

pub(crate) mod acquire;
pub(crate) mod cleanup;
pub(crate) mod deletion;
pub(crate) mod detached;
pub(crate) mod environments;
pub(crate) mod exec;
pub(crate) mod files;
pub(crate) mod inventory;
pub(crate) mod keys;
pub(crate) mod leases;
pub(crate) mod templates;
