//! Replaces and removes files without losing a write that races with that.
//!
//! A check before the swap could be outdated by the time of the swap. So the old file is first moved
//! into a stage, where no new writer can find it, and is checked there. If it has changed, it goes
//! back.

use std::io;

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::error::Context;
use crate::hashes::{Stamp, hash_file, is_open_for_writing};
use crate::{Dir, Node, RelPath, Result, Stage, dir};

const REMOVED: &[u8] = b"removed";

pub(crate) struct Swapper {
    pub(crate) stage: Stage,
    /// A second stage and its directory, since a rename cannot cross mounts.
    beyond_mount: Option<(RelPath, Stage)>,
}

impl Swapper {
    pub(crate) fn new(stage: Stage) -> Self {
        Self { stage, beyond_mount: None }
    }

    /// Moves the stage's entry `name` to `path` in `parent`. False if `path` is not `old`, and the
    /// entry can then be put elsewhere.
    pub(crate) fn put(
        &mut self,
        name: &[u8],
        parent: &Dir,
        path: &RelPath,
        old: Option<&Node>,
    ) -> Result<bool> {
        let Some(old) = old else {
            let add =
                |stage: &Dir| Ok(stage.rename_new(name, parent, path.name()).map(|()| true)?);
            return self.through_stage(parent, path, Some(name), add);
        };
        let Some(verified) = Verified::at(parent, path.name(), old) else { return Ok(false) };
        self.through_stage(parent, path, Some(name), |stage| {
            stage.exchange(name, parent, path.name())?;
            if verified.is_untouched_at(stage, name) {
                return Ok(stage.remove(name)?);
            }
            stage
                .exchange(name, parent, path.name())
                .or_else(|_| restore(stage, name, parent, path))?;
            Ok(false)
        })
    }

    /// Removes `path` from `parent`. False if it is not `old`, or is a directory that is not empty.
    pub(crate) fn remove(&mut self, parent: &Dir, path: &RelPath, old: &Node) -> Result<bool> {
        if old.is_dir() {
            self.beyond_mount = None;
            return parent.remove_dir(path.name()).context("remove", path);
        }
        let Some(verified) = Verified::at(parent, path.name(), old) else { return Ok(false) };
        self.through_stage(parent, path, None, |stage| {
            parent.rename_new(path.name(), stage, REMOVED)?;
            if verified.is_untouched_at(stage, REMOVED) {
                return Ok(stage.remove(REMOVED)?);
            }
            restore(stage, REMOVED, parent, path).map(|()| false)
        })
    }

    /// Removes what a put has left under `name`, so that the next can use that name.
    pub(crate) fn discard(&self, name: &[u8]) -> io::Result<()> {
        let near = self.beyond_mount.iter().map(|(_, stage)| stage);
        Ok(near.chain([&self.stage]).try_for_each(|stage| stage.dir.remove(name).map(drop))?)
    }

    /// Runs `change` with a stage from which renames reach `parent`, and that has the entry `name`.
    fn through_stage(
        &mut self,
        parent: &Dir,
        path: &RelPath,
        name: Option<&[u8]>,
        change: impl Fn(&Dir) -> io::Result<bool>,
    ) -> Result<bool> {
        let errno = |outcome: &io::Result<_>| outcome.as_ref().err().and_then(Errno::from_io_error);
        let mut outcome = change(&self.stage.dir);
        if errno(&outcome) == Some(Errno::XDEV) {
            let near = match self.beyond_mount.take().filter(|(dir, _)| *dir == path.parent()) {
                Some(near) => near,
                None => (path.parent(), Stage::new(parent)?),
            };
            let near = &self.beyond_mount.insert(near).1.dir;
            let copied = name.map_or(Ok(()), |name| copy(&self.stage.dir, name, near));
            outcome = copied.and_then(|()| change(near));
        }
        match errno(&outcome) {
            // The path was taken or removed just now, or is itself a mount point.
            Some(Errno::EXIST | Errno::NOENT | Errno::BUSY) => Ok(false),
            _ => outcome.context("write", path),
        }
    }
}

