//! Where the agent keeps its files, which must outlast an emptying of `/tmp`.
//!
//! That is a directory of its own. A sandbox that version 0.1.0 made gets one at its next start.
//! Until then it can mount nothing more, so the files are in its home.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use crate::store::{AGENT, Entry, HOME};
use crate::tree;

/// Whether the sandbox in `dir` has the agent's own directory.
pub(crate) fn exists(dir: &Path) -> bool {
    dir.join(AGENT).exists()
}

/// Makes the directory if it is missing, with what the agent had in the home. No process may be running.
pub(crate) fn make(entry: &Entry, owner: Option<u32>) -> io::Result<()> {
    if exists(&entry.path) {
        return Ok(());
    }
    // Under another name until it is whole, so that the next start finishes what a crash cut short.
    let draft = entry.path.join(AGENT).with_extension("new");
    fs::create_dir_all(&draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    chown(&draft, owner, owner)?;
    // There may be none, and a home that a command has closed must not keep the sandbox from starting.
    _ = fs::rename(files(entry, &entry.path.join(HOME)), files(entry, &draft));
    fs::rename(draft, entry.path.join(AGENT))
}

/// Keeps the output of `source`'s commands out of the template that is being made in `copy`.
pub(crate) fn leave_out(source: &Entry, copy: &Path) -> io::Result<()> {
    tree::remove(&files(source, &copy.join(HOME)))
}

fn files(entry: &Entry, parent: &Path) -> PathBuf {
    parent.join(leasehold_agent::dir_name(&entry.id.to_string()))
}
