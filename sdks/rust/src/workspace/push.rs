//! A push: the host's changes go into the sandbox, except where the sandbox has made its own.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::{self, Sent};
use leasehold_workspace::{
    Action, Baseline, BaselineFile, Matcher, Node, RelPath, Rules, Step, Tree, Workspace,
};

use super::remote::Remote;
use super::report::Direction;
use super::sides::{self, both};
use super::{Changes, Notice, Push, Pushed, Result, Staged, SyncOptions, extras};

pub(super) fn everything(remote: &Remote, push: &Push, options: &SyncOptions) -> Result<Pushed> {
    let lease = remote.lease()?;
    let pushing =
        push.workspace.as_ref().map(|dir| Pushing::begin(&lease, dir, options)).transpose()?;
    extras::check_assets(push)?;
    let (staged, extras) = both(
        || pushing.map(|it| it.run(remote, options)).transpose(),
        || extras::stage(remote, &lease, push, options),
    );
    let (staged, mut pushed) = (staged?, extras?);
    if !options.dry_run {
        let directory = staged.as_ref().map(|(directory, _)| directory.clone());
        remote.run_commands(&directory.unwrap_or_default(), &push.commands)?;
    }
    pushed.workspace = staged.map(|(directory, changes)| Staged::at(&lease, &directory, changes));
    Ok(pushed)
}

impl Staged {
    pub(super) fn at(lease: &Lease, directory: &RelPath, changes: Changes) -> Self {
        let mut path = Path::new(&lease.work_dir).to_owned();
        path.extend(directory.as_path());
        Self { directory: path.to_string_lossy().into_owned(), changes }
    }
}

/// A directory with its baseline, which is locked.
struct Pushing {
    dir: PathBuf,
    file: BaselineFile,
    baseline: Baseline,
}

impl Pushing {
    /// Saves the new patterns before anything else can fail. What was once kept out may be a secret,
    /// and forgetting the flag on the next try must not let it in.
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
        // A part of a repository keeps its place in it, so that its commits are the same on both sides.
        let directory = workspace.prefix().filter(|_| !options.no_git).cloned().unwrap_or_default();
        if baseline.directory != directory {
            baseline = baseline.moved_to(directory.clone());
        }
        baseline.no_default_excludes = options.no_default_excludes;

        let (host, mut sandbox) = sides::scan(remote, &mut workspace, &mut baseline, &[])?;
        sandbox.reveal(sides::moving(&host).chain(sides::moving(baseline.files())))?;
        let mut changes = Changes::default();
        changes.note_skipped(&host);
        if sides::note_recovery(&mut baseline, &remote.lease()?) {
            changes.notices.push(Notice::Recovered);
        }
        let (is_missing, sandbox) = (sandbox.tree.is_none(), sandbox.tree.unwrap_or_default());
        let is_first = baseline.is_unpushed;
        if is_first || is_missing {
            baseline.start_from(&sandbox);
        }
        if is_first && !options.dry_run {
            baseline.note_repositories(remote, &sandbox)?;
            baseline.found_outside = sides::scan_outside(remote, &workspace, &directory)?;
            // If the answer is lost, a pull must still know what was there.
            file.save(&baseline)?;
        }
        let mut steps = baseline.plan_push(&host, &sandbox);
        prepare(&mut steps, &mut changes);
        let has_moved_files = steps.iter().any(|step| step.action != Action::Keep);
        let unsynced = unsynced(&host, &sandbox, &steps);
        drop(sandbox);

        if !options.dry_run {
            if is_missing || has_moved_files {
                remote.upload(&directory, &workspace.root, &mut steps, &baseline.hashes)?;
            }
            steps.into_iter().for_each(|step| baseline.settle(&step.path, step.source));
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

/// The paths at which the two sides will still differ after `steps`.
fn unsynced(host: &Tree, sandbox: &Tree, steps: &[Step]) -> HashSet<RelPath> {
    let is_exact = |step: &&Step| match &step.action {
        Action::Put(node) => step.source.as_ref() == Some(node),
        action => *action == Action::Delete,
    };
    let mended: HashSet<_> = steps.iter().filter(is_exact).map(|step| &step.path).collect();
    let differs = |path: &&RelPath| match (host.get(*path), sandbox.get(*path)) {
        (Some(Node::Dir { .. }), Some(Node::Dir { .. })) => false,
        (ours, theirs) => ours != theirs && !mended.contains(path),
    };
    host.keys().chain(sandbox.keys()).filter(differs).cloned().collect()
}

fn notice(sent: Sent) -> Option<Notice> {
    match sent {
        Sent::Nothing | Sent::Installed => None,
        Sent::Pending => Some(Notice::CommitsPending),
        Sent::SandboxAhead => Some(Notice::SandboxAhead),
        Sent::NoGit => Some(Notice::NoGit),
    }
}

/// Reports the steps, and keeps those that an archive and deletions can take.
pub(super) fn prepare(steps: &mut Vec<Step>, changes: &mut Changes) {
    steps.retain_mut(|step| {
        // An archive can change a mode only by sending the content too. If the sandbox has changed
        // that, the mode waits for the next pull to bring it.
        if let Action::SetMode(_) = step.action {
            match (&step.source, &step.dest) {
                (Some(ours), Some(theirs)) if ours.same_content(theirs) => {
                    step.action = Action::Put(ours.clone());
                }
                _ => return false,
            }
        }
        changes.note(step, Direction::Push, None);
        !matches!(step.action, Action::Conflict(_))
    });
}
