//! Chooses the user that runs Postgres when we are root, because Postgres refuses to run as root.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use crate::error::{ErrorKind, Result};

#[derive(Clone, Copy)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl User {
    /// `None` if we are not root. A cluster that exists stays with its owner.
    pub(crate) fn for_cluster(dir: &Path) -> Result<Option<Self>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        if !cfg!(target_os = "linux") {
            return Err(ErrorKind::Root("Leasehold can switch users only on Linux"));
        }
        let owner = fs::metadata(dir).ok().map(|dir| Self { uid: dir.uid(), gid: dir.gid() });
        let user = owner.filter(|owner| owner.uid != 0);
        let user = user.or_else(|| ["postgres", "nobody"].into_iter().find_map(Self::named));
        user.map(Some).ok_or(ErrorKind::Root("there is no user `postgres` or `nobody`"))
    }

    fn named(name: &str) -> Option<Self> {
        let id = |flag| {
            let output = Command::new("id").args([flag, name]).output().ok()?;
            str::from_utf8(&output.stdout).ok()?.trim().parse().ok()
        };
        Some(Self { uid: id("-u")?, gid: id("-g")? })
    }
}

/// Makes `path` the user's, if there is one to switch to.
pub(crate) fn chown_to(path: &Path, user: Option<User>) -> io::Result<()> {
    user.map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid)))
}
