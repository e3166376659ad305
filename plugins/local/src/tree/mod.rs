//! Copies, measures and removes trees of files that a sandbox wrote, and which may therefore be hostile.
//!
//! Every step is relative to an open directory and follows no link, so none leaves its tree.

mod copy;
mod measure;
mod remove;

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Dir, FileType, Mode, OFlags, Stat};

pub(crate) use copy::{Fidelity, copy};
pub(crate) use measure::measure;
pub(crate) use remove::{clear, remove};

pub(crate) fn open_dir(
    parent: impl AsFd,
    name: impl rustix::path::Arg,
) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

fn names_in(dir: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for child in Dir::read_from(dir)? {
        names.push(child?.file_name().to_owned());
    }
    names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
    Ok(names)
}

/// Makes the device that tells overlayfs that a lower layer's file is gone.
pub(crate) fn make_whiteout(dir: &OwnedFd, name: &CStr) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the name ends in a NUL.
    match unsafe { libc::mknodat(dir.as_raw_fd(), name.as_ptr(), libc::S_IFCHR, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn is_whiteout(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice && stat.st_rdev == 0
}
