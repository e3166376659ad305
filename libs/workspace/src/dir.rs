//! An open directory, and the only way in which this crate touches a tree.
//!
//! Every call takes one name and follows no symlink, so a process that rearranges the tree
//! meanwhile cannot steer it elsewhere.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{
    self, AtFlags, FileType, FlockOperation, Gid, Mode, OFlags, RawMode, RenameFlags, Stat, Uid,
};
use rustix::io::{Errno, Result as Sys};

use crate::error::Context;
use crate::tree::MODE_BITS;
use crate::{Error, RelPath, Result};

/// The mode of a directory that is made only to hold something.
pub(crate) const PLAIN_DIR_MODE: u32 = 0o755;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// An open directory.
#[derive(Clone, Debug)]
pub struct Dir {
    fd: Arc<OwnedFd>,
    /// The owner to give to what we create, if that is not us.
    owner: Option<(Uid, Gid)>,
}

impl Dir {
    /// Opens a trusted path. If we are root, what is created below it goes to its owner.
    pub fn open(path: &Path) -> Result<Self> {
        let fd = fs::open(path, DIRECTORY, Mode::empty()).context("open", path.display())?;
        let stat = fs::fstat(&fd).context("examine", path.display())?;
        let owner = (rustix::process::geteuid().is_root() && stat.st_uid != 0)
            .then(|| (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid)));
        Ok(Self { fd: Arc::new(fd), owner })
    }

    /// Opens a directory below this one.
    pub fn descend(&self, path: &RelPath) -> Result<Self> {
        self.walk(path).map_err(|errno| not_found_or_failed(errno, path))
    }

    /// Opens a directory below this one, making it and its parents as needed.
    pub fn create_all(&self, path: &RelPath) -> Result<Self> {
        self.walk_creating(path).context("create the directory", path)
    }

    pub(crate) fn walk(&self, path: &RelPath) -> Sys<Self> {
        path.names().try_fold(self.clone(), |dir, name| dir.child(name))
    }

    pub(crate) fn walk_creating(&self, path: &RelPath) -> Sys<Self> {
        path.names().try_fold(self.clone(), |dir, name| dir.child_creating(name))
    }

    pub(crate) fn child(&self, name: &[u8]) -> Sys<Self> {
        let fd = fs::openat(&self.fd, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(Self { fd: Arc::new(fd), owner: self.owner })
    }

    pub(crate) fn child_creating(&self, name: &[u8]) -> Sys<Self> {
        match self.child(name) {
            Err(Errno::NOENT) => match self.create_dir(name, PLAIN_DIR_MODE) {
                Err(Errno::EXIST) => self.child(name),
                created => created,
            },
            opened => opened,
        }
    }

    pub(crate) fn names(&self) -> Sys<impl Iterator<Item = Sys<Vec<u8>>> + use<>> {
        let names = fs::Dir::read_from(&self.fd)?.map(|it| Ok(it?.file_name().to_bytes().to_vec()));
        Ok(names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))))
    }

    pub(crate) fn stat(&self, name: &[u8]) -> Sys<Option<Stat>> {
        match fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            other => other.map(Some),
        }
    }

    pub(crate) fn read_link(&self, name: &[u8]) -> Sys<Box<[u8]>> {
        Ok(fs::readlinkat(&self.fd, name, Vec::new())?.into_bytes().into())
    }

    /// Opens a regular file, and does not wait on a pipe that has taken its place.
    pub(crate) fn open_file(&self, name: &[u8]) -> Sys<(File, Stat)> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let fd = fs::openat(&self.fd, name, OFlags::RDONLY | flags, Mode::empty())?;
        let stat = fs::fstat(&fd)?;
        if kind(&stat) == FileType::RegularFile { Ok((fd.into(), stat)) } else { Err(Errno::INVAL) }
    }

    pub(crate) fn create_file(&self, name: &[u8], mode: u32) -> Sys<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let fd = fs::openat(&self.fd, name, flags, raw_mode(mode))?;
        self.set_owner_and_mode(&fd, mode)?;
        Ok(fd.into())
    }

    /// The owner can always enter and change the new directory: restrict it once it is filled.
    pub(crate) fn create_dir(&self, name: &[u8], mode: u32) -> Sys<Self> {
        self.change(|| fs::mkdirat(&self.fd, name, Mode::RWXU))?;
        let dir = self.child(name)?;
        self.set_owner_and_mode(&dir.fd, mode | 0o700)?;
        Ok(dir)
    }

    pub(crate) fn create_symlink(&self, name: &[u8], target: &[u8]) -> Sys<()> {
        fs::symlinkat(target, &self.fd, name)?;
        let Some((uid, gid)) = self.owner else { return Ok(()) };
        fs::chownat(&self.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Sets a new file's owner, and its mode regardless of the umask.
    fn set_owner_and_mode(&self, fd: &OwnedFd, mode: u32) -> Sys<()> {
        if let Some((uid, gid)) = self.owner {
            fs::fchown(fd, Some(uid), Some(gid))?;
        }
        fs::fchmod(fd, raw_mode(mode))
    }

    pub(crate) fn set_mode(&self, mode: u32) -> Sys<()> {
        fs::fchmod(&self.fd, raw_mode(mode))
    }

    pub(crate) fn set_file_mode(&self, name: &[u8], mode: u32) -> Sys<()> {
        fs::fchmod(self.open_file(name)?.0, raw_mode(mode))
    }

    pub(crate) fn rename(&self, name: &[u8], to: &Self, new_name: &[u8]) -> Sys<()> {
        to.change(|| fs::renameat(&self.fd, name, &to.fd, new_name))
    }

    /// A rename that fails with `EXIST` if the new name is taken.
    pub(crate) fn rename_new(&self, name: &[u8], to: &Self, new_name: &[u8]) -> Sys<()> {
        let rename = || {
            match fs::renameat_with(&self.fd, name, &to.fd, new_name, RenameFlags::NOREPLACE) {
                // NFS and others lack the flag. Checking just before is the best that we can do.
                Err(errno) if is_unsupported(errno) => match to.stat(new_name)? {
                    Some(_) => Err(Errno::EXIST),
                    None => fs::renameat(&self.fd, name, &to.fd, new_name),
                },
                renamed => renamed,
            }
        };
        to.change(|| self.change(rename))
    }

    /// Makes two entries trade places: in one step, if the file system can.
    pub(crate) fn exchange(&self, name: &[u8], other: &Self, other_name: &[u8]) -> Sys<()> {
        let swap =
            || fs::renameat_with(&self.fd, name, &other.fd, other_name, RenameFlags::EXCHANGE);
        match other.change(swap) {
            Err(errno) if is_unsupported(errno) => {
                let aside = [name, b".aside"].concat();
                other.rename_new(other_name, self, &aside)?;
                let placed = self.rename_new(name, other, other_name);
                match placed {
                    Ok(()) => self.rename(&aside, self, name),
                    Err(_) => self.rename_new(&aside, other, other_name).and(placed),
                }
            }
            swapped => swapped,
        }
    }

    /// Removes a file, a link or an empty directory. Returns whether the name is now free.
    pub(crate) fn remove(&self, name: &[u8]) -> Sys<bool> {
        let Some(stat) = self.stat(name)? else { return Ok(true) };
        self.unlink(name, if is_dir(&stat) { AtFlags::REMOVEDIR } else { AtFlags::empty() })
    }

    /// Removes an empty directory and nothing else. Returns whether the name is now free.
    pub(crate) fn remove_dir(&self, name: &[u8]) -> Sys<bool> {
        self.unlink(name, AtFlags::REMOVEDIR)
    }

    fn unlink(&self, name: &[u8], flags: AtFlags) -> Sys<bool> {
        match self.change(|| fs::unlinkat(&self.fd, name, flags)) {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR | Errno::BUSY) => Ok(false),
            Err(errno) => Err(errno),
        }
    }

    /// Removes a directory and all in it, with neither a stack nor a descriptor for each level:
    /// the contents of each subdirectory are first lifted to the top.
    pub(crate) fn remove_tree(&self, name: &[u8]) -> Sys<()> {
        let top = self.child(name)?;
        let mut lifted = rand::random::<u32>() as u64;
        for _ in 0..crate::limits::MAX_PATH_BYTES {
            for child in top.names()? {
                let child = child?;
                if top.remove(&child)? {
                    continue;
                }
                let full = top.child(&child)?;
                for name in full.names()? {
                    let name = name?;
                    if !full.remove(&name)? {
                        lifted += 1;
                        full.rename(&name, &top, lifted.to_string().as_bytes())?;
                    }
                }
            }
            if self.remove(name)? {
                return Ok(());
            }
        }
        Err(Errno::NOTEMPTY)
    }

    /// Takes a lock that lasts until the last clone is dropped, unless someone else has it.
    pub(crate) fn try_lock(&self) -> bool {
        fs::flock(&self.fd, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    /// Waits for a lock that lasts until the last clone is dropped.
    pub(crate) fn lock(&self) -> Sys<()> {
        fs::flock(&self.fd, FlockOperation::LockExclusive)
    }

    /// Runs a call that changes this directory, even if its owner made it read-only.
    fn change(&self, call: impl Fn() -> Sys<()>) -> Sys<()> {
        match call() {
            Err(Errno::ACCESS) => {
                let mode = Mode::from_raw_mode(fs::fstat(&self.fd)?.st_mode);
                fs::fchmod(&self.fd, mode | Mode::WUSR).or(Err(Errno::ACCESS))?;
                let outcome = call();
                fs::fchmod(&self.fd, mode)?;
                outcome
            }
            outcome => outcome,
        }
    }
}

/// Opens the parent directories of paths, and caches the last one.
pub(crate) struct Cursor {
    root: Dir,
    last: (RelPath, Dir),
}

impl Cursor {
    pub(crate) fn new(root: &Dir) -> Self {
        Self { root: root.clone(), last: (RelPath::default(), root.clone()) }
    }

    pub(crate) fn parent_of(&mut self, path: &RelPath) -> Sys<&Dir> {
        self.seek(path.parent(), Dir::walk)
    }

    pub(crate) fn created_parent_of(&mut self, path: &RelPath) -> Sys<&Dir> {
        self.seek(path.parent(), Dir::walk_creating)
    }

    fn seek(&mut self, dir: RelPath, walk: fn(&Dir, &RelPath) -> Sys<Dir>) -> Sys<&Dir> {
        if self.last.0 != dir {
            let opened = walk(&self.root, &dir)?;
            self.last = (dir, opened);
        }
        Ok(&self.last.1)
    }
}

/// Whether a walk failed because a directory on its way is missing or is something else.
pub(crate) fn is_absent(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

fn is_unsupported(errno: Errno) -> bool {
    [Errno::INVAL, Errno::NOSYS, Errno::NOTSUP].contains(&errno)
}

pub(crate) fn not_found_or_failed(errno: Errno, path: &RelPath) -> Error {
    match is_absent(errno) {
        true => Error::NotFound(path.clone()),
        false => Error::Failed(format!("cannot open `{path}`: {errno}")),
    }
}

pub(crate) fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub(crate) fn is_dir(stat: &Stat) -> bool {
    kind(stat) == FileType::Directory
}

#[allow(clippy::unnecessary_cast)] // It is narrower on macOS.
pub(crate) fn mode(stat: &Stat) -> u32 {
    stat.st_mode as u32 & MODE_BITS
}

fn raw_mode(mode: u32) -> Mode {
    Mode::from_raw_mode((mode & MODE_BITS) as RawMode)
}
