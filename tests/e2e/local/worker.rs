//! A real local worker in a directory of its own, and short ways to call it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::harness::dial;
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::*;
use leasehold_transport::Address;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};
use tonic_types::StatusExt;
use uuid::Uuid;

const PATIENCE: Duration = Duration::from_secs(60);
/// In the worker's environment, where no sandbox should find it.
pub(super) const CANARY: &str = "canary-in-the-workers-environment";

pub(super) struct Worker {
    pub(super) dir: TempDir,
    pub(super) scope: Option<Scope>,
    pub(super) flags: Vec<String>,
    process: Option<Child>,
    channel: Channel,
}

/// A directory outside `/tmp`, which a sandbox's own would cover in any case.
pub(super) fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("leasehold-test-").tempdir_in("/var/tmp").unwrap()
}

pub(super) fn worker_command(dir: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasehold"));
    command.args(["worker", "local", "--state-dir"]).arg(dir.path().join("state"));
    command.env_clear().env("CANARY", CANARY).stdin(Stdio::null());
    command
}

impl Worker {
    pub(super) async fn start(flags: &[&str]) -> Self {
        let dir = scratch();
        let channel = dial(&Address::Unix(dir.path().join("socket")));
        let scope = Some(Scope { deployment_id: new_id(), ..Scope::default() });
        let flags = flags.iter().map(ToString::to_string).collect();
        let mut worker = Self { dir, scope, flags, process: None, channel };
        worker.launch().await;
        worker
    }

    pub(super) async fn launch(&mut self) {
        let address = Address::Unix(self.dir.path().join("socket"));
        let log = fs::File::options().create(true).append(true).open(self.dir.path().join("log"));
        let mut command = worker_command(&self.dir);
        command.args(["--listen", &address.to_string()]).args(&self.flags);
        command.env("LEASEHOLD_LOG", "debug,h2=info").stderr(log.unwrap()).process_group(0);
        self.process = Some(command.spawn().unwrap());
        until("the worker answers", async || {
            let exit = self.process.as_mut().unwrap().try_wait().unwrap();
            assert!(exit.is_none(), "{}", self.log());
            self.channel = dial(&address);
            let answer = self.client().describe(DescribeRequest {}).await;
            !answer.is_err_and(|status| status.get_details_error_info().is_none())
        })
        .await;
    }

    /// Signals the worker's whole process group, as a terminal does, and waits for its exit.
    pub(super) async fn end(&mut self, signal: Signal) -> std::process::ExitStatus {
        let mut process = self.process.take().unwrap();
        kill_process_group(Pid::from_child(&process), signal).unwrap();
        tokio::task::spawn_blocking(move || process.wait().unwrap()).await.unwrap()
    }

    pub(super) fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    pub(super) fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub(super) fn client(&self) -> WorkerServiceClient<Channel> {
        WorkerServiceClient::new(self.channel())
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
        let request = GetRequest { scope: self.scope.clone(), sandbox: by_id(id) };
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
        let (input, requests) = mpsc::unbounded_channel();
        input.send(ExecRequest { input: Some(Input::Start(start)) }).unwrap();
        let mut output =
            self.client().exec(UnboundedReceiverStream::new(requests)).await?.into_inner();
        let first = output.message().await?.unwrap().output;
        assert!(matches!(first, Some(Output::Started(_))), "{first:?}");
        Ok(Exec { input, output, stdout: Vec::new(), stderr: Vec::new() })
    }

    pub(super) async fn spawn(&self, id: &str, script: &str) -> Exec {
        self.exec(self.shell(id, script)).await.unwrap()
    }

    /// Runs a script that must succeed, and returns its output.
    pub(super) async fn sh(&self, id: &str, script: &str) -> String {
        let mut exec = self.spawn(id, script).await;
        let status = exec.finish().await.unwrap().status;
        assert_eq!(status, exited(0), "{script}: {}", String::from_utf8_lossy(&exec.stderr));
        exec.text()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            _ = process.kill();
            _ = process.wait();
        }
        let cleared = leasehold_local::destroy_all(&self.dir.path().join("state"));
        assert!(cleared.is_ok() || std::thread::panicking(), "{cleared:?}");
    }
}

/// A command that has started, and what it has written so far.
#[derive(Debug)]
pub(super) struct Exec {
    input: mpsc::UnboundedSender<ExecRequest>,
    output: Streaming<ExecResponse>,
    pub(super) stdout: Vec<u8>,
    pub(super) stderr: Vec<u8>,
}

impl Exec {
    pub(super) fn send(&self, input: Input) {
        self.input.send(ExecRequest { input: Some(input) }).unwrap();
    }

    /// Reads one message, which may be the result.
    pub(super) async fn read(&mut self) -> Result<Option<ExecResult>, Status> {
        let message = tokio::time::timeout(PATIENCE, self.output.message()).await.unwrap()?;
        match message.expect("a result").output.unwrap() {
            Output::Stdout(bytes) => self.stdout.extend_from_slice(&bytes),
            Output::Stderr(bytes) => self.stderr.extend_from_slice(&bytes),
            Output::Result(result) => {
                assert!(self.output.message().await?.is_none(), "the result must be last");
                return Ok(Some(result));
            }
            Output::Started(_) => panic!("started twice"),
        }
        Ok(None)
    }

    pub(super) async fn read_until(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert_eq!(self.read().await.unwrap(), None, "no {text:?} in {:?}", self.text());
        }
    }

    pub(super) async fn finish(&mut self) -> Result<ExecResult, Status> {
        loop {
            if let Some(result) = self.read().await? {
                return Ok(result);
            }
        }
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

/// A long `sleep` that the host can tell from every other process.
pub(super) struct Sleeper(String);

impl Sleeper {
    pub(super) fn new() -> Self {
        Self(format!("300.{}", Uuid::new_v4().as_u64_pair().1))
    }

    pub(super) fn count(&self) -> usize {
        processes_with_argv(&["sleep", &self.0]).len()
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

pub(super) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub(super) fn new_id() -> String {
    Uuid::new_v4().to_string()
}

pub(super) fn by_id(id: &str) -> Option<Ref> {
    Some(Ref { id: id.into(), handle: String::new() })
}

pub(super) fn exited(code: i32) -> Option<exec_result::Status> {
    Some(exec_result::Status::ExitCode(code))
}

/// The typed reason of a call that must have failed.
#[track_caller]
pub(super) fn reason<T: std::fmt::Debug>(outcome: Result<T, Status>) -> ErrorReason {
    let status = outcome.unwrap_err();
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("untyped: {status}"));
    ErrorReason::from_short_name(&info.reason).unwrap()
}
