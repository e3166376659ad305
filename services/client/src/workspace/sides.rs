//! What a push and a pull both begin with: the baseline, the rules, and a scan of each side.

use std::path::{Path, PathBuf};
use std::thread;

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::{Repo, SURVEY_SCRIPT, Survey};
use leasehold_workspace::{
    Baseline, BaselineFile, DEPENDENCY_FOLDERS, Dir, HashCache, Matcher, Node, RESERVED_FOLDERS,
    RelPath, Rules, Skip, Tree, scan,
};

use super::remote::Remote;
use super::report::Direction;
use super::{Result, SyncOptions, TreeError};

pub(super) fn canonical(dir: &Path) -> Result<PathBuf> {
    let failed = |cause| TreeError::Failed(format!("cannot open {dir:?}: {cause}"));
    Ok(dir.canonicalize().map_err(failed)?)
}

pub(super) fn lock_baseline(
    sandbox: &str,
    dir: &Path,
    options: &SyncOptions,
) -> Result<BaselineFile> {
    Ok(BaselineFile::lock(&options.store()?, sandbox, dir)?)
}

/// The repository around `dir`. With `no_git` it only says what is tracked, and may be unusable.
pub(super) fn repository(dir: &Path, options: &SyncOptions) -> Result<Option<Repo>> {
    match Repo::discover(dir) {
        Err(_) if options.no_git => Ok(None),
        Err(error) => Err(TreeError::Failed(format!("{error}; --no-git moves only files")).into()),
        Ok(found) => Ok(found),
    }
}

pub(super) fn default_folders(off: bool) -> &'static [&'static str] {
    if off { &[] } else { DEPENDENCY_FOLDERS }
}

/// The rules for a tree, by which `folders` and ignore files drop nothing that `repo` tracks.
pub(super) fn rules(repo: Option<&Repo>, folders: &[&str], excludes: &[String]) -> Result<Rules> {
    let owned = |patterns: &[&str]| Vec::from_iter(patterns.iter().map(ToString::to_string));
    let mut rules = Rules {
        excludes: [&owned(RESERVED_FOLDERS), excludes].concat(),
        includes: Vec::new(),
        use_ignore_files: true,
        default_excludes: owned(folders),
    };
    if let Some(repo) = repo {
        rules.includes = repo.tracked_but_ignored(folders)?;
        rules.default_excludes.extend(repo.inherited_patterns());
    }
    Ok(rules)
}

pub(super) fn survey(remote: &Remote, folders: &[&str]) -> Result<Survey> {
    let options = folders.iter().map(|pattern| format!("--exclude={pattern}"));
    match remote.script(SURVEY_SCRIPT, options, "")? {
        Some(output) => Ok(Survey::parse(&output)?),
        None => Ok(Survey::NoGit),
    }
}

/// Says whether the baseline had to be set aside. A scan may be what recovers a sandbox, so ask after.
pub(super) fn note_recovery(baseline: &mut Baseline, lease: &Lease) -> bool {
    let nanos = |time: prost_types::Timestamp| {
        (time.seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(time.nanos as u64)
    };
    baseline.note_recovery(lease.recover_time.map(nanos))
}

/// Both trees as they are now.
pub(super) struct Sides {
    pub(super) host: Tree,
    /// `None` if the directory does not exist there.
    pub(super) sandbox: Option<Tree>,
}

impl Sides {
    pub(super) fn scan(
        remote: &Remote,
        directory: &RelPath,
        root: &Dir,
        hashes: &mut HashCache,
        mut rules: Rules,
        direction: Direction,
    ) -> Result<Self> {
        let matcher = Matcher::new(&rules)?;
        let (host, sandbox) =
            both(|| scan(root, &rules, hashes), || remote.scan(directory, &rules));
        let mut host = host?;
        let Some(mut sandbox) = sandbox? else { return Ok(Self { host, sandbox: None }) };

        // Each side has read its own ignore files. Where those differ, the sender's decide.
        let (source, dest) = match direction {
            Direction::Push => (&host, &sandbox),
            Direction::Pull => (&sandbox, &host),
        };
        let is_sent = |path| source.get(path).is_some_and(|node| !matches!(node, Node::Skipped(_)));
        let excluded = dest.iter().filter(|(_, node)| **node == Node::Skipped(Skip::Excluded));
        let hidden = excluded.filter(|(path, _)| is_sent(*path) && !matcher.forbids(path));
        let hidden: Vec<_> = hidden.map(|(path, _)| path.clone()).collect();
        if !hidden.is_empty() {
            rules.includes.extend(hidden);
            match direction {
                Direction::Push => sandbox = remote.scan(directory, &rules)?.unwrap_or_default(),
                Direction::Pull => host = scan(root, &rules, hashes)?,
            }
        }
        Ok(Self { host, sandbox: Some(sandbox) })
    }
}

/// Runs two things at once.
pub(super) fn both<A, B: Send>(
    here: impl FnOnce() -> A,
    aside: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let aside = scope.spawn(aside);
        (here(), aside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
