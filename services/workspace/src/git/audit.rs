//! Decides whether the user's branch may move onto a sandbox's commits.
//!
//! A push sets up the sandbox's git to commit as the host's would, but anything there can undo that.
//! So this relies on none of it. It asks what git on the host would have committed, and objects to
//! whatever it cannot vouch for.

use std::collections::{BTreeMap, BTreeSet};

use super::status::{self, Change};
use super::{Agreement, Repo};
use crate::error::Doing;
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
        if let Some(objection) = self.exposure(net) {
            return Ok(Some(objection));
        }
        if let Some(objection) = self.out_of_sight(&all)? {
            return Ok(Some(objection));
        }
        let filters = self.filters(&all)?;
        if let Some(objection) = self.unfiltered(&all, &filters)? {
            return Ok(Some(objection));
        }
        let comparable = net.iter().filter(|Change { path, .. }| {
            !uncommitted.contains(path) && !filters.contains_key(path)
        });
        self.converted_otherwise(old, comparable.filter(|it| self.is_same_here(it)).collect())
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
        Ok(changes.iter().find_map(|Change { path, is_new, .. }| {
            let why = if self.repo.place.locate(path).is_none() {
                "which is outside the workspace"
            } else if !is_new && self.repo.withholds(path, false, self.matcher) {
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

    /// The filter that the host has for each path that has one.
    fn filters(&self, changes: &[&Change]) -> Result<BTreeMap<RelPath, String>> {
        let defined = self.repo.config.filters();
        let paths = status::path_list(changes.iter().map(|change| &change.path));
        let listed =
            self.repo.git(["check-attr", "-z", "--stdin", "filter"]).input(paths).bytes()?;
        let fields = Vec::from_iter(listed.split(|&byte| byte == 0));
        let filters = fields.as_chunks().0.iter().filter_map(|[path, _, name]| {
            let name = defined.get(str::from_utf8(name).ok()?)?;
            Some((RelPath::parse(path).ok()?, name.to_string()))
        });
        Ok(filters.collect())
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
        change.entry.exists()
            && matches!(ours, Ok(Some(ours)) if !ours.is_dir() && self.baseline.files().get(&path) == Some(&ours))
    }

    /// Adds the same files to a copy of the commit `old`, and compares the result.
    fn converted_otherwise(&self, old: &str, changes: Vec<&Change>) -> Result<Option<Objection>> {
        if changes.is_empty() {
            return Ok(None);
        }
        let git_dir = &self.repo.git_dir;
        let scratch = tempfile::tempdir_in(git_dir).doing("write in", git_dir.display())?;
        let git = |args: &[&str]| {
            let plain = ["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"];
            let git = self.repo.git(plain).args(args);
            git.with(|command| command.env("GIT_INDEX_FILE", scratch.path().join("index")))
        };
        git(&["read-tree", &self.repo.commit_or_empty_tree(old)?]).bytes()?;
        let paths = status::path_list(changes.iter().map(|change| &change.path));
        git(&["update-index", "--add", "--replace", "--info-only", "-z", "--stdin"])
            .input(paths)
            .bytes()?;
        let listed = self.repo.in_workspace(git(&["ls-files", "-z", "--stage"])).bytes()?;
        let ours: BTreeMap<_, _> = status::entries(&listed).collect();
        let other = changes.iter().find(|change| ours.get(&change.path) != Some(&change.entry));
        Ok(other.and_then(|Change { path, entry, .. }| match entry.is_gitlink() {
            true => objection(path, "and that submodule has not moved here"),
            false => objection(path, "and git here would have committed the same file otherwise"),
        }))
    }
}
