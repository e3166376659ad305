//! Pulls the commits of every repository in a sandbox's workspace, after the files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::audit::Audit;
use super::branch::Move;
use super::command::Git;
use super::fetch::Fetch;
use super::repo_baseline::Position;
use super::sandbox::{Inspection, SandboxGit, SandboxRepo};
use super::{Branch, Location, Received, Remote, Repo, RepoBaseline, status};
use crate::error::Context;
use crate::limits::MAX_REPOSITORIES;
use crate::tree::repositories;
use crate::{Baseline, Error, Guard, Matcher, RelPath, Result, Tree, Workspace};

/// What git says of the repositories in a sandbox.
pub struct SandboxRepos<'a, R: Remote> {
    remote: &'a R,
    /// The workspace, from the work directory.
    directory: RelPath,
    /// Options for `git ls-files` that ignore the dependency folders.
    folders: Vec<String>,
    /// The directories in which a scan saw a `.git`.
    seen: BTreeSet<RelPath>,
    /// The directories on the way to one of the host's repositories that the scan did not see.
    gone: BTreeSet<RelPath>,
    /// By their tops in the sandbox.
    all: BTreeMap<RelPath, (Location, Result<Inspection, R::Error>)>,
}

/// What became of the commits.
pub struct PulledCommits<E> {
    /// Of the repository that the workspace is, or is part of.
    pub outermost: Result<Received, E>,
    /// Of those inside it that had any.
    pub nested: BTreeMap<RelPath, Result<Received, E>>,
    /// The private paths that a commit would have let a push send.
    pub exposed: Vec<RelPath>,
}

impl<'a, R: Remote> SandboxRepos<'a, R> {
    /// Asks about the repository at the top of the work directory.
    pub fn new(remote: &'a R, directory: &RelPath, folders: &[&str]) -> Self {
        let folders = folders.iter().map(|pattern| format!("--exclude={pattern}")).collect();
        let (seen, gone, all) = Default::default();
        let mut repos = Self { remote, directory: directory.clone(), folders, seen, gone, all };
        repos.add(RelPath::default(), Location::outermost(directory.clone()));
        repos
    }

    fn add(&mut self, top: RelPath, location: Location) {
        // A scan applies the outer repository's rules inside a nested one too, which git does not.
        // So all of a nested one's files are listed, and not only those that its own rules drop.
        let dropped =
            ["--ignored", "--exclude-standard"].into_iter().filter(|_| !location.is_nested);
        let options = Vec::from_iter(dropped.chain(self.folders.iter().map(String::as_str)));
        let inspection = SandboxGit { remote: self.remote, top: &top }.inspect(&options);
        self.all.insert(top, (location, inspection));
    }

    /// Asks about the repositories in a scan of the sandbox that were not known before.
    pub fn discover(&mut self, tree: &Tree, workspace: &Workspace) -> Result<()> {
        let dirs =
            workspace.repos.iter().flat_map(|repo| repo.location.within.ancestors_and_self());
        self.gone = dirs.filter(|dir| !dir.is_root() && !tree.contains_key(dir)).collect();
        for within in repositories(tree) {
            let top = self.directory.join(within.as_bytes())?;
            self.seen.insert(top.clone());
            if self.all.len() > MAX_REPOSITORIES {
                return Err(Error::Limit(format!(
                    "there are over {MAX_REPOSITORIES} repositories"
                )));
            } else if !self.all.contains_key(&top) {
                self.add(top, Location::nested(within));
            }
        }
        Ok(())
    }

    /// Whether the sandbox is known to have no repository.
    pub fn is_empty(&self) -> bool {
        self.seen.is_empty()
            && self
                .all
                .values()
                .all(|(_, it)| matches!(it, Ok(Inspection::NoGit | Inspection::NoRepository)))
    }

    /// The workspace's paths that git keeps though a scan might not, and whether each is a directory.
    pub fn kept(&self) -> impl Iterator<Item = (RelPath, bool)> {
        self.found().flat_map(|(_, location, sandbox)| {
            sandbox
                .files
                .iter()
                .filter_map(|(path, is_dir)| Some((location.locate(path)?, *is_dir)))
        })
    }

    fn found(&self) -> impl Iterator<Item = (&RelPath, &Location, &SandboxRepo)> {
        self.all.iter().filter_map(|(top, (location, inspection))| match inspection {
            Ok(Inspection::Found(sandbox)) => Some((top, location, sandbox)),
            _ => None,
        })
    }

