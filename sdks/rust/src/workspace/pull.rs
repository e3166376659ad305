//! A pull: the sandbox's changes are merged into the host's directory, and its commits follow.

use std::collections::BTreeSet;
use std::path::Path;

use leasehold_proto::v1::{ErrorReason, Lease};
use leasehold_workspace::git::{self, Received, SandboxRepos};
use leasehold_workspace::{
    Action, Applied, Baseline, Guard, Node, RelPath, Rules, Stage, Step, Tree, Workspace, apply,
    leads_outside, scan,
};

use super::error::Result;
use super::remote::{Remote, Scan};
use super::report::Direction;
use super::sides::{self, SandboxScan, join};
use super::{Changes, Conflict, ConflictKind, Notice, Pulled, SyncError, SyncOptions, TreeError};

pub(super) fn run(remote: &Remote, dir: &Path, options: &SyncOptions) -> Result<Pulled> {
    if !options.dry_run && !dir.exists() {
        let failed = |cause| TreeError::Failed(format!("cannot make {dir:?}: {cause}"));
        std::fs::create_dir_all(dir).map_err(failed)?;
        // By an old baseline, everything would count as deleted here.
        super::forget_baseline(&remote.lease()?.sandbox_id, dir, options)?;
    }
    // A file that is gone before it is fetched may have been renamed, which a new scan shows. One
    // that the sandbox keeps making and removing must not hold the rest up.
    let mut is_last = false;
    loop {
        match attempt(remote, dir, options, is_last)? {
            Some(pulled) => return Ok(pulled),
            None => is_last = true,
        }
    }
}

/// Unless it `is_last`, it changes nothing and returns `None` if a file has gone since the scan.
fn attempt(
    remote: &Remote,
    dir: &Path,
    options: &SyncOptions,
    is_last: bool,
) -> Result<Option<Pulled>> {
    let lease = remote.lease()?;
    let sandbox_id = &lease.sandbox_id;
    let dir = sides::canonical(dir)?;
    let file = sides::lock_baseline(sandbox_id, &dir, options)?;
    let mut baseline = file.load()?.unwrap_or_else(Baseline::unpushed);
    let folders =
        sides::default_folders(options.no_default_excludes || baseline.no_default_excludes);
    let excludes = [&baseline.excludes[..], &options.excludes].concat();

    let (workspace, mut repos) = join(
        || Workspace::open(&dir, folders, &excludes, !options.no_git),
        || SandboxRepos::new(remote, &baseline.directory, folders),
    );
    let mut workspace = workspace?;
    let mut pushed = Tree::new();
    let (host, sandbox) = loop {
        if baseline.is_unpushed {
            let prefix =
                workspace.prefix().filter(|_| !options.no_git).cloned().unwrap_or_default();
            pushed = sides::past(remote, &lease, &prefix)?.pushed;
            // Part of a repository lies where a push from another copy has put it.
            if !pushed.is_empty() && (prefix != baseline.directory || !prefix.is_root()) {
                repos = SandboxRepos::new(remote, &prefix, folders);
                baseline.directory = prefix;
                sides::note_outside(remote, &workspace, &mut baseline)?;
            }
        }
        let kept = Vec::from_iter(repos.kept());
        if let Some(scans) = sides::scan(remote, &mut workspace, &mut baseline, &kept, false)? {
            break scans;
        }
    };
    if baseline.is_unpushed {
        baseline.begin_pull(&host, pushed);
    }
    let guard = Guard::new(&workspace, &host);
    let (sandbox, since_scan) = complete_sandbox_scan(sandbox, &mut repos, &workspace, &baseline)?;
    let host = complete_host_scan(host, &sandbox, &workspace, &mut baseline)?;

    let mut changes = Changes::default();
    changes.note_skipped(&sandbox);
    let mut outside = sides::scan_outside(
        remote,
        &workspace,
        &baseline.directory,
        Scan::Expecting(&Tree::new()),
    )?;
    outside.retain(|path, node| baseline.preexisting_outside.get(path) != Some(node));
    changes.notices.extend(outside.into_keys().map(Notice::Outside));
    if sides::note_recovery(&mut baseline, &since_scan) {
        changes.notices.push(Notice::Recovered);
    }
    let mut steps = baseline.plan_pull(&host, &sandbox);
    drop((host, sandbox));
    let refused = steps.extract_if(.., |step| is_outward_link(step));
    changes.notices.extend(refused.map(|step| Notice::OutwardLink(step.path)));
    guard.refuse_settings(&mut steps);

    let merge = Merge { remote, workspace: &workspace, guard: &guard };
    let mut pulled = Pulled { changes, commits: Ok(Received::default()), nested: [].into() };
    if options.dry_run {
        merge.preview(steps, &baseline, &mut pulled.changes)?;
        if !options.no_git && repos.has_new_commits(&workspace, &baseline)? {
            pulled.changes.notices.push(Notice::CommitsPending);
        }
        return Ok(Some(pulled));
    }
    let merged = merge.run(steps, is_last, &mut baseline, &mut pulled.changes);
    if let Ok(false) = merged {
        return Ok(None);
    }
    file.save(&baseline)?;
    merged?;
    git::fill_pointers(&workspace, &baseline, &pulled.changes.written)?;

    if !options.no_git && !repos.is_empty() {
        let refused = refused_paths(&pulled.changes);
        let commits = repos.receive(sandbox_id, &guard, &mut baseline, refused)?;
        file.save(&baseline)?;
        (pulled.commits, pulled.nested) = (commits.outermost, commits.nested);
        let conflicts = &mut pulled.changes.conflicts;
        for path in commits.exposed {
            if conflicts.iter().all(|conflict| conflict.path != path) {
                conflicts.push(Conflict { path, kind: ConflictKind::WouldExpose, saved_as: None });
            }
        }
    }
    Ok(Some(pulled))
}

