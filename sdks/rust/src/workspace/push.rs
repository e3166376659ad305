//! A push: the host's changes go into the sandbox, except where the sandbox has made its own.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::{self, Sent};
use leasehold_workspace::{
    Action, Baseline, BaselineFile, Matcher, Node, Past, RelPath, Rules, Step, Tree, Workspace,
    beside,
};

use super::error::Result;
use super::remote::{Remote, send_modes_with_content};
use super::report::Direction;
use super::sides::{self, join};
use super::{Changes, Notice, Push, Pushed, Staged, SyncOptions, assets};

pub(super) fn run(remote: &Remote, push: &Push, options: &SyncOptions) -> Result<Pushed> {
    let lease = remote.lease()?;
    let pushing = push
        .workspace
        .as_ref()
        .map(|dir| WorkspacePush::begin(&lease, dir, options))
        .transpose()?;
    assets::check_assets(push)?;
    let (staged, others) = join(
        || pushing.map(|it| it.run(remote, options)).transpose(),
        || assets::stage(remote, &lease, push, options),
    );
    let (staged, mut pushed) = (staged?, others?);
    if !options.dry_run {
        let directory = staged.as_ref().map(|(directory, _)| directory.clone());
        remote.run_commands(&directory.unwrap_or_default(), &push.commands)?;
    }
    pushed.workspace = staged.map(|(directory, changes)| Staged::at(&lease, &directory, changes));
    Ok(pushed)
}

/// A directory with its baseline, which is locked.
struct WorkspacePush {
    dir: PathBuf,
    file: BaselineFile,
    baseline: Baseline,
}

impl WorkspacePush {
    /// Saves new exclude patterns before anything else can fail. They may guard a secret, which a
    /// retry without the flag must not send.
    fn begin(lease: &Lease, dir: &Path, options: &SyncOptions) -> Result<Self> {
        let dir = sides::canonical(dir)?;
        let file = sides::lock_baseline(&lease.sandbox_id, &dir, options)?;
        let mut baseline = file.load()?.unwrap_or_else(Baseline::unpushed);
        if !options.excludes.is_empty() {
            // A malformed pattern would fail every later push.
            Matcher::new(&Rules { excludes: options.excludes.clone(), ..Rules::default() })?;
            baseline.excludes.retain(|pattern| !options.excludes.contains(pattern));
            baseline.excludes.extend(options.excludes.iter().cloned());
            if !options.dry_run {
                file.save(&baseline)?;
            }
        }
        Ok(Self { dir, file, baseline })
    }

