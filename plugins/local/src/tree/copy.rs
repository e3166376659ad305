//! Copies a tree that may be changing: directories, files and symbolic links, with their modes and
//! times. Sockets and FIFOs, which mean nothing without their processes, are left out.

use std::ffi::{CStr, OsStr};
use std::fs::{File, FileTimes};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid};
use rustix::fs::{chownat, mkdirat, openat, readlinkat, statat, symlinkat};

use super::{names_in, open_dir};
use crate::error::{Context, if_present};

/// Each level holds two descriptors and a stack frame.
const MAX_DEPTH: usize = 128;

/// Copies the directory `name` from `from` into `to`. `owner` is a user and group id to give it.
pub(crate) fn copy(from: &Path, to: &Path, name: &str, owner: Option<u32>) -> io::Result<()> {
    let (source, target) = (open_dir(CWD, from.join(name))?, to.join(name));
    mkdirat(CWD, &target, Mode::RWXU)?;
    let mut copier = Copier { owner, path: name.into() };
    let copied = copier.directory(source, open_dir(CWD, &target)?);
    copied.context(format_args!("copy {:?}", copier.path))
}

struct Copier {
    owner: Option<u32>,
    /// What is being copied, for the error.
    path: PathBuf,
}

impl Copier {
    fn directory(&mut self, source: OwnedFd, target: OwnedFd) -> io::Result<()> {
        if self.path.iter().count() > MAX_DEPTH {
            self.path = self.path.iter().take(3).collect();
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
                let (user, group) = (self.owner.map(Uid::from_raw), self.owner.map(Gid::from_raw));
                Ok(chownat(target, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            _ => Ok(()),
        }
    }

    fn file(&self, source: &OwnedFd, target: &OwnedFd, name: &CStr) -> io::Result<()> {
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
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut copy = File::from(openat(target, name, flags, Mode::RUSR | Mode::WUSR)?);
        io::copy(&mut (&original).take(metadata.len()), &mut copy)?;
        self.finish(&original, &copy)
    }

    /// Build tools compare times, so those are kept. Set-id bits are not.
    fn finish(&self, original: &File, copy: &File) -> io::Result<()> {
        let metadata = original.metadata()?;
        copy.set_times(FileTimes::new().set_modified(metadata.modified()?))?;
        copy.set_permissions(PermissionsExt::from_mode(metadata.permissions().mode() & 0o777))?;
        fchown(copy, self.owner, self.owner)
    }
}
