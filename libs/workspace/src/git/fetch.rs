//! Brings the objects of a sandbox's commits to the host, and checks them. It moves no ref.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::path::Path;

use super::lfs;
use super::sandbox::{SandboxGit, SandboxRepo, is_id};
use super::status::{self, Change};
use super::{Remote, Repo, RepoBaseline};
use crate::error::Context;
use crate::{Dir, Error, Matcher, Node, RelPath, Result, Stage};

/// A placeholder node, for downloading a file whose size and hash are unknown.
const ANY_FILE: Node = Node::File { mode: 0o644, size: 0, hash: [0; 32] };

pub(super) struct Fetch<'a, R> {
    pub(super) repo: &'a Repo,
    pub(super) sandbox_git: &'a SandboxGit<'a, R>,
    pub(super) sandbox: &'a SandboxRepo,
}

impl<R: Remote> Fetch<'_, R> {
    pub(super) fn run(&self, synced: &RepoBaseline, matcher: &Matcher) -> Result<(), R::Error> {
        let (repo, tips) = (self.repo, || self.sandbox.refs.values());
        let base = &synced.position.head;
        let known = repo.known(tips().chain([base]))?;
        let mut packed = HashSet::new();
        if tips().any(|id| !known.contains(id)) {
            let line = |id| format!("{}{id}\n", if known.contains(id) { "^" } else { "" });
            let base = if known.contains(base) { base } else { "" };
            packed = self.fetch_pack(&tips().map(line).collect::<String>(), base)?;
        }

        // Objects that an earlier, failed pull left behind are checked again, as no ref names them.
        let new = |options: &[&str]| {
            let git = repo.git(["rev-list"]).args(options).args(["--stdin", "--not", "--all"]);
            git.lines(tips()).text()
        };
        let commits = new(&[])?;
        if commits.is_empty() {
            return Ok(());
        }
        let promised = repo.config.is_partial().then_some("--exclude-promisor-objects");
        let options =
            Vec::from_iter(["--objects", "--no-object-names"].into_iter().chain(promised));
        let objects = new(&options)?;
        if !repo.is_whole(synced) {
            self.check_sandbox_has_blobs(&repo.changes_of(&commits)?, matcher, &packed)?;
        }
        self.fetch_lfs_objects(&objects)
    }

    /// Returns the ids in the pack.
    fn fetch_pack(&self, revisions: &str, base: &str) -> Result<HashSet<String>, R::Error> {
        self.sandbox_git.run("pack", &[base], revisions)?;
        let (pack, objects) =
            (RelPath::parse(b"leasehold/out")?, self.repo.git_dir.join("objects"));
        let stage = self.download(self.sandbox.git_dir()?, [&pack].into_iter(), &objects)?;

        // It refuses an object that is malformed, names a `.git`, or refers to one that is missing.
        // In a partial clone many are missing, and `rev-list` checks that they were promised.
        let check = if self.repo.config.is_partial() { "--fsck-objects" } else { "--strict" };
        let file = stage.open(&pack)?;
        let message =
            self.repo.git(["index-pack", "--stdin", check]).with(|it| it.stdin(file)).text()?;
        let name = message.split_whitespace().nth(1).unwrap_or_default();
        let index = objects.join(format!("pack/pack-{name}.idx"));
        let index = File::open(&index).context("read", index.display())?;
        let format = self.repo.config.get("extensions.objectformat").unwrap_or("sha1");
        let list = self.repo.git(["show-index", &format!("--object-format={format}")]);
        let list = list.with(|command| command.stdin(index)).text()?;
        Ok(list.lines().filter_map(|line| line.split(' ').nth(1)).map(Into::into).collect())
    }

    /// The sandbox can read the ids of withheld blobs in its trees. If it committed such an id at a
    /// pushed path, the next push would send it the content. So it must prove that it has each blob
    /// that it commits.
    fn check_sandbox_has_blobs(
        &self,
        changes: &[Change],
        matcher: &Matcher,
        packed: &HashSet<String>,
    ) -> Result<(), R::Error> {
        let unproven = changes.iter().filter(|Change { path, entry, .. }| {
            let is_blob = entry.exists() && !entry.is_gitlink();
            is_blob && !packed.contains(&entry.id) && !self.repo.withholds(path, false, matcher)
        });
        let unproven: BTreeMap<_, _> = unproven.map(|it| (&it.entry.id, &it.path)).collect();
        if unproven.is_empty() {
            return Ok(());
        }
        let shown =
            self.fetch_pack(&unproven.keys().map(|id| format!("{id}\n")).collect::<String>(), "")?;
        match unproven.iter().find(|(id, _)| !shown.contains(**id)) {
            None => Ok(()),
            Some((_, path)) => Err(Error::Invalid(format!(
                "a commit gives `{path}` content that the sandbox does not have"
            ))
            .into()),
        }
    }

    /// Brings the LFS objects that the sandbox has, the host lacks, and one of `objects` points to.
    fn fetch_lfs_objects(&self, objects: &str) -> Result<(), R::Error> {
        let store = self.repo.lfs_store();
        let listed = self.sandbox_git.run("lfs_objects", &[], "")?;
        let mut wanted = BTreeMap::new();
        for oid in String::from_utf8_lossy(&listed).lines().filter(|it| it.len() == 64 && is_id(it))
        {
            let path = lfs::object_path(oid)?;
            if !store.join(path.as_path()).exists() {
                wanted.insert(oid.to_owned(), path);
            }
        }
        if !wanted.is_empty() {
            let pointed_to: BTreeSet<_> =
                self.repo.lfs_pointers(objects.lines())?.into_values().collect();
            wanted.retain(|oid, _| pointed_to.contains(oid));
        }
        if wanted.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&store).context("create", store.display())?;
        let stage =
            self.download(&self.sandbox.git_dir()?.join(b"lfs/objects")?, wanted.values(), &store)?;
        for (oid, path) in &wanted {
            if !matches!(stage.received.get(path), Some(Node::File { hash, .. }) if hex::encode(hash) == *oid)
            {
                return Err(
                    Error::Invalid(format!("the sandbox's LFS object {oid} is damaged")).into()
                );
            }
        }
        Ok(stage.commit(&[])?)
    }

    fn download<'p>(
        &self,
        from: &RelPath,
        paths: impl Iterator<Item = &'p RelPath> + Clone,
        to: &Path,
    ) -> Result<Stage, R::Error> {
        let mut stage = Stage::new(&Dir::open(to)?)?;
        self.sandbox_git.remote.download(from, paths.map(|path| (path, &ANY_FILE)), &mut stage)?;
        Ok(stage)
    }
}

impl Repo {
    /// The changes of these commits, given one to a line. For a merge, only what differs from all its
    /// parents.
    pub(super) fn changes_of(&self, commits: &str) -> Result<Vec<Change>> {
        let diff = self.diff_tree().args(["--stdin", "--no-commit-id", "--root", "-c"]);
        status::changes(&diff.lines(commits.lines()).bytes()?)
    }

    pub(super) fn changes_between(&self, old: &str, new: &str) -> Result<Vec<Change>> {
        status::changes(&self.diff_tree().args([&self.commit_or_empty_tree(old)?, new]).bytes()?)
    }

    fn diff_tree(&self) -> super::command::Git {
        self.git(["diff-tree", "-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none"])
            .bounded()
    }
}
