//! Applies the steps of a pull to the host's directory.
//!
//! The host may have changed since its scan. A step whose path is no longer as it was scanned
//! becomes a conflict.

use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::dir::{self, PLAIN_DIR_MODE};
use crate::error::Context;
use crate::path::is_git_name;
use crate::scan::node_at;
use crate::stage::staged;
use crate::swap::Swapper;
use crate::{Action, Baseline, ConflictCause, Dir, Error, Node, RelPath, Result, Stage, Step};

/// Leaves room for the suffix of a conflict's copy in a name of 255 bytes.
const MAX_STEM_BYTES: usize = 220;

/// A step as it turned out.
#[derive(Debug)]
pub struct Applied {
    /// The step, with the action that was taken.
    pub step: Step,
    /// Where the sandbox's version of a conflict is, or why the step could not be taken.
    pub outcome: Result<Option<RelPath>>,
}

/// Whether a link at `path` could lead out of its tree, or into a repository's own files.
///
/// A `..` after a name counts as leading out, since that name may be a link to a shallower place.
pub fn leads_outside(path: &RelPath, target: &[u8]) -> bool {
    let names = || target.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let ups = names().take_while(|name| name == b"..").count();
    target.starts_with(b"/")
        || ups > path.ancestors().count()
        || names().skip(ups).any(|name| name == b".." || is_git_name(name))
}

/// Applies `steps` in `root`, with the [downloads](Step::download) in `stage`. Each step that
/// succeeds is recorded in `baseline`. One that fails is not, and does not stop the others.
/// Each goes to `report`.
pub fn apply(
    root: &Dir,
    steps: Vec<Step>,
    stage: Stage,
    baseline: &mut Baseline,
    mut report: impl FnMut(Applied),
) -> Result<()> {
    let mut applier =
        Applier { root, swapper: Swapper::new(stage), baseline, dir_modes: Vec::new() };
    for mut step in steps {
        report(Applied { outcome: applier.apply(&mut step), step });
    }
    drop(applier.swapper);
    for (path, mode) in applier.dir_modes.iter().rev() {
        root.descend(path)?.set_mode(*mode).context("set the mode of", path)?;
    }
    Ok(())
}

struct Applier<'a> {
    root: &'a Dir,
    swapper: Swapper,
    baseline: &'a mut Baseline,
    /// Set last, since a directory's mode may deny us access.
    dir_modes: Vec<(RelPath, u32)>,
}

