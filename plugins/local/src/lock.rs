//! Locks on directories, which order what this worker and others do to them.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::if_present;

/// How long a change waits for another change to the same thing.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(1);

/// Held until it is dropped.
pub(crate) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // A process that is being spawned shares the file for a moment, so closing is not enough.
        _ = self.0.unlock();
    }
}

/// None if `path` does not exist, and `WouldBlock` after `timeout`.
pub(crate) fn exclusive(path: &Path, timeout: Duration) -> io::Result<Option<Lock>> {
    acquire(path, File::try_lock, timeout)
}

/// The same for a lock that blocks changes, but not other readers.
pub(crate) fn shared(path: &Path, timeout: Duration) -> io::Result<Option<Lock>> {
    acquire(path, File::try_lock_shared, timeout)
}

fn acquire(
    path: &Path,
    try_lock: fn(&File) -> Result<(), TryLockError>,
    timeout: Duration,
) -> io::Result<Option<Lock>> {
    let began = Instant::now();
    while let Some(file) = if_present(File::open(path))? {
        match try_lock(&file) {
            Ok(()) => {
                // Its last holder may have removed it.
                if if_present(fs::metadata(path))?.map(|it| it.ino())
                    == Some(file.metadata()?.ino())
                {
                    return Ok(Some(Lock(file)));
                }
            }
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if began.elapsed() >= timeout => {
                return Err(io::Error::new(ErrorKind::WouldBlock, "another call is using it"));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(RETRY),
        }
    }
    Ok(None)
}