/// Completes the sandbox's scan with the paths that its ignore files hid, but that were pushed or
/// that one of its repositories keeps. It also returns the lease as it was after that.
fn complete_sandbox_scan(
    mut scan: SandboxScan,
    repos: &mut SandboxRepos<Remote>,
    workspace: &Workspace,
    baseline: &Baseline,
) -> Result<(Tree, Lease)> {
    scan.rescan_hidden(sides::synced_paths(baseline.files()))?;
    // Each round can uncover a repository that was hidden inside another.
    while let Some(tree) = &scan.tree {
        repos.discover(tree, workspace)?;
        if !scan.rescan_hidden(repos.kept())? {
            break;
        }
    }
    let gone = format!("the sandbox no longer has the directory `{}`", baseline.directory);
    Ok((scan.tree.ok_or(TreeError::Failed(gone))?, scan.lease))
}

/// Scans the host again if it ignores a path that the sandbox has, since the merge must see both
/// sides.
fn complete_host_scan(
    host: Tree,
    sandbox: &Tree,
    workspace: &Workspace,
    baseline: &mut Baseline,
) -> Result<Tree> {
    let mut rules = Rules { ignored: Vec::new(), ..workspace.rules.clone() };
    let wanted = sides::synced_paths(sandbox).chain(sides::synced_paths(baseline.files()));
    match sides::include_hidden(&mut rules, &host, wanted)? {
        true => Ok(scan(&workspace.root, &rules, &mut baseline.hashes)?),
        false => Ok(host),
    }
}

fn is_outward_link(step: &Step) -> bool {
    let Some(Node::Symlink { target }) = &step.source else { return false };
    step.action != Action::Keep && leads_outside(&step.path, target)
}

/// The paths that were refused or could not be written. A commit must not bring them in either.
fn refused_paths(changes: &Changes) -> BTreeSet<RelPath> {
    let guarded = changes.conflicts.iter().filter(|conflict| {
        matches!(conflict.kind, ConflictKind::WouldExpose | ConflictKind::GitSettings)
    });
    let failed = changes.notices.iter().filter_map(|notice| match notice {
        Notice::Unwritten(path, _) | Notice::OutwardLink(path) => Some(path),
        _ => None,
    });
    guarded.map(|conflict| &conflict.path).chain(failed).cloned().collect()
}

