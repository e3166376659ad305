//! What a push and a pull both begin with: the baseline, the rules, and a scan of each side.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::{env, thread};

use bytes::Bytes;
use leasehold_proto::v1::Lease;
use leasehold_workspace::{
    Baseline, BaselineFile, DEPENDENCY_FOLDERS, Matcher, Node, Past, RelPath, Rules, Skip, Tree,
    Workspace,
};

use super::error::Result;
use super::remote::{Remote, Scan};
use super::{SyncOptions, TreeError};

pub(super) fn canonical(dir: &Path) -> Result<PathBuf> {
    let failed = |cause| TreeError::Failed(format!("cannot open {dir:?}: {cause}"));
    Ok(dir.canonicalize().map_err(failed)?)
}

pub(super) fn lock_baseline(
    sandbox: &str,
    dir: &Path,
    options: &SyncOptions,
) -> Result<BaselineFile> {
    let xdg = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let state = xdg.or_else(|| Some(env::home_dir()?.join(".local/state")));
    let store = options.baseline_dir.clone().or(state.map(|dir| dir.join("leasehold/sync")));
    let no_home = "there is no home directory to keep the baseline in; name a directory for it";
    let store = store.ok_or_else(|| TreeError::Failed(no_home.into()))?;
    Ok(BaselineFile::lock(&store, sandbox, dir)?)
}

pub(super) fn default_folders(off: bool) -> &'static [&'static str] {
    if off { &[] } else { DEPENDENCY_FOLDERS }
}

/// Resets the baseline if the sandbox was recovered, and returns whether it did.
pub(super) fn note_recovery(baseline: &mut Baseline, lease: &Lease) -> bool {
    let nanos = |time: prost_types::Timestamp| {
        (time.seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(time.nanos as u64)
    };
    baseline.note_recovery(lease.recover_time.map(nanos))
}

/// Scans both sides. The host's tree is what a push may send. The sandbox's also includes `kept`.
/// It is `None` if the baseline has had to start over, which it does only once.
pub(super) fn scan<'a>(
    remote: &'a Remote,
    workspace: &mut Workspace,
    baseline: &mut Baseline,
    kept: &[(RelPath, bool)],
    notes_pristine: bool,
) -> Result<Option<(Tree, SandboxScan<'a>)>> {
    let rules_of = |workspace: &Workspace| {
        let mut rules = workspace.rules.clone();
        kept.iter().for_each(|(path, is_dir)| rules.include(path, *is_dir));
        rules
    };
    let (directory, rules) = (baseline.directory.clone(), rules_of(workspace));
    let (pristine, (lease, takeover)) = (notes_pristine.then(HashSet::new), Default::default());
    let mut sandbox =
        SandboxScan { remote, directory, rules, tree: None, pristine, lease, takeover };
    let mut hashes = std::mem::take(&mut baseline.hashes);
    let (host, scanned) =
        join(|| workspace.scan(&mut hashes), || sandbox.run(&baseline.expected()));
    baseline.hashes = hashes;
    let host = host?;
    scanned?;
    if baseline.note_takeover(&sandbox.takeover) {
        return Ok(None);
    }
    let first = std::mem::replace(&mut sandbox.rules, rules_of(workspace));
    // The repositories inside the workspace may have brought patterns of their own.
    if sandbox.rules.default_excludes != first.default_excludes {
        sandbox.run_again()?;
    }
    Ok(Some((host, sandbox)))
}

pub(super) struct SandboxScan<'a> {
    remote: &'a Remote,
    directory: RelPath,
    rules: Rules,
    /// `None` if the directory does not exist there.
    pub(super) tree: Option<Tree>,
    /// If it was asked for: what came with the sandbox, and has not been touched since.
    pub(super) pristine: Option<HashSet<RelPath>>,
    /// These two are read after the files: a scan can cause a recovery, and the mark is written first.
    pub(super) lease: Lease,
    takeover: Bytes,
}

