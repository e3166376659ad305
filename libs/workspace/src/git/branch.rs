//! Records a sandbox's refs on the host, and moves the user's branch. The objects are there already.

use std::collections::{BTreeMap, BTreeSet};

use super::repo_baseline::Position;
use super::sandbox::SandboxRepo;
use super::status::Change;
use super::{Repo, RepoBaseline};
use crate::error::Context;
use crate::{Dir, RelPath, Result};

/// What became of a sandbox's commits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The refs under `refs/leasehold/` that were made or moved.
    pub refs: Vec<String>,
    /// What became of the host's branch.
    pub branch: Branch,
}

/// What became of the host's branch, or of its detached `HEAD`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Branch {
    /// The sandbox has nothing new on it.
    #[default]
    Unchanged,
    /// It now stands at this commit.
    FastForwarded(String),
    /// The sandbox has commits for it, but it stays where it was, for this reason.
    Stayed(String),
}

/// How the host's `HEAD` should move, judging by history alone.
pub(super) enum Move {
    To(Position),
    /// The user has already moved it there.
    Done(Position),
    NotNeeded,
    Blocked(&'static str),
}

impl Repo {
    /// Records the sandbox's refs under `namespace`, and returns those that are new.
    pub(super) fn record(
        &self,
        sandbox: &SandboxRepo,
        namespace: &str,
        synced: &Position,
    ) -> Result<Vec<String>> {
        let ours = self.refs(&["refs/heads", "refs/tags", namespace])?;
        let mut updates = BTreeMap::new();
        for (name, id) in &sandbox.refs {
            let to = format!("{namespace}/{}", name.trim_start_matches("refs/"));
            let is_old = ours.get(name) == Some(id)
                || ours.get(&to) == Some(id)
                || synced.head == *id
                || (name.starts_with("refs/left/") && self.is_reachable(id)?);
            if !is_old && (name != "HEAD" || sandbox.branch.is_empty()) {
                updates.insert(to, id);
            }
        }
        // What an earlier pull brought stays reachable, even if the sandbox has since rewritten it.
        let (mut kept, mut displaced) = (BTreeMap::new(), Vec::new());
        for (old_name, old) in ours.iter().filter(|(name, _)| name.starts_with(namespace)) {
            let nests = |a: &str, b: &str| a.strip_prefix(b).is_some_and(|it| it.starts_with('/'));
            let in_the_way = updates.iter().any(|(name, id)| match name == old_name {
                true => !self.is_ancestor(old, id),
                false => nests(name, old_name) || nests(old_name, name),
            });
            if in_the_way {
                kept.insert(format!("{namespace}/replaced/{old}"), old);
                displaced.push(format!("delete {old_name}"));
            }
        }
        let commands = |refs: &BTreeMap<String, &String>| {
            refs.iter().map(|(name, id)| format!("update {name} {id}")).collect()
        };
        for commands in [commands(&kept), displaced, commands(&updates)] {
            if !commands.is_empty() {
                self.git(["update-ref", "--stdin"]).lines(commands).bytes()?;
            }
        }
        Ok(updates.into_keys().collect())
    }

    fn is_reachable(&self, commit: &str) -> Result<bool> {
        Ok(self.git(["rev-list", "-1", commit, "--not", "--all"]).text()?.is_empty())
    }

    pub(super) fn is_submodule(&self) -> bool {
        let parent = || {
            self.git(["rev-parse", "--show-superproject-working-tree"])
                .with(|it| it.env_remove("GIT_CEILING_DIRECTORIES"))
                .text()
        };
        self.location.is_nested && parent().is_ok_and(|top| !top.is_empty())
    }