impl Applier<'_> {
    fn apply(&mut self, step: &mut Step) -> Result<Option<RelPath>> {
        // The file may have changed in the sandbox between its scan and its download.
        if let Some(received) = self.swapper.stage.received.get(&step.path) {
            step.source =
                Some(received.clone().with_mode(step.source.as_ref().and_then(Node::mode)));
        }
        let (path, old) = (&step.path, step.dest.as_ref());
        step.action = match step.action.clone() {
            Action::SetMode(_) if self.current(path)?.as_ref() != old => Action::Keep,
            Action::SetMode(mode) => {
                self.set_mode(path, old.is_some_and(Node::is_dir), mode)?;
                Action::SetMode(mode)
            }
            Action::Delete if !self.remove(path, old)? => match self.current(path)? {
                None => Action::Keep,
                Some(_) => Action::Conflict(ConflictCause::DeletedInSource),
            },
            Action::Put(node) if !self.put(path, old, &node)? => {
                Action::Conflict(ConflictCause::BothChanged)
            }
            other => other,
        };
        let saved_as = match (&step.action, &step.source) {
            (Action::Conflict(_), Some(theirs)) => Some(self.save_beside(path, theirs)?),
            _ => None,
        };
        self.baseline.record(path, step.source.clone());
        Ok(saved_as)
    }

    fn current(&self, path: &RelPath) -> Result<Option<Node>> {
        node_at(self.root, path, &self.baseline.hashes)
    }

    fn set_mode(&mut self, path: &RelPath, is_dir: bool, mode: u32) -> Result<()> {
        if is_dir {
            self.dir_modes.push((path.clone(), mode));
            return Ok(());
        }
        let parent = self.root.descend(&path.parent())?;
        parent.set_file_mode(path.name(), mode).context("set the mode of", path)
    }

    /// False if `path` is not `old`.
    fn remove(&mut self, path: &RelPath, old: Option<&Node>) -> Result<bool> {
        match (self.root.walk(&path.parent()), old) {
            (Err(errno), _) if dir::is_absent(errno) => Ok(false),
            (parent, Some(old)) => self.swapper.remove(&parent.context("remove", path)?, path, old),
            (_, None) => Ok(false),
        }
    }

    /// False if `path` is not `old`, or something else is in the way.
    fn put(&mut self, path: &RelPath, mut old: Option<&Node>, new: &Node) -> Result<bool> {
        let parent = match self.root.walk_creating(&path.parent()) {
            Err(errno) if dir::is_absent(errno) => return Ok(false),
            opened => opened.context("create", path)?,
        };
        if old.is_some_and(|old| old.is_dir() != new.is_dir()) && !self.remove(path, old.take())? {
            return Ok(false);
        }
        let is_written = self.write(path, new, &parent, path, old)?;
        if let (true, Node::Dir { mode }) = (is_written, new) {
            self.dir_modes.push((path.clone(), *mode));
        }
        Ok(is_written)
    }

    /// Puts the sandbox's version of `path` at `to`, which is in `parent`, if that is still `old`.
    fn write(
        &mut self,
        path: &RelPath,
        node: &Node,
        parent: &Dir,
        to: &RelPath,
        old: Option<&Node>,
    ) -> Result<bool> {
        let staged = staged(path, path.as_bytes());
        match node {
            Node::Symlink { target } if leads_outside(path, target) => {
                Err(Error::Invalid(format!("refused `{path}`, a link out of the tree")))
            }
            Node::Symlink { target } => {
                match self.swapper.stage.dir.create_symlink(staged.name(), target) {
                    Ok(()) | Err(Errno::EXIST) => self.swapper.put(staged.name(), parent, to, old),
                    Err(errno) => Err(errno).context("write", path),
                }
            }
            Node::File { .. } => self.swapper.put(staged.name(), parent, to, old),
            Node::Dir { mode } => match parent.create_dir(to.name(), *mode) {
                Err(Errno::EXIST) => Ok(false),
                created => created.map(|_| true).context("write", path),
            },
            Node::Skipped(_) => Ok(true),
        }
    }

    /// Saves the sandbox's version under a name derived from its content, so that a repeated pull
    /// makes no second copy. It replaces nothing.
    fn save_beside(&mut self, path: &RelPath, theirs: &Node) -> Result<RelPath> {
        let mut at = RelPath::default();
        for name in path.parent().names() {
            let plain = at.join(name)?;
            at = match self.current(&plain)? {
                None | Some(Node::Dir { .. }) => plain,
                Some(_) => self.free_name(&at, name, &Node::Dir { mode: PLAIN_DIR_MODE })?.0,
            };
        }
        let (copy, exists) = self.free_name(&at, path.name(), theirs)?;
        if !exists && !self.write(path, theirs, &self.root.create_all(&at)?, &copy, None)? {
            return Err(Errno::EXIST).context("write", &copy);
        }
        Ok(copy)
    }

    /// The first name for a copy that is free or already holds `node`, and whether it holds it.
    fn free_name(&self, dir: &RelPath, name: &[u8], node: &Node) -> Result<(RelPath, bool)> {
        let tag = match node {
            Node::File { hash, .. } => format!("-{}", hex::encode(&hash[..4])),
            Node::Symlink { target } => format!("-{}", hex::encode(&Sha256::digest(target)[..4])),
            _ => String::new(),
        };
        let cut = str::from_utf8(name)
            .map_or(MAX_STEM_BYTES, |it| it.floor_char_boundary(MAX_STEM_BYTES));
        let mut suffix = format!(".sandbox{tag}");
        let mut attempt = 1;
        loop {
            let copy = dir.join(&[&name[..cut.min(name.len())], suffix.as_bytes()].concat())?;
            match self.current(&copy)? {
                None => return Ok((copy, false)),
                Some(found) if found.same_content(node) => return Ok((copy, true)),
                Some(_) => attempt += 1,
            }
            suffix = format!(".sandbox{tag}-{attempt}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_that_stay_in_the_tree_pass() {
        let outside =
            |target: &str| leads_outside(&RelPath::parse(b"d/l").unwrap(), target.as_bytes());
        for target in ["x", "./x/y", "..", "../x", "."] {
            assert!(!outside(target), "{target}");
        }
        for target in ["/etc", "../..", ".././../x", "other-link/..", "../.git/hooks"] {
            assert!(outside(target), "{target}");
        }
    }
}