impl SandboxScan<'_> {
    fn run(&mut self, expected: &Tree) -> Result<()> {
        let how = self.pristine.as_mut().map_or(Scan::Expecting(expected), Scan::NotingPristine);
        self.tree = self.remote.scan(&self.directory, &self.rules, how)?;
        let (lease, takeover) = join(|| self.remote.lease(), || self.remote.takeover());
        (self.lease, self.takeover) = (lease?, takeover?);
        Ok(())
    }

    fn run_again(&mut self) -> Result<()> {
        let last = self.tree.take().unwrap_or_default();
        self.run(&last)
    }

    /// Scans again if the sandbox's ignore files hid one of `wanted`, and returns whether they did.
    pub(super) fn rescan_hidden(
        &mut self,
        wanted: impl Iterator<Item = (impl Borrow<RelPath>, bool)>,
    ) -> Result<bool> {
        let Some(tree) = &self.tree else { return Ok(false) };
        let is_needed = include_hidden(&mut self.rules, tree, wanted)?;
        if is_needed {
            self.run_again()?;
        }
        Ok(is_needed)
    }
}

/// Includes in `rules` the `wanted` paths that `tree` lacks only because of an ignore rule. Returns
/// whether there were any.
pub(super) fn include_hidden(
    rules: &mut Rules,
    tree: &Tree,
    wanted: impl Iterator<Item = (impl Borrow<RelPath>, bool)>,
) -> Result<bool> {
    let (matcher, before) = (Matcher::new(rules)?, rules.includes.len());
    // They are few, so this is quicker than to ask the tree about each path.
    let excluded = tree.iter().filter(|(_, node)| **node == Node::Skipped(Skip::Excluded));
    let excluded = BTreeSet::from_iter(excluded.map(|(path, _)| path.as_bytes()));
    for (path, is_dir) in wanted {
        let path = path.borrow();
        let is_hidden = path.ancestors().chain([path.as_bytes()]).any(|it| excluded.contains(it));
        if is_hidden && !matcher.forbids(path, is_dir) {
            rules.include(path, is_dir);
        }
    }
    let added = rules.includes.split_off(before);
    let known: HashSet<_> = rules.includes.iter().collect();
    let added = BTreeSet::from_iter(added.into_iter().filter(|path| !known.contains(path)));
    rules.includes.extend(added);
    Ok(rules.includes.len() > before)
}

/// The paths of `tree` that a sync moves, and whether each is a directory.
pub(super) fn synced_paths(tree: &Tree) -> impl Iterator<Item = (&RelPath, bool)> {
    tree.iter().filter(|(_, node)| !node.is_skipped()).map(|(path, node)| (path, node.is_dir()))
}

/// The files that the sandbox has beside a workspace at `directory`, but for what is ignored.
pub(super) fn scan_outside(
    remote: &Remote,
    workspace: &Workspace,
    directory: &RelPath,
    how: Scan,
) -> Result<Tree> {
    if directory.is_root() {
        return Ok(Tree::new());
    }
    let rules = workspace.rules_outside(directory);
    let mut tree = remote.scan(&RelPath::default(), &rules, how)?.unwrap_or_default();
    tree.retain(|_, node| {
        !matches!(node, Node::Dir { .. } | Node::Skipped(Skip::Excluded | Skip::Special))
    });
    Ok(tree)
}

/// What the push record says of `directory`. After a recovery it may be ahead of the files.
pub(super) fn past(remote: &Remote, lease: &Lease, directory: &RelPath) -> Result<Past> {
    if lease.recover_time.is_some() { Ok(Past::default()) } else { remote.past(directory) }
}

/// Notes in a new baseline which of the files beside its directory are not the sandbox's work. Returns
/// the paths there that came with the sandbox.
pub(super) fn note_outside(
    remote: &Remote,
    workspace: &Workspace,
    baseline: &mut Baseline,
) -> Result<HashSet<RelPath>> {
    let mut pristine = HashSet::new();
    let mut tree =
        scan_outside(remote, workspace, &baseline.directory, Scan::NotingPristine(&mut pristine))?;
    if !tree.is_empty() {
        let pushed = remote.past(&RelPath::default())?.pushed;
        tree.retain(|path, node| pristine.contains(path) || pushed.get(path) == Some(node));
    }
    baseline.preexisting_outside = tree;
    Ok(pristine)
}

/// Runs two things at once.
pub(super) fn join<A, B: Send>(
    here: impl FnOnce() -> A,
    other: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let other = scope.spawn(other);
        (here(), other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
