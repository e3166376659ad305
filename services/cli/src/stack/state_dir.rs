//! The directory in which a stack keeps everything, and how other commands find a running one.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use leasehold_transport::Address;

const LOCK: &str = "lock";
const ADDRESS: &str = "address";
pub(crate) const TOKEN: &str = "token";
/// A symlink in the default directory, to the state directory of a `dev` that runs elsewhere.
const RUNNING_LINK: &str = "running";

/// Locked for as long as this lives.
pub(crate) struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub(crate) fn default_path() -> Option<PathBuf> {
        let absolute =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let base = absolute("XDG_STATE_HOME")
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
        Some(base.join("leasehold"))
    }

    /// The address and key of the running `dev`, if there is one.
    pub(crate) fn running() -> Option<(Address, String)> {
        let candidates = match std::env::var_os("LEASEHOLD_STATE_DIR") {
            Some(named) => vec![named.into()],
            None => Self::default_path()
                .map_or_else(Vec::new, |it| vec![it.clone(), it.join(RUNNING_LINK)]),
        };
        candidates.iter().filter(|dir| is_locked(dir)).find_map(|dir| {
            let read = |name| fs::read_to_string(dir.join(name)).ok();
            Some((read(ADDRESS)?.trim().parse().ok()?, read(TOKEN)?))
        })
    }

    pub(crate) async fn open(path: &Path) -> Result<Self> {
        let open = || -> io::Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let path = path.canonicalize()?;
            Ok((File::create(path.join(LOCK))?, path))
        };
        let (lock, path) = open().with_context(|| {
            format!("cannot use {}; choose another directory with --state-dir", path.display())
        })?;
        // A command that looks for a running stack holds the lock for an instant.
        for _ in 0..20 {
            if lock.try_lock().is_ok() {
                fs::remove_file(path.join(ADDRESS)).ok();
                return Ok(Self { path, _lock: lock });
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!(
            "another `leasehold dev` uses {}; stop it, or choose another directory with --state-dir",
            path.display()
        )
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text
                .map(Some)
                .with_context(|| format!("cannot read {}", self.path.join(name).display())),
        }
    }

    /// Atomically replaces a file that only its owner can read.
    pub(crate) fn write(&self, name: &str, line: &str) -> Result<()> {
        let (path, draft) = (self.path.join(name), self.path.join(format!(".{name}.new")));
        let write = || {
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            writeln!(file, "{line}")?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Lets other commands find this stack. Of several, they find the one that came first.
    pub(crate) fn advertise(&self, address: &Address) -> Result<()> {
        self.write(ADDRESS, &address.to_string())?;
        if let Some(default) = Self::default_path()
            && !is_locked(&default)
            && !is_locked(&default.join(RUNNING_LINK))
        {
            // Only a convenience: LEASEHOLD_STATE_DIR does the same.
            DirBuilder::new().recursive(true).mode(0o700).create(&default).ok();
            fs::remove_file(default.join(RUNNING_LINK)).ok();
            symlink(&self.path, default.join(RUNNING_LINK)).ok();
        }
        Ok(())
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        fs::remove_file(self.path.join(ADDRESS)).ok();
        let link = Self::default_path().map(|default| default.join(RUNNING_LINK));
        if let Some(link) =
            link.filter(|link| link.read_link().is_ok_and(|target| target == self.path))
        {
            fs::remove_file(link).ok();
        }
    }
}

fn is_locked(dir: &Path) -> bool {
    File::open(dir.join(LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Whether a stack once used this directory, and none does now.
pub(super) fn is_stale(dir: &Path) -> bool {
    dir.join(TOKEN).exists() && !is_locked(dir)
}
