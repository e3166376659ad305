//! Processes. Each is a detached command, which any replica finds again by its process id.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use leasehold_client::Output;
use leasehold_client::v1::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::envd::Sandbox;
use super::failure::{Failure, Kind, Result, unless};
use super::{call, connect};
use crate::body::Response;

/// Only commands whose ids begin so are ever removed from here.
const ID_PREFIX: &str = "e2b-";
const MAX_NOTE_BYTES: usize = 256 << 10;
/// A list is one message, so all of it is in memory.
const MAX_LIST_BYTES: usize = 16 << 20;
const CALLS_AT_ONCE: usize = 4;

#[derive(Deserialize)]
pub(super) struct Start {
    process: Config,
    pty: Option<Terminal>,
    /// Early SDKs leave it out, and expect it to be open.
    stdin: Option<bool>,
}

/// It is also the command's note, from which a list is made.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

/// A call on one process. Each kind of call has at most one of the other fields.
#[derive(Deserialize)]
pub(super) struct Call {
    process: Selector,
    input: Option<Input>,
    signal: Option<String>,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
pub(super) struct Selector {
    pid: u32,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Input {
    fn decode(self) -> Result<bytes::Bytes> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        Ok(BASE64_STANDARD
            .decode(text)
            .map_err(|_| Failure::invalid("the input is not base64"))?
            .into())
    }
}

impl Sandbox {
    /// As in E2B, the call's `timeout` is the process's too.
    pub(super) async fn start(
        self,
        Start { process, pty, stdin }: Start,
        timeout: Option<Duration>,
    ) -> Result<Response> {
        let note = Some(json!(process).to_string()).filter(|it| it.len() <= MAX_NOTE_BYTES);
        let command = Command {
            argv: [process.cmd].into_iter().chain(process.args).collect(),
            cwd: self.resolve(&process.cwd.unwrap_or_default()),
            env: process.envs,
            timeout: timeout.and_then(|it| it.try_into().ok()),
            user: self.user.clone(),
            ..Default::default()
        };
        let request = StartExecRequest {
            lease_id: self.lease_id.clone(),
            exec_id: format!("{ID_PREFIX}{}", uuid::Uuid::new_v4().simple()),
            command: Some(command),
            stdin: stdin.unwrap_or(true),
            pty: pty.map(Into::into),
            note: note.unwrap_or_default().into(),
        };
        let started = match call!(self.client, execs.start_exec(request.clone())) {
            Err(error) if error.reason() == Some(ErrorReason::QuotaExceeded) => {
                self.remove_unread().await?;
                call!(self.client, execs.start_exec(request))
            }
            started => started,
        };
        let exec = started?.exec.unwrap_or_default();
        Ok(self.follow(DetachedExec { stdout_size: 0, stderr_size: 0, ..exec }, None))
    }

    /// As in E2B, it gives what the process writes from now on.
    pub(super) async fn connect(self, call: Call, timeout: Option<Duration>) -> Result<Response> {
        let exec = self.find(&call.process).await?;
        Ok(self.follow(exec, timeout))
    }

    /// Streams what comes after the output that `exec` has.
    fn follow(self, exec: DetachedExec, timeout: Option<Duration>) -> Response {
        let DetachedExec { id, stdout_size, stderr_size, has_terminal, process_id, .. } = exec;
        let data = |name: &str, bytes| json!({"data": {name: BASE64_STANDARD.encode(bytes)}});
        let events = async_stream::try_stream! {
            let (lease_id, exec_id) = (self.lease_id.clone(), id.clone());
            let request = AttachExecRequest { lease_id, exec_id, stdout_offset: stdout_size, stderr_offset: stderr_size };
            let mut output = self.client.attach(request).await?;
            yield json!({"start": {"pid": process_id}});
            let result = loop {
                match output.next().await? {
                    Output::Stdout(bytes) => yield data(if has_terminal { "pty" } else { "stdout" }, bytes),
                    Output::Stderr(bytes) => yield data("stderr", bytes),
                    Output::Result(result) => break result,
                    _gap => Err(Failure::new(Kind::Internal, "the process has got 64 MiB ahead of this reader; write its output to a file"))?,
                }
            };
            if id.starts_with(ID_PREFIX) {
                tokio::spawn(async move { self.remove_exec(id).await });
            }
            let end = end(result)?;
            yield json!({"end": end});
        };
        connect::stream(
            events.map_ok(|event: Value| json!({"event": event})),
            json!({"event": {"keepalive": {}}}),
            timeout,
        )
    }

    async fn remove_exec(&self, exec_id: String) -> Result<()> {
        call!(
            self.client,
            execs.remove_exec(RemoveExecRequest { lease_id: self.lease_id.clone(), exec_id })
        )?;
        Ok(())
    }

    /// Makes room by removing those that ended while nobody was connected.
    async fn remove_unread(&self) -> Result<()> {
        let mut ended = self.execs().await?;
        ended.retain(|it| it.id.starts_with(ID_PREFIX) && it.state() != ExecState::Running);
        // Those from before a pause take none of this lease's room.
        ended.retain(|it| it.lease_id == self.lease_id);
        // The latest may be about to be read.
        ended.truncate(100);
        stream::iter(ended)
            .map(|it| self.remove_exec(it.id))
            .buffer_unordered(CALLS_AT_ONCE)
            .try_collect()
            .await
    }

