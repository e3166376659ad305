//! A real local worker in a directory of its own, and short ways to call it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::*;
use leasehold_transport::Address;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tonic::Status;
use tonic::transport::Channel;
use tonic_types::StatusExt;
use uuid::Uuid;

use crate::harness::plugin::Exec;
pub(super) use crate::harness::plugin::{by_id, exited, new_id};
use crate::harness::{Process, dial};
pub(super) use crate::harness::{scratch, until};

/// In the worker's environment, where no sandbox should find it.
pub(super) const CANARY: &str = "canary-in-the-workers-environment";

pub(super) struct Worker {
    // Its log is in `dir`, so it drops first.
    pub(super) process: Process,
    pub(super) dir: TempDir,
    pub(super) scope: Option<Scope>,
    pub(super) channel: Channel,
}

pub(super) fn worker_command(dir: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasehold"));
    command.args(["worker", "local", "--state-dir"]).arg(dir.path().join("state"));
    command.env_clear().env("CANARY", CANARY).stdin(Stdio::null());
    command
}

/// A worker with the default flags, and the id of a new sandbox.
pub(super) async fn sandbox() -> (Worker, String) {
    let worker = Worker::start(&[]).await;
    let id = worker.create().await;
    (worker, id)
}

impl Worker {
    pub(super) async fn start(flags: &[&str]) -> Self {
        let dir = scratch();
        let address = Address::Unix(dir.path().join("socket"));
        let mut command = worker_command(&dir);
        command.args(["--listen", &address.to_string()]).args(flags);
        command.env("LEASEHOLD_LOG", "debug,h2=info");
        let process = Process::spawn(command, dir.path().join("log"));
        let scope = Some(Scope { deployment_id: new_id(), ..Scope::default() });
        let mut worker = Self { process, dir, scope, channel: dial(&address) };
        worker.launch().await;
        worker
    }

    /// Starts it unless it runs, and waits until it answers.
    pub(super) async fn launch(&mut self) {
        self.process.start();
        until("the worker answers", async || {
            assert!(self.process.is_running(), "{}", self.process.log());
            self.channel = dial(&Address::Unix(self.dir.path().join("socket")));
            let answer = self.client().describe(DescribeRequest {}).await;
            !answer.is_err_and(|status| status.get_details_error_info().is_none())
        })
        .await;
    }

    /// Signals the worker's whole process group, as a terminal does, and waits for its exit.
    pub(super) async fn end(&mut self, signal: Signal) -> std::process::ExitStatus {
        kill_process_group(self.process.pid(), signal).unwrap();
        self.process.exit().await
    }

    pub(super) fn client(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.channel.clone())
    }

    /// Where a sandbox's files are on the host.
    pub(super) fn dir_of(&self, id: &str) -> PathBuf {
        let deployment = &self.scope.as_ref().unwrap().deployment_id;
        self.dir.path().join("state/sandboxes").join(deployment).join(id)
    }

    pub(super) fn create_request(&self) -> CreateRequest {
        CreateRequest { scope: self.scope.clone(), sandbox_id: new_id(), ..Default::default() }
    }

    pub(super) async fn create_with(&self, request: CreateRequest) -> Result<Sandbox, Status> {
        Ok(self.client().create(request).await?.into_inner().sandbox.unwrap())
    }

    pub(super) async fn create(&self) -> String {
        self.create_with(self.create_request()).await.unwrap().id
    }

    pub(super) async fn state(&self, id: &str) -> Result<SandboxState, Status> {
        let request =
            GetRequest { scope: self.scope.clone(), sandbox: by_id(id), with_stats: false };
        Ok(self.client().get(request).await?.into_inner().sandbox.unwrap().state())
    }

    pub(super) async fn destroy(&self, id: &str) {
        let request = DestroyRequest { scope: self.scope.clone(), sandbox: by_id(id) };
        until("the sandbox is gone", async || {
            let answer = self.client().destroy(request.clone()).await.unwrap();
            answer.get_ref().outcome() == DestroyOutcome::Gone
        })
        .await;
    }

    pub(super) fn shell(&self, id: &str, script: &str) -> ExecStart {
        let argv = vec!["sh".into(), "-c".into(), script.into()];
        ExecStart { scope: self.scope.clone(), sandbox: by_id(id), argv, ..Default::default() }
    }

    pub(super) async fn exec(&self, start: ExecStart) -> Result<Exec, Status> {
        Exec::interactive(self.client(), start).await
    }

    pub(super) async fn spawn(&self, id: &str, script: &str) -> Exec {
        self.exec(self.shell(id, script)).await.unwrap()
    }

    /// Runs a script that must succeed, and returns its output.
    pub(super) async fn sh(&self, id: &str, script: &str) -> String {
        self.spawn(id, script).await.ok(script).await
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.process.kill();
        let cleared = leasehold_local::destroy_all(&self.dir.path().join("state"));
        assert!(cleared.is_ok() || std::thread::panicking(), "{cleared:?}");
    }
}

/// A long `sleep` that the host can tell from every other process.
pub(crate) struct Sleeper(String);

impl Sleeper {
    pub(crate) fn new() -> Self {
        Self(format!("300.{}", Uuid::new_v4().as_u64_pair().1))
    }

    pub(super) fn count(&self) -> usize {
        self.ids().len()
    }

    pub(crate) fn ids(&self) -> Vec<Pid> {
        processes_with_argv(&["sleep", &self.0])
    }

    pub(super) async fn reaches(&self, count: usize) {
        until(&format!("{count} of `{self}` run"), async || self.count() == count).await;
    }
}

impl std::fmt::Display for Sleeper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sleep {}", self.0)
    }
}

/// The argument list of every process on the host.
pub(super) fn command_lines() -> impl Iterator<Item = (Pid, String)> {
    fs::read_dir("/proc").unwrap().flatten().filter_map(|process| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        Some((pid, fs::read_to_string(process.path().join("cmdline")).ok()?))
    })
}

pub(super) fn processes_with_argv(argv: &[&str]) -> Vec<Pid> {
    let wanted = argv.join("\0") + "\0";
    command_lines().filter(|(_, line)| *line == wanted).map(|(pid, _)| pid).collect()
}

/// The typed reason of a call that must have failed.
#[track_caller]
pub(super) fn reason<T: std::fmt::Debug>(outcome: Result<T, Status>) -> ErrorReason {
    let status = outcome.unwrap_err();
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("untyped: {status}"));
    ErrorReason::from_short_name(&info.reason).unwrap()
}