/// Puts a displaced file back, or if its name has been taken meanwhile, beside that.
fn restore(stage: &Dir, name: &[u8], parent: &Dir, path: &RelPath) -> io::Result<()> {
    let beside = format!("displaced-{:08x}", rand::random::<u32>());
    let restored = stage.rename_new(name, parent, path.name());
    Ok(restored.or_else(|_| stage.rename_new(name, parent, beside.as_bytes()))?)
}

fn copy(from: &Dir, name: &[u8], to: &Dir) -> io::Result<()> {
    if to.stat(name)?.is_some() {
        return Ok(());
    }
    if let Ok(target) = from.read_link(name) {
        return Ok(to.create_symlink(name, &target)?);
    }
    let (mut file, stat) = from.open_file(name)?;
    let copied = io::copy(&mut file, &mut to.create_file(name, dir::mode(&stat))?);
    copied.map(drop).inspect_err(|_| _ = to.remove(name))
}

/// A file or a link that was found to be as expected.
struct Verified<'a> {
    node: &'a Node,
    /// From before it was read.
    stamp: Stamp,
    /// If true, any later write changes its stamp.
    is_stable: bool,
}

impl<'a> Verified<'a> {
    /// Hashes the file again, since a cached hash can miss a write through `mmap`.
    fn at(dir: &Dir, name: &[u8], node: &'a Node) -> Option<Self> {
        let stat = dir.stat(name).ok()??;
        let stamp = Stamp::of(&stat);
        let is_stable = stamp.is_stable();
        let found = match dir::kind(&stat) {
            FileType::Symlink => Node::Symlink { target: dir.read_link(name).ok()? },
            _ if stamp.size() != node.size() => return None,
            _ => {
                let hash = hash_file(dir.open_file(name).ok()?.0, stamp.size()).ok()?;
                Node::File { mode: dir::mode(&stat), size: stamp.size(), hash }
            }
        };
        (found == *node).then_some(Self { node, stamp, is_stable })
    }

    /// Whether this is what was displaced, nothing has written to it since, and nothing still can.
    fn is_untouched_at(&self, stage: &Dir, name: &[u8]) -> bool {
        !stage.open_file(name).is_ok_and(|(file, _)| is_open_for_writing(&file) == Some(true))
            && matches!(stage.stat(name), Ok(Some(stat)) if self.stamp.is_renamed(Stamp::of(&stat)))
            && (self.is_stable || Self::at(stage, name, self.node).is_some())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;
    use crate::HashCache;
    use crate::scan::node_at;

    #[test]
    fn a_write_between_the_look_and_the_swap_shows_in_what_was_displaced() {
        let append = |file: &std::path::Path| {
            fs::File::options().append(true).open(file).unwrap().write_all(b"more").unwrap();
        };
        let overwrite = |file: &std::path::Path| fs::write(file, "two").unwrap();
        let replace = |file: &std::path::Path| {
            fs::write(file.with_extension("new"), "two").unwrap();
            fs::rename(file.with_extension("new"), file).unwrap();
        };
        type Edit<'a> = &'a dyn Fn(&std::path::Path);
        let edits: [(Edit<'_>, bool); 4] =
            [(&|_| {}, true), (&append, false), (&overwrite, false), (&replace, false)];
        for (edit, is_untouched) in edits {
            let temp = tempfile::tempdir().unwrap();
            fs::write(temp.path().join("file"), "one").unwrap();
            let (dir, path) = (Dir::open(temp.path()).unwrap(), RelPath::parse(b"file").unwrap());
            let node = node_at(&dir, &path, &HashCache::default()).unwrap().unwrap();
            let verified = Verified::at(&dir, b"file", &node).unwrap();
            edit(&temp.path().join("file"));
            dir.rename_new(b"file", &dir, REMOVED).unwrap();
            assert_eq!(verified.is_untouched_at(&dir, REMOVED), is_untouched);
        }
    }
}
