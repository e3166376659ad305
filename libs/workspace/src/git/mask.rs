//! Makes what is clean on the host clean in the sandbox.
//!
//! Git has many ways for a working file to differ from its blob and count as unchanged, and some
//! need a program that must stay on the host. None is looked for by name. Git's status is taken on
//! both sides, and whatever only the sandbox calls changed, though it has the same file, is masked.

use std::collections::{BTreeMap, BTreeSet};

use super::agreement::Masks;
use super::status::{self, Entry, Status};
use super::{Push, Repo};
use crate::{Hash, Node, RelPath, Result};

/// A working tree on the host, as git and the scan see it. Paths are from the repository's top.
pub(super) struct Checkout<'a> {
    pub(super) repo: &'a Repo,
    push: &'a Push<'a>,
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
    pub(super) fn new(repo: &'a Repo, push: &'a Push<'a>, head: &str) -> Result<Self> {
        let head = repo.commit_or_empty_tree(head)?;
        let listed = repo.in_workspace(repo.git(["ls-tree", "-r", "-z", &head])).bytes()?;
        Ok(Self {
            repo,
            push,
            status: repo.status()?,
            committed: status::entries(&listed).collect(),
        })
    }

    /// What the scan found there. The workspace's root and all above it count as directories.
    fn node(&self, path: &RelPath) -> Option<&Node> {
        if self.repo.place.prefix.starts_with(path) {
            return Some(&Node::Dir { mode: 0 });
        }
        self.push.tree.get(&self.repo.place.locate(path)?)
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
        unsent.filter_map(|path| path.lineage().find(is_absent)).collect()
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

    /// Masks what is changed only by `theirs`, the sandbox's status. A file is pinned first, and
    /// assumed unchanged if that was not enough. Says whether anything was masked.
    pub(super) fn mask(
        &self,
        theirs: &Status,
        is_first: bool,
        masks: &mut Masks,
        pins: &mut BTreeMap<RelPath, Pin>,
    ) -> bool {
        let is_synced = |path: &RelPath| {
            self.repo.place.locate(path).is_some_and(|path| !self.push.unsynced.contains(&path))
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
                false => is_first,
            };
            if is_foreign {
                let outermost = path.lineage().find(|it| !self.is_sent(it));
                has_masked |= masks.ignored.insert(outermost.unwrap_or_else(|| path.clone()));
            }
        }
        has_masked
    }
}
