//! Pushes the host's repositories to a sandbox, after their files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use tempfile::TempDir;

use super::mask::Checkout;
use super::objects::Range;
use super::sandbox::{Inspection, PUSHED_REF, SandboxGit, SandboxRepo, is_id};
use super::setup_files::SetupFiles;
use super::status::Status;
use super::{Remote, Repo, RepoBaseline};
use crate::limits::MAX_REPOSITORIES;
use crate::tree::repositories;
use crate::{Baseline, BaselineFile, Matcher, RelPath, Result, Tree, Workspace, is_excluded};

/// A push whose files are in place.
pub struct Push<'a> {
    /// What was pushed.
    pub workspace: &'a Workspace,
    /// Its scan.
    pub tree: &'a Tree,
    /// The paths at which the sandbox still has something else.
    pub unsynced: HashSet<RelPath>,
    /// Whether any file was written or deleted.
    pub has_moved_files: bool,
    /// Changes nothing.
    pub dry_run: bool,
}

/// What became of one repository.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sent {
    /// The sandbox had it already.
    Nothing,
    /// The sandbox's `HEAD` now matches the host's.
    Installed,
    /// In a dry run: there are commits to move.
    Pending,
    /// The sandbox has commits that the host lacks, or is in the middle of a merge. Its branch stays,
    /// and the host's commit is there as `refs/leasehold/host`.
    SandboxAhead,
    /// Git cannot run in the sandbox.
    NoGit,
}

impl Baseline {
    /// Records the repositories that a sandbox holds before the first push, as from a template, so
    /// that a pull does not bring their commits. `tree` is its scan, and `is_pristine` is asked of each
    /// `.git`, from the work directory.
    pub fn note_repositories<R: Remote>(
        &mut self,
        remote: &R,
        tree: &Tree,
        is_pristine: impl Fn(&RelPath) -> bool,
    ) -> Result<()> {
        self.git.clear();
        self.seen_repositories.clear();
        let nested = repositories(tree).map(|within| self.directory.join(within.as_bytes()));
        // A scan of a subdirectory does not show the `.git` above it.
        let above = (!self.directory.is_root()).then(|| Ok(RelPath::default()));
        for top in nested.chain(above).take(MAX_REPOSITORIES) {
            let top = top?;
            if !is_pristine(&top.join(b".git")?) {
                continue;
            }
            let digest = match (SandboxGit { remote, top: &top }).inspect(&[]) {
                Ok(Inspection::Found(sandbox)) => sandbox.digest(),
                _ => Vec::new(),
            };
            self.seen_repositories.insert(top.to_string(), digest);
        }
        Ok(())
    }
}

/// Whether the workspace is of the repository that was last pushed to the sandbox. `None` if the two
/// are only related, as forks are, or either is no repository.
pub fn is_same_project<R: Remote>(remote: &R, workspace: &Workspace) -> Option<bool> {
    let repo = workspace.repos.iter().find(|repo| !repo.location.is_nested)?;
    let listed = SandboxGit { remote, top: &RelPath::default() }.run("pushed_history", &[], "");
    let listed = String::from_utf8(listed.ok()?).ok()?;
    let history = Vec::from_iter(listed.lines().filter(|it| is_id(it)).map(String::from));
    let known = repo.known(history.iter()).ok()?;
    let has_last = known.contains(history.first()?);
    let is_unrelated = known.is_empty() && !repo.git_dir.join("shallow").exists();
    (has_last || is_unrelated).then_some(has_last)
}

