//! A stack for one command, in a temporary directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use leasehold_client::Client;
use leasehold_core::Settings;
use leasehold_local::SandboxFlags;
use leasehold_postgres::Postgres;
use leasehold_transport::{Address, PreviewUrl};
use tempfile::TempDir;

use super::state_dir::{StateDir, is_stale};
use super::{POSTGRES, SANDBOXES, Stack, StackConfig, socket_path};
use crate::output;

/// Marks a directory that holds work, and that no later run may remove.
const KEPT: &str = "kept";
const PREFIX: &str = "leasehold-run-";
/// About what a new Postgres takes.
const MIN_FREE_BYTES: u64 = 64 << 20;

pub(crate) struct Throwaway {
    stack: Stack,
    _socket_dir: Option<TempDir>,
    _dir: RemoveOnDrop,
}

/// A stack's directory. Dropping this destroys its sandboxes and removes it.
struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let destroyed = super::backend::destroy_sandboxes(&self.0);
        if let Err(error) = destroyed.and_then(|()| Ok(fs::remove_dir_all(&self.0)?)) {
            tracing::error!("cannot remove {}: {error}", self.0.display());
        }
    }
}

impl Throwaway {
    /// If it `needs_images`, it keeps them in the user's cache, for the next run.
    pub(crate) async fn start(
        sandbox_flags: &SandboxFlags,
        needs_images: bool,
        previews: Option<PreviewUrl>,
    ) -> Result<Self> {
        Self::start_in(&parent_dir(), sandbox_flags, needs_images, previews)
            .await
            .inspect_err(Self::note_if_full)
    }

    /// Prints a hint if TMPDIR is full. That can make any part of the stack fail.
    pub(crate) fn note_if_full(error: &anyhow::Error) {
        let with_free = |dir: PathBuf| {
            let disk = rustix::fs::statvfs(&dir).ok()?;
            Some((disk.f_bavail.saturating_mul(disk.f_frsize), dir))
        };
        let dirs = [std::env::temp_dir(), parent_dir()];
        let Some((free, dir)) = dirs.into_iter().filter_map(with_free).min() else { return };
        let error = format!("{error:#}");
        if free < MIN_FREE_BYTES || error.contains("No space left") {
            output::note(format_args!(
                "with no server, the database and the sandbox live in TMPDIR, which is {dir:?} and has {} \
                 free. If that is too little, set TMPDIR to a larger disk",
                HumanBytes(free)
            ));
        }
    }

    async fn start_in(
        parent: &Path,
        sandbox_flags: &SandboxFlags,
        needs_images: bool,
        previews: Option<PreviewUrl>,
    ) -> Result<Self> {
        remove_stale(parent);
        let dir = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir_in(parent);
        let dir = RemoveOnDrop(
            dir.context("cannot make a temporary directory; set TMPDIR to a writable one")?.keep(),
        );

        let state = StateDir::open(&dir.0).await?;
        if let Some(cache) = image_cache().filter(|_| needs_images) {
            // Without it, the images go with the rest.
            _ = leasehold_local::share_images(&dir.0.join(SANDBOXES), &cache);
        }
        let (socket, socket_dir) = socket_path(state.path(), "core.sock")?;
        let mut settings = Settings::default();
        settings.preview_url = previews;
        let stack = Stack::start(StackConfig {
            state,
            postgres: Postgres::throwaway().await?,
            listener: Address::Unix(socket).bind().await?,
            settings,
            sandbox_flags,
            is_quiet: true,
        });
        Ok(Self { stack: stack.await?, _socket_dir: socket_dir, _dir: dir })
    }

    pub(crate) fn client(&self) -> Client {
        self.stack.client.clone()
    }

    /// For someone who wants a sandbox that it has kept.
    pub(crate) fn how_to_restart(&self) -> String {
        format!(
            "Getting it needs its server running. Start that first, and when done remove its directory:\n  \
             leasehold dev --state-dir {}",
            output::quote(self._dir.0.display())
        )
    }

    /// Stops, and leaves the sandboxes and the database in a state directory that `dev` can use.
    pub(crate) async fn keep(self) -> Result<()> {
        let dir = self._dir.0.clone();
        std::mem::forget(self._dir);
        let keep = async {
            self.stack.state.write(KEPT, "")?;
            let Stack { core, worker, postgres, .. } = self.stack;
            core.stop().await;
            worker.stop().await;
            anyhow::Ok(postgres.persist(&dir.join(POSTGRES)).await?)
        };
        keep.await.with_context(|| format!("the sandbox's files are still in {}", dir.display()))
    }

    pub(crate) async fn stop(self) {
        let Stack { client, core, worker, postgres, state: _locked, .. } = self.stack;
        drop(client);
        core.stop().await;
        // Only dropped, since nobody will read its last checkpoint.
        let removing = tokio::task::spawn_blocking(|| drop(postgres));
        worker.stop().await;
        drop(self._dir);
        removing.await.ok();
    }
}

/// TMPDIR, unless that is in memory, as `/tmp` often is.
fn parent_dir() -> PathBuf {
    let (usual, on_disk) = (std::env::temp_dir(), PathBuf::from("/var/tmp"));
    let is_in_memory = leasehold_local::is_in_memory(&usual);
    let is_writable = rustix::fs::access(&on_disk, rustix::fs::Access::WRITE_OK).is_ok();
    if is_in_memory && is_writable { on_disk } else { usual }
}

fn image_cache() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("leasehold/images"))
}

/// Removes the directories of earlier runs that were killed.
fn remove_stale(parent: &Path) {
    let me = rustix::process::geteuid().as_raw();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_mine = entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == me);
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_mine
            && !entry.path().join(KEPT).exists()
            && is_stale(&entry.path())
        {
            drop(RemoveOnDrop(entry.path()));
        }
    }
}
