//! Brings home the commits of every repository in a sandbox's workspace, after the files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::agreement::Position;
use super::audit::Audit;
use super::branch::Move;
use super::fetch::Fetch;
use super::repo::Git;
use super::sandbox::{Peer, Sandbox, Survey};
use super::{Agreement, Branch, Place, Received, Remote, Repo, status};
use crate::error::Doing;
use crate::limits::MAX_REPOSITORIES;
use crate::tree::repositories;
use crate::{Baseline, Error, Guard, Matcher, RelPath, Result, Tree, Workspace};

/// What git says of the repositories in a sandbox.
pub struct Surveys<'a, R: Remote> {
    remote: &'a R,
    /// The workspace, from the work directory.
    directory: RelPath,
    /// Options for `git ls-files` that ignore the dependency folders.
    folders: Vec<String>,
    /// The directories in which a scan saw a `.git`.
    seen: BTreeSet<RelPath>,
    /// The directories, down to one of the host's repositories, that it did not see.
    gone: BTreeSet<RelPath>,
    /// By their tops in the sandbox.
    all: BTreeMap<RelPath, (Place, Result<Survey, R::Error>)>,
}

/// What became of the commits.
pub struct Arrivals<E> {
    /// Of the repository that the workspace is, or is part of.
    pub outermost: Result<Received, E>,
    /// Of those inside it that had any.
    pub nested: BTreeMap<RelPath, Result<Received, E>>,
    /// The private paths that a commit would have let a push send.
    pub exposed: Vec<RelPath>,
}

impl<'a, R: Remote> Surveys<'a, R> {
    /// Asks about the repository at the top of the work directory.
    pub fn new(remote: &'a R, directory: &RelPath, folders: &[&str]) -> Self {
        let folders = folders.iter().map(|pattern| format!("--exclude={pattern}")).collect();
        let (seen, gone, all) = Default::default();
        let mut surveys = Self { remote, directory: directory.clone(), folders, seen, gone, all };
        surveys.add(RelPath::default(), Place::outermost(directory.clone()));
        surveys
    }

    fn add(&mut self, top: RelPath, place: Place) {
        // A scan applies the outer repository's rules inside a nested one too, which git does not.
        // So all of a nested one's files are listed, and not only those that its own rules drop.
        let dropped = ["--ignored", "--exclude-standard"].into_iter().filter(|_| !place.is_nested);
        let options = Vec::from_iter(dropped.chain(self.folders.iter().map(String::as_str)));
        let survey = Peer { remote: self.remote, top: &top }.survey(&options);
        self.all.insert(top, (place, survey));
    }

