//! Unpacks an archive into a hidden directory of its target, so that a transfer that is cut, or
//! that fills the disk, changes nothing, and each file arrives by one rename.
//!
//! Directories are slow to make and remove, so a stage does not mirror its target. It holds
//! *subtrees*, each rooted at a member whose parent the target has, or else at the outermost
//! directory that it lacks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::mem;

use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::archive::{Event, Kind, Member, Reader};
use crate::dir::{self, Cursor};
use crate::error::Context;
use crate::{Dir, Error, Node, RelPath, Result};

/// How the name of a stage begins. No scan lists one.
pub const STAGE_PREFIX: &str = ".leasehold-stage-";

/// What has arrived and is not yet in place. Dropping it removes that.
pub struct Stage {
    target: Dir,
    pub(crate) name: String,
    pub(crate) dir: Dir,
    cursor: Cursor,
    reader: Reader,
    digest: Sha256,
    file: Option<Incoming>,
    /// The subtrees' paths in the target. Each expected file is a subtree too, but is not listed
    /// here.
    subtrees: BTreeSet<RelPath>,
    dir_modes: BTreeMap<RelPath, u32>,
    /// The files that came while none was expected.
    unhashed: Vec<RelPath>,
    /// If set, the only files that may still come, with the modes to give them.
    expected: Option<HashMap<RelPath, u32>>,
    /// The expected files as they came.
    pub(crate) received: HashMap<RelPath, Node>,
}

/// The file that is being written.
struct Incoming {
    path: RelPath,
    file: File,
    mode: u32,
    /// Only an expected file is hashed.
    hasher: Option<Sha256>,
}

impl Stage {
    /// Makes a stage in `target`, and removes those that killed processes left there.
    pub fn new(target: &Dir) -> Result<Self> {
        let name = format!("{STAGE_PREFIX}{:016x}", rand::random::<u64>());
        let dir = target.create_dir(name.as_bytes(), 0o700).context("create", &name)?;
        dir.try_lock();
        for other in target.names().into_iter().flatten().flatten() {
            // A stage is locked before anything is put in it.
            let abandoned =
                |dir: Dir| dir.names().is_ok_and(|mut it| it.next().is_some()) && dir.try_lock();
            if other.starts_with(STAGE_PREFIX.as_bytes())
                && target.child(&other).is_ok_and(abandoned)
            {
                let _ = target.remove_tree(&other);
            }
        }
        let (reader, digest, subtrees, dir_modes, received) = Default::default();
        let (target, cursor) = (target.clone(), Cursor::new(&dir));
        Ok(Self {
            target,
            name,
            dir,
            cursor,
            reader,
            digest,
            file: None,
            subtrees,
            dir_modes,
            unhashed: Vec::new(),
            expected: None,
            received,
        })
    }

