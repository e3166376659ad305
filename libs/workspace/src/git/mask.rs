//! Makes what is clean on the host clean in the sandbox.
//!
//! A working file can differ from its blob and still count as unchanged, in many ways, some of which
//! need a program that must stay on the host. Instead of detecting each, this compares `git status`
//! on both sides. An identical file that only the sandbox reports as changed is *masked*.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::Repo;
use super::repo_baseline::Masks;
use super::status::{self, Entry, Status};
use crate::{Hash, Node, RelPath, Result, Tree};

/// A working tree on the host, as git and the scan see it. Paths are from the repository's top.
pub(super) struct Checkout<'a> {
    pub(super) repo: &'a Repo,
    tree: &'a Tree,
    status: Status,
    /// What `HEAD` has in the workspace.
    committed: BTreeMap<RelPath, Entry>,
}

/// A file's content as it was pushed, and what git on the host makes of that.
pub(super) struct Pin {
    pub(super) pushed: Hash,
    pub(super) entry: Entry,
}

impl<'a> Checkout<'a> {
    pub(super) fn new(repo: &'a Repo, tree: &'a Tree, head: &str) -> Result<Self> {
        let head = repo.commit_or_empty_tree(head)?;
        let listed = repo.in_workspace(repo.git(["ls-tree", "-r", "-z", &head])).bytes()?;
        Ok(Self {
            repo,
            tree,
            status: repo.status()?,
            committed: status::entries(&listed).collect(),
        })
    }

    /// What the scan found there. The workspace's root and all above it count as directories.
    fn node(&self, path: &RelPath) -> Option<&Node> {
        if self.repo.location.prefix.starts_with(path) {
            return Some(&Node::Dir { mode: 0 });
        }
        self.tree.get(&self.repo.location.locate(path)?)
    }

    fn is_sent(&self, path: &RelPath) -> bool {
        self.node(path).is_some_and(|node| !node.is_skipped())
    }

    /// The committed paths that the sandbox does not get, though the user has not deleted them. A
    /// directory stands for all below it.
    pub(super) fn absent(&self) -> BTreeSet<RelPath> {
        let is_absent = |path: &RelPath| match self.node(path) {
            Some(node) => node.is_skipped(),
            None => !self.status.has_changes_in(path),
        };
        let unsent = self.committed.keys().filter(|path| !self.is_sent(path));
        unsent.filter_map(|path| path.ancestors_and_self().find(is_absent)).collect()
    }

    /// The blobs that are staged.
    pub(super) fn staged(&self) -> BTreeSet<String> {
        self.status.staged.values().map(|entry| entry.id.clone()).collect()
    }

    /// Drops the masks that would now hide a change of the user's.
    pub(super) fn unmask_changes(&self, masks: &mut Masks) {
        masks.assumed.retain(|path| !self.status.has_changes_in(path));
        masks.ignored.retain(|path| {
            !self.status.has_changes_in(path) && !self.node(path).is_some_and(Node::is_dir)
        });
    }

    /// Masks the paths that only `theirs`, the sandbox's status, reports as changed, apart from the
    /// `unsynced` ones. A file is pinned first, and assumed unchanged if that was not enough. Returns
    /// whether anything was masked.
    pub(super) fn mask(
        &self,
        theirs: &Status,
        unsynced: &HashSet<RelPath>,
        is_templates: impl Fn(&RelPath) -> bool,
        masks: &mut Masks,
        pins: &mut BTreeMap<RelPath, Pin>,
    ) -> bool {
        let is_synced = |path: &RelPath| {
            self.repo.location.locate(path).is_some_and(|path| !unsynced.contains(&path))
        };
        let is_clean = |path: &RelPath| !self.status.has_changes_in(path);
        let mut has_masked = false;
        for (path, entry) in &theirs.unstaged {
            if !is_clean(path) || !is_synced(path) || self.committed.get(path) != Some(entry) {
                continue;
            }
            has_masked |= match self.node(path) {
                Some(Node::File { hash, .. }) if entry.is_file() && !pins.contains_key(path) => {
                    masks.pinned.insert(path.clone());
                    pins.insert(path.clone(), Pin { pushed: *hash, entry: entry.clone() }).is_none()
                }
                _ => masks.assumed.insert(path.clone()),
            };
        }
        for path in theirs.untracked.iter().filter(|path| is_clean(path)) {
            // Either a template brought it, or the host's file system spells its name another way.
            let is_foreign = match self.is_sent(path) {
                true => is_synced(path) && !self.committed.contains_key(path),
                false => is_templates(path),
            };
            if is_foreign {
                let outermost = path.ancestors_and_self().find(|it| !self.is_sent(it));
                has_masked |= masks.ignored.insert(outermost.unwrap_or_else(|| path.clone()));
            }
        }
        has_masked
    }
}
