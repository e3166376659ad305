//! Decides whether the user's branch may move onto a sandbox's commits.
//!
//! A push configures the sandbox's git to commit as the host's would, but code in the sandbox can
//! undo that. So the audit trusts none of it: it works out what the host's git would have committed,
//! and rejects any change that it cannot verify.

use std::collections::{BTreeMap, BTreeSet};

use super::scratch_index::ScratchIndex;
use super::status::Change;
use super::{Repo, RepoBaseline};
use crate::scan::node_at;
use crate::{Baseline, Guard, Matcher, RelPath, Result};

/// A pull whose files have been merged.
pub(super) struct Audit<'a> {
    pub(super) repo: &'a Repo,
    pub(super) synced: &'a RepoBaseline,
    pub(super) guard: &'a Guard<'a>,
    pub(super) matcher: &'a Matcher,
    pub(super) baseline: &'a Baseline,
    /// The workspace's paths whose change was refused, or failed.
    pub(super) refused: &'a BTreeSet<RelPath>,
}

/// Why the branch must stay.
pub(super) struct Rejection {
    pub(super) reason: String,
    /// The private path that the commits would have let a push send.
    pub(super) exposed: Option<RelPath>,
}

fn rejection(path: &RelPath, why: &str) -> Option<Rejection> {
    Some(Rejection { reason: format!("the commits change `{path}`, {why}"), exposed: None })
}

impl Audit<'_> {
    /// `net` is what the commits from `old` to `new` change in all. `uncommitted` are the paths that
    /// the sandbox has changed since.
    pub(super) fn run(
        &self,
        old: &str,
        new: &str,
        net: &[Change],
        uncommitted: &BTreeSet<RelPath>,
    ) -> Result<Option<Rejection>> {
        let revisions =
            [new.to_owned()].into_iter().chain((!old.is_empty()).then(|| format!("^{old}")));
        let commits = self.repo.git(["rev-list", "--stdin"]).lines(revisions).text()?;
        let each = self.repo.changes_of(&commits)?;
        let all = Vec::from_iter(net.iter().chain(&each));
        if let Some(rejection) = self.exposure(net).or_else(|| self.untracked_workspace(new)) {
            return Ok(Some(rejection));
        }
        if let Some(rejection) = self.hidden_from_sandbox(&all)? {
            return Ok(Some(rejection));
        }
        let filters = self.repo.filters(all.iter().map(|change| &change.path))?;
        if let Some(rejection) = self.unfiltered(&all, &filters)? {
            return Ok(Some(rejection));
        }
        let unfiltered =
            net.iter().filter(|it| it.entry.exists() && !filters.contains_key(&it.path));
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            unfiltered.partition(|it| !uncommitted.contains(&it.path) && self.is_same_here(it));
        let elsewhere = Vec::from_iter(elsewhere.into_iter().filter(|it| !it.entry.is_gitlink()));
        let other = match ScratchIndex::first_mismatch(self.repo, old, None, &here)? {
            None => ScratchIndex::first_mismatch(self.repo, old, Some(new), &elsewhere)?,
            found => found,
        };
        Ok(other.and_then(|Change { path, entry, .. }| match entry.is_gitlink() {
            true => rejection(path, "and that submodule has not moved here"),
            false => rejection(
                path,
                "with another mode, line endings or encoding than git here would store",
            ),
        }))
    }

    /// Rejects commits that leave nothing tracked in the workspace. It would no longer count as part
    /// of the repository, so fewer ignore rules would protect its private files.
    fn untracked_workspace(&self, new: &str) -> Option<Rejection> {
        let prefix = &self.repo.location.prefix;
        if prefix.is_root() || !self.guard.has_private_below(&RelPath::default()) {
            return None;
        }
        let left = self.repo.in_workspace(self.repo.git(["ls-tree", new])).bytes();
        rejection(prefix, "and leave nothing in it tracked")
            .filter(|_| left.is_ok_and(|it| it.is_empty()))
    }

    /// Rejects commits that add a private path: git would track it, so the next push would send it.
    fn exposure(&self, net: &[Change]) -> Option<Rejection> {
        let added = net.iter().filter(|change| change.is_new);
        let mut added = added.filter_map(|change| self.repo.location.locate(&change.path));
        let path = added.find(|path| self.guard.is_secret(path, self.baseline))?;
        let reason = format!("the commits add `{path}`, and your own copy of that is ignored");
        Some(Rejection { reason, exposed: Some(path) })
    }

    /// Rejects changes to paths that the sandbox never had in the form that the host's git has them.
    fn hidden_from_sandbox(&self, changes: &[&Change]) -> Result<Option<Rejection>> {
        let [skipped, assumed] = self.repo.marked()?;
        let masks = &self.synced.masks;
        let is_refused =
            |path| self.repo.location.locate(path).is_some_and(|it| self.refused.contains(&it));
        Ok(changes.iter().find_map(|Change { path, .. }| {
            let why = if self.repo.location.locate(path).is_none() {
                "which is outside the workspace"
            } else if self.repo.withholds(path, false, self.matcher) {
                "which was excluded"
            } else if is_refused(path) {
                "which did not come home"
            } else if skipped.contains(path) || assumed.contains(path) {
                "which your checkout leaves out, or marks as unchanged"
            } else if masks.pinned.contains(path) || masks.assumed.contains(path) {
                "which git here stores in another form than the sandbox had"
            } else {
                return None;
            };
            rejection(path, why)
        }))
    }

    /// Rejects content that has not been through the host's clean filter. Only LFS pointers can be
    /// verified.
    fn unfiltered(
        &self,
        changes: &[&Change],
        filters: &BTreeMap<RelPath, String>,
    ) -> Result<Option<Rejection>> {
        let filtered = changes.iter().filter(|change| change.entry.is_file());
        let filtered = Vec::from_iter(filtered.filter_map(|it| Some((it, filters.get(&it.path)?))));
        if filtered.is_empty() {
            return Ok(None);
        }
        let pointers =
            self.repo.lfs_pointers(filtered.iter().map(|(change, _)| &*change.entry.id))?;
        let empty = self.repo.git(["hash-object", "--stdin"]).text()?;
        Ok(filtered.into_iter().find_map(|(Change { path, entry, .. }, filter)| match &**filter {
            "lfs" if pointers.contains_key(&entry.id) || entry.id == empty => None,
            _ => rejection(path, &format!("and it has not been through your filter `{filter}`")),
        }))
    }

    /// Whether the host's working file is now the one from which the sandbox made this entry.
    fn is_same_here(&self, change: &Change) -> bool {
        let Some(path) = self.repo.location.locate(&change.path) else { return false };
        if change.entry.is_gitlink() {
            return self.repo.top.join(change.path.as_path()).join(".git").exists();
        }
        let ours = node_at(&self.guard.workspace.root, &path, &self.baseline.hashes);
        matches!(ours, Ok(Some(ours)) if !ours.is_dir() && self.baseline.files().get(&path) == Some(&ours))
    }
}
