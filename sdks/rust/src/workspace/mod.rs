//! Push and pull: a directory goes into a sandbox, and the work comes back.
//!
//! `leasehold-workspace` decides and touches the files; this orders its steps and carries the bytes.
//! Each operation is blocking code on a thread of its own, which stops if its future is dropped.

mod extras;
mod pull;
mod push;
mod remote;
mod report;
mod sides;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use leasehold_proto::v1::Command;
pub use leasehold_workspace::git::{Branch, Received};
pub use leasehold_workspace::{Error as TreeError, RelPath};
pub use report::{Changes, Conflict, ConflictKind, Notice, Pulled, Pushed, Staged};

use self::remote::Remote;
use crate::Client;

/// Why a push or a pull failed. Nothing is lost, and it can be run again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyncError {
    /// A call to Leasehold failed.
    #[error(transparent)]
    Call(#[from] crate::Error),
    /// A tree, an archive or git was at fault.
    #[error(transparent)]
    Tree(#[from] TreeError),
    /// An asset could not be staged.
    #[error("asset {0:?}: {1}")]
    Asset(String, Box<SyncError>),
}

type Result<T, E = SyncError> = std::result::Result<T, E>;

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

/// Counts of bytes that clones share, for a progress bar to read.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<[AtomicU64; 2]>);

impl Progress {
    /// The bytes that have moved, and about how many are known to need moving.
    pub fn get(&self) -> (u64, u64) {
        (self.0[0].load(Ordering::Relaxed), self.0[1].load(Ordering::Relaxed))
    }

    fn advance(&self, bytes: usize) {
        self.0[0].fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Each member takes a header, and on average half a block of padding.
    fn expect(&self, sizes: impl Iterator<Item = u64>) {
        self.0[1].fetch_add(sizes.map(|size| size + 768).sum(), Ordering::Relaxed);
    }
}

impl SyncOptions {
    fn store(&self) -> Result<PathBuf> {
        let xdg = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let state = xdg.or_else(|| Some(env::home_dir()?.join(".local/state")));
        let store = self.baseline_dir.clone().or(state.map(|dir| dir.join("leasehold/sync")));
        let homeless =
            "there is no home directory to keep the baseline in; name a directory for it";
        store.ok_or_else(|| TreeError::Failed(homeless.into()).into())
    }
}

impl Client {
    /// Stages a workspace, assets and sources in a lease's sandbox, several at once. Only what the
    /// sandbox lacks is sent, and what it has changed since the last push or pull is left alone.
    pub async fn push(&self, lease_id: &str, push: Push, options: &SyncOptions) -> Result<Pushed> {
        let options = options.clone();
        Remote::run(self, lease_id, options.progress.clone(), move |remote| {
            push::everything(remote, &push, &options)
        })
        .await
    }

    /// Merges what a lease's sandbox has changed into `dir`, and brings its commits. A conflict is
    /// not an error: see [`Pulled`].
    pub async fn pull(&self, lease_id: &str, dir: &Path, options: &SyncOptions) -> Result<Pulled> {
        let (dir, options) = (dir.to_owned(), options.clone());
        Remote::run(self, lease_id, options.progress.clone(), move |remote| {
            pull::workspace(remote, &dir, &options)
        })
        .await
    }
}

/// Removes the baseline of `dir` and a sandbox that is gone. Otherwise it goes after 90 days.
pub fn forget_baseline(sandbox_id: &str, dir: &Path, options: &SyncOptions) -> Result<()> {
    Ok(sides::lock_baseline(sandbox_id, &sides::canonical(dir)?, options)?.remove()?)
}
