//! Takes the steps of a pull on the host.
//!
//! The host may have changed since its scan, so each path is looked at again just before it is
//! touched, and a step whose ground has moved becomes a conflict.

use sha2::{Digest, Sha256};

use crate::dir::{self, PLAIN_DIR_MODE};
use crate::error::Doing;
use crate::path::is_git_name;
use crate::scan::node_at;
use crate::stage::staged;
use crate::{Action, Baseline, Clash, Dir, Error, Node, RelPath, Result, Stage, Step};

/// Leaves room for the suffix of a conflict's copy in a name of 255 bytes.
const MAX_STEM_BYTES: usize = 220;

/// A step as it turned out.
#[derive(Debug)]
pub struct Applied {
    /// The step, with the action that was taken.
    pub step: Step,
    /// Where the sandbox's version of a conflict is.
    pub saved_as: Option<RelPath>,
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

impl Step {
    /// The file that a pull must bring for this step, with the mode that it is to have.
    pub fn download(&self) -> Option<&Node> {
        let node = match &self.action {
            Action::Put(node) => Some(node),
            Action::Conflict(_) => self.source.as_ref(),
            _ => None,
        };
        node.filter(|node| matches!(node, Node::File { .. }))
    }
}

/// Takes `steps` in `root`, with the [downloads](Step::download) in `stage`. Each step that is done
/// is in `baseline`, also if a later one fails.
pub fn apply(
    root: &Dir,
    steps: Vec<Step>,
    stage: Stage,
    baseline: &mut Baseline,
) -> Result<Vec<Applied>> {
    let mut host = Host { root, stage, baseline, dir_modes: Vec::new() };
    let applied: Result<Vec<_>> = steps.into_iter().map(|step| host.take(step)).collect();
    for (path, mode) in host.dir_modes.iter().rev() {
        root.descend(path)?.set_mode(*mode).doing("set the mode of", path)?;
    }
    applied
}

struct Host<'a> {
    root: &'a Dir,
    stage: Stage,
    baseline: &'a mut Baseline,
    /// Set last, as a mode may shut us out.
    dir_modes: Vec<(RelPath, u32)>,
}

impl Host<'_> {
    fn take(&mut self, mut step: Step) -> Result<Applied> {
        // The file may have changed in the sandbox between its scan and its download.
        if let Some(received) = self.stage.received.get(&step.path) {
            step.source =
                Some(received.clone().with_mode(step.source.and_then(|node| node.mode())));
        }
        let path = &step.path;
        let moved = match step.action {
            Action::Keep | Action::Conflict(_) => false,
            _ => self.current(path)? != step.dest,
        };
        step.action = match step.action {
            Action::SetMode(_) if moved => Action::Keep,
            Action::SetMode(mode) if step.dest.as_ref().is_some_and(Node::is_dir) => {
                self.dir_modes.push((path.clone(), mode));
                step.action
            }
            Action::SetMode(mode) => {
                let parent = self.root.descend(&path.parent())?;
                parent.set_file_mode(path.name(), mode).doing("set the mode of", path)?;
                step.action
            }
            Action::Delete if moved && self.current(path)?.is_none() => Action::Keep,
            Action::Delete if moved || !self.remove(path)? => {
                Action::Conflict(Clash::DeletedInSource)
            }
            Action::Put(node) if moved || !self.put(path, step.dest.as_ref(), &node)? => {
                Action::Conflict(Clash::BothChanged)
            }
            other => other,
        };
        let saved_as = match (&step.action, &step.source) {
            (Action::Conflict(_), Some(theirs)) => Some(self.save_beside(path, theirs)?),
            _ => None,
        };
        self.baseline.settle(path, step.source.clone());
        Ok(Applied { step, saved_as })
    }

    fn current(&self, path: &RelPath) -> Result<Option<Node>> {
        node_at(self.root, path, &self.baseline.hashes)
    }

    fn remove(&self, path: &RelPath) -> Result<bool> {
        self.root.descend(&path.parent())?.remove(path.name()).doing("remove", path)
    }

    /// False if something is in the way.
    fn put(&mut self, path: &RelPath, old: Option<&Node>, new: &Node) -> Result<bool> {
        let parent = match self.root.walk_creating(&path.parent()) {
            Err(errno) if dir::is_absent(errno) => return Ok(false),
            opened => opened.doing("create", path)?,
        };
        if old.is_some_and(|old| old.is_dir() != new.is_dir()) && !self.remove(path)? {
            return Ok(false);
        }
        self.write(path, new, &parent, path.name())?;
        if let Node::Dir { mode } = new {
            self.dir_modes.push((path.clone(), *mode));
        }
        Ok(true)
    }

    /// Puts the sandbox's version of `path` in `parent`, in one atomic step.
    fn write(&self, path: &RelPath, node: &Node, parent: &Dir, name: &[u8]) -> Result<()> {
        let written = match node {
            Node::Symlink { target } if leads_outside(path, target) => {
                return Err(Error::Invalid(format!("refused `{path}`, a link out of the tree")));
            }
            Node::Symlink { target } => {
                let made = self.stage.dir.create_symlink(b"link", target);
                made.and_then(|()| self.stage.dir.rename(b"link", parent, name))
            }
            Node::File { .. } => {
                self.stage.dir.rename(staged(path, path.as_bytes()).name(), parent, name)
            }
            Node::Dir { mode } => parent.create_dir(name, *mode).map(drop),
            Node::Skipped(_) => Ok(()),
        };
        written.doing("write", path)
    }

    /// Saves the sandbox's version under a name that its content decides, so that a pull that is
    /// run again makes no second copy. It replaces nothing.
    fn save_beside(&self, path: &RelPath, theirs: &Node) -> Result<RelPath> {
        let mut at = RelPath::default();
        for name in path.parent().names() {
            let plain = at.join(name)?;
            at = match self.current(&plain)? {
                None | Some(Node::Dir { .. }) => plain,
                Some(_) => self.free_name(&at, name, &Node::Dir { mode: PLAIN_DIR_MODE })?.0,
            };
        }
        let (copy, exists) = self.free_name(&at, path.name(), theirs)?;
        if !exists {
            self.write(path, theirs, &self.root.create_all(&at)?, copy.name())?;
        }
        Ok(copy)
    }

    /// The first name for a copy that is free or has `node` already, and which of the two it is.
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