struct Merge<'a> {
    remote: &'a Remote,
    workspace: &'a Workspace,
    guard: &'a Guard<'a>,
}

impl Merge<'_> {
    /// Returns whether it went ahead.
    fn run(
        &self,
        mut steps: Vec<Step>,
        is_last: bool,
        baseline: &mut Baseline,
        changes: &mut Changes,
    ) -> Result<bool> {
        if steps.is_empty() {
            return Ok(true);
        }
        let (stage, vanished) = self.download(&mut steps, |_| true, baseline)?;
        if !vanished.is_empty() && !is_last {
            return Ok(false);
        }
        // A file that is being renamed keeps its old name here, until a pull catches the new one.
        let is_renamed = |old: &Node| {
            vanished.iter().flat_map(|step| &step.source).any(|new| new.same_content(old))
        };
        let renamed = (steps.iter())
            .filter(|it| it.action == Action::Delete && it.dest.as_ref().is_some_and(is_renamed));
        // So do the directories that it is in, which would otherwise look changed on the host.
        let staying: BTreeSet<Vec<u8>> = renamed
            .flat_map(|it| it.path.ancestors().chain([it.path.as_bytes()]).map(Vec::from))
            .collect();
        steps.retain(|it| it.action != Action::Delete || !staying.contains(it.path.as_bytes()));
        changes.notices.extend(vanished.into_iter().map(|step| Notice::Vanished(step.path)));
        self.guard.refuse_exposure(&mut steps, &stage, baseline)?;
        let report = |Applied { step, outcome }| match outcome {
            Ok(saved_as) => changes.note(&step, Direction::Pull, saved_as),
            Err(error) => changes.notices.push(Notice::Unwritten(step.path, error.to_string())),
        };
        apply(&self.workspace.root, steps, stage, baseline, report)?;
        Ok(true)
    }

    fn preview(
        &self,
        mut steps: Vec<Step>,
        baseline: &Baseline,
        changes: &mut Changes,
    ) -> Result<()> {
        if steps.iter().any(|step| self.guard.reads(step)) {
            let (stage, _) = self.download(&mut steps, |step| self.guard.reads(step), baseline)?;
            self.guard.refuse_exposure(&mut steps, &stage, baseline)?;
        }
        steps.iter().for_each(|step| changes.note(step, Direction::Pull, None));
        Ok(())
    }

    /// Brings the files of the steps that `is_wanted` picks, and takes out those steps whose file the
    /// sandbox has removed since the scan.
    fn download(
        &self,
        steps: &mut Vec<Step>,
        is_wanted: impl Fn(&Step) -> bool + Copy,
        baseline: &Baseline,
    ) -> Result<(Stage, Vec<Step>)> {
        let attempt = |only_files| {
            let mut stage = Stage::new(&self.workspace.root)?;
            let wanted = steps.iter().filter(|step| is_wanted(step));
            let files = wanted.filter_map(|step| Some((&step.path, step.download()?)));
            self.remote.download_files(&baseline.directory, files, only_files, &mut stage)?;
            Ok(stage)
        };
        // A worker's own sync may be the quicker way, but it cannot skip a file.
        let stage = match attempt(false) {
            Err(SyncError::Call(error))
                if matches!(
                    error.reason(),
                    Some(ErrorReason::FileNotFound | ErrorReason::FileError)
                ) =>
            {
                attempt(true)
            }
            downloaded => downloaded,
        }?;
        let is_gone = |step: &mut Step| {
            is_wanted(step) && step.download().is_some() && !stage.has(&step.path)
        };
        let vanished = steps.extract_if(.., is_gone).collect();
        Ok((stage, vanished))
    }
}
