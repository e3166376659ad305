//! Takes the host's repositories to a sandbox, after their files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use super::mask::Checkout;
use super::objects::Range;
use super::parcel::Parcel;
use super::sandbox::{Peer, Sandbox, Survey};
use super::status::Status;
use super::{Agreement, Remote, Repo};
use crate::limits::MAX_REPOSITORIES;
use crate::tree::repositories;
use crate::{Baseline, BaselineFile, Matcher, RelPath, Result, Tree, Workspace};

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
    /// The sandbox now stands where the host does.
    Installed,
    /// In a dry run: there are commits to move.
    Pending,
    /// The sandbox has commits that the host lacks. Its branch stays, and the host's commit is there
    /// as `refs/leasehold/host`.
    SandboxAhead,
    /// Git cannot run in the sandbox.
    NoGit,
}

impl Baseline {
    /// Notes the repositories that a sandbox holds before the first push, as from a template. Their
    /// commits are not work. `tree` is its scan.
    pub fn note_repositories<R: Remote>(&mut self, remote: &R, tree: &Tree) -> Result<()> {
        self.git.clear();
        self.found_repositories.clear();
        let nested = repositories(tree).map(|within| self.directory.join(within.as_bytes()));
        // A scan of a subdirectory does not show the `.git` above it.
        let above = (!self.directory.is_root()).then(|| Ok(RelPath::default()));
        for top in nested.chain(above).take(MAX_REPOSITORIES) {
            let top = top?;
            let digest = match (Peer { remote, top: &top }).survey(&[]) {
                Ok(Survey::Found(sandbox)) => sandbox.digest(),
                _ => Vec::new(),
            };
            self.found_repositories.insert(top.to_string(), digest);
        }
        Ok(())
    }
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
        // Innermost first, or a submodule would pass for untracked files.
        for repo in self.workspace.repos.iter().rev() {
            let top = repo.place.top_in_sandbox(&baseline.directory)?;
            let is_there = !repo.place.is_nested || !self.unsynced.contains(&repo.place.within);
            if !is_there || outcomes.contains(&Sent::NoGit) {
                continue;
            }
            let is_stale = self.has_moved_files || outcomes.iter().any(|it| *it != Sent::Nothing);
            let mut agreed = baseline.git.get(&top).cloned();
            let found = baseline.found_repositories.get(&top.to_string());
            let sender = Sender { push: self, repo, peer: Peer { remote, top: &top }, file, found };
            outcomes.insert(sender.send(&mut agreed, is_stale)?);
            baseline.git.extend(agreed.map(|agreed| (top, agreed)));
        }
        Ok(outcomes)
    }
}

struct Sender<'a, R> {
    push: &'a Push<'a>,
    repo: &'a Repo,
    peer: Peer<'a, R>,
    file: &'a BaselineFile,
    /// The digest of the repository that was there before the first push.
    found: Option<&'a Vec<u8>>,
}

