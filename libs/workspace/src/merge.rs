//! The three-way merge, as a pure function. It decides; it neither reads nor writes a file.
//!
//! The *source* is the side whose changes are to move, and the *destination* the side that gets
//! them: the host and the sandbox in a push, and the reverse in a pull. The *base* is what both had
//! when they last agreed. Whatever the destination has changed since is never replaced or removed.

use std::collections::HashSet;
use std::mem::discriminant;
use std::ops::Bound;

use crate::{Node, RelPath, Tree, beside};

/// What to do about one path that the source has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The path.
    pub path: RelPath,
    /// What to do.
    pub action: Action,
    /// What the source has. It becomes the base once the step is done.
    pub source: Option<Node>,
    /// What the destination will have when the step's turn comes.
    pub dest: Option<Node>,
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

/// What a step does to the destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Nothing: it has the change already, or one that supersedes it.
    Keep,
    /// Removes a file, a link, or a directory that earlier steps have emptied.
    Delete,
    /// Writes the source's content, as this node.
    Put(Node),
    /// Changes only the mode.
    SetMode(u32),
    /// Nothing, because the two sides disagree.
    Conflict(ConflictCause),
}

/// How the two sides disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictCause {
    /// Each has put something else there.
    BothChanged,
    /// The source deleted what the destination changed.
    DeletedInSource,
    /// The destination deleted what the source changed.
    DeletedInDest,
    /// The change would let a push send what the host ignores.
    Exposes,
    /// The change is to a file from which git on the host takes settings, or that it runs.
    GitSettings,
}

/// The steps that bring the source's changes to the destination, in the order in which to take
/// them: deletions from the inside out, then the rest from the outside in.
pub fn merge(base: &Tree, source: &Tree, dest: &Tree) -> Vec<Step> {
    let mut plan =
        Plan { source, dest, steps: Vec::new(), deleted: HashSet::new(), made: HashSet::new() };
    let gone: Vec<_> = beside(base, source).filter(|(.., new)| new.is_none()).collect();
    for (path, old, _) in gone.into_iter().rev() {
        // What lies below a path that the scan skipped is not known to be missing.
        if !path.ancestors().any(|dir| source.get(dir).is_some_and(Node::is_skipped)) {
            plan.deleted_in_source(path, old);
        }
    }
    for (path, new, old) in beside(source, base) {
        if !new.is_skipped() && old != Some(new) {
            plan.changed_in_source(path, old, new);
        }
    }
    plan.steps
}

struct Plan<'a> {
    source: &'a Tree,
    dest: &'a Tree,
    steps: Vec<Step>,
    deleted: HashSet<&'a RelPath>,
    /// The directories that the steps so far create.
    made: HashSet<&'a [u8]>,
}

impl<'a> Plan<'a> {
    fn deleted_in_source(&mut self, path: &'a RelPath, old: &Node) {
        let action = match self.dest.get(path) {
            None => Action::Keep,
            Some(Node::Skipped(_)) => return,
            // The directory stays in the base too, or a sync in the other direction would take it for
            // new.
            Some(Node::Dir { .. }) if old.is_dir() && !self.is_emptied(path) => return,
            Some(ours) if ours == old || (ours.is_dir() && old.is_dir()) => {
                self.deleted.insert(path);
                Action::Delete
            }
            Some(_) => Action::Conflict(ConflictCause::DeletedInSource),
        };
        self.push(path, action);
    }

    fn changed_in_source(&mut self, path: &'a RelPath, old: Option<&Node>, new: &Node) {
        let ours = self.dest.get(path);
        let unchanged = |node: &Node| old.is_some_and(|old| old.same_content(node));
        let blocked = path.ancestors().any(|dir| {
            !self.made.contains(dir) && self.dest.get(dir).is_some_and(|node| !node.is_dir())
        });
        let action = match ours {
            // Content and mode are merged separately. Where both sides changed the mode, the
            // destination's stays.
            Some(ours) if discriminant(ours) == discriminant(new) => {
                let mode =
                    if ours.mode() == old.and_then(Node::mode) { new.mode() } else { ours.mode() };
                if ours.same_content(new) || unchanged(new) {
                    mode.filter(|_| mode != ours.mode()).map_or(Action::Keep, Action::SetMode)
                } else if unchanged(ours) {
                    Action::Put(new.clone().with_mode(mode))
                } else {
                    Action::Conflict(ConflictCause::BothChanged)
                }
            }
            _ if unchanged(new) => Action::Keep,
            Some(ours) if unchanged(ours) && self.is_emptied(path) => Action::Put(new.clone()),
            Some(_) => Action::Conflict(ConflictCause::BothChanged),
            None if blocked => Action::Conflict(ConflictCause::BothChanged),
            None if old.is_some_and(|old| discriminant(old) == discriminant(new)) => {
                Action::Conflict(ConflictCause::DeletedInDest)
            }
            None => Action::Put(new.clone()),
        };
        if matches!(action, Action::Put(_)) {
            self.restore_parents(path);
            if new.is_dir() {
                self.made.insert(path.as_bytes());
            }
        }
        self.push(path, action);
    }

