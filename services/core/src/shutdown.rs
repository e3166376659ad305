//! The stages in which a replica shuts down.

use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// Cancelled when the replica stops taking new work.
    pub(crate) draining: CancellationToken,
    /// Cancelled when the time for what was under way is up.
    pub(crate) drained: CancellationToken,
    /// Cancelled when it stops doing any work.
    pub(crate) stopped: CancellationToken,
}
