//! Pushes assets and sources. The sandbox's copy is made to match the host's and is never pulled, so
//! these need no baseline.

use std::path::Path;
use std::sync::Mutex;

use leasehold_proto::v1::Lease;
use leasehold_workspace::{
    BUILD_FOLDERS, DEPENDENCY_FOLDERS, Dir, HashCache, RelPath, Rules, Tree, Workspace, merge, scan,
};
use sha2::{Digest, Sha256};

use super::error::Result;
use super::remote::{Remote, Scan, send_modes_with_content};
use super::report::Direction;
use super::sides::{self, join};
use super::{Changes, Push, Pushed, Source, Staged, SyncError, SyncOptions};

const MAX_NAME_BYTES: usize = 64;

/// Refuses a missing asset before anything is staged.
pub(super) fn check_assets(push: &Push) -> Result<()> {
    for (name, path) in &push.assets {
        sides::canonical(path).map_err(asset_error(name))?;
    }
    Ok(())
}

fn asset_error(name: &str) -> impl FnOnce(SyncError) -> SyncError {
    move |error| SyncError::Asset(name.to_owned(), error.into())
}

enum Job<'a> {
    Asset(&'a Path),
    Source(&'a Source),
}

/// Stages the assets and sources, four at a time.
pub(super) fn stage(
    remote: &Remote,
    lease: &Lease,
    push: &Push,
    options: &SyncOptions,
) -> Result<Pushed> {
    let mut pushed = Pushed::default();
    if push.assets.is_empty() && push.sources.is_empty() {
        return Ok(pushed);
    }
    let assets = push.assets.iter().map(|(name, path)| (name, Job::Asset(path)));
    let sources = push.sources.iter().map(|(id, source)| (id, Job::Source(source)));
    let jobs = Mutex::new(assets.chain(sources));
    let mirror = Mirror { remote, lease, options };
    let work = || {
        let jobs = std::iter::from_fn(|| jobs.lock().ok()?.next());
        Vec::from_iter(jobs.map(|(name, job)| (name, mirror.stage(name, &job), job)))
    };
    let ((a, b), (c, d)) = join(|| join(work, work), || join(work, work));
    for (name, staged, job) in [a, b, c, d].into_iter().flatten() {
        match job {
            Job::Asset(_) => {
                _ = pushed.assets.insert(name.clone(), staged.map_err(asset_error(name))?)
            }
            Job::Source(_) => _ = pushed.sources.insert(name.clone(), staged),
        }
    }
    Ok(pushed)
}

struct Mirror<'a> {
    remote: &'a Remote,
    lease: &'a Lease,
    options: &'a SyncOptions,
}

impl Mirror<'_> {
    fn stage(&self, name: &str, job: &Job) -> Result<Staged> {
        let (directory, changes);
        match job {
            Job::Asset(path) => {
                directory = directory_of("assets", name)?;
                changes = self.asset(&directory, &sides::canonical(path)?)?;
            }
            Job::Source(Source { dir, commands }) => {
                directory = directory_of("sources", name)?;
                let (dir, folders) =
                    (sides::canonical(dir)?, [DEPENDENCY_FOLDERS, BUILD_FOLDERS].concat());
                let mut tree = Workspace::open(&dir, &folders, &[], !self.options.no_git)?;
                let mut hashes = HashCache::default();
                // The scan finds the rules of the repositories inside it.
                tree.scan(&mut hashes)?;
                changes = self.copy(&directory, &dir, &tree.rules, hashes)?;
                if !self.options.dry_run {
                    self.remote.run_commands(&directory, commands)?;
                }
            }
        }
        Ok(Staged::at(self.lease, &directory, changes))
    }

    fn asset(&self, directory: &RelPath, path: &Path) -> Result<Changes> {
        let (false, Some(parent), Some(name)) = (path.is_dir(), path.parent(), path.file_name())
        else {
            return self.copy(directory, path, &Rules::default(), HashCache::default());
        };
        let includes = vec![RelPath::parse(name.as_encoded_bytes())?];
        let only_it = Rules { includes, default_excludes: vec!["*".into()], ..Rules::default() };
        let changes = self.copy(directory, parent, &only_it, HashCache::default())?;
        Ok(Changes { excluded: Vec::new(), ..changes })
    }

    fn copy(
        &self,
        directory: &RelPath,
        dir: &Path,
        rules: &Rules,
        mut hashes: HashCache,
    ) -> Result<Changes> {
        let root = Dir::open(dir)?;
        let (host, sandbox) = join(
            || scan(&root, rules, &mut hashes),
            || self.remote.scan(directory, rules, Scan::Expecting(&Tree::new())),
        );
        let (host, sandbox) = (host?, sandbox?.unwrap_or_default());
        let mut changes = Changes::default();
        changes.note_skipped(&host);
        // With the sandbox's tree as the merge base, every difference counts as a change on the host.
        let mut steps = merge(&sandbox, &host, &sandbox);
        send_modes_with_content(&mut steps);
        if !self.options.dry_run {
            self.remote.upload(directory, &root, &mut steps, &hashes, false)?;
        }
        steps.iter().for_each(|step| changes.note(step, Direction::Push, None));
        Ok(changes)
    }
}

/// The directory for an asset or a source. A name that is unsafe in a path gets `+` and a hash, which
/// cannot collide with a safe name.
fn directory_of(kind: &str, name: &str) -> Result<RelPath> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let mut safe: String = name.chars().filter(|c| is_plain(*c)).take(MAX_NAME_BYTES).collect();
    safe = safe.trim_start_matches('.').to_owned();
    if safe != name || name.is_empty() {
        safe += &format!("+{}", hex::encode(&Sha256::digest(name)[..8]));
    }
    Ok(RelPath::parse(format!(".leasehold/{kind}/{safe}").as_bytes())?)
}