    /// Asks about the repositories in a scan of the sandbox that were not known before.
    pub fn discover(&mut self, tree: &Tree, workspace: &Workspace) -> Result<()> {
        let dirs = workspace.repos.iter().flat_map(|repo| repo.place.within.lineage());
        self.gone = dirs.filter(|dir| !dir.is_root() && !tree.contains_key(dir)).collect();
        for within in repositories(tree) {
            let top = self.directory.join(within.as_bytes())?;
            self.seen.insert(top.clone());
            if self.all.len() > MAX_REPOSITORIES {
                return Err(Error::Limit(format!(
                    "there are over {MAX_REPOSITORIES} repositories"
                )));
            } else if !self.all.contains_key(&top) {
                self.add(top, Place::nested(within));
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
                .all(|(_, it)| matches!(it, Ok(Survey::NoGit | Survey::NoRepository)))
    }

    /// The workspace's paths that git keeps though a scan might not, and whether each is a directory.
    pub fn kept(&self) -> impl Iterator<Item = (RelPath, bool)> {
        self.found().flat_map(|(_, place, sandbox)| {
            sandbox.files.iter().filter_map(|(path, is_dir)| Some((place.locate(path)?, *is_dir)))
        })
    }

    fn found(&self) -> impl Iterator<Item = (&RelPath, &Place, &Sandbox)> {
        self.all.iter().filter_map(|(top, (place, survey))| match survey {
            Ok(Survey::Found(sandbox)) => Some((top, place, sandbox)),
            _ => None,
        })
    }

    /// Whether the host lacks one of the sandbox's commits.
    pub fn has_new_commits(&self, workspace: &Workspace, baseline: &Baseline) -> Result<bool> {
        for (top, place, sandbox) in self.found() {
            let known = match counterpart(workspace, place) {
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
    ) -> Result<Arrivals<R::Error>> {
        let matcher = Matcher::new(&guard.workspace.rules)?;
        let home = format!("refs/leasehold/{name}");
        let mut arrivals = Arrivals {
            outermost: Ok(Received::default()),
            nested: BTreeMap::new(),
            exposed: Vec::new(),
        };
        // Innermost first, so that a commit is checked against where its submodules now stand.
        for (top, (place, survey)) in self.all.into_iter().rev() {
            let peer = Peer { remote: self.remote, top: &top };
            let exposed = &mut arrivals.exposed;
            let mut pull = Pull {
                peer,
                home: &home,
                guard,
                matcher: &matcher,
                baseline,
                refused: &refused,
                exposed,
            };
            let outcome = pull.run(&place, survey, self.seen.contains(&top));
            if !place.is_nested {
                arrivals.outermost = outcome;
            } else if !outcome.as_ref().is_ok_and(|it| *it == Received::default()) {
                refused.extend(outcome.is_err().then(|| place.within.clone()));
                arrivals.nested.insert(place.within, outcome);
            }
        }
        if arrivals.outermost.is_ok() {
            for repo in guard.workspace.repos.iter().rev() {
                let top = repo.place.top_in_sandbox(&self.directory)?;
                if !self.seen.contains(&top)
                    && baseline.git.contains_key(&top)
                    && repo.deinit(&guard.workspace.root, &self.gone)?
                {
                    baseline.git.remove(&top);
                }
            }
        }
        Ok(arrivals)
    }
}

fn counterpart<'a>(workspace: &'a Workspace, place: &Place) -> Option<&'a Repo> {
    workspace.repos.iter().find(|repo| repo.place == *place)
}

/// The pull of one repository.
struct Pull<'a, R> {
    peer: Peer<'a, R>,
    home: &'a str,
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
        place: &Place,
        survey: Result<Survey, R::Error>,
        is_seen: bool,
    ) -> Result<Received, R::Error> {
        let (top, repo) = (self.peer.top, counterpart(self.guard.workspace, place));
        let is_work = |digest: &[u8]| repo.is_some() || !self.baseline.has_seen(top, digest);
        let sandbox = match survey {
            // A linked worktree's commits are its repository's.
            Ok(Survey::Found(sandbox)) if !sandbox.is_linked && is_work(&sandbox.digest()) => {
                sandbox
            }
            Ok(Survey::NoGit) if is_seen && !self.baseline.has_seen(top, &[]) => {
                return Err(Error::Failed("the sandbox has a repository, but no git".into()).into());
            }
            Err(error) if is_work(&[]) => return Err(error),
            _ => return Ok(Received::default()),
        };
        self.check_shelved(&sandbox)?;
        let received = match repo {
            _ if sandbox.refs.is_empty() => Received::default(),
            Some(repo) => self.receive(repo, &sandbox, repo.is_submodule())?,
            // The host has since removed or ignored its own.
            None if self
                .baseline
                .git
                .get(top)
                .is_some_and(|it| sandbox.stands_at(&it.position)) =>
            {
                Received::default()
            }
            None => self.adopt(place, &sandbox)?,
        };
        self.baseline.seen_repositories.insert(top.to_string(), sandbox.digest());
        Ok(received)
    }

    /// Git keeps a submodule's commits after `git rm` or `deinit`, where no scan leads to them.
    fn check_shelved(&self, sandbox: &Sandbox) -> Result<()> {
        let mut unknown = Vec::from_iter(&sandbox.shelved);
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
        sandbox: &Sandbox,
        follows: bool,
    ) -> Result<Received, R::Error> {
        let saved = self.baseline.git.get(self.peer.top).cloned();
        let (was_pushed, mut agreed) = (saved.is_some(), saved.unwrap_or_default());
        Fetch { repo, peer: &self.peer, sandbox }.run(&agreed, self.matcher)?;
        let refs = repo.record(sandbox, self.home, &agreed.position)?;
        if !was_pushed {
            return Ok(Received { refs, branch: Branch::Unchanged });
        }
        let branch = match repo.plan_move(sandbox, &agreed.position, follows)? {
            Move::Needless => Branch::Unchanged,
            Move::Barred(why) => Branch::Stayed(why.into()),
            Move::Done(position) => {
                agreed.arrive(position);
                Branch::Unchanged
            }
            Move::To(target) => self.advance(repo, &mut agreed, target, !refs.is_empty())?,
        };
        self.baseline.git.insert(self.peer.top.clone(), agreed);
        Ok(Received { refs, branch })
    }

