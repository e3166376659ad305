//! A directory of layers: trees that never change, and that sandboxes mount beneath their own.
//!
//! A layer is written as a draft, and gets its name once it is whole. It stays as long as a record
//! names it. Whoever is about to write such a record holds the layer until then.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::error::if_present;
use crate::lock::{self, Lock};
use crate::store::make_private_dir;
use crate::tree;

const DRAFT: &str = "draft-";
/// Each one that is collected needs a descriptor.
const MAX_COLLECTED: usize = 256;

#[derive(Clone)]
pub(crate) struct Layers(pub(crate) PathBuf);

/// A layer that is being written. Dropping it removes that.
pub(crate) struct Draft {
    pub(crate) path: PathBuf,
    _lock: Lock,
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = tree::remove(&self.path);
    }
}

impl Layers {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Keeps a layer from being collected. `None` if there is no such layer.
    pub(crate) fn hold(&self, name: &str) -> io::Result<Option<Lock>> {
        let held = lock::shared(&self.path(name), lock::TIMEOUT)?;
        held.iter().try_for_each(|_| touch(&self.path(name)))?;
        Ok(held)
    }

    pub(crate) fn draft(&self) -> io::Result<Draft> {
        loop {
            let path = self.path(&format!("{DRAFT}{}", Uuid::new_v4()));
            make_private_dir(&path)?;
            if let Some(lock) = lock::shared(&path, lock::TIMEOUT)? {
                return Ok(Draft { path, _lock: lock });
            }
        }
    }

    /// Names a draft, and holds it. If another has got that name first, that one stays.
    pub(crate) fn commit(&self, draft: Draft, name: &str) -> io::Result<Lock> {
        loop {
            if let Some(held) = self.hold(name)? {
                return Ok(held);
            }
            match fs::rename(&draft.path, self.path(name)) {
                Err(error) if error.kind() != ErrorKind::DirectoryNotEmpty => return Err(error),
                _ => {}
            }
        }
    }

    /// Removes the drafts of processes that were killed, and the layers that have been out of use for
    /// `ttl`. `in_use` reads the names from all records.
    pub(crate) fn collect(
        &self,
        ttl: Duration,
        in_use: impl Fn() -> io::Result<HashSet<String>>,
    ) -> io::Result<()> {
        let is_old = |name: &str| {
            let used = fs::metadata(self.path(name)).and_then(|it| it.modified());
            name.starts_with(DRAFT) || used.is_ok_and(|it| it.elapsed().unwrap_or_default() >= ttl)
        };
        let names = if_present(fs::read_dir(&self.0))?.into_iter().flatten().flatten();
        let names = Vec::from_iter(names.filter_map(|it| it.file_name().into_string().ok()));
        let used = if names.is_empty() { return Ok(()) } else { in_use()? };
        let mut locked = Vec::new();
        for name in names {
            if used.contains(&name) {
                if_present(touch(&self.path(&name)))?;
            } else if locked.len() < MAX_COLLECTED
                && is_old(&name)
                && let Ok(Some(lock)) = lock::exclusive(&self.path(&name), Duration::ZERO)
            {
                locked.push((name, lock));
            }
        }
        // Read again: from now on no record can come to name one of these.
        let used = if locked.is_empty() { return Ok(()) } else { in_use()? };
        let mut doomed = Vec::new();
        for (name, lock) in locked.into_iter().filter(|(name, _)| !used.contains(name)) {
            let path = self.path(&format!("{DRAFT}{}", Uuid::new_v4()));
            fs::rename(self.path(&name), &path)?;
            doomed.push((path, lock));
        }
        doomed.iter().try_for_each(|(path, _)| tree::remove(path))
    }
}

fn touch(layer: &Path) -> io::Result<()> {
    File::open(layer)?.set_modified(SystemTime::now())
}

/// Writes out the file system that has `path`, so that a power cut leaves no layer half made.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(File::open(path)?)?;
    Ok(())
}