impl<R: Remote> Sender<'_, R> {
    /// If `is_stale`, the sandbox's status is checked even where the host has nothing new to say.
    fn send(&self, saved: &mut Option<Agreement>, is_stale: bool) -> Result<Sent, R::Error> {
        let Self { push, repo, peer, file, .. } = self;
        let position = repo.position()?;
        if push.dry_run {
            let is_current = saved.as_ref().is_some_and(|it| it.position == position);
            return Ok(if is_current { Sent::Nothing } else { Sent::Pending });
        }
        let (old, sandbox) = match peer.survey(&["--ignored", "--exclude-standard"])? {
            Survey::NoGit => return Ok(Sent::NoGit),
            Survey::NoRepository => (None, None),
            Survey::Found(sandbox) => (saved.as_ref(), Some(sandbox)),
        };
        let checkout = Checkout::new(repo, push, &position.head)?;
        let mut agreed = Agreement {
            position: position.clone(),
            excludes: push.workspace.excludes.clone(),
            staged: checkout.staged(),
            ..old.cloned().unwrap_or_default()
        };
        checkout.unmask_changes(&mut agreed.masks);
        let has_moved = old.is_none_or(|old| old.position != position);
        let has_new_rules = old.is_none_or(|old| old.excludes != agreed.excludes);
        if !(is_stale || has_moved || has_new_rules)
            && agreed.digest == Parcel::new(&checkout, &agreed)?.digest()
        {
            *saved = Some(agreed);
            return Ok(Sent::Nothing);
        }

        let git_dir =
            sandbox.as_ref().map_or(peer.top.join(b".git"), |it| it.git_dir().cloned())?;
        let sandbox = sandbox.unwrap_or_default();
        let shared = repo.known(sandbox.refs.values())?;
        let is_template = saved.is_none() && self.found == Some(&sandbox.digest());
        let is_shared = |name: &str| sandbox.refs.get(name).is_none_or(|id| shared.contains(id));
        let may_move = is_template || (is_shared("HEAD") && is_shared(&position.branch));

        let mut scratch = file.scratch()?;
        let mut refs = Vec::new();
        if (has_moved || has_new_rules) && !position.head.is_empty() {
            // What was withheld under other rules may be due now.
            let shared = shared.iter().filter(|_| !(has_new_rules && sandbox.is_partial)).collect();
            if has_new_rules {
                agreed.withheld.clear();
            }
            refs = self.pack(&sandbox, shared, &mut agreed, scratch.path())?;
        }
        let (mut pins, mut moves) = (BTreeMap::new(), has_moved && may_move);
        // One round to find what differs, one to pin that, and one for what pins cannot mend.
        for _ in 0..3 {
            let parcel = Parcel::new(&checkout, &agreed)?;
            agreed.digest = parcel.digest();
            parcel.write(scratch.path(), &pins, &std::mem::take(&mut refs))?;
            peer.remote.upload_all(&git_dir.join(b"leasehold")?, scratch.path())?;
            let status = self.install(&agreed, std::mem::take(&mut moves))?;
            if !checkout.mask(&status, saved.is_none(), &mut agreed.masks, &mut pins) {
                break;
            }
            drop(scratch);
            scratch = file.scratch()?;
        }
        *saved = Some(agreed);
        Ok(if has_moved && !may_move { Sent::SandboxAhead } else { Sent::Installed })
    }

    /// Packs `HEAD` and its tags, and returns the commands that give the sandbox their refs.
    fn pack(
        &self,
        sandbox: &Sandbox,
        shared: Vec<&String>,
        agreed: &mut Agreement,
        dir: &Path,
    ) -> Result<Vec<String>> {
        let (repo, head) = (self.repo, agreed.position.head.clone());
        let mut tips = repo.refs(&["--merged", &head, "refs/tags"])?;
        tips.retain(|name, _| !sandbox.refs.contains_key(name));
        tips.insert("refs/leasehold/host".into(), head);

        let was_blanked = agreed.blanked.clone();
        let range = Range { tips: tips.values().collect(), shared };
        repo.pack(&range, &Matcher::new(&self.push.workspace.rules)?, agreed, &dir.join("pack"))?;

        let empty = repo.git(["hash-object", "--stdin"]).text()?;
        let blanked = agreed.blanked.iter().filter(|id| **id != empty);
        let blanked = blanked.map(|id| format!("update refs/replace/{id} {empty}"));
        let restored =
            was_blanked.difference(&agreed.blanked).map(|id| format!("delete refs/replace/{id}"));
        let tips = tips.iter().map(|(name, id)| format!("update {name} {id}"));
        Ok(tips.chain(blanked).chain(restored).collect())
    }

    fn install(&self, agreed: &Agreement, moves_head: bool) -> Result<Status, R::Error> {
        let setting = |key, default| self.repo.config.get(key).unwrap_or(default);
        let arguments = [
            setting("extensions.objectformat", "sha1"),
            &agreed.position.head,
            &agreed.position.branch,
            if moves_head { "true" } else { "false" },
            setting("user.name", "Leasehold sandbox"),
            setting("user.email", "sandbox@leasehold.invalid"),
        ];
        Ok(Status::parse(&self.peer.run("install", &arguments, "")?)?)
    }
}
