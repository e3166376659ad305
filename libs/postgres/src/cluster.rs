//! A cluster's directory, and the running of `initdb` and `postgres` on it.
//!
//! ```text
//! DIR/            private, and locked by the process that manages the cluster
//!   password  postgres.log  server.pid
//!   cluster/      belongs to Postgres's user, and is locked while any of its processes lives
//!     data/       exists only once initdb has finished
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use crate::binaries::Sources;
use crate::error::{Context, ErrorKind, Result};
use crate::process::{INHERITED_DIR, POLL_INTERVAL, Process};
use crate::user::{User, chown_to};

pub(crate) const DATA: &str = "cluster/data";
pub(crate) const PASSWORD: &str = "password";
const SOCKET: &str = ".s.PGSQL.5432";
/// The limit on macOS. Linux allows 107.
const MAX_SOCKET_PATH: usize = 103;
/// How long initdb, recovery or a shutdown may take.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    Default,
    /// Commits survive a crash of Postgres, but not one of the machine.
    Throwaway,
}

pub(crate) struct Cluster {
    pub(crate) dir: PathBuf,
    pub(crate) bin_dir: PathBuf,
    pub(crate) user: Option<User>,
    /// Where the socket is, if the cluster's own path cannot serve.
    pub(crate) short_socket_dir: Option<PathBuf>,
    durability: Durability,
    _lock: File,
}