    async fn execs(&self) -> Result<Vec<DetachedExec>> {
        Ok(call!(
            self.client,
            execs.list_execs(ListExecsRequest { lease_id: self.lease_id.clone() })
        )?
        .execs)
    }

    async fn find(&self, &Selector { pid }: &Selector) -> Result<DetachedExec> {
        let found = self
            .execs()
            .await?
            .into_iter()
            .find(|it| it.process_id == pid && it.state() == ExecState::Running);
        found.ok_or_else(|| {
            Failure::new(Kind::NotFound, format!("no process with the pid {pid} runs"))
        })
    }

    pub(super) async fn list_processes(&self) -> Result<Value> {
        let running = self.execs().await?.into_iter().filter(|it| it.state() == ExecState::Running);
        let with_note = |DetachedExec { id, .. }| async move {
            let request =
                GetExecRequest { lease_id: self.lease_id.clone(), exec_id: id, with_note: true };
            unless(Kind::NotFound, call!(self.client, execs.get_exec(request)))
        };
        let (mut execs, mut processes, mut bytes) =
            (stream::iter(running).map(with_note).buffered(CALLS_AT_ONCE), Vec::new(), 0);
        while let Some(found) = execs.try_next().await? {
            let Some(exec) =
                found.and_then(|it| it.exec).filter(|it| it.state() == ExecState::Running)
            else {
                continue;
            };
            bytes += exec.note.len();
            let config =
                serde_json::from_slice(&exec.note).ok().filter(|_| bytes <= MAX_LIST_BYTES);
            let config = config.unwrap_or(Config { cmd: exec.program, ..Config::default() });
            processes.push(json!({"pid": exec.process_id, "config": config}));
        }
        Ok(json!({"processes": processes}))
    }

    pub(super) async fn send_input(&self, Call { process, input, .. }: Call) -> Result<Value> {
        let bytes = input.ok_or_else(|| Failure::invalid("the request has no input"))?.decode()?;
        self.client
            .detached_input(&self.lease_id, &self.find(&process).await?.id)
            .write(bytes)
            .await?;
        Ok(json!({}))
    }

    pub(super) async fn stream_input(
        &self,
        events: impl Stream<Item = Result<InputEvent>>,
    ) -> Result<Value> {
        let (mut events, mut writer) = (pin!(events), None);
        while let Some(event) = events.try_next().await? {
            match (event, &mut writer) {
                (InputEvent::Start { process }, _) => {
                    writer = Some(
                        self.client.detached_input(&self.lease_id, &self.find(&process).await?.id),
                    );
                }
                (InputEvent::Data { input }, Some(writer)) => writer.write(input.decode()?).await?,
                (InputEvent::Data { .. }, None) => {
                    return Err(Failure::invalid("the stream must begin with its process"));
                }
                (InputEvent::Keepalive {}, _) => {}
            }
        }
        Ok(json!({}))
    }

    pub(super) async fn close_stdin(&self, call: Call) -> Result<Value> {
        self.client
            .detached_input(&self.lease_id, &self.find(&call.process).await?.id)
            .close()
            .await?;
        Ok(json!({}))
    }

    pub(super) async fn send_signal(&self, Call { process, signal, .. }: Call) -> Result<Value> {
        let signal = match signal.as_deref() {
            Some("SIGNAL_SIGKILL") => Signal::Kill,
            Some("SIGNAL_SIGTERM") => Signal::Term,
            _ => {
                return Err(Failure::invalid(
                    "the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM",
                ));
            }
        };
        let (lease_id, exec_id) = (self.lease_id.clone(), self.find(&process).await?.id);
        self.client
            .execs()
            .signal_exec(SignalExecRequest { lease_id, exec_id, signal: signal.into() })
            .await?;
        Ok(json!({}))
    }

    pub(super) async fn resize(&self, Call { process, pty, .. }: Call) -> Result<Value> {
        let (lease_id, exec_id) = (self.lease_id.clone(), self.find(&process).await?.id);
        call!(
            self.client,
            execs.resize_exec(ResizeExecRequest { lease_id, exec_id, size: pty.map(Into::into) })
        )?;
        Ok(json!({}))
    }
}

/// In the words of Go, in which E2B's daemon is written.
fn end(result: ExecResult) -> Result<Value> {
    let (code, status) = match result.status {
        _ if result.timed_out => {
            return Err(Failure::new(Kind::TimedOut, "the process was killed at its timeout"));
        }
        Some(exec_result::Status::Signal(9)) => (-1, "signal: killed".into()),
        Some(exec_result::Status::Signal(15)) => (-1, "signal: terminated".into()),
        Some(exec_result::Status::Signal(number)) => (-1, format!("signal: {number}")),
        None => (result.exit_code(), format!("exit status {}", result.exit_code())),
    };
    Ok(
        json!({"exitCode": code, "exited": code >= 0, "status": status, "error": (code != 0).then_some(&status)}),
    )
}
