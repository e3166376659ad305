//! The space that sandboxes, templates and images must leave free, for whatever shares their disk.

use std::io;
use std::path::PathBuf;

use leasehold_sdk::settings::Size;
use serde::{Deserialize, Serialize};

use crate::store::Store;

const DEFAULT_RESERVE: u64 = 1 << 30;
/// How much is written between two looks at the disk.
const STRIDE: u64 = 8 << 20;
/// What the smallest file is counted as, which also bounds how many there are.
pub(crate) const BLOCK: u64 = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Room {
    dir: PathBuf,
    reserve: Option<Size>,
    /// How many times the reserve is to stay free.
    times: u64,
    /// What may be written before the next look.
    #[serde(skip)]
    allowance: u64,
}

impl Room {
    pub(crate) fn new(dir: PathBuf, reserve: Option<Size>) -> Self {
        Self { dir, reserve, times: 1, allowance: 0 }
    }

    /// Images leave twice the reserve, so that a large pull cannot stop running sandboxes' writes.
    pub(crate) fn for_images(store: &Store, reserve: Option<Size>) -> Self {
        let dir = if store.images().exists() { store.images() } else { store.root.clone() };
        Self { times: 2, ..Self::new(dir, reserve) }
    }

    /// The free bytes beyond the reserve.
    pub(crate) fn spare(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.dir)?;
        let default = DEFAULT_RESERVE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        let lacks_inodes = disk.f_favail < disk.f_files / 100;
        let free = if lacks_inodes { 0 } else { disk.f_bavail.saturating_mul(disk.f_frsize) };
        Ok(free.saturating_sub(self.times * self.reserve.map_or(default, |it| it.0)))
    }

    /// Fails with `StorageFull` unless this much more may be written.
    pub(crate) fn take(&mut self, bytes: u64) -> io::Result<()> {
        let bytes = bytes.max(BLOCK);
        if bytes > self.allowance {
            self.allowance = self.spare()?.min(bytes.saturating_add(STRIDE));
        }
        self.allowance = self.allowance.checked_sub(bytes).ok_or_else(|| {
            let message =
                "the worker's disk is nearly full; free some, or lower its --min-free-disk";
            io::Error::new(io::ErrorKind::StorageFull, message)
        })?;
        Ok(())
    }
}
