//! A private Postgres that lives and dies with this process, for `leasehold dev`, the throwaway
//! stack of `leasehold run`, and tests. It is not for production, which brings its own database.

mod binaries;
mod cluster;
mod download;
mod error;
mod process;
mod throwaway;
mod user;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::binaries::Sources;
use crate::cluster::{Cluster, Durability, TIMEOUT};
use crate::error::Context;
pub use crate::error::Error;
use crate::process::Process;

/// A running Postgres. Dropping it stops the server at once, as [`crash`](Self::crash) does.
pub struct Postgres {
    // Fields drop in this order: the server stops before its files go.
    server: Mutex<Option<Process>>,
    cluster: Cluster,
    url: String,
    _temporary: Option<TempDir>,
}

impl Postgres {
    /// Starts the cluster in `dir`, with Postgres's default durability. The directory is created if
    /// need be, is made private, and should hold nothing else.
    pub async fn start(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::start_from(&Sources::from_env(), dir.as_ref()).await
    }

    async fn start_from(sources: &Sources, dir: &Path) -> Result<Self, Error> {
        let cluster = Cluster::open(sources, dir, Durability::Default).await?;
        let url = cluster.url(&cluster.initialize().await?);
        let server = Mutex::new(Some(cluster.serve(&[]).await?));
        Ok(Self { server, cluster, url, _temporary: None })
    }

    /// Starts an empty cluster that is removed on drop. Its commits survive
    /// [`crash`](Self::crash), but not a crash of the machine.
    pub async fn throwaway() -> Result<Self, Error> {
        let dir = throwaway::directory()?;
        let cluster =
            Cluster::open(&Sources::from_env(), dir.path(), Durability::Throwaway).await?;
        let url = cluster.url(&throwaway::initialize(&cluster).await?);
        let server = Mutex::new(Some(cluster.serve(&[]).await?));
        Ok(Self { server, cluster, url, _temporary: Some(dir) })
    }

    /// The URL of a database, for sqlx and psql. It holds a superuser's password.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The directories that hold the data, the password and the socket: hide them from sandboxes.
    pub fn private_dirs(&self) -> Vec<PathBuf> {
        let mut dirs = vec![self.cluster.dir.clone()];
        dirs.extend(self.cluster.short_socket_dir.clone());
        dirs
    }

    /// The directory of the server's programs, such as `pg_dump`.
    pub fn bin_dir(&self) -> &Path {
        &self.cluster.bin_dir
    }

    /// Ends all sessions and shuts down cleanly. A stopped server stays so.
    pub async fn stop(&self) -> Result<(), Error> {
        self.end(Signal::INT).await
    }

    /// Stops a throwaway cluster and moves it to `dir`, on the same file system, where
    /// [`start`](Self::start) can take it up.
    pub async fn persist(self, dir: &Path) -> Result<(), Error> {
        self.stop().await?;
        Ok(std::fs::rename(&self.cluster.dir, dir).context("move the database to", dir)?)
    }

    /// Stops at once, so that the next start has to recover.
    pub async fn crash(&self) -> Result<(), Error> {
        self.end(Signal::QUIT).await
    }

    /// Starts the server again on the same URL, after stopping it if it runs.
    pub async fn restart(&self) -> Result<(), Error> {
        self.restart_with(&[]).await
    }

    /// As [`restart`](Self::restart), with settings like `ssl=on` that win over the usual ones.
    pub async fn restart_with(&self, settings: &[&str]) -> Result<(), Error> {
        self.stop().await?;
        let server = self.cluster.serve(settings).await?;
        *self.server() = Some(server);
        Ok(())
    }

    /// Waits until the server exits without having been asked to. It is safe to cancel.
    pub async fn exited(&self) -> Error {
        loop {
            if let Some(status) = self.server().as_mut().and_then(Process::exit_status) {
                return self
                    .cluster
                    .failure("Postgres", format!("ended unexpectedly ({status})"))
                    .into();
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    async fn end(&self, signal: Signal) -> Result<(), Error> {
        let Some(mut server) = self.server().take() else { return Ok(()) };
        server.signal(signal);
        match server.wait(TIMEOUT).await {
            Some(_) => Ok(()),
            None => Err(self.cluster.failure("Postgres", "did not stop in time".into()).into()),
        }
    }

    fn server(&self) -> MutexGuard<'_, Option<Process>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Postgres {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Postgres").field("dir", &self.cluster.dir).finish_non_exhaustive()
    }
}