impl Push<'_> {
    /// Sends every repository, and notes each in `baseline` once it is there.
    pub fn send<R: Remote>(
        &self,
        remote: &R,
        baseline: &mut Baseline,
        file: &BaselineFile,
    ) -> Result<BTreeSet<Sent>, R::Error> {
        let mut outcomes = BTreeSet::new();
        if !self.dry_run && self.remove_deleted_repos(remote, baseline)? {
            outcomes.insert(Sent::Installed);
        }
        // Innermost first, or a submodule would pass for untracked files.
        for repo in self.workspace.repos.iter().rev() {
            let top = repo.location.top_in_sandbox(&baseline.directory)?;
            let is_there =
                !repo.location.is_nested || !self.unsynced.contains(&repo.location.within);
            if !is_there || outcomes.contains(&Sent::NoGit) {
                continue;
            }
            let is_stale = self.has_moved_files || outcomes.iter().any(|it| *it != Sent::Nothing);
            let mut synced = baseline.git.get(&top).cloned();
            let sender = Sender {
                push: self,
                repo,
                sandbox_git: SandboxGit { remote, top: &top },
                file,
                baseline,
            };
            outcomes.insert(sender.send(&mut synced, is_stale)?);
            baseline.git.extend(synced.map(|synced| (top, synced)));
        }
        Ok(outcomes)
    }

    /// Removes the nested repositories that the host no longer has, except those with new commits.
    /// Returns whether it removed any.
    fn remove_deleted_repos<R: Remote>(
        &self,
        remote: &R,
        baseline: &mut Baseline,
    ) -> Result<bool, R::Error> {
        let removed = baseline.git.extract_if(.., |top, _| {
            let within = top.strip_prefix(&baseline.directory).filter(|it| !it.is_root());
            within
                .and_then(|it| it.join(b".git").ok())
                .is_some_and(|git| !self.tree.contains_key(&git) && !is_excluded(self.tree, &git))
        });
        let mut has_removed = false;
        for (top, synced) in Vec::from_iter(removed).into_iter().rev() {
            let sandbox_git = SandboxGit { remote, top: &top };
            let Ok(Inspection::Found(sandbox)) =
                sandbox_git.inspect(&["--ignored", "--exclude-standard"])
            else {
                continue;
            };
            if sandbox.has_no_commits_since(&synced.position)
                || baseline.has_seen(&top, &sandbox.digest())
            {
                let is_gone = top
                    .strip_prefix(&baseline.directory)
                    .is_some_and(|it| !self.tree.contains_key(&it));
                sandbox_git.run("remove_repository", &[&is_gone.to_string()], "")?;
                has_removed = true;
            }
        }
        Ok(has_removed)
    }
}

struct Sender<'a, R> {
    push: &'a Push<'a>,
    repo: &'a Repo,
    sandbox_git: SandboxGit<'a, R>,
    file: &'a BaselineFile,
    baseline: &'a Baseline,
}

/// One run of `sandbox.sh install`. Only the first brings history.
struct Round {
    /// Holds the files to upload.
    scratch: TempDir,
    refs: Vec<String>,
    moves_head: bool,
}

