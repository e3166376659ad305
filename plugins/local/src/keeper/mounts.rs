//! The mount calls that take more than a line: overlays, id-mapped mounts and read-only trees.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, OpenTreeFlags};
use rustix::thread::UnshareFlags;

use crate::error::Context;
use crate::users::Users;

/// Keeps this namespace's mounts from showing in any other.
pub(crate) fn make_private() -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("make mounts private")
}

/// Gives this thread mounts of its own.
pub(crate) fn unshare() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and that is not asked for.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    make_private()
}

pub(crate) struct Overlay<'a> {
    /// From the top down.
    pub(crate) lower: &'a [PathBuf],
    pub(crate) upper: Option<Upper<'a>>,
    pub(crate) users: Users,
}

pub(crate) struct Upper<'a> {
    pub(crate) dir: &'a Path,
    /// An empty or missing directory on the same file system.
    pub(crate) work: &'a Path,
    /// It ignores `fsync`, and its unmount does not write out the whole disk.
    pub(crate) is_volatile: bool,
}

impl Overlay<'_> {
    pub(crate) fn mount(&self, at: &Path) -> io::Result<()> {
        // Named by descriptor, since the options must fit in a page and cannot hold every path.
        let mut open = Vec::new();
        let mut name = |dir: &Path| {
            let dir = File::open(dir).context(format_args!("open {}", dir.display()))?;
            io::Result::Ok(format!("/proc/self/fd/{}", open.push_mut(dir).as_raw_fd()))
        };
        let lower = self.lower.iter().map(|dir| name(dir)).collect::<io::Result<Vec<_>>>()?;
        let mut options = format!("lowerdir={},index=off,metacopy=off", lower.join(":"));
        // Without redirects, which only root can have, renaming a lower directory gives EXDEV.
        options +=
            if let Users::Own { .. } = self.users { ",userxattr" } else { ",redirect_dir=on" };
        if let Some(Upper { dir, work, is_volatile }) = self.upper {
            fs::create_dir_all(work)?;
            options += &format!(",upperdir={},workdir={}", name(dir)?, name(work)?);
            options += if is_volatile { ",volatile" } else { "" };
        }
        mount::mount("overlay", at, "overlay", MountFlags::NODEV, &*CString::new(options)?)
            .context("mount overlayfs")
    }
}

/// A mount of `dir` that is not attached yet, as seen through the ids of a user namespace.
pub(super) fn with_ids(dir: &Path, users: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = mount::open_tree(CWD, dir, flags)?;
    set_attributes(tree.as_fd(), c"", libc::AT_EMPTY_PATH, libc::MOUNT_ATTR_IDMAP, Some(users))?;
    Ok(tree)
}

/// Covers the mounts below `path` too, which a remount would not.
pub(super) fn make_read_only(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    let attributes = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;
    set_attributes(CWD, &path, libc::AT_RECURSIVE, attributes, None)
        .context("make mounts read-only, which needs Linux 5.12")
}

fn set_attributes(
    dir: BorrowedFd<'_>,
    path: &CStr,
    flags: libc::c_int,
    attr_set: u64,
    users: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let userns_fd = users.map_or(0, |users| users.as_raw_fd() as u64);
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd };
    let (dir, size) = (dir.as_raw_fd(), size_of_val(&change));
    // SAFETY: both pointers are valid for the call, and `size` is that of `change`.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, dir, path.as_ptr(), flags, &change, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
