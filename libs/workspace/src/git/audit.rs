//! Decides whether the user's branch may move onto a sandbox's commits.
//!
//! A push sets up the sandbox's git to commit as the host's would, but anything there can undo that.
//! So this relies on none of it. It asks what git on the host would have committed, and objects to
//! whatever it cannot vouch for.

use std::collections::{BTreeMap, BTreeSet};

use super::status::Change;
use super::{Agreement, Repo};
use crate::scan::node_at;
use crate::{Baseline, Guard, Matcher, RelPath, Result};

/// A pull whose files have been merged.
pub(super) struct Audit<'a> {
    pub(super) repo: &'a Repo,
    pub(super) agreed: &'a Agreement,
    pub(super) guard: &'a Guard<'a>,
    pub(super) matcher: &'a Matcher,
    pub(super) baseline: &'a Baseline,
    /// The workspace's paths whose change was refused, or failed.
    pub(super) refused: &'a BTreeSet<RelPath>,
}

/// Why the branch must stay.
pub(super) struct Objection {
    pub(super) reason: String,
    /// The private path that the commits would have let a push send.
    pub(super) exposed: Option<RelPath>,
}

fn objection(path: &RelPath, why: &str) -> Option<Objection> {
    Some(Objection { reason: format!("the commits change `{path}`, {why}"), exposed: None })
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
    ) -> Result<Option<Objection>> {
        let revisions =
            [new.to_owned()].into_iter().chain((!old.is_empty()).then(|| format!("^{old}")));
        let commits = self.repo.git(["rev-list", "--stdin"]).lines(revisions).text()?;
        let each = self.repo.changes_of(&commits)?;
        let all = Vec::from_iter(net.iter().chain(&each));
        if let Some(objection) = self.exposure(net).or_else(|| self.detachment(new)) {
            return Ok(Some(objection));
        }
        if let Some(objection) = self.out_of_sight(&all)? {
            return Ok(Some(objection));
        }
        let filters = self.repo.filters(all.iter().map(|change| &change.path))?;
        if let Some(objection) = self.unfiltered(&all, &filters)? {
            return Ok(Some(objection));
        }
        let unfiltered =
            net.iter().filter(|it| it.entry.exists() && !filters.contains_key(&it.path));
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            unfiltered.partition(|it| !uncommitted.contains(&it.path) && self.is_same_here(it));
        let elsewhere = Vec::from_iter(elsewhere.into_iter().filter(|it| !it.entry.is_gitlink()));
        let other = match self.repo.first_added_otherwise(old, &here)? {
            None => self.repo.first_restored_otherwise(old, new, &elsewhere)?,
            found => found,
        };
        Ok(other.and_then(|Change { path, entry, .. }| match entry.is_gitlink() {
            true => objection(path, "and that submodule has not moved here"),
            false => objection(
                path,
                "with another mode, line endings or encoding than git here would store",
            ),
        }))
    }

    /// A directory in which git tracks nothing is no part of the repository, and has fewer of its rules.
    fn detachment(&self, new: &str) -> Option<Objection> {
        let prefix = &self.repo.place.prefix;
        if prefix.is_root() || !self.guard.has_private_below(&RelPath::default()) {
            return None;
        }
        let left = self.repo.in_workspace(self.repo.git(["ls-tree", new])).bytes();
        objection(prefix, "and leave nothing in it tracked")
            .filter(|_| left.is_ok_and(|it| it.is_empty()))
    }

    /// A file that git tracks is pushed, whatever ignores it.
    fn exposure(&self, net: &[Change]) -> Option<Objection> {
        let added = net.iter().filter(|change| change.is_new);
        let mut added = added.filter_map(|change| self.repo.place.locate(&change.path));
        let path = added.find(|path| self.guard.is_secret(path, self.baseline))?;
        let reason = format!("the commits add `{path}`, and your own copy of that is ignored");
        Some(Objection { reason, exposed: Some(path) })
    }

    /// Changes to what the sandbox did not have as git on the host has it.
    fn out_of_sight(&self, changes: &[&Change]) -> Result<Option<Objection>> {
        let [skipped, assumed] = self.repo.marked()?;
        let masks = &self.agreed.masks;
        let is_refused =
            |path| self.repo.place.locate(path).is_some_and(|it| self.refused.contains(&it));
        Ok(changes.iter().find_map(|Change { path, .. }| {
            let why = if self.repo.place.locate(path).is_none() {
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
            objection(path, why)
        }))
    }

    /// Content that has not been through the host's filter. Only what LFS makes can be recognized.
    fn unfiltered(
        &self,
        changes: &[&Change],
        filters: &BTreeMap<RelPath, String>,
    ) -> Result<Option<Objection>> {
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
            _ => objection(path, &format!("and it has not been through your filter `{filter}`")),
        }))
    }

    /// Whether the host now has what the sandbox made this entry from.
    fn is_same_here(&self, change: &Change) -> bool {
        let Some(path) = self.repo.place.locate(&change.path) else { return false };
        if change.entry.is_gitlink() {
            return self.repo.top.join(change.path.as_path()).join(".git").exists();
        }
        let ours = node_at(&self.guard.workspace.root, &path, &self.baseline.hashes);
        matches!(ours, Ok(Some(ours)) if !ours.is_dir() && self.baseline.files().get(&path) == Some(&ours))
    }
}
