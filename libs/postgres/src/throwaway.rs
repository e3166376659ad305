//! Temporary clusters: skips initdb where it can, and removes what killed processes left behind.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::cluster::Cluster;
use crate::error::{Context, Result};
use crate::user::{User, chown_to};

const PREFIX: &str = "leasehold-postgres-";

/// A new directory. Those of processes that were killed are removed first.
pub(crate) fn directory() -> Result<TempDir> {
    let parent = std::env::temp_dir();
    for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && is_stale(&entry) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    tempfile::Builder::new().prefix(PREFIX).tempdir().context("create a directory in", &parent)
}

fn is_stale(entry: &fs::DirEntry) -> bool {
    let me = rustix::process::geteuid().as_raw();
    // The owner takes the lock before it makes `cluster`.
    entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == me)
        && entry.path().join("cluster").exists()
        && File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok())
}

/// As [`Cluster::initialize`]. A process that wants more than one cluster, as a test binary does,
/// keeps a fresh one in memory and copies that.
pub(crate) async fn initialize(cluster: &Cluster) -> Result<String> {
    static USED_BEFORE: AtomicBool = AtomicBool::new(false);
    static FRESH: OnceCell<Snapshot> = OnceCell::const_new();

    if !USED_BEFORE.swap(true, Ordering::Relaxed) {
        return cluster.initialize().await;
    }
    let data = cluster.data_dir();
    let capture = || async {
        let mut snapshot = Snapshot { password: cluster.initialize().await?, entries: Vec::new() };
        snapshot.read(&data, Path::new("")).context("read", &data)?;
        Result::Ok(snapshot)
    };
    let snapshot = FRESH.get_or_try_init(capture).await?;
    if !data.exists() {
        snapshot.write(&data, cluster.user).context("write", &data)?;
        cluster.write_private(&cluster.dir.join("password"), &snapshot.password)?;
    }
    Ok(snapshot.password.clone())
}

struct Snapshot {
    password: String,
    /// Parents come first. A directory has no content.
    entries: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl Snapshot {
    fn read(&mut self, root: &Path, path: &Path) -> io::Result<()> {
        let full = root.join(path);
        if !full.is_dir() {
            self.entries.push((path.to_owned(), Some(fs::read(full)?)));
            return Ok(());
        }
        self.entries.push((path.to_owned(), None));
        fs::read_dir(full)?.try_for_each(|entry| self.read(root, &path.join(entry?.file_name())))
    }

    fn write(&self, root: &Path, user: Option<User>) -> io::Result<()> {
        for (path, content) in &self.entries {
            let path = root.join(path);
            match content {
                Some(content) => fs::write(&path, content)?,
                None => fs::DirBuilder::new().mode(0o700).create(&path)?,
            }
            chown_to(&path, user)?;
        }
        Ok(())
    }
}