    /// From now on accepts these files, each once, and refuses all else. Each gets its node's mode.
    pub fn expect<'a>(&mut self, files: impl IntoIterator<Item = (&'a RelPath, &'a Node)>) {
        let modes = files.into_iter().filter_map(|(path, node)| Some((path.clone(), node.mode()?)));
        self.expected.get_or_insert_default().extend(modes);
    }

    /// Unpacks the next bytes of an archive.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        while let Some(event) = self.reader.next(&mut bytes)? {
            match (event, &mut self.file) {
                (Event::Member(member), _) => self.begin(member)?,
                (Event::Data(data), Some(Incoming { path, file, hasher, .. })) => {
                    file.write_all(data).context("write", path)?;
                    hasher.iter_mut().for_each(|hasher| hasher.update(data));
                }
                (Event::EndOfFile(size), file) => match file.take() {
                    Some(Incoming { path, mode, hasher: Some(hasher), .. }) => {
                        let hash = hasher.finalize().into();
                        self.received.insert(path, Node::File { mode, size, hash });
                    }
                    other => self.unhashed.extend(other.map(|file| file.path)),
                },
                (Event::Data(_), None) => {}
            }
        }
        Ok(())
    }

    /// Checks that the archive is whole, against its sender's SHA-256. Another may follow.
    pub fn verify(&mut self, sha256: &[u8]) -> Result<()> {
        self.reader.finish()?;
        let all_came = self.expected.as_ref().is_none_or(HashMap::is_empty);
        let whole = all_came && mem::take(&mut self.digest).finalize()[..] == *sha256;
        whole.then_some(()).ok_or(Error::Incomplete)
    }

    /// Stops waiting for the expected files that have not come.
    pub fn forget_missing(&mut self) {
        self.expected.iter_mut().for_each(HashMap::clear);
    }

    /// Whether an expected file has come.
    pub fn has(&self, path: &RelPath) -> bool {
        self.received.contains_key(path)
    }

    /// Opens an expected file that has arrived.
    pub(crate) fn open(&self, path: &RelPath) -> Result<File> {
        Ok(self.dir.open_file(staged(path, path.as_bytes()).name()).context("read", path)?.0)
    }

    /// Takes the paths of the files that have arrived, but for those that were expected.
    pub fn take_paths(&mut self) -> Vec<RelPath> {
        mem::take(&mut self.unhashed)
    }

    /// Refuses a directory that would replace something else, or whose place no rename can reach.
    pub fn check_directories(&self) -> Result<()> {
        let own = self.target.stat(self.name.as_bytes()).context("read", &self.name)?;
        let own_device = own.map(|it| it.st_dev);
        for path in self.dir_modes.keys() {
            let found = self.target.walk(&path.parent()).and_then(|dir| dir.stat(path.name()));
            let why = match found {
                Ok(Some(it)) if !dir::is_dir(&it) => "a file or a symlink has its name; move that",
                Ok(Some(it)) if Some(it.st_dev) != own_device => {
                    "it is on another file system; copy it by itself"
                }
                _ => continue,
            };
            return Err(Error::Failed(format!("cannot copy the directory `{path}`: {why}")));
        }
        Ok(())
    }

    /// Removes `deletions` from the target in order, and moves in all that arrived, over whatever is
    /// there. Neither removes a directory that is not empty.
    pub fn commit(mut self, deletions: &[RelPath]) -> Result<()> {
        for path in deletions {
            match self.target.walk(&path.parent()) {
                Err(errno) if dir::is_absent(errno) => {}
                parent => {
                    _ = parent.and_then(|dir| dir.remove(path.name())).context("remove", path)?
                }
            }
        }
        let mut target = Cursor::new(&self.target);
        let expected = mem::take(&mut self.received).into_keys();
        for subtree in mem::take(&mut self.subtrees).into_iter().chain(expected) {
            self.move_in(&subtree, &mut target)?;
        }
        // Innermost first, since a directory's mode may deny us access.
        for (path, mode) in self.dir_modes.iter().rev() {
            self.target.descend(path)?.set_mode(*mode).context("set the mode of", path)?;
        }
        Ok(())
    }

    /// Moves a subtree into the target, and merges it with the directories that are there.
    fn move_in(&mut self, subtree: &RelPath, target: &mut Cursor) -> Result<()> {
        let mut pending = vec![subtree.clone()];
        while let Some(path) = pending.pop() {
            let staged = staged(&path, subtree.as_bytes());
            let from = self.cursor.parent_of(&staged).context("move", &path)?;
            let to = target.created_parent_of(&path).context("move", &path)?;
            let is_dir = |dir: &Dir, name| {
                dir.stat(name).map(|it| it.as_ref().map(dir::is_dir)).context("move", &path)
            };
            let kinds = (is_dir(from, staged.name())?, is_dir(to, path.name())?);
            if kinds != (Some(true), Some(true)) {
                if kinds.0 != kinds.1 && !to.remove(path.name()).context("replace", &path)? {
                    return Err(Errno::NOTEMPTY).context("replace", &path);
                }
                match from.rename(staged.name(), to, path.name()) {
                    // Another transfer has just made this directory.
                    Err(Errno::NOTEMPTY | Errno::EXIST) => {}
                    moved => {
                        moved.context("replace", &path)?;
                        continue;
                    }
                }
            }
            let names =
                from.child(staged.name()).and_then(|it| it.names()).context("list", &path)?;
            for name in names.take(crate::limits::MAX_ENTRIES as usize) {
                pending.push(path.join(&name.context("list", &path)?)?);
            }
        }
        Ok(())
    }

    /// The innermost subtree that holds `path`.
    pub(crate) fn known_subtree<'a>(&self, path: &'a RelPath) -> Option<&'a [u8]> {
        path.ancestors().chain([path.as_bytes()]).filter(|it| self.subtrees.contains(*it)).last()
    }

    /// The subtree that a member belongs to, which may be a new one.
    fn subtree_of<'a>(&mut self, path: &'a RelPath) -> Result<&'a [u8]> {
        if let Some(known) = self.known_subtree(path) {
            return Ok(known);
        }
        let mut steps = path.ancestors().zip(path.names());
        let lacking =
            steps.try_fold(self.target.clone(), |dir, (at, name)| dir.child(name).or(Err(at)));
        let subtree = lacking.err().unwrap_or(path.as_bytes());
        self.subtrees.insert(RelPath::parse(subtree)?);
        Ok(subtree)
    }

    fn begin(&mut self, Member { path, mut mode, kind }: Member) -> Result<()> {
        let mut hasher = None;
        if let Some(expected) = &mut self.expected {
            let (Some(wanted), Kind::File(_)) = (expected.remove(&path), &kind) else {
                return Err(Error::Invalid(format!("refused `{path}`, which was not asked for")));
            };
            (mode, hasher) = (wanted, Some(Sha256::new()));
        }
        let staged =
            staged(&path, if hasher.is_some() { path.as_bytes() } else { self.subtree_of(&path)? });
        let (parent, name) =
            (self.cursor.created_parent_of(&staged).context("unpack", &path)?, staged.name());
        match kind {
            Kind::Dir => {
                parent.child_creating(name).context("create", &path)?;
                self.dir_modes.insert(path, mode);
            }
            Kind::Symlink(target) => {
                parent.create_symlink(name, &target).context("create", &path)?
            }
            Kind::File(_) => {
                let file = match parent.create_file(name, mode) {
                    // In tar, the last of a name wins.
                    Err(Errno::EXIST) if hasher.is_none() => {
                        parent.remove(name).and_then(|_| parent.create_file(name, mode))
                    }
                    created => created,
                };
                let file = file.context("create", &path)?;
                self.file = Some(Incoming { path, file, mode, hasher });
            }
        }
        Ok(())
    }
}

/// Where a path is in a stage, given its subtree.
pub(crate) fn staged(path: &RelPath, subtree: &[u8]) -> RelPath {
    path.rebased(subtree, &hex::encode(&Sha256::digest(subtree)[..16]))
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = self.target.remove_tree(self.name.as_bytes());
    }
}
