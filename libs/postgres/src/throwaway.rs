//! Temporary clusters: skips initdb where it can, and removes what killed processes left behind.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};

use crate::cluster::{Cluster, DATA, PASSWORD};
use crate::download::cache_dir;
use crate::error::{Context, Result};
use crate::user::chown_to;

const PREFIX: &str = "leasehold-postgres-";
const CACHED: &str = "cluster-";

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

/// As [`Cluster::initialize`]. It keeps a fresh cluster in the cache, since a copy is several times
/// quicker than initdb. A cache that cannot be used costs only time.
pub(crate) async fn initialize(cluster: &Cluster) -> Result<String> {
    match cached_cluster(cluster) {
        Some(cached) => initialize_by(cluster, &cached).await,
        None => cluster.initialize().await,
    }
}

async fn initialize_by(cluster: &Cluster, cached: &Path) -> Result<String> {
    if let Err(error) = unpack(cached, cluster) {
        tracing::debug!(%error, "no cluster is cached");
        let _ = fs::remove_dir_all(cluster.data_dir());
        cluster.initialize().await?;
        if let Err(error) = pack(cluster, cached) {
            tracing::debug!(%error, "cannot cache the cluster");
        }
    }
    cluster.initialize().await
}

/// Its name changes with the build of Postgres, and with its user, since it holds the password.
fn cached_cluster(cluster: &Cluster) -> Option<PathBuf> {
    let program = fs::metadata(cluster.bin_dir.join("postgres")).ok()?;
    let (version, me) = (env!("CARGO_PKG_VERSION"), rustix::process::geteuid().as_raw());
    let key = format!("{version} {me} {:?} {} {}", cluster.bin_dir, program.len(), program.mtime());
    Some(cache_dir()?.join(format!("{CACHED}{}.tar", hex::encode(&Sha256::digest(key)[..8]))))
}

/// The password goes last, so an archive that was cut short lacks it.
fn pack(cluster: &Cluster, to: &Path) -> io::Result<()> {
    let cache = to.parent().unwrap_or(to);
    fs::DirBuilder::new().recursive(true).mode(0o755).create(cache)?;
    // They are for other versions.
    for old in fs::read_dir(cache)?
        .flatten()
        .filter(|it| it.file_name().to_string_lossy().starts_with(CACHED))
    {
        let _ = fs::remove_file(old.path());
    }
    let mut archive = tar::Builder::new(BufWriter::new(NamedTempFile::new_in(cache)?));
    archive.append_dir_all(DATA, cluster.data_dir())?;
    archive.append_path_with_name(cluster.dir.join(PASSWORD), PASSWORD)?;
    let file = archive.into_inner()?.into_inner()?;
    file.as_file().sync_all()?;
    file.persist(to)?;
    Ok(())
}

fn unpack(from: &Path, cluster: &Cluster) -> io::Result<()> {
    let file = File::open(from)?;
    // The cache may be shared, and Postgres runs what its settings name.
    if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it is another user's"));
    }
    let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 20, file));
    archive.set_preserve_mtime(false);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = cluster.dir.join(entry.path()?);
        entry.unpack(&path)?;
        if path.ends_with(PASSWORD) {
            return Ok(());
        }
        chown_to(&path, cluster.user)?;
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binaries::Sources;
    use crate::cluster::Durability;

    #[tokio::test]
    async fn a_cached_cluster_is_used_unless_it_is_cut_short_or_cannot_be_kept() {
        let cache = tempfile::tempdir().unwrap();
        let cached = cache.path().join("cluster.tar");
        let password = async |cached: &Path| {
            let dir = directory().unwrap();
            let cluster = Cluster::open(&Sources::from_env(), dir.path(), Durability::Throwaway)
                .await
                .unwrap();
            let password = initialize_by(&cluster, cached).await.unwrap();
            drop(cluster.serve(&[]).await.unwrap());
            password
        };
        let first = password(&cached).await;
        assert_eq!(password(&cached).await, first);

        let file = File::options().write(true).open(&cached).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
        let second = password(&cached).await;
        assert_ne!(second, first);
        assert_eq!(password(&cached).await, second);
        assert_ne!(password(Path::new("/dev/null/cluster.tar")).await, second);
    }
}