    /// Whether the host lacks one of the sandbox's commits.
    pub fn has_new_commits(&self, workspace: &Workspace, baseline: &Baseline) -> Result<bool> {
        for (top, location, sandbox) in self.found() {
            let known = match host_repo(workspace, location) {
                Some(repo) => repo.known(sandbox.refs.values())?,
                None if baseline.has_seen(top, &sandbox.digest()) => continue,
                None => Default::default(),
            };
            if sandbox.refs.values().any(|id| !known.contains(id)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Brings the commits to `refs/leasehold/<name>/`, and moves the branches that may move.
    /// `refused` are the paths whose change was refused, or failed.
    pub fn receive(
        self,
        name: &str,
        guard: &Guard,
        baseline: &mut Baseline,
        mut refused: BTreeSet<RelPath>,
    ) -> Result<PulledCommits<R::Error>> {
        let matcher = Matcher::new(&guard.workspace.rules)?;
        let namespace = format!("refs/leasehold/{name}");
        let mut pulled = PulledCommits {
            outermost: Ok(Received::default()),
            nested: BTreeMap::new(),
            exposed: Vec::new(),
        };
        // Innermost first, so that a commit is checked against where its submodules now stand.
        for (top, (location, inspection)) in self.all.into_iter().rev() {
            let sandbox_git = SandboxGit { remote: self.remote, top: &top };
            let exposed = &mut pulled.exposed;
            let mut pull = Pull {
                sandbox_git,
                namespace: &namespace,
                guard,
                matcher: &matcher,
                baseline,
                refused: &refused,
                exposed,
            };
            let outcome = pull.run(&location, inspection, self.seen.contains(&top));
            if !location.is_nested {
                pulled.outermost = outcome;
            } else if !outcome.as_ref().is_ok_and(|it| *it == Received::default()) {
                refused.extend(outcome.is_err().then(|| location.within.clone()));
                pulled.nested.insert(location.within, outcome);
            }
        }
        if pulled.outermost.is_ok() {
            for repo in guard.workspace.repos.iter().rev() {
                let top = repo.location.top_in_sandbox(&self.directory)?;
                if !self.seen.contains(&top)
                    && baseline.git.contains_key(&top)
                    && repo.deinit(&guard.workspace.root, &self.gone)?
                {
                    baseline.git.remove(&top);
                }
            }
        }
        Ok(pulled)
    }
}

fn host_repo<'a>(workspace: &'a Workspace, location: &Location) -> Option<&'a Repo> {
    workspace.repos.iter().find(|repo| repo.location == *location)
}

/// The pull of one repository.
struct Pull<'a, R> {
    sandbox_git: SandboxGit<'a, R>,
    namespace: &'a str,
    guard: &'a Guard<'a>,
    matcher: &'a Matcher,
    baseline: &'a mut Baseline,
    refused: &'a BTreeSet<RelPath>,
    exposed: &'a mut Vec<RelPath>,
}