    /// Brings back the directories that the destination deleted, and that `path` needs.
    fn restore_parents(&mut self, path: &'a RelPath) {
        for dir in path.ancestors().filter(|dir| !self.dest.contains_key(*dir)) {
            if let Some((dir, node)) = self.source.get_key_value(dir)
                && self.made.insert(dir.as_bytes())
            {
                self.push(dir, Action::Put(node.clone()));
            }
        }
    }

    /// Whether the steps so far delete all that the destination has below `dir`.
    fn is_emptied(&self, dir: &RelPath) -> bool {
        let prefix = [dir.as_bytes(), b"/"].concat();
        let after = self.dest.range::<[u8], _>((Bound::Included(&prefix[..]), Bound::Unbounded));
        let mut below = after.take_while(|(path, _)| path.as_bytes().starts_with(&prefix));
        below.all(|(path, _)| self.deleted.contains(path))
    }

    fn push(&mut self, path: &RelPath, action: Action) {
        let (source, dest) = (self.source.get(path).cloned(), self.dest.get(path).cloned());
        self.steps.push(Step { path: path.clone(), action, source, dest });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Skip;

    /// `a=1` is a file with content 1 and `a=1x` an executable one; `d/` is a directory; `a?` is
    /// skipped.
    fn tree(text: &str) -> Tree {
        let entry = |word: &str| {
            let (path, node) = match word.split_once('=') {
                Some((path, content)) => {
                    let mode = if content.ends_with('x') { 0o755 } else { 0o644 };
                    (path, Node::File { mode, size: 1, hash: [content.as_bytes()[0]; 32] })
                }
                None if word.ends_with('/') => (word, Node::Dir { mode: 0o755 }),
                None => (word.trim_end_matches('?'), Node::Skipped(Skip::Excluded)),
            };
            (RelPath::parse(path.as_bytes()).unwrap(), node)
        };
        text.split_whitespace().map(entry).collect()
    }

    fn show(step: &Step) -> String {
        let action = match &step.action {
            Action::Put(node) => format!("Put({:o})", node.mode().unwrap()),
            Action::SetMode(mode) => format!("SetMode({mode:o})"),
            Action::Conflict(cause) => format!("{cause:?}"),
            other => format!("{other:?}"),
        };
        format!("{}:{action}", step.path)
    }

    #[test]
    fn the_merge_table_holds() {
        for (base, source, dest, expected) in [
            ("a=1", "a=1", "a=2", ""),
            ("a=1", "a=1", "", ""),
            ("a=1", "a=2", "a=1", "a:Put(644)"),
            ("a=1", "a=2", "a=2", "a:Keep"),
            ("a=1", "a=2", "a=3", "a:BothChanged"),
            ("", "a=2", "", "a:Put(644)"),
            ("", "a=2", "a=3", "a:BothChanged"),
            ("a=1", "", "a=1", "a:Delete"),
            ("a=1", "", "", "a:Keep"),
            ("a=1", "", "a=2", "a:DeletedInSource"),
            ("a=1", "a=2", "", "a:DeletedInDest"),
            // Modes.
            ("a=1", "a=1x", "a=2", "a:SetMode(755)"),
            ("a=1", "a=2", "a=1x", "a:Put(755)"),
            ("a=1", "a=1x", "", "a:Keep"),
            // Skipped is not missing, and not free either.
            ("a=1", "a?", "a=1", ""),
            ("d/ d/a=1", "d?", "d/ d/a=1", ""),
            ("", "a=1", "a?", "a:BothChanged"),
            // Directories.
            ("d/ d/a=1", "", "d/ d/a=1", "d/a:Delete d:Delete"),
            ("d/ d/a=1", "", "d/ d/a=1 d/b?", "d/a:Delete"),
            ("d/ d/a=1", "d=2", "d/ d/a=1", "d/a:Delete d:Put(644)"),
            ("d/ d/a=1", "d=2", "d/ d/a=1 d/b=3", "d/a:Delete d:BothChanged"),
            ("d=1", "d/ d/a=2", "d=1", "d:Put(755) d/a:Put(644)"),
            ("d=1", "d/ d/a=2", "d=3", "d:BothChanged d/a:BothChanged"),
            ("d/", "d/ d/a=1", "", "d:Put(755) d/a:Put(644)"),
            ("d/", "d/ d/a=1", "d=2", "d/a:BothChanged"),
        ] {
            let steps = merge(&tree(base), &tree(source), &tree(dest));
            let shown: Vec<_> = steps.iter().map(show).collect();
            assert_eq!(shown.join(" "), expected, "base {base}, source {source}, dest {dest}");
        }
    }
}
