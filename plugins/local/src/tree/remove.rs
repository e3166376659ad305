//! Empties a directory, whatever the depth and the modes of what it holds.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, chmodat, fchmod, fstat, unlinkat};
use rustix::io::Errno;

use super::{names_in, open_dir};
use crate::error::if_present;

/// A directory that the walk has gone down from.
struct Ancestor {
    inode: u64,
    entered: CString,
    remaining: Vec<CString>,
}

/// Removes a directory, if it exists.
pub(crate) fn remove(dir: &Path) -> io::Result<()> {
    if_present(clear(dir).and_then(|()| std::fs::remove_dir(dir))).map(drop)
}

/// Removes all that is in `root`. It climbs back by `..`, so depth costs no stack or descriptors.
pub(crate) fn clear(root: &Path) -> io::Result<()> {
    let mut dir = open_dir(CWD, root)?;
    let mut remaining = names_in(&dir)?;
    let mut ancestors = Vec::new();
    loop {
        if let Some(name) = remaining.pop() {
            match unlinkat(&dir, &name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => {}
                // POSIX answers EPERM for a directory, and Linux EISDIR.
                Err(Errno::ISDIR | Errno::PERM) => {
                    let child = force_open(&dir, &name)?;
                    ancestors.push(Ancestor {
                        inode: fstat(&dir)?.st_ino,
                        entered: name,
                        remaining,
                    });
                    remaining = names_in(&child)?;
                    dir = child;
                }
                Err(error) => return Err(error.into()),
            }
        } else if let Some(parent) = ancestors.pop() {
            dir = open_dir(&dir, c"..")?;
            if fstat(&dir)?.st_ino != parent.inode {
                return Err(io::Error::other("a directory was moved while it was being removed"));
            }
            unlinkat(&dir, &parent.entered, AtFlags::REMOVEDIR)?;
            remaining = parent.remaining;
        } else {
            return Ok(());
        }
    }
}

/// Opens a directory, and gives its owner back the rights to empty it.
fn force_open(parent: &OwnedFd, name: &CString) -> io::Result<OwnedFd> {
    let dir = match open_dir(parent, name) {
        // Safe: a symlink gives another error, and no process is left to swap one in.
        Err(Errno::ACCESS) => {
            chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
            open_dir(parent, name)?
        }
        dir => dir?,
    };
    if !Mode::from_raw_mode(fstat(&dir)?.st_mode).contains(Mode::RWXU) {
        fchmod(&dir, Mode::RWXU)?;
    }
    Ok(dir)
}
