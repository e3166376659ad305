//! Finds out what the host's git would commit, by adding files to a temporary index.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::Repo;
use super::command::Git;
use super::status::{self, Change, Entry};
use crate::error::Context;
use crate::{RelPath, Result};

/// Holds the temporary index, and a checkout if one is needed.
pub(super) struct ScratchIndex<'a> {
    repo: &'a Repo,
    scratch: TempDir,
    tree: PathBuf,
}

impl<'a> ScratchIndex<'a> {
    /// The first of `changes` that the host's git would not have made to the commit `old`, given the
    /// same files. Those are the host's working files, or else a checkout of the commit `files_from`.
    pub(super) fn first_mismatch<'c>(
        repo: &'a Repo,
        old: &str,
        files_from: Option<&str>,
        changes: &[&'c Change],
    ) -> Result<Option<&'c Change>> {
        if changes.is_empty() {
            return Ok(None);
        }
        let scratch =
            tempfile::tempdir_in(&repo.git_dir).context("write in", repo.git_dir.display())?;
        let mut index = Self { repo, scratch, tree: repo.top.clone() };
        if let Some(commit) = files_from {
            index.check_out(commit, changes)?;
        }
        index.first_difference(old, changes)
    }

    /// Switches to a temporary working tree, with the changed files and their attributes from `commit`.
    fn check_out(&mut self, commit: &str, changes: &[&Change]) -> Result<()> {
        self.tree = self.scratch.path().join("tree");
        fs::create_dir(&self.tree).context("create", self.tree.display())?;
        self.git(["read-tree", commit]).bytes()?;
        let files = self.git(["ls-files", "-z"]).bytes()?;
        let attributes = Vec::from_iter(status::paths(&files).filter(|file| {
            file.name() == b".gitattributes"
                && changes.iter().any(|it| it.path.starts_with(&file.parent()))
        }));
        let paths = status::path_list(changes.iter().map(|change| &change.path).chain(&attributes));
        self.git(["checkout-index", "--force", "-z", "--stdin"]).input(paths).bytes().map(drop)
    }

    fn git<const N: usize>(&self, args: [&str; N]) -> Git {
        let git = self.repo.git(["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"]);
        // The attributes file may be given relative to the real working tree.
        let attributes = self
            .repo
            .config
            .attributes_file()
            .map(|file| format!("core.attributesFile={}", file.display()));
        let git = git.args(attributes.iter().flat_map(|setting| ["-c", setting])).args(args);
        git.with(|it| {
            it.env("GIT_INDEX_FILE", self.scratch.path().join("index"))
                .env("GIT_WORK_TREE", &self.tree)
        })
    }

    fn first_difference<'c>(
        &self,
        old: &str,
        changes: &[&'c Change],
    ) -> Result<Option<&'c Change>> {
        let added = self.add(old, changes)?;
        let has_other_mode = |change: &&Change| {
            added.get(&change.path).is_none_or(|ours| ours.mode != change.entry.mode)
                && !self.is_chmod(change)
        };
        if let Some(change) = changes.iter().copied().find(has_other_mode) {
            return Ok(Some(change));
        }
        let has_other_id = |added: &BTreeMap<_, Entry>, change: &Change| {
            added.get(&change.path).is_none_or(|ours| ours.id != change.entry.id)
        };
        let differing =
            Vec::from_iter(changes.iter().copied().filter(|it| has_other_id(&added, it)));
        if differing.is_empty() {
            return Ok(None);
        }
        // Git leaves the line endings of a file that is committed with CRLF, unless it is told to
        // renormalize. That is the same as adding it anew.
        let renormalized = self.add("", &differing)?;
        Ok(differing.into_iter().find(|it| has_other_id(&renormalized, it)))
    }

    /// Whether a file's mode was chosen, as by `git add --chmod`, and not just copied from the transfer.
    fn is_chmod(&self, change: &Change) -> bool {
        let file = fs::symlink_metadata(self.tree.join(change.path.as_path()));
        let is_executable =
            file.ok().filter(fs::Metadata::is_file).map(|it| it.permissions().mode() & 0o100 != 0);
        change.entry.is_file()
            && is_executable
                .is_some_and(|it| change.is_new || it != (change.entry.mode == "100755"))
    }

    /// The index after these paths are added to the commit `base`, which may be none.
    fn add(&self, base: &str, changes: &[&Change]) -> Result<BTreeMap<RelPath, Entry>> {
        self.git(["read-tree", &self.repo.commit_or_empty_tree(base)?]).bytes()?;
        let paths = status::path_list(changes.iter().map(|change| &change.path));
        self.git(["update-index", "--add", "--replace", "--info-only", "-z", "--stdin"])
            .input(paths)
            .bytes()?;
        Ok(status::entries(&self.git(["ls-files", "-z", "--stage"]).bytes()?).collect())
    }
}
