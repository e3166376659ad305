//! Native sync, ready made for a provider whose sandboxes' files are on the worker's machine.

use std::path::PathBuf;
use std::sync::Arc;

use leasehold_workspace::{self as workspace, Dir, Packer, Stage};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::hash_caches::HashCaches;
use crate::{ArchiveInput, ArchiveOutput, Error, Hash, Part, RelPath, Result, Rules, Tree};

/// Each call holds a blocking thread, and must leave enough of those for the worker's other calls.
const MAX_CALLS: usize = 128;
/// How many transfers may pre-hash their files at once. Others leave that to the next scan.
const MAX_HASHING_AHEAD: usize = 4;

/// Serves the three sync calls on a work directory. A running sandbox cannot trick it into leaving
/// that directory. If the worker is root, what it creates goes to the work directory's owner.
pub struct DirectorySync {
    calls: Arc<Semaphore>,
    hashing_ahead: Arc<Semaphore>,
    caches: Arc<HashCaches>,
}

impl Default for DirectorySync {
    fn default() -> Self {
        Self {
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            hashing_ahead: Arc::new(Semaphore::new(MAX_HASHING_AHEAD)),
            caches: Arc::default(),
        }
    }
}

impl DirectorySync {
    /// Does [`Provider::sync_in`](crate::Provider::sync_in). The files are then hashed in the
    /// background, for the next scan.
    pub async fn sync_in(
        &self,
        work_dir: PathBuf,
        directory: RelPath,
        mut input: ArchiveInput,
    ) -> Result<()> {
        let key = work_dir.join(directory.as_path());
        let unpack = move |root: Dir, runtime: Handle| {
            let target = root.create_all(&directory)?;
            let mut stage = Stage::new(&target)?;
            let mut deletions = Vec::new();
            loop {
                match runtime.block_on(input.next())? {
                    Part::Archive(bytes) => stage.write(&bytes)?,
                    Part::Deletions(paths) => deletions.extend(paths),
                    Part::Sha256(digest) => {
                        stage.verify(&digest)?;
                        let paths = stage.take_paths();
                        stage.commit(&deletions)?;
                        return Ok((target, paths));
                    }
                }
            }
        };
        let (target, paths) = self.run_blocking(work_dir, unpack).await?;
        if let Ok(permit) = self.hashing_ahead.clone().try_acquire_owned() {
            let caches = self.caches.clone();
            tokio::task::spawn_blocking(move || {
                caches.put(key, workspace::hash_ahead(&target, &paths));
                drop(permit);
            });
        }
        Ok(())
    }

    /// Does [`Provider::sync_out`](crate::Provider::sync_out).
    pub async fn sync_out(
        &self,
        work_dir: PathBuf,
        directory: RelPath,
        paths: Vec<RelPath>,
        output: ArchiveOutput,
    ) -> Result<Hash> {
        self.run_blocking(work_dir, move |root, runtime| {
            let mut sink = |chunk: Vec<u8>| {
                runtime.block_on(output.send(chunk.into())).or(Err(workspace::Error::Incomplete))
            };
            let mut packer = Packer::new(&root.descend(&directory)?, &mut sink);
            paths.iter().try_for_each(|path| packer.add_tree(path))?;
            Ok(packer.finish()?)
        })
        .await
    }

    /// Does [`Provider::scan`](crate::Provider::scan). Only files that were touched since the last
    /// scan are hashed again.
    pub async fn scan(&self, work_dir: PathBuf, directory: RelPath, rules: Rules) -> Result<Tree> {
        let key = work_dir.join(directory.as_path());
        let mut cache = self.caches.take(&key);
        let scan = move |root: Dir, _| {
            Ok((workspace::scan(&root.descend(&directory)?, &rules, &mut cache)?, cache))
        };
        let (tree, cache) = self.run_blocking(work_dir, scan).await?;
        self.caches.put(key, cache);
        Ok(tree)
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        work_dir: PathBuf,
        work: impl FnOnce(Dir, Handle) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.calls.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(Dir::open(&work_dir)?, Handle::current())
        });
        task.await.map_err(|error| Error::transient(format!("the transfer broke off: {error}")))?
    }
}
