//! Sync for a provider that has only Exec: `sync.sh` in the sandbox, and the rest of the work here.
//! The results are those of native sync.

mod archives;
mod calls;
mod framing;
mod scan;
mod shell;

pub(super) use archives::{sync_in, sync_out};
pub(super) use scan::scan;
pub(super) use shell::Shell;