    fn run(self, remote: &Remote, options: &SyncOptions) -> Result<(RelPath, Changes)> {
        let Self { dir, file, mut baseline } = self;
        let folders = sides::default_folders(options.no_default_excludes);
        let mut workspace = Workspace::open(&dir, folders, &baseline.excludes, !options.no_git)?;
        // A subdirectory keeps its path within its repository, so that commits are the same on both
        // sides.
        let directory = workspace.prefix().filter(|_| !options.no_git).cloned().unwrap_or_default();
        if baseline.directory != directory {
            baseline = baseline.moved_to(directory.clone());
        }
        baseline.no_default_excludes = options.no_default_excludes;

        let (is_first, (host, mut sandbox)) = loop {
            let is_first = baseline.is_unpushed;
            if let Some(scans) = sides::scan(remote, &mut workspace, &mut baseline, &[], is_first)?
            {
                break (is_first, scans);
            }
        };
        let is_missing = sandbox.tree.is_none();
        let mut past = match is_first && !is_missing {
            true => sides::past(remote, &sandbox.lease, &directory)?,
            false => Past::default(),
        };
        if !past.pushed.is_empty() && !past.is_inherited {
            past.is_same_project = git::is_same_project(remote, &workspace);
        }
        sandbox.rescan_hidden(
            [&host, baseline.files(), &past.pushed].into_iter().flat_map(sides::synced_paths),
        )?;
        let mut changes = Changes::default();
        changes.note_skipped(&host);
        if sides::note_recovery(&mut baseline, &sandbox.lease) {
            changes.notices.push(Notice::Recovered);
        }
        past.pristine = sandbox.pristine.unwrap_or_default();
        let sandbox = sandbox.tree.unwrap_or_default();
        let unrecorded = unrecorded(&host, &sandbox, &past);
        if is_first && !options.dry_run {
            let mut pristine = sides::note_outside(remote, &workspace, &mut baseline)?;
            let repositories = past.pristine.iter().filter(|path| path.name() == b".git");
            pristine.extend(repositories.filter_map(|path| directory.join(path.as_bytes()).ok()));
            baseline.note_repositories(remote, &sandbox, |path| pristine.contains(path))?;
        }
        if is_first || is_missing {
            baseline.begin_push(&host, &sandbox, past);
        }
        let mut steps = baseline.plan_push(&host, &sandbox);
        if baseline.is_guest && !options.dry_run && steps.iter().any(displaces) {
            (baseline.takeover, baseline.is_guest) = (remote.take_over()?, false);
        }
        if is_first && !options.dry_run {
            // Saved before the upload: if its response is lost, a pull must still know what was
            // there.
            file.save(&baseline)?;
        }
        send_modes_with_content(&mut steps);
        // These stay off the record: the host may have them only because it has pulled them.
        let kept = Vec::from_iter(steps.extract_if(.., |step| step.action == Action::Keep));
        steps.extend(unrecorded);
        let mut unsynced = unsynced(&host, &sandbox, &steps);
        drop(sandbox);

        let is_conflict = |step: &Step| matches!(step.action, Action::Conflict(_));
        if !options.dry_run && (is_missing || !steps.iter().all(is_conflict)) {
            remote.upload(&directory, &workspace.root, &mut steps, &baseline.hashes, true)?;
        }
        let has_moved_files =
            steps.iter().any(|step| step.action != Action::Keep && !is_conflict(step));
        for step in kept.into_iter().chain(steps) {
            changes.note(&step, Direction::Push, None);
            if is_conflict(&step) {
                unsynced.insert(step.path);
            } else {
                baseline.record(&step.path, step.source);
            }
        }
        let (workspace, tree, dry_run) = (&workspace, &host, options.dry_run);
        let commits = git::Push { workspace, tree, unsynced, has_moved_files, dry_run };
        let sent = (!options.no_git).then(|| commits.send(remote, &mut baseline, &file));
        if !options.dry_run {
            file.save(&baseline)?;
        }
        changes.notices.extend(sent.transpose()?.into_iter().flatten().filter_map(notice));
        Ok((directory, changes))
    }
}

fn displaces(step: &Step) -> bool {
    step.dest.is_some() && matches!(step.action, Action::Put(_) | Action::Delete)
}

/// Steps that put on record what a template has brought just as the host has it.
fn unrecorded(host: &Tree, sandbox: &Tree, past: &Past) -> Vec<Step> {
    let is_new = |(path, node): &(&RelPath, &Node)| {
        past.pristine.contains(*path)
            && !node.is_skipped()
            && sandbox.get(*path) == Some(node)
            && past.pushed.get(*path) != Some(node)
    };
    let step = |(path, node): (&RelPath, &Node)| {
        let (source, dest) = (Some(node.clone()), Some(node.clone()));
        Step { path: path.clone(), action: Action::Keep, source, dest }
    };
    host.iter().filter(is_new).map(step).collect()
}

/// The paths at which the two sides will still differ after `steps`.
fn unsynced(host: &Tree, sandbox: &Tree, steps: &[Step]) -> HashSet<RelPath> {
    let is_exact = |step: &&Step| match &step.action {
        Action::Put(node) => step.source.as_ref() == Some(node),
        action => *action == Action::Delete,
    };
    let fixed: HashSet<_> = steps.iter().filter(is_exact).map(|step| &step.path).collect();
    let differs = |&(path, ours, theirs): &(_, &Node, Option<&Node>)| {
        theirs != Some(ours)
            && !(ours.is_dir() && theirs.is_some_and(Node::is_dir))
            && !fixed.contains(path)
    };
    beside(host, sandbox)
        .chain(beside(sandbox, host))
        .filter(differs)
        .map(|it| it.0.clone())
        .collect()
}

fn notice(sent: Sent) -> Option<Notice> {
    match sent {
        Sent::Nothing | Sent::Installed => None,
        Sent::Pending => Some(Notice::CommitsPending),
        Sent::SandboxAhead => Some(Notice::SandboxAhead),
        Sent::NoGit => Some(Notice::NoGit),
    }
}
