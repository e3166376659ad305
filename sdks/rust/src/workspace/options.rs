//! What a caller passes to a push or a pull.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use leasehold_proto::v1::Command;

/// What a push and a pull have in common.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SyncOptions {
    /// Gitignore patterns to leave out of the workspace. Those of a push go on to hold for this sandbox,
    /// until a later `!PATTERN` takes one back.
    pub excludes: Vec<String>,
    /// Also moves dependency and cache folders. A pull does so anyway if the last push did.
    pub no_default_excludes: bool,
    /// Moves only files, and no commits.
    pub no_git: bool,
    /// Reports what would happen, and changes nothing.
    pub dry_run: bool,
    /// Where baselines are kept. By default `leasehold/sync` in the user's state directory.
    pub baseline_dir: Option<PathBuf>,
    /// Counts the bytes as they move.
    pub progress: Progress,
}

/// What to stage in a sandbox. The default is nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Push {
    /// The directory to work in, which a pull brings back.
    pub workspace: Option<PathBuf>,
    /// Files or directories by name. Each goes in whole, and must succeed.
    pub assets: BTreeMap<String, PathBuf>,
    /// Further trees by an id of any form. One that fails is reported, and the rest go on.
    pub sources: BTreeMap<String, Source>,
    /// What to run in the workspace once all is staged, up to the first that fails.
    pub commands: Vec<Command>,
}

impl Push {
    /// A workspace, and nothing else so far.
    pub fn new(workspace: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(workspace.into()), ..Self::default() }
    }
}

/// A tree for reference, which goes in without its repository or build folders and never comes back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// Where it is on the host.
    pub dir: PathBuf,
    /// What to run in it once it is staged. A failure is the source's alone.
    pub commands: Vec<Command>,
}

impl Source {
    /// The tree at `dir`, with no commands.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), commands: Vec::new() }
    }
}

/// How to copy a file or a directory.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CopyOptions {
    /// Whose rights to use in the sandbox. Empty means its own user's.
    pub user: String,
    /// Counts the bytes as they move.
    pub progress: Progress,
}

/// Counts of bytes that clones share, for a progress bar to read.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<[AtomicU64; 2]>);

impl Progress {
    /// The bytes that have moved, and about how many are known to need moving.
    pub fn get(&self) -> (u64, u64) {
        (self.0[0].load(Ordering::Relaxed), self.0[1].load(Ordering::Relaxed))
    }

    pub(super) fn advance(&self, bytes: usize) {
        self.0[0].fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn expect_bytes(&self, bytes: u64) {
        self.0[1].fetch_add(bytes, Ordering::Relaxed);
    }

    /// Adds to the total. In a tar archive, each file takes a header and on average half a block of
    /// padding.
    pub(super) fn expect(&self, sizes: impl Iterator<Item = u64>) {
        self.expect_bytes(
            sizes.fold(0, |sum: u64, size| sum.saturating_add(size).saturating_add(768)),
        );
    }
}