    /// Moves the branch to `target`, unless the audit objects. A conflict is reported only if it `is_new`.
    fn advance(
        &mut self,
        repo: &Repo,
        agreed: &mut Agreement,
        target: Position,
        is_new: bool,
    ) -> Result<Branch, R::Error> {
        let (old, new) = (&agreed.position.head, &target.head);
        let uncommitted = status::paths(&self.peer.run("differing", &[new], "")?).collect();
        let Self { guard, matcher, refused, .. } = *self;
        let audit = Audit { repo, agreed, guard, matcher, baseline: self.baseline, refused };
        let audited = repo
            .changes_between(old, new)
            .and_then(|net| Ok((audit.run(old, new, &net, &uncommitted)?, net)));
        Ok(match audited {
            Ok((None, net)) => repo.switch(agreed, target, &net)?,
            Ok((Some(objection), _)) => {
                self.exposed.extend(objection.exposed.filter(|_| is_new));
                Branch::Stayed(objection.reason)
            }
            Err(error) => Branch::Stayed(format!("the commits cannot be checked: {error}")),
        })
    }

    /// Makes a repository on the host for one that began in the sandbox. Only objects and refs come.
    fn adopt(&mut self, place: &Place, sandbox: &Sandbox) -> Result<Received, R::Error> {
        let workspace = self.guard.workspace;
        let dir = workspace.path.join(place.within.as_path());
        workspace.root.create_all(&place.within)?;
        if let Some(why) = self.obstacle(place)? {
            return Err(
                Error::Failed(format!("the host has no repository for them, and {why}")).into()
            );
        }
        let is_sha256 = sandbox.refs.values().any(|id| id.len() == 64);
        let format = if is_sha256 { "sha256" } else { "sha1" };
        let init = Git::new(&dir, &[]).args(["init", "--quiet", "--template="]);
        init.with(|command| command.env("GIT_DEFAULT_HASH", format)).bytes()?;

        let mut adopt = || {
            let repo = Repo::open(&dir, place.clone())?;
            if !sandbox.branch.is_empty() {
                repo.git(["symbolic-ref", "HEAD", &sandbox.branch]).bytes()?;
            }
            if !sandbox.shallow.is_empty() {
                let file = repo.git_dir.join("shallow");
                fs::write(&file, sandbox.shallow.join("\n") + "\n")
                    .doing("write", file.display())?;
            }
            let agreed = Agreement { position: repo.position()?, ..Agreement::default() };
            self.baseline.git.insert(self.peer.top.clone(), agreed);
            self.receive(&repo, sandbox, true)
        };
        adopt().inspect_err(|_| {
            self.baseline.git.remove(self.peer.top);
            let _ = fs::remove_dir_all(dir.join(".git"));
        })
    }

    /// Why a new repository at this place would get in the way of what the host has.
    fn obstacle(&self, place: &Place) -> Result<Option<&'static str>> {
        let dir = self.guard.workspace.path.join(place.within.as_path());
        if !place.prefix.is_root() || dir.join(".git").symlink_metadata().is_ok() {
            return Ok(Some("one cannot be made there"));
        }
        let enclosing = Repo::enclosing(&dir)?;
        if let Some((top, prefix)) = enclosing.clone() {
            // The directory itself is listed if it is a submodule that was not checked out.
            let tracked = Repo::open(top, Place::outermost(prefix))?.tracked(&[])?;
            if tracked.iter().any(|(path, _)| !path.is_root()) {
                return Ok(Some("another one tracks those files"));
            }
        }
        // Git applies no outer rule inside a repository.
        let has_outer_rules = place.is_nested || enclosing.is_some();
        let exposes = has_outer_rules && self.guard.has_private_below(&place.within);
        Ok(exposes.then_some("a new one would change what is ignored"))
    }
}
