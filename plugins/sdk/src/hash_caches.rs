//! An LRU cache of file hashes by directory, so that a scan rehashes only what has changed.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use leasehold_workspace::HashCache;

/// Each file takes about 100 bytes.
const MAX_FILES: usize = 500_000;
const MAX_DIRECTORIES: usize = 1024;

/// Most recently used first.
#[derive(Default)]
pub(crate) struct HashCaches(Mutex<VecDeque<(PathBuf, HashCache)>>);

impl HashCaches {
    pub(crate) fn take(&self, directory: &Path) -> HashCache {
        let mut caches = self.lock();
        let found = caches.iter().position(|(path, _)| path == directory);
        found.and_then(|index| caches.remove(index)).unwrap_or_default().1
    }

    /// Merges into a directory's hashes, and evicts the oldest directories if the cache is full.
    pub(crate) fn put(&self, directory: PathBuf, mut cache: HashCache) {
        cache.absorb(self.take(&directory));
        let (mut caches, mut files) = (self.lock(), 0);
        caches.push_front((directory, cache));
        caches.truncate(MAX_DIRECTORIES);
        caches.retain(|(_, cache)| {
            files += cache.files();
            files <= MAX_FILES
        });
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(PathBuf, HashCache)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
