//! Moves a file or a directory, also to another file system.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use leasehold_proto::v1::{MoveFileRequest, MoveFileResponse};
use leasehold_workspace::STAGE_PREFIX;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::{look, make_parents, remove_path, require_regular};
use crate::error::{Context, Result};
use crate::session::Session;

pub(crate) fn rename(session: &mut Session, request: &MoveFileRequest) -> Result<()> {
    let MoveFileRequest { path, new_path, overwrite, .. } = request;
    let (from, to) = (session.resolve(path), session.resolve(new_path));
    let moved = session.channel.while_busy(|| {
        fs::symlink_metadata(&from)?;
        make_parents(&to)?;
        match rename_path(&from, &to, *overwrite) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                let beside = to.parent().unwrap_or(&to);
                let stage = tempfile::Builder::new().prefix(STAGE_PREFIX).tempdir_in(beside)?;
                // Or a transfer would take it for abandoned, and remove it.
                let lock = File::open(stage.path())?;
                lock.lock()?;
                let copy = stage.path().join("copy");
                copy_tree(&from, &copy)?;
                rename_path(&copy, &to, *overwrite)?;
                remove_path(&from, true)
            }
            renamed => renamed,
        }
    });
    moved.context(format_args!("move {path:?} to {new_path:?}"))?;
    let file = look(session, new_path, false)?;
    session.channel.answer(&MoveFileResponse { file })
}

fn rename_path(from: &Path, to: &Path, overwrite: bool) -> io::Result<()> {
    if overwrite {
        return fs::rename(from, to);
    }
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS and others lack the flag.
        Err(Errno::INVAL) if fs::symlink_metadata(to).is_ok() => Err(Errno::EXIST.into()),
        Err(Errno::INVAL) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}

/// A path's length bounds how deep it goes.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(from)?;
    if found.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if found.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(name))?;
        }
    } else {
        require_regular(&found)?;
        fs::copy(from, to)?;
    }
    // Only root can keep another user's ownership.
    _ = lchown(to, Some(found.uid()), Some(found.gid()));
    if found.is_symlink() {
        return Ok(());
    }
    File::open(to)?.set_modified(found.modified()?)?;
    fs::set_permissions(to, found.permissions())
}