impl<R: Remote> Pull<'_, R> {
    /// `is_seen` says whether the scan saw a `.git` there.
    fn run(
        &mut self,
        location: &Location,
        inspection: Result<Inspection, R::Error>,
        is_seen: bool,
    ) -> Result<Received, R::Error> {
        let (top, repo) = (self.sandbox_git.top, host_repo(self.guard.workspace, location));
        let is_work = |digest: &[u8]| repo.is_some() || !self.baseline.has_seen(top, digest);
        let sandbox = match inspection {
            // A linked worktree's commits are its repository's.
            Ok(Inspection::Found(sandbox)) if !sandbox.is_linked && is_work(&sandbox.digest()) => {
                sandbox
            }
            Ok(Inspection::NoGit) if is_seen && !self.baseline.has_seen(top, &[]) => {
                return Err(Error::Failed("the sandbox has a repository, but no git".into()).into());
            }
            Err(error) if is_work(&[]) => return Err(error),
            _ => return Ok(Received::default()),
        };
        self.check_removed_submodules(&sandbox)?;
        let synced = self.baseline.git.get(top);
        let received = match repo {
            _ if sandbox.refs.is_empty() => Received::default(),
            Some(repo) => self.receive(repo, &sandbox, repo.is_submodule())?,
            // The host has since removed or ignored its own.
            None if synced.is_some_and(|it| sandbox.has_no_commits_since(&it.position)) => {
                Received::default()
            }
            None => self.create_repo(location, &sandbox)?,
        };
        self.baseline.seen_repositories.insert(top.to_string(), sandbox.digest());
        Ok(received)
    }

    /// Fails if the host lacks a commit of a removed submodule. Git keeps those after `git rm` or
    /// `deinit`, where no scan finds them.
    fn check_removed_submodules(&self, sandbox: &SandboxRepo) -> Result<()> {
        let mut unknown = Vec::from_iter(&sandbox.removed_submodule_tips);
        for repo in &self.guard.workspace.repos {
            if !unknown.is_empty() {
                let known = repo.known(unknown.iter().copied())?;
                unknown.retain(|id| !known.contains(*id));
            }
        }
        let Some(id) = unknown.first() else { return Ok(()) };
        Err(Error::Failed(format!(
            "only the sandbox has {id:.12}, a commit of a submodule that is no longer checked out there; \
             check that out again, or remove it from .git/modules"
        )))
    }

    fn receive(
        &mut self,
        repo: &Repo,
        sandbox: &SandboxRepo,
        follows: bool,
    ) -> Result<Received, R::Error> {
        let mut saved = self.baseline.git.get(self.sandbox_git.top).cloned();
        if saved.is_none() && self.baseline.follows_record {
            // Another directory has pushed the commit at which this one stands.
            let position =
                Some(repo.position()?).filter(|it| sandbox.pushed.as_ref() == Some(&it.head));
            saved = position.map(|position| RepoBaseline { position, ..RepoBaseline::default() });
        }
        let (was_pushed, mut synced) = (saved.is_some(), saved.unwrap_or_default());
        Fetch { repo, sandbox_git: &self.sandbox_git, sandbox }.run(&synced, self.matcher)?;
        let refs = repo.record(sandbox, self.namespace, &synced.position)?;
        if !was_pushed {
            return Ok(Received { refs, branch: Branch::Unchanged });
        }
        let branch = match repo.plan_move(sandbox, &synced.position, follows)? {
            Move::NotNeeded => Branch::Unchanged,
            Move::Blocked(why) => Branch::Stayed(why.into()),
            Move::Done(position) => {
                synced.set_position(position);
                Branch::Unchanged
            }
            Move::To(target) => self.advance(repo, &mut synced, target, !refs.is_empty())?,
        };
        self.baseline.git.insert(self.sandbox_git.top.clone(), synced);
        Ok(Received { refs, branch })
    }

    /// Moves the branch to `target`, unless the audit rejects it. A conflict is reported only if it
    /// `is_new`.
    fn advance(
        &mut self,
        repo: &Repo,
        synced: &mut RepoBaseline,
        target: Position,
        is_new: bool,
    ) -> Result<Branch, R::Error> {
        let (old, new) = (&synced.position.head, &target.head);
        let uncommitted = status::paths(&self.sandbox_git.run("differing", &[new], "")?).collect();
        let Self { guard, matcher, refused, .. } = *self;
        let audit = Audit { repo, synced, guard, matcher, baseline: self.baseline, refused };
        let audited = repo
            .changes_between(old, new)
            .and_then(|net| Ok((audit.run(old, new, &net, &uncommitted)?, net)));
        Ok(match audited {
            Ok((None, net)) => repo.switch(synced, target, &net)?,
            Ok((Some(rejection), _)) => {
                self.exposed.extend(rejection.exposed.filter(|_| is_new));
                Branch::Stayed(rejection.reason)
            }
            Err(error) => Branch::Stayed(format!("the commits cannot be checked: {error}")),
        })
    }

    /// Makes a repository on the host for one that began in the sandbox. Only objects and refs come.
    fn create_repo(
        &mut self,
        location: &Location,
        sandbox: &SandboxRepo,
    ) -> Result<Received, R::Error> {
        let workspace = self.guard.workspace;
        let dir = workspace.path.join(location.within.as_path());
        workspace.root.create_all(&location.within)?;
        if let Some(why) = self.obstacle(location)? {
            return Err(
                Error::Failed(format!("the host has no repository for them, and {why}")).into()
            );
        }
        let is_sha256 = sandbox.refs.values().any(|id| id.len() == 64);
        let format = if is_sha256 { "sha256" } else { "sha1" };
        let init = Git::new(&dir, &[]).args(["init", "--quiet", "--template="]);
        init.with(|command| command.env("GIT_DEFAULT_HASH", format)).bytes()?;

        let mut set_up = || {
            let repo = Repo::open(&dir, location.clone())?;
            if !sandbox.branch.is_empty() {
                repo.git(["symbolic-ref", "HEAD", &sandbox.branch]).bytes()?;
            }
            if !sandbox.shallow.is_empty() {
                let file = repo.git_dir.join("shallow");
                fs::write(&file, sandbox.shallow.join("\n") + "\n")
                    .context("write", file.display())?;
            }
            let synced = RepoBaseline { position: repo.position()?, ..RepoBaseline::default() };
            self.baseline.git.insert(self.sandbox_git.top.clone(), synced);
            self.receive(&repo, sandbox, true)
        };
        set_up().inspect_err(|_| {
            self.baseline.git.remove(self.sandbox_git.top);
            let _ = fs::remove_dir_all(dir.join(".git"));
        })
    }

    /// Why a new repository at this place would get in the way of what the host has.
    fn obstacle(&self, location: &Location) -> Result<Option<&'static str>> {
        let dir = self.guard.workspace.path.join(location.within.as_path());
        if !location.prefix.is_root() || dir.join(".git").symlink_metadata().is_ok() {
            return Ok(Some("one cannot be made there"));
        }
        let enclosing = Repo::enclosing(&dir)?;
        if let Some((top, prefix)) = enclosing.clone() {
            // The directory itself is listed if it is a submodule that was not checked out.
            let tracked = Repo::open(top, Location::outermost(prefix))?.tracked(&[])?;
            if tracked.iter().any(|(path, _)| !path.is_root()) {
                return Ok(Some("another one tracks those files"));
            }
        }
        // Git applies no outer rule inside a repository.
        let has_outer_rules = location.is_nested || enclosing.is_some();
        let exposes = has_outer_rules && self.guard.has_private_below(&location.within);
        Ok(exposes.then_some("a new one would change what is ignored"))
    }
}
