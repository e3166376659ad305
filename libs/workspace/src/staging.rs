//! The sandbox's half of a push: changes that are made only where the sandbox has not written.
//!
//! The files first arrive in a stage, as an archive or by a worker's own sync. Each then takes its
//! place by a swap, as on the host in a pull.

use std::collections::HashSet;

use rustix::io::Errno;

use crate::dir::{self, Cursor};
use crate::error::Context;
use crate::limits::Budget;
use crate::stage::staged;
use crate::swap::Swapper;
use crate::{Dir, Node, RelPath, Result, Stage};

const FILES: &[u8] = b"files";
/// The name of an arrived file while it is swapped.
const NEXT: &[u8] = b"next";

/// What is to become of one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The path.
    pub path: RelPath,
    /// What it must have.
    pub before: Option<Node>,
    /// What it is to have.
    pub after: Option<Node>,
}

impl Change {
    /// Counts it against the limits.
    pub fn spend(&self, budget: &mut Budget) -> Result<()> {
        let targets = self.before.iter().chain(&self.after).flat_map(|node| match node {
            Node::Symlink { target } => &target[..],
            _ => &[],
        });
        budget.spend(&self.path, 0, &Vec::from_iter(targets.copied()))
    }
}

/// Where the files of a push wait. Dropping it removes those that are not yet in place.
pub struct Staging {
    target: Dir,
    swapper: Swapper,
}

impl Staging {
    /// Makes a hidden directory in `target`.
    pub fn new(target: &Dir) -> Result<Self> {
        let stage = Stage::new(target)?;
        stage.dir.create_dir(FILES, 0o700).context("create", &stage.name)?;
        Ok(Self { target: target.clone(), swapper: Swapper::new(stage) })
    }

    /// Takes an archive.
    pub fn stage(&mut self) -> &mut Stage {
        &mut self.swapper.stage
    }

    /// Where, from the target, a worker may unpack the archive instead.
    pub fn path(&self) -> Result<RelPath> {
        RelPath::parse(self.swapper.stage.name.as_bytes())?.join(FILES)
    }

    /// Makes the changes in order, and returns the indexes of those whose paths had something else.
    pub fn commit(mut self, changes: &[Change]) -> Result<Vec<u32>> {
        let (mut conflicts, mut dir_modes) = (Vec::new(), Vec::new());
        // Directories that came with all that they hold.
        let mut moved_whole = HashSet::new();
        let mut arrived = Cursor::new(&self.swapper.stage.dir);
        for (index, change @ Change { path, before, after }) in (0..).zip(changes) {
            if before == after {
                continue;
            }
            let dir_mode = after.iter().filter(|it| it.is_dir()).find_map(Node::mode);
            if path.ancestors().any(|dir| moved_whole.contains(dir)) {
                dir_modes.extend(dir_mode.map(|mode| (path, mode)));
                continue;
            }
            let source = match self.swapper.stage.known_subtree(path) {
                Some(subtree) => staged(path, subtree),
                None => RelPath::parse(FILES)?.join(path.as_bytes())?,
            };
            let parent = match (before, after) {
                (None, Some(_)) => self.target.walk_creating(&path.parent()),
                _ => self.target.walk(&path.parent()),
            };
            let parent = match parent {
                Err(errno) if dir::is_absent(errno) => {
                    conflicts.extend(after.as_ref().map(|_| index));
                    continue;
                }
                opened => opened.context("write", path)?,
            };
            let is_done = match (before, after) {
                (_, None) => self.clear(&parent, path, before.as_ref())?,
                (Some(Node::Dir { .. }), Some(Node::Dir { .. })) => {
                    parent.child(path.name()).is_ok()
                }
                (_, Some(Node::Dir { .. })) => {
                    let from = arrived.parent_of(&source).context("move", path)?;
                    self.clear_file(&parent, change)?
                        && match from.rename_new(source.name(), &parent, path.name()) {
                            Ok(()) => {
                                moved_whole.insert(path.as_bytes());
                                true
                            }
                            // It exists, is read-only or is beyond a mount: its files go one by one.
                            Err(_) => make_dir(&parent, path)?,
                        }
                }
                (_, Some(_)) => {
                    let from = arrived.parent_of(&source).context("move", path)?;
                    self.put_file(from, source.name(), &parent, change)?
                }
            };
            match is_done {
                true => dir_modes.extend(dir_mode.map(|mode| (path, mode))),
                false => conflicts.push(index),
            }
        }
        // Innermost first, since a directory's mode may deny us access.
        for (path, mode) in dir_modes.into_iter().rev() {
            self.target.descend(path)?.set_mode(mode).context("set the mode of", path)?;
        }
        Ok(conflicts)
    }

    /// Removes `path` if it is `old`. False if something is still there.
    fn clear(&mut self, parent: &Dir, path: &RelPath, old: Option<&Node>) -> Result<bool> {
        let is_removed = old.map_or(Ok(false), |old| self.swapper.remove(parent, path, old))?;
        Ok(is_removed || parent.stat(path.name()).context("examine", path)?.is_none())
    }

    /// Makes way for a directory.
    fn clear_file(&mut self, parent: &Dir, Change { path, before, .. }: &Change) -> Result<bool> {
        Ok(before.is_none() || self.clear(parent, path, before.as_ref())?)
    }

    fn put_file(&mut self, from: &Dir, name: &[u8], parent: &Dir, change: &Change) -> Result<bool> {
        let (path, mut old) = (&change.path, change.before.as_ref());
        if old.is_some_and(Node::is_dir) && !self.clear(parent, path, old.take())? {
            return Ok(false);
        }
        from.rename_new(name, &self.swapper.stage.dir, NEXT).context("move", path)?;
        let is_put = self.swapper.put(NEXT, parent, path, old)?;
        self.swapper.discard(NEXT).context("move", path)?;
        Ok(is_put)
    }
}

/// False if something other than a directory is there.
fn make_dir(parent: &Dir, path: &RelPath) -> Result<bool> {
    match parent.child_creating(path.name()) {
        Err(Errno::NOTDIR | Errno::LOOP) => Ok(false),
        made => made.map(|_| true).context("create", path),
    }
}
