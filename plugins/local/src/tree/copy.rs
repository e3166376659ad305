//! Copies a tree that may be changing: directories, files and links, with their modes and times.
//! Sockets and FIFOs, which mean nothing without their processes, are left out. Holes and hard links
//! are kept, so that a copy takes no more space than its original.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::fs::{File, FileTimes};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, SeekFrom, Uid, XattrFlags};
use rustix::fs::{chownat, linkat, mkdirat, openat, readlinkat, seek, statat, symlinkat};
use rustix::fs::{fgetxattr, flistxattr, fsetxattr};
use rustix::io::Errno;

use super::{is_whiteout, make_whiteout, names_in, open_dir};
use crate::error::{Context, if_present};
use crate::room::Room;
use crate::users::Users;

/// Each level holds two descriptors and a stack frame.
const MAX_DEPTH: usize = 128;
/// The most that Linux allows for one attribute, or for a list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Fidelity {
    /// Everything gets this user and group id, if there is one, and no set-id bit.
    Files(Option<u32>),
    /// Also owners, attributes and whiteouts. Set-id bits mean something only in an image.
    Layer { users: Users, has_image: bool },
}

/// Copies the directory `from` to `to`, which may exist if it is empty.
pub(crate) fn copy(from: &Path, to: &Path, fidelity: Fidelity, room: &mut Room) -> io::Result<()> {
    std::fs::create_dir_all(to)?;
    let (path, linked, buffer) = (PathBuf::new(), HashMap::new(), vec![0; 2 * MAX_ATTRIBUTE_BYTES]);
    let mut copier = Copier { fidelity, room, root: open_dir(CWD, to)?, path, linked, buffer };
    let copied = copier.directory(open_dir(CWD, from)?, open_dir(CWD, to)?);
    let name = Path::new(to.file_name().unwrap_or_default());
    copied.context(format_args!("copy {:?}", name.join(&copier.path)))
}

struct Copier<'a> {
    fidelity: Fidelity,
    room: &'a mut Room,
    /// Of the copy.
    root: OwnedFd,
    /// What is being copied.
    path: PathBuf,
    /// Where each inode that has several names was first copied to.
    linked: HashMap<u64, PathBuf>,
    buffer: Vec<u8>,
}

impl Copier<'_> {
    fn directory(&mut self, source: OwnedFd, target: OwnedFd) -> io::Result<()> {
        if self.path.iter().count() >= MAX_DEPTH {
            self.path = self.path.iter().take(2).collect();
            return Err(io::Error::other(format!("it is over {MAX_DEPTH} directories deep")));
        }
        for name in names_in(&source)? {
            self.path.push(OsStr::from_bytes(name.to_bytes()));
            self.child(&source, &target, &name)?;
            self.path.pop();
        }
        self.finish(&source.into(), &target.into())
    }

    /// Copies one name, unless it has vanished since it was listed.
    fn child(&mut self, source: &OwnedFd, target: &OwnedFd, name: &CStr) -> io::Result<()> {
        let Some(stat) = if_present(statat(source, name, AtFlags::SYMLINK_NOFOLLOW))? else {
            return Ok(());
        };
        self.room.take(0)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let Some(dir) = if_present(open_dir(source, name))? else { return Ok(()) };
                mkdirat(target, name, Mode::RWXU)?;
                self.directory(dir, open_dir(target, name)?)
            }
            FileType::RegularFile => self.file(source, target, name),
            FileType::Symlink => {
                let Some(text) = if_present(readlinkat(source, name, []))? else { return Ok(()) };
                symlinkat(&text, target, name)?;
                let (user, group) = self.owners(stat.st_uid, stat.st_gid);
                let (user, group) = (user.map(Uid::from_raw), group.map(Gid::from_raw));
                Ok(chownat(target, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            _ if is_whiteout(&stat) && matches!(self.fidelity, Fidelity::Layer { .. }) => {
                make_whiteout(target, name)
            }
            _ => Ok(()),
        }
    }

    fn file(&mut self, source: &OwnedFd, target: &OwnedFd, name: &CStr) -> io::Result<()> {
        // It may have become a link or a FIFO by now, which must be neither followed nor waited on.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let Some(original) = if_present(openat(source, name, flags, Mode::empty()))? else {
            return Ok(());
        };
        let original = File::from(original);
        let metadata = original.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidData, "it was replaced during the copy"));
        }
        if metadata.nlink() > 1 {
            match self.linked.get(&metadata.ino()) {
                Some(first) => {
                    return Ok(linkat(&self.root, first, target, name, AtFlags::empty())?);
                }
                None => self.linked.insert(metadata.ino(), self.path.clone()),
            };
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut copy = File::from(openat(target, name, flags, Mode::RUSR | Mode::WUSR)?);
        let mut end = 0;
        while end < metadata.len() {
            let start = match seek(&original, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                found => found?,
            };
            end = seek(&original, SeekFrom::Hole(start)).unwrap_or(u64::MAX).min(metadata.len());
            let length = end.saturating_sub(start);
            self.room.take(length)?;
            [&original, &copy]
                .iter_mut()
                .try_for_each(|it| it.seek(io::SeekFrom::Start(start)).map(drop))?;
            io::copy(&mut (&original).take(length), &mut copy)?;
        }
        copy.set_len(metadata.len())?;
        self.finish(&original, &copy)
    }

    fn owners(&self, user: u32, group: u32) -> (Option<u32>, Option<u32>) {
        match self.fidelity {
            Fidelity::Files(owner) => (owner, owner),
            Fidelity::Layer { .. } => (Some(user), Some(group)),
        }
    }

    /// In this order, since a change of owner clears set-id bits and capabilities.
    fn finish(&mut self, original: &File, copy: &File) -> io::Result<()> {
        let metadata = original.metadata()?;
        let (user, group) = self.owners(metadata.uid(), metadata.gid());
        fchown(copy, user, group)?;
        let bits = match self.fidelity {
            Fidelity::Files(_) => 0o777,
            Fidelity::Layer { users, has_image } => {
                self.attributes(original, copy, users.overlay_prefix())?;
                if has_image { 0o7777 } else { 0o777 }
            }
        };
        copy.set_permissions(PermissionsExt::from_mode(metadata.mode() & bits))?;
        // Build tools compare times.
        copy.set_times(FileTimes::new().set_modified(metadata.modified()?))
    }

    fn attributes(&mut self, original: &File, copy: &File, overlay: &str) -> io::Result<()> {
        let (names, value) = self.buffer.split_at_mut(MAX_ATTRIBUTE_BYTES);
        let length = flistxattr(original, &mut *names).unwrap_or(0);
        for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
            let Ok(length) = fgetxattr(original, name, &mut *value) else { continue };
            let set = || fsetxattr(copy, name, &value[..length], XattrFlags::empty());
            match name.strip_prefix(overlay.as_bytes()) {
                Some(b"opaque" | b"redirect") => set()?,
                // The rest of overlayfs's tie a file to the mount that it was made in.
                Some(_) => {}
                // Some, such as SELinux's, are not ours to set.
                None => _ = set(),
            }
        }
        Ok(())
    }
}
