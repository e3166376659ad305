//! A deployment to measure: a durable Postgres, and a core and workers as processes, all with their
//! default settings. Callers reach the core by TCP, with a key of the least role.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use leasehold_client::Client;
use leasehold_client::v1::*;
use leasehold_core::Database;
use leasehold_postgres::Postgres;
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::timing::until;

/// A child that is killed when this is dropped.
pub(crate) struct Process(Child);

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }

    /// A line of `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub(crate) fn memory(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let kib =
            status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1));
        Ok(kib.context("it has ended")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Runs a program to its end, and returns what it printed.
pub(crate) async fn output(command: &mut tokio::process::Command) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.output().await.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The binary, which sees none of the user's settings.
pub(crate) fn leasehold() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasehold"));
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.env("LEASEHOLD_LOG", "error");
    command
}

pub(crate) struct Rig {
    pub(crate) caller: Client,
    pub(crate) operator: Client,
    // Fields drop in this order: each part goes before what it needs.
    pub(crate) core: Process,
    pub(crate) postgres: Postgres,
    dir: TempDir,
    pub(crate) address: String,
    caller_key: String,
}

impl Rig {
    pub(crate) async fn start() -> Result<Self> {
        // Not `/tmp`, which may be in memory and so make commits free.
        let dir = tempfile::Builder::new().prefix("leasehold-bench-").tempdir_in("/var/tmp")?;
        let postgres = Postgres::start(dir.path().join("postgres")).await?;
        let address = format!("127.0.0.1:{}", free_port()?);
        let database = Database::from_url(postgres.url(), false)?;
        let key = async |role: Role| {
            let request = CreateKeyRequest { role: role.into(), ..Default::default() };
            let key = leasehold_core::create_key_in_database(&database, request).await;
            anyhow::Ok(key?.token)
        };
        let caller_key = key(Role::Caller).await?;
        let caller = Client::new(address.parse()?, &caller_key)?;
        let operator = Client::new(address.parse()?, &key(Role::Operator).await?)?;
        let core = Process::spawn(
            leasehold()
                .args(["serve", "--listen", &address, "--preview-url", "http://*.localhost"])
                .env("DATABASE_URL", postgres.url()),
        )?;
        let answers =
            async || Ok(operator.status().get_status(GetStatusRequest::default()).await.is_ok());
        until("the core answers", answers).await?;
        Ok(Self { caller, operator, core, postgres, dir, address, caller_key })
    }

    /// The binary, as the caller.
    pub(crate) fn cli(&self) -> Command {
        let mut command = leasehold();
        command.env("LEASEHOLD_ADDR", &self.address).env("LEASEHOLD_TOKEN", &self.caller_key);
        command
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) async fn database(&self) -> Result<PgConnection> {
        Ok(PgConnection::connect(self.postgres.url()).await?)
    }

    /// Registers the worker at `socket` as a provider, with an environment of the same name.
    pub(crate) async fn add_provider(&self, name: &str, socket: &Path) -> Result<()> {
        self.register_provider(name, socket).await?;
        self.add_environment(name, EnvironmentSpec { provider: name.into(), ..Default::default() })
            .await
    }

    pub(crate) async fn register_provider(&self, name: &str, socket: &Path) -> Result<()> {
        until("the worker listens", async || Ok(socket.exists())).await?;
        let endpoints = vec![format!("unix://{}", socket.display())];
        let request = CreateProviderRequest { name: name.into(), endpoints, ..Default::default() };
        self.operator.providers().create_provider(request).await?;
        Ok(())
    }

    pub(crate) async fn add_environment(&self, name: &str, spec: EnvironmentSpec) -> Result<()> {
        let request =
            CreateEnvironmentRequest { name: name.into(), spec: Some(spec), ..Default::default() };
        self.operator.environments().create_environment(request).await?;
        Ok(())
    }

    /// The real local worker, confined, as the provider and environment `local`.
    pub(crate) async fn local(&self) -> Result<Local> {
        self.local_with(&[]).await
    }

    pub(crate) async fn local_with(&self, flags: &[&str]) -> Result<Local> {
        let (socket, state) = (self.path("local.sock"), self.path("local"));
        let mut command = leasehold();
        command.args(["worker", "local", "--listen", &format!("unix://{}", socket.display())]);
        let worker = Process::spawn(command.args(flags).arg("--state-dir").arg(&state))?;
        self.add_provider("local", &socket).await?;
        Ok(Local { worker, state })
    }
}

/// Its sandboxes are destroyed when this is dropped.
pub(crate) struct Local {
    pub(crate) worker: Process,
    state: PathBuf,
}

impl Drop for Local {
    fn drop(&mut self) {
        self.worker.0.kill().ok();
        leasehold_local::destroy_all(&self.state).ok();
    }
}

pub(crate) fn free_port() -> Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

pub(crate) async fn until_listening(server: &str, port: u16) -> Result<()> {
    let listens = async || Ok(tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok());
    until(&format!("{server} listens"), listens).await
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// As a production caller would send it: with a request id and a holder.
pub(crate) fn acquire_request(environment: &str) -> AcquireLeaseRequest {
    AcquireLeaseRequest {
        environment: environment.into(),
        request_id: uuid::Uuid::new_v4().to_string(),
        holder: "bench".into(),
        ..Default::default()
    }
}

pub(crate) async fn acquire(client: &Client, environment: &str) -> Result<Lease> {
    Ok(client.acquire(acquire_request(environment)).await?.detach())
}

/// With `wait`, it returns once the cleanup is confirmed and committed.
pub(crate) async fn release(client: &Client, lease: Lease, wait: bool) -> Result<()> {
    let request = ReleaseLeaseRequest { lease_id: lease.id, wait, ..Default::default() };
    client.leases().release_lease(request).await?;
    Ok(())
}