    /// Unlinks a submodule that the sandbox removed and the merge has emptied, as git would, and
    /// returns whether it did. Its commits stay in the parent's `.git/modules`. `gone` are the
    /// directories that the sandbox no longer has.
    pub(super) fn deinit(&self, root: &Dir, gone: &BTreeSet<RelPath>) -> Result<bool> {
        let within = &self.location.within;
        let Ok(dir) = root.descend(within) else { return Ok(false) };
        let is_emptied = dir.names().is_ok_and(|names| names.count() == 1);
        let is_link =
            self.top.join(".git").is_file() && self.git_dir.iter().any(|name| name == "modules");
        if !(self.location.is_nested && is_emptied && is_link) {
            return Ok(false);
        }
        dir.remove(b".git").context("remove the .git of", within)?;
        for dir in gone.iter().rev().filter(|dir| within.starts_with(dir)) {
            root.descend(&dir.parent())?.remove_dir(dir.name()).context("remove", dir)?;
        }
        Ok(true)
    }

    /// A repository that `follows` goes wherever the sandbox's `HEAD` is, as a submodule must. Any
    /// other stays on its branch.
    pub(super) fn plan_move(
        &self,
        sandbox: &SandboxRepo,
        synced: &Position,
        follows: bool,
    ) -> Result<Move> {
        let theirs = sandbox.position();
        let detaches = follows && (theirs.branch != synced.branch || theirs.branch.is_empty());
        let (head, branch) = match synced.branch.as_str() {
            _ if detaches => (sandbox.refs.get("HEAD"), ""),
            "" => (sandbox.refs.get("HEAD").filter(|_| theirs.branch.is_empty()), ""),
            branch => (sandbox.refs.get(branch), branch),
        };
        let Some(head) = head.filter(|id| **id != synced.head) else { return Ok(Move::NotNeeded) };
        let (ours, target) =
            (self.position()?, Position { head: head.clone(), branch: branch.into() });
        let is_still_reachable = || {
            let elsewhere =
                self.refs(&["--contains", &ours.head, "refs/heads", "refs/remotes", "refs/tags"]);
            detaches && elsewhere.is_ok_and(|refs| !refs.is_empty())
        };
        Ok(if ours == target {
            Move::Done(target)
        } else if ours == *synced
            && (ours.head.is_empty() || self.is_ancestor(&ours.head, head) || is_still_reachable())
        {
            Move::To(target)
        } else if self.is_ancestor(head, &ours.head) {
            Move::NotNeeded
        } else if ours != *synced {
            Move::Blocked("it has moved since the push")
        } else {
            Move::Blocked("the sandbox's commits do not continue it")
        })
    }

    /// Moves `HEAD`, and updates the index's entries in `net`. The merge has already updated the
    /// working files.
    pub(super) fn switch(
        &self,
        synced: &mut RepoBaseline,
        to: Position,
        net: &[Change],
    ) -> Result<Branch> {
        let stays = |why: &str| Ok(Branch::Stayed(why.into()));
        let status = self.index_status(&["--untracked-files=no", "--ignore-submodules=dirty"])?;
        let is_merging =
            self.git(["rev-parse", "--quiet", "--verify", "MERGE_HEAD"]).bytes().is_ok();
        if status.has_unmerged || is_merging {
            return stays("a merge is under way");
        }
        // Changes that were staged before the push were sent with it, so the sandbox's commits
        // supersede them.
        let is_in_the_way = |change: &&Change| {
            let staged = status.staged.get(&change.path);
            staged.is_some_and(|it| *it != change.entry && !synced.staged.contains(&it.id))
        };
        if let Some(Change { path, .. }) = net.iter().find(is_in_the_way) {
            return stays(&format!("you have staged another change to `{path}`"));
        }
        let (kept, removed): (Vec<_>, Vec<_>) =
            net.iter().partition(|change| change.entry.exists());
        let entries = removed.into_iter().chain(kept).flat_map(|it| it.entry.index_info(&it.path));
        let update =
            self.git(["update-index", "-z", "--index-info"]).input(Vec::from_iter(entries));
        if let Err(error) = update.bytes() {
            return stays(&format!("the index cannot be changed: {error}"));
        }
        let name = if to.branch.is_empty() { "HEAD" } else { &to.branch };
        let update = self.git(["update-ref", "-m", "leasehold pull: fast-forward", "--no-deref"]);
        update.args([name, &to.head, &synced.position.head]).bytes()?;
        synced.set_position(to);
        Ok(Branch::FastForwarded(synced.position.head.clone()))
    }
}
