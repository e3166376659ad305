//! Runs the local worker as a child process, and starts it again when it dies.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use leasehold_local::SandboxFlags;
use rustix::process::{Pid, Signal};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const RESTART_WAIT: Duration = Duration::from_secs(1);

pub(super) struct LocalWorker {
    program: PathBuf,
    arguments: Vec<OsString>,
    flags: SandboxFlags,
    is_quiet: bool,
    child: Child,
}

impl LocalWorker {
    /// Returns once it listens.
    pub(super) async fn start(
        socket: &Path,
        state_dir: &Path,
        hidden: &[PathBuf],
        flags: &SandboxFlags,
        is_quiet: bool,
    ) -> Result<Self> {
        let listen = format!("unix://{}", socket.display());
        let mut arguments = ["worker", "local", "--listen", &listen].map(OsString::from).to_vec();
        let mut add = |flag: &str, path: &Path| arguments.extend([flag.into(), path.into()]);
        add("--state-dir", state_dir);
        hidden.iter().for_each(|path| add("--hide", path));
        // This machine's user is the operator, so images are pulled with their logins.
        let mut flags = flags.clone();
        if let (None, Some(file)) = (&flags.registry_auth_file, docker_config()) {
            file.parent().into_iter().for_each(|dir| add("--hide", dir));
            flags.registry_auth_file = Some(file);
        }

        // The worker of a stack that was killed may still be draining on this socket.
        std::fs::remove_file(socket).ok();
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let mut child = spawn(&program, &arguments, &flags, is_quiet)?;
        let listening = async {
            while UnixStream::connect(socket).await.is_err() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            listening = tokio::time::timeout(START_TIMEOUT, listening) => listening.context("the local worker does not start")?,
            _ = child.wait() => bail!("the local worker could not start, for the reason above"),
        }
        Ok(Self { program, arguments, flags, is_quiet, child })
    }

    pub(super) async fn supervise(mut self, stop: CancellationToken) {
        while let Some(Ok(status)) = stop.run_until_cancelled(self.child.wait()).await {
            tracing::warn!("the local worker ended ({status}), and is started again");
            if stop.run_until_cancelled(tokio::time::sleep(RESTART_WAIT)).await.is_some() {
                match spawn(&self.program, &self.arguments, &self.flags, self.is_quiet) {
                    Ok(child) => self.child = child,
                    Err(error) => tracing::error!("{error:#}"),
                }
            }
        }
        if let Some(pid) = self.child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            rustix::process::kill_process(pid, Signal::TERM).ok();
        }
        if tokio::time::timeout(STOP_TIMEOUT, self.child.wait()).await.is_err() {
            self.child.kill().await.ok();
        }
    }
}

fn docker_config() -> Option<PathBuf> {
    let dir = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let file = dir.or_else(|| Some(std::env::home_dir()?.join(".docker")))?.join("config.json");
    // One that is empty or closed to us must not keep sandboxes without an image from running.
    serde_json::from_slice::<serde_json::Map<_, _>>(&std::fs::read(&file).ok()?).ok().map(|_| file)
}

fn spawn(
    program: &Path,
    arguments: &[OsString],
    flags: &SandboxFlags,
    is_quiet: bool,
) -> Result<Child> {
    let mut command = Command::new(program);
    // Its own process group keeps Ctrl-C from reaching it, so that we can stop things in order.
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .process_group(0)
        .kill_on_drop(true);
    // The worker gets its settings as arguments, and inherits only our log settings.
    for (variable, _) in std::env::vars_os() {
        let name = variable.to_string_lossy();
        let setting = name.strip_prefix(crate::variables::PREFIX);
        if name == "DATABASE_URL" || setting.is_some_and(|it| !matches!(it, "LOG" | "LOG_FORMAT")) {
            command.env_remove(variable);
        }
    }
    flags.pass_to(command.as_std_mut());
    if is_quiet && std::env::var_os("LEASEHOLD_LOG").is_none() {
        command.env("LEASEHOLD_LOG", "error");
    }
    #[cfg(target_os = "linux")]
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        // The signal fires when the spawning thread ends. That is a runtime thread, which lives as
        // long as we do.
        command
            .pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?));
    }
    command.spawn().context("cannot start the local worker")
}
