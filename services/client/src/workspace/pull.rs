//! A pull: the sandbox's changes are merged into the host's directory, and its commits follow.

use std::path::Path;

use leasehold_workspace::git::{PACK, PACK_SCRIPT, Position, Received, Repo, Sandbox, Survey};
use leasehold_workspace::{
    Action, Baseline, Dir, Node, RelPath, Stage, Step, apply, leads_outside,
};

use super::remote::Remote;
use super::report::Direction;
use super::sides::{self, Sides, both};
use super::{Changes, Notice, Pulled, Result, SyncOptions, TreeError};

pub(super) fn workspace(remote: &Remote, dir: &Path, options: &SyncOptions) -> Result<Pulled> {
    let sandbox_id = remote.lease()?.sandbox_id;
    let dir = sides::canonical(dir)?;
    let root = Dir::open(&dir)?;
    let file = sides::lock_baseline(&sandbox_id, &dir, options)?;
    let mut baseline = file.load()?.unwrap_or_default();
    let repo = sides::repository(&dir, options)?;
    let folders =
        sides::default_folders(options.no_default_excludes || baseline.no_default_excludes);
    let excludes = [&baseline.excludes[..], &options.excludes].concat();

    let (rules, survey) =
        both(|| sides::rules(repo.as_ref(), folders, &excludes), || sides::survey(remote, folders));
    let (mut rules, directory) = (rules?, baseline.directory.clone());
    if let Ok(Survey::Repository(sandbox)) = &survey {
        rules.includes.extend(sandbox.tracked_but_ignored(&directory));
    }
    let Sides { host, sandbox } =
        Sides::scan(remote, &directory, &root, &mut baseline.hashes, rules, Direction::Pull)?;
    let sandbox = sandbox.ok_or_else(|| {
        TreeError::Failed(format!("the sandbox no longer has the directory `{directory}`"))
    })?;
    let mut changes = Changes::default();
    changes.note_skipped(&sandbox);
    if sides::note_recovery(&mut baseline, &remote.lease()?) {
        changes.notices.push(Notice::Recovered);
    }
    let mut steps = baseline.plan_pull(&host, &sandbox);
    drop((host, sandbox));
    let refused = steps.extract_if(.., |step| is_outward_link(step));
    changes.notices.extend(refused.map(|step| Notice::OutwardLink(step.path)));

    if options.dry_run {
        steps.iter().for_each(|step| changes.note(step, Direction::Pull, None));
    } else {
        let merged = files(remote, &root, steps, &mut baseline, &mut changes);
        file.save(&baseline)?;
        merged?;
    }

    let repo = repo.filter(|repo| *repo.prefix() == directory);
    let commits = match (survey, repo) {
        _ if options.no_git => Ok(Received::default()),
        (Ok(Survey::Repository(sandbox)), Some(repo)) if options.dry_run => {
            let missing = repo.missing(&sandbox, baseline.git.as_ref())?;
            changes.notices.extend(missing.map(|_| Notice::CommitsPending));
            Ok(Received::default())
        }
        (Ok(Survey::Repository(sandbox)), Some(repo)) => {
            let agreed = baseline.git.clone();
            let received = commits(remote, &repo, &sandbox, &sandbox_id, &mut baseline.git);
            if baseline.git != agreed {
                file.save(&baseline)?;
            }
            received
        }
        (Ok(Survey::Repository(_)), None) => {
            changes.notices.push(Notice::CommitsStay);
            Ok(Received::default())
        }
        (survey, _) => survey.map(|_| Received::default()),
    };
    Ok(Pulled { changes, commits })
}

fn is_outward_link(step: &Step) -> bool {
    let Some(Node::Symlink { target }) = &step.source else { return false };
    step.action != Action::Keep && leads_outside(&step.path, target)
}

fn files(
    remote: &Remote,
    root: &Dir,
    steps: Vec<Step>,
    baseline: &mut Baseline,
    changes: &mut Changes,
) -> Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let mut stage = Stage::new(root)?;
    let wanted = steps.iter().filter_map(|step| Some((&step.path, step.download()?)));
    remote.download(&baseline.directory, wanted, &mut stage)?;
    for applied in apply(root, steps, stage, baseline)? {
        changes.note(&applied.step, Direction::Pull, applied.saved_as);
    }
    Ok(())
}

fn commits(
    remote: &Remote,
    repo: &Repo,
    sandbox: &Sandbox,
    sandbox_id: &str,
    agreed: &mut Option<Position>,
) -> Result<Received> {
    if let Some(fetch) = repo.missing(sandbox, agreed.as_ref())? {
        remote.script(PACK_SCRIPT, [fetch.base], &fetch.revisions)?;
        let failed =
            |cause| TreeError::Failed(format!("cannot make a temporary directory: {cause}"));
        let landing = tempfile::tempdir().map_err(failed)?;
        let mut stage = Stage::new(&Dir::open(landing.path())?)?;
        let pack = RelPath::parse(PACK.as_bytes())?;
        let private = Node::File { mode: 0o600, size: 0, hash: [0; 32] };
        remote.download(&RelPath::default(), [(&pack, &private)].into_iter(), &mut stage)?;
        stage.commit(&[])?;
        repo.add_pack(&landing.path().join(PACK))?;
    }
    Ok(repo.receive(sandbox, sandbox_id, agreed)?)
}