impl<R: Remote> Sender<'_, R> {
    /// If `is_stale`, the sandbox's status is checked even if the host's repository has not changed.
    fn send(&self, saved: &mut Option<RepoBaseline>, is_stale: bool) -> Result<Sent, R::Error> {
        let Self { push, repo, sandbox_git, .. } = self;
        let position = repo.position()?;
        if push.dry_run {
            let is_current = saved.as_ref().is_some_and(|it| it.position == position);
            return Ok(if is_current { Sent::Nothing } else { Sent::Pending });
        }
        let (old, sandbox) = match sandbox_git.inspect(&["--ignored", "--exclude-standard"])? {
            Inspection::NoGit => return Ok(Sent::NoGit),
            Inspection::NoRepository => (None, None),
            Inspection::Found(sandbox) => (saved.as_ref(), Some(sandbox)),
        };
        let checkout = Checkout::new(repo, push.tree, &position.head)?;
        let mut synced = RepoBaseline {
            position: position.clone(),
            excludes: push.workspace.excludes.clone(),
            staged: checkout.staged(),
            ..old.cloned().unwrap_or_default()
        };
        checkout.unmask_changes(&mut synced.masks);
        let has_moved = old.is_none_or(|old| old.position != position || old.is_pending);
        let has_new_rules = old.is_none_or(|old| old.excludes != synced.excludes);
        if !(is_stale || has_moved || has_new_rules)
            && synced.digest == SetupFiles::new(&checkout, &synced)?.digest()
        {
            *saved = Some(synced);
            return Ok(Sent::Nothing);
        }

        let is_first = saved.is_none();
        let sandbox = sandbox.unwrap_or_else(|| SandboxRepo::new_at(sandbox_git.top));
        let shared = repo.known(sandbox.refs.values())?;
        // Commits that came with a template are not the user's work, so `HEAD` may leave them.
        let may_move = (is_first && self.baseline.has_seen(sandbox_git.top, &sandbox.digest()))
            || !sandbox.would_lose_work(&position.branch, &shared);
        // Another directory has pushed this commit, and the sandbox has gone on from there.
        let is_there = is_first && sandbox.pushed.as_ref() == Some(&position.head);
        synced.is_pending = has_moved && !may_move && !is_there;

        let (scratch, mut refs) = (self.file.scratch()?, Vec::new());
        if has_new_rules {
            synced.withheld.clear();
        }
        if (has_moved || has_new_rules) && !position.head.is_empty() {
            // Blobs that the old rules withheld may need sending now.
            let shared = shared.iter().filter(|_| !(has_new_rules && sandbox.is_partial)).collect();
            refs = self.pack(&sandbox, shared, &mut synced, scratch.path())?;
        }
        let mut round = Round { scratch, refs, moves_head: has_moved && may_move };
        let mut pins = BTreeMap::new();
        // One round to find what differs, one to pin that, and one for what pins cannot fix.
        for _ in 0..3 {
            let files = SetupFiles::new(&checkout, &synced)?;
            synced.digest = files.digest();
            files.write(round.scratch.path(), &pins, &round.refs)?;
            let status = self.install(&sandbox, &synced, round)?;
            let is_work = |path: RelPath| {
                push.unsynced.contains(&path) && !self.baseline.is_preexisting(&path)
            };
            let is_templates =
                |path: &_| is_first && !repo.location.locate(path).is_some_and(is_work);
            if !checkout.mask(&status, &push.unsynced, is_templates, &mut synced.masks, &mut pins) {
                break;
            }
            round = Round { scratch: self.file.scratch()?, refs: Vec::new(), moves_head: false };
        }
        Ok(if saved.insert(synced).is_pending { Sent::SandboxAhead } else { Sent::Installed })
    }

    /// Packs `HEAD` and its tags, and returns the commands that give the sandbox their refs.
    fn pack(
        &self,
        sandbox: &SandboxRepo,
        shared: Vec<&String>,
        synced: &mut RepoBaseline,
        dir: &Path,
    ) -> Result<Vec<String>> {
        let (repo, head) = (self.repo, synced.position.head.clone());
        let mut tips = repo.refs(&["--merged", &head, "refs/tags"])?;
        tips.retain(|name, _| !sandbox.refs.contains_key(name));
        tips.insert(PUSHED_REF.into(), head);

        let was_blanked = synced.blanked.clone();
        let range = Range { tips: tips.values().collect(), shared };
        repo.pack(&range, &Matcher::new(&self.push.workspace.rules)?, synced, &dir.join("pack"))?;

        let empty = repo.git(["hash-object", "--stdin"]).text()?;
        let blanked = synced.blanked.iter().filter(|id| **id != empty);
        let blanked = blanked.map(|id| format!("update refs/replace/{id} {empty}"));
        let restored =
            was_blanked.difference(&synced.blanked).map(|id| format!("delete refs/replace/{id}"));
        let tips = tips.iter().map(|(name, id)| format!("update {name} {id}"));
        Ok(tips.chain(blanked).chain(restored).collect())
    }

    fn install(
        &self,
        sandbox: &SandboxRepo,
        synced: &RepoBaseline,
        round: Round,
    ) -> Result<Status, R::Error> {
        self.sandbox_git
            .remote
            .upload_all(&sandbox.git_dir()?.join(b"leasehold")?, round.scratch.path())?;
        let setting = |key, default| self.repo.config.get(key).unwrap_or(default);
        let arguments = [
            setting("extensions.objectformat", "sha1"),
            &synced.position.head,
            &synced.position.branch,
            if round.moves_head { "true" } else { "false" },
            setting("user.name", "Leasehold sandbox"),
            setting("user.email", "sandbox@leasehold.invalid"),
        ];
        Ok(Status::parse(&self.sandbox_git.run("install", &arguments, "")?)?)
    }
}
