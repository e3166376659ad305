//! Native sync, ready made for a provider whose sandboxes' files are on the worker's machine.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use leasehold_workspace::{self as workspace, Dir, HashCache, Packer, Stage};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::{ArchiveInput, ArchiveOutput, Error, Hash, Part, RelPath, Result, Rules, Tree};

/// Each call holds a blocking thread, and must leave enough of those for the worker's other calls.
const MAX_CALLS: usize = 128;
/// The hashes that are kept between scans, at some 100 bytes each.
const MAX_CACHED_FILES: usize = 500_000;
const MAX_CACHED_TREES: usize = 1024;

/// Serves the three sync calls on a work directory. A running sandbox cannot lead it outside that,
/// and if the worker is root, what it creates goes to the work directory's owner.
pub struct DirectorySync {
    calls: Arc<Semaphore>,
    /// Most recently scanned first.
    caches: Mutex<VecDeque<(PathBuf, HashCache)>>,
}

impl Default for DirectorySync {
    fn default() -> Self {
        Self { calls: Arc::new(Semaphore::new(MAX_CALLS)), caches: Mutex::default() }
    }
}

impl DirectorySync {
    /// Does [`Provider::sync_in`](crate::Provider::sync_in).
    pub async fn sync_in(
        &self,
        work_dir: PathBuf,
        directory: RelPath,
        mut input: ArchiveInput,
    ) -> Result<()> {
        self.in_thread(work_dir, move |root, runtime| {
            let mut stage = Stage::new(&root.create_all(&directory)?)?;
            let mut deletions = Vec::new();
            loop {
                match runtime.block_on(input.next())? {
                    Part::Archive(bytes) => stage.write(&bytes)?,
                    Part::Deletions(paths) => deletions.extend(paths),
                    Part::Sha256(digest) => {
                        stage.verify(&digest)?;
                        return Ok(stage.commit(&deletions)?);
                    }
                }
            }
        })
        .await
    }

    /// Does [`Provider::sync_out`](crate::Provider::sync_out).
    pub async fn sync_out(
        &self,
        work_dir: PathBuf,
        directory: RelPath,
        paths: Vec<RelPath>,
        output: ArchiveOutput,
    ) -> Result<Hash> {
        self.in_thread(work_dir, move |root, runtime| {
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
        let mut cache = self.take_cache(&key);
        let scan = move |root: Dir, _| {
            Ok((workspace::scan(&root.descend(&directory)?, &rules, &mut cache)?, cache))
        };
        let (tree, cache) = self.in_thread(work_dir, scan).await?;

        let (mut caches, mut files) = (self.caches(), 0);
        caches.push_front((key, cache));
        caches.truncate(MAX_CACHED_TREES);
        caches.retain(|(_, cache)| {
            files += cache.files();
            files <= MAX_CACHED_FILES
        });
        Ok(tree)
    }

    fn take_cache(&self, key: &PathBuf) -> HashCache {
        let mut caches = self.caches();
        let found = caches.iter().position(|(path, _)| path == key);
        found.and_then(|index| caches.remove(index)).unwrap_or_default().1
    }

    fn caches(&self) -> MutexGuard<'_, VecDeque<(PathBuf, HashCache)>> {
        self.caches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn in_thread<T: Send + 'static>(
        &self,
        work_dir: PathBuf,
        work: impl FnOnce(Dir, Handle) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.calls.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(Dir::open(&work_dir)?, Handle::current())
        });
        task.await.map_err(|error| Error::transient(format!("the transfer broke off: {error}")))?
    }
}
