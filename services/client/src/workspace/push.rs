//! A push: the host's changes go into the sandbox, except where the sandbox has made its own.

use std::path::Path;

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::{INSTALL_SCRIPT, PARCEL_DIR, Repo, Survey};
use leasehold_workspace::{Action, Baseline, Dir, Matcher, RelPath, Step};

use super::remote::Remote;
use super::report::Direction;
use super::sides::{self, Sides, both};
use super::{Changes, Notice, Push, Pushed, Result, Staged, SyncOptions, extras};

pub(super) fn everything(remote: &Remote, push: &Push, options: &SyncOptions) -> Result<Pushed> {
    let lease = remote.lease()?;
    extras::check_assets(push)?;
    let (staged, extras) = both(
        || push.workspace.as_ref().map(|dir| workspace(remote, &lease, dir, options)).transpose(),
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

fn workspace(
    remote: &Remote,
    lease: &Lease,
    dir: &Path,
    options: &SyncOptions,
) -> Result<(RelPath, Changes)> {
    let dir = sides::canonical(dir)?;
    let root = Dir::open(&dir)?;
    let file = sides::lock_baseline(&lease.sandbox_id, &dir, options)?;
    let repo = sides::repository(&dir, options)?;
    let committed = repo.clone().filter(|_| !options.no_git);
    // A part of a repository keeps its place in it, so that its commits are the same on both sides.
    let directory = committed.as_ref().map(|repo| repo.prefix().clone()).unwrap_or_default();

    let mut saved = file.load()?;
    // What was once kept out may be a secret, so forgetting a flag must not let it in.
    let mut excludes =
        saved.as_mut().map(|it| std::mem::take(&mut it.excludes)).unwrap_or_default();
    excludes.retain(|pattern| !options.excludes.contains(pattern));
    excludes.extend(options.excludes.iter().cloned());
    let folders = sides::default_folders(options.no_default_excludes);
    let rules = sides::rules(repo.as_ref(), folders, &excludes)?;
    let matcher = Matcher::new(&rules)?;

    let saved = saved.filter(|saved| saved.directory == directory);
    let (is_first, mut baseline) = (saved.is_none(), saved.unwrap_or_default());
    let Sides { host, sandbox } =
        Sides::scan(remote, &directory, &root, &mut baseline.hashes, rules, Direction::Push)?;
    let mut changes = Changes::default();
    changes.note_skipped(&host);
    if sides::note_recovery(&mut baseline, &remote.lease()?) {
        changes.notices.push(Notice::Recovered);
    }
    let (is_missing, sandbox) = (sandbox.is_none(), sandbox.unwrap_or_default());
    if is_first || is_missing {
        baseline.start_from(&sandbox);
    }
    baseline.directory = directory.clone();
    baseline.excludes = excludes;
    baseline.no_default_excludes = options.no_default_excludes;
    let mut steps = baseline.plan_push(&host, &sandbox);
    drop((host, sandbox));
    prepare(&mut steps, &mut changes);

    if !options.dry_run {
        // If the answer is lost, a pull must still know what was excluded and what was there.
        if is_first {
            file.save(&baseline)?;
        }
        if is_missing || steps.iter().any(|step| step.action != Action::Keep) {
            remote.upload(&directory, &root, &mut steps, &baseline.hashes)?;
        }
        steps.into_iter().for_each(|step| baseline.settle(&step.path, step.source));
    }
    let sent = committed.map(|repo| commits(remote, &repo, &matcher, &mut baseline, options));
    if !options.dry_run {
        file.save(&baseline)?;
    }
    changes.notices.extend(sent.transpose()?.flatten());
    Ok((directory, changes))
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

fn commits(
    remote: &Remote,
    repo: &Repo,
    matcher: &Matcher,
    baseline: &mut Baseline,
    options: &SyncOptions,
) -> Result<Option<Notice>> {
    let sandbox = match sides::survey(remote, &[])? {
        Survey::NoGit => return Ok(Some(Notice::NoGit)),
        Survey::NoRepository => None,
        Survey::Repository(sandbox) => Some(sandbox),
    };
    if sandbox.is_some() && baseline.git == Some(repo.position()?) {
        return Ok(None);
    }
    if options.dry_run {
        return Ok(Some(Notice::CommitsPending));
    }
    let parcel = repo.parcel(sandbox.as_ref(), baseline.git.is_none(), matcher)?;
    remote.upload_all(&RelPath::parse(PARCEL_DIR.as_bytes())?, parcel.files.path())?;
    remote.script(INSTALL_SCRIPT, parcel.arguments, "")?;
    baseline.git = Some(parcel.position);
    Ok((!parcel.moves_head).then_some(Notice::SandboxAhead))
}