impl Cluster {
    pub(crate) async fn open(
        sources: &Sources,
        dir: &Path,
        durability: Durability,
    ) -> Result<Self> {
        fs::create_dir_all(dir).context("create", dir)?;
        let dir = dir.canonicalize().context("resolve", dir)?;
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)).context("protect", &dir)?;
        // A child between fork and exec can hold a released lock for a moment longer.
        let lock = lock(&dir, Duration::from_secs(2)).await?;

        let home = dir.join("cluster");
        let user = User::for_cluster(&home)?;
        private_dir(&home, user).context("create", &home)?;
        let version = fs::read_to_string(home.join("data/PG_VERSION")).unwrap_or_default();
        let bin_dir = sources.find(version.trim().parse().ok()).await?;
        let short_socket_dir = short_socket_dir(&home);
        let _ = fs::rename(dir.join("postgres.log"), dir.join("postgres.log.old"));
        Ok(Self { dir, bin_dir, user, short_socket_dir, durability, _lock: lock })
    }

    fn home(&self) -> PathBuf {
        self.dir.join("cluster")
    }

    pub(crate) fn data_dir(&self) -> PathBuf {
        self.dir.join(DATA)
    }

    /// The path by which Postgres's programs reach [`home`](Self::home).
    fn home_inside(&self) -> String {
        match self.user {
            Some(_) => INHERITED_DIR.to_owned(),
            None => self.home().display().to_string(),
        }
    }

    pub(crate) fn url(&self, password: &str) -> String {
        let host = self.short_socket_dir.clone().unwrap_or_else(|| self.home());
        format!("postgres://leasehold:{password}@localhost:5432/postgres?host={}", host.display())
    }

    /// Runs initdb unless that has been done, and returns the password.
    pub(crate) async fn initialize(&self) -> Result<String> {
        let password_file = self.dir.join(PASSWORD);
        if self.data_dir().exists() {
            return fs::read_to_string(&password_file).context("read", &password_file);
        }
        let locked = lock(&self.home(), TIMEOUT).await?;
        let (staging, pwfile) = (self.home().join("data.new"), self.home().join("password"));
        if staging.exists() {
            fs::remove_dir_all(&staging).context("remove", &staging)?;
        }
        let password = hex::encode(rand::random::<[u8; 16]>());
        self.write_private(&password_file, &password)?;
        self.write_private(&pwfile, &password)?;
        chown_to(&pwfile, self.user).context("hand over", &pwfile)?;

        let home = self.home_inside();
        let mut args =
            vec![format!("--pgdata={home}/data.new"), format!("--pwfile={home}/password")];
        // The socket is private, so SCRAM's handshake would only slow each connection down.
        let fixed = ["--username=leasehold", "--auth=password", "--encoding=UTF8", "--locale=C"];
        args.extend(fixed.map(String::from));
        if self.durability == Durability::Throwaway {
            args.extend(["--no-sync", "--wal-segsize=1"].map(String::from));
        }
        match self.spawn("initdb", &args, locked)?.wait(TIMEOUT).await {
            Some(status) if status.success() => {}
            Some(status) => return Err(self.failure("initdb", format!("failed ({status})"))),
            None => return Err(self.failure("initdb", "did not finish in time".into())),
        }
        fs::remove_file(&pwfile).context("remove", &pwfile)?;
        fs::rename(&staging, self.data_dir()).context("rename", &staging)?;
        if self.durability == Durability::Default {
            for dir in [&self.dir, &self.home()] {
                File::open(dir).and_then(|dir| dir.sync_all()).context("sync", dir)?;
            }
        }
        Ok(password)
    }

    /// Starts the server, and returns once it takes connections.
    pub(crate) async fn serve(&self, overrides: &[&str]) -> Result<Process> {
        let locked = lock(&self.home(), TIMEOUT).await?;
        let socket_dir = match &self.short_socket_dir {
            Some(dir) => {
                private_dir(dir, self.user).context("create", dir)?;
                dir.display().to_string()
            }
            None => self.home_inside(),
        };
        self.remove_stale_lock_files();

        let mut args = vec!["-D".into(), format!("{}/data", self.home_inside())];
        args.extend(["-k".into(), socket_dir]);
        let mut settings = vec!["listen_addresses=", "port=5432", "max_connections=200"];
        // A failed statement's parameters may be secrets.
        settings.push("log_error_verbosity=terse");
        if self.durability == Durability::Throwaway {
            settings.extend(["fsync=off", "full_page_writes=off", "shared_buffers=32MB"]);
        }
        args.extend(settings.iter().chain(overrides).map(|setting| format!("--{setting}")));
        let mut server = self.spawn("postgres", &args, locked)?;
        let pid = server.id().to_string();
        let pid_file = self.dir.join("server.pid");
        fs::write(&pid_file, &pid).context("write", &pid_file)?;

        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            let lines = self.postmaster_lines();
            if lines.first() == Some(&pid) && lines.get(7).is_some_and(|state| state == "ready") {
                return Ok(server);
            }
            if let Some(status) = server.wait(POLL_INTERVAL).await {
                return Err(self.failure("Postgres", format!("did not start ({status})")));
            }
        }
        Err(self.failure("Postgres", "did not become ready in time".into()))
    }

    /// Postgres refuses to start if any process has the pid in its lock file. Our lock proves that
    /// the server which we started is gone, so remove its files. Leave those of any other server.
    fn remove_stale_lock_files(&self) {
        let ours = fs::read_to_string(self.dir.join("server.pid")).ok();
        if ours.is_some() && self.postmaster_lines().first() == ours.as_ref() {
            let socket_dir = self.short_socket_dir.clone().unwrap_or_else(|| self.home());
            let _ = fs::remove_file(socket_dir.join(format!("{SOCKET}.lock")));
            let _ = fs::remove_file(self.data_dir().join("postmaster.pid"));
        }
    }

    fn postmaster_lines(&self) -> Vec<String> {
        let text = fs::read_to_string(self.data_dir().join("postmaster.pid")).unwrap_or_default();
        text.lines().map(|line| line.trim().to_owned()).collect()
    }

    fn spawn(&self, program: &str, args: &[String], locked: File) -> Result<Process> {
        let (program, log) = (self.bin_dir.join(program), self.dir.join("postgres.log"));
        let log = File::options().create(true).append(true).open(&log).context("open", &log)?;
        Process::spawn(&program, args, self.user, locked, log).context("run", &program)
    }

    fn write_private(&self, path: &Path, text: &str) -> Result<()> {
        let _ = fs::remove_file(path);
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let mut file = file.context("create", path)?;
        file.write_all(text.as_bytes()).context("write", path)?;
        match self.durability {
            Durability::Default => file.sync_all().context("sync", path),
            Durability::Throwaway => Ok(()),
        }
    }

    pub(crate) fn failure(&self, program: &'static str, outcome: String) -> ErrorKind {
        let log = fs::read(self.dir.join("postgres.log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let mut log = lines[lines.len().saturating_sub(10)..].join("\n");
        if let Some(user) = self.user.filter(|_| log.contains("Permission denied")) {
            log += &format!(
                "\nPostgres runs as user {}, who must be able to reach {:?}. Install it \
                 system-wide, or run as an ordinary user.",
                user.uid, self.bin_dir
            );
        }
        ErrorKind::Failed { program, outcome, log }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(dir) = &self.short_socket_dir {
            let _ = fs::remove_dir_all(dir);
        }
    }
}

async fn lock(dir: &Path, timeout: Duration) -> Result<File> {
    let file = File::open(dir).context("open", dir)?;
    let deadline = Instant::now() + timeout;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(fs::TryLockError::Error(cause)) => return Err(cause).context("lock", dir),
            Err(_) if Instant::now() > deadline => return Err(ErrorKind::InUse(dir.to_owned())),
            Err(_) => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

/// Makes a directory that only Postgres's user can enter, or checks that one is so.
fn private_dir(dir: &Path, user: Option<User>) -> io::Result<()> {
    let created = fs::DirBuilder::new().mode(0o700).create(dir);
    let found = fs::symlink_metadata(dir).map_err(|error| created.err().unwrap_or(error))?;
    let ours = found.uid() == rustix::process::geteuid().as_raw()
        || user.is_some_and(|user| user.uid == found.uid());
    if !(found.is_dir() && ours) {
        return Err(io::Error::other("it belongs to another user; run as that user, or remove it"));
    }
    chown_to(dir, user)
}

/// A short socket directory, if `home` is too long for a socket, or would need quoting in a
/// URL or a list of hosts. It is the same on every start, and so is the URL.
fn short_socket_dir(home: &Path) -> Option<PathBuf> {
    let bytes = home.as_os_str().as_encoded_bytes();
    let plain = bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte));
    let fits = bytes.len() + 1 + SOCKET.len() <= MAX_SOCKET_PATH;
    let name = hex::encode(&Sha256::digest(bytes)[..8]);
    (!(plain && fits)).then(|| format!("/tmp/leasehold-socket-{name}").into())
}
