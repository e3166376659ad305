//! Sync for a sandbox without an agent: `sync.sh` in the sandbox, and the rest of the work here.
//! The results are the agent's, but it keeps no record and hashes every file each time.

mod archives;
mod calls;
mod framing;
mod scan;
mod shell;

pub(super) use archives::{sync_in, sync_out};
pub(super) use scan::scan;
pub(super) use shell::Shell;
