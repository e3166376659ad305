//! A push: the host's changes go into the sandbox, except where the sandbox has made its own.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::{self, Sent};
use leasehold_workspace::{
    Action, Baseline, BaselineFile, Matcher, Node, RelPath, Rules, Step, Tree, Workspace,
};

use super::error::Result;
use super::remote::{Remote, prepare_upload};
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

        let (host, mut sandbox) = sides::scan(remote, &mut workspace, &mut baseline, &[])?;
        sandbox.rescan_hidden(
            sides::synced_paths(&host).chain(sides::synced_paths(baseline.files())),
        )?;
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
            baseline.preexisting_outside = sides::scan_outside(remote, &workspace, &directory)?;
            // Saved before the upload: if its response is lost, a pull must still know what was
            // there.
            file.save(&baseline)?;
        }
        let mut steps = baseline.plan_push(&host, &sandbox);
        prepare_upload(&mut steps, &mut changes);
        let has_moved_files = steps.iter().any(|step| step.action != Action::Keep);
        let unsynced = unsynced(&host, &sandbox, &steps);
        drop(sandbox);

        if !options.dry_run {
            if is_missing || has_moved_files {
                remote.upload(&directory, &workspace.root, &mut steps, &baseline.hashes)?;
            }
            steps.into_iter().for_each(|step| baseline.record(&step.path, step.source));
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
    let fixed: HashSet<_> = steps.iter().filter(is_exact).map(|step| &step.path).collect();
    let differs = |path: &&RelPath| match (host.get(*path), sandbox.get(*path)) {
        (Some(Node::Dir { .. }), Some(Node::Dir { .. })) => false,
        (ours, theirs) => ours != theirs && !fixed.contains(path),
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
