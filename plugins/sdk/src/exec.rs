//! The two streams of an exec, as a provider sees them.
//!
//! Nothing is read ahead and little is queued, so each side moves at the other's pace. Running and
//! killing the command are the provider's job.

use std::mem::replace;
use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::{self as wire, exec_request, exec_result};
use secrecy::ExposeSecret;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use crate::request::{into_secrets, non_empty};
use crate::{Error, Result, Secrets, Signal, TerminalSize};

/// Kept small, because the core buffers a few chunks for each reader that has stalled.
const MAX_CHUNK_BYTES: usize = 256 << 10;
const QUEUED_CHUNKS: usize = 2;

pub(crate) type Response = Result<wire::ExecResponse, Status>;

/// What to run. No part of it holds a NUL byte.
#[derive(Debug)]
#[non_exhaustive]
pub struct Command {
    /// The program and its arguments. Never empty.
    pub argv: Vec<String>,
    /// The absolute path to start in. None is the work directory.
    pub cwd: Option<String>,
    /// Variables to set over the sandbox's own. Keep the values out of any argument list.
    pub env: Secrets,
    /// How long it may run.
    pub timeout: Option<Duration>,
    /// The size of its terminal, if it is to have one.
    pub pty: Option<TerminalSize>,
}

impl Command {
    pub(crate) fn parse(start: wire::ExecStart) -> Result<Self> {
        let timeout = (start.timeout.map(Duration::try_from).transpose())
            .map_err(|_| Error::invalid_request("the timeout is negative"))?;
        let (cwd, env) = (non_empty(start.cwd), into_secrets(start.env));
        let command = Self { argv: start.argv, cwd, env, timeout, pty: start.pty };
        command.violation().map_or(Ok(command), |violation| Err(Error::invalid_request(violation)))
    }

    fn violation(&self) -> Option<&'static str> {
        let mut texts = (self.argv.iter().chain(&self.cwd).map(String::as_str))
            .chain(self.env.values().map(ExposeSecret::expose_secret));
        if self.argv.is_empty() {
            Some("argv is empty; name a program to run")
        } else if texts.any(|text| text.contains('\0')) {
            Some("argv, cwd and env cannot hold a NUL byte")
        } else if self.env.keys().any(|name| name.is_empty() || name.contains(['=', '\0'])) {
            Some("a variable's name cannot be empty, or hold `=` or a NUL byte")
        } else if self.cwd.as_ref().is_some_and(|cwd| !cwd.starts_with('/')) {
            Some("cwd must be an absolute path")
        } else {
            None
        }
    }
}

/// One thing that the caller sent to a running command.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Bytes for its standard input.
    Stdin(Bytes),
    /// The end of its standard input, or Ctrl-D on a terminal. It comes at most once, and no bytes
    /// follow it.
    CloseStdin,
    /// A signal for its process group.
    Signal(Signal),
    /// Its terminal's new size.
    Resize(TerminalSize),
}

/// What the caller sends to a command.
pub struct ExecInput {
    requests: Streaming<wire::ExecRequest>,
    stdin_closed: bool,
}

impl ExecInput {
    pub(crate) fn new(requests: Streaming<wire::ExecRequest>) -> Self {
        Self { requests, stdin_closed: false }
    }

    /// The next input, or None when there will be no more. It is safe to use in `select!`.
    ///
    /// None is not end-of-file, as a cancelled call gives it too. Keep the command's input open
    /// until [`Input::CloseStdin`] comes, or until the command has ended or been killed.
    pub async fn next(&mut self) -> Option<Input> {
        use exec_request::Input as Wire;
        loop {
            let input = match self.requests.message().await.ok()??.input {
                Some(Wire::Stdin(bytes)) => (!self.stdin_closed).then_some(Input::Stdin(bytes)),
                Some(Wire::CloseStdin(_)) => {
                    (!replace(&mut self.stdin_closed, true)).then_some(Input::CloseStdin)
                }
                Some(Wire::Signal(number)) => (Signal::try_from(number).ok())
                    .filter(|signal| *signal != Signal::Unspecified)
                    .map(Input::Signal),
                Some(Wire::Resize(size)) => Some(Input::Resize(size)),
                Some(Wire::Start(_)) | None => None,
            };
            if input.is_some() {
                return input;
            }
        }
    }
}

/// The caller has gone, and the command must be killed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the caller has gone")]
pub struct Disconnected;

impl From<Disconnected> for Error {
    fn from(gone: Disconnected) -> Self {
        let mut error = Self::transient(gone.to_string());
        error.is_disconnect = true;
        error
    }
}

/// Where a command's output goes. Each method waits while the caller is behind.
#[derive(Debug)]
pub struct ExecOutput(mpsc::Sender<Response>);

impl ExecOutput {
    /// An output, the sender for the result that follows it, and the stream of both.
    pub(crate) fn channel() -> (Self, mpsc::Sender<Response>, mpsc::Receiver<Response>) {
        let (sender, receiver) = mpsc::channel(QUEUED_CHUNKS);
        (Self(sender.clone()), sender, receiver)
    }

    /// Says that the command runs. Call it once, before any output.
    pub async fn started(&self) -> Result<(), Disconnected> {
        self.send(Output::Started(wire::ExecStarted {})).await
    }

    /// Sends bytes from the command's standard output, or from its terminal.
    pub async fn stdout(&self, bytes: Bytes) -> Result<(), Disconnected> {
        self.send_chunks(bytes, Output::Stdout).await
    }

    /// Sends bytes from the command's standard error.
    pub async fn stderr(&self, bytes: Bytes) -> Result<(), Disconnected> {
        self.send_chunks(bytes, Output::Stderr).await
    }

    /// Completes when the caller has cancelled the call or lost its connection.
    pub async fn disconnected(&self) -> Disconnected {
        self.0.closed().await;
        Disconnected
    }

    async fn send_chunks(
        &self,
        mut bytes: Bytes,
        stream: fn(Bytes) -> Output,
    ) -> Result<(), Disconnected> {
        while !bytes.is_empty() {
            self.send(stream(bytes.split_to(bytes.len().min(MAX_CHUNK_BYTES)))).await?;
        }
        Ok(())
    }

    async fn send(&self, output: Output) -> Result<(), Disconnected> {
        self.0.send(Ok(wire::ExecResponse { output: Some(output) })).await.or(Err(Disconnected))
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// The signal with this number killed it.
    Signal(i32),
    /// It was killed because its timeout passed.
    TimedOut,
    /// It was killed for lack of memory.
    OutOfMemory,
}

impl From<Exit> for wire::ExecResponse {
    fn from(exit: Exit) -> Self {
        let status = match exit {
            Exit::Code(code) => exec_result::Status::ExitCode(code),
            Exit::Signal(number) => exec_result::Status::Signal(number),
            Exit::TimedOut | Exit::OutOfMemory => exec_result::Status::Signal(Signal::Kill.into()),
        };
        let result = wire::ExecResult {
            status: Some(status),
            timed_out: exit == Exit::TimedOut,
            out_of_memory: exit == Exit::OutOfMemory,
        };
        Self { output: Some(Output::Result(result)) }
    }
}

/// Adds `Draining` to a command's messages once the worker is shutting down.
pub(crate) fn with_draining(
    mut responses: mpsc::Receiver<Response>,
    draining: CancellationToken,
) -> impl Stream<Item = Response> {
    async_stream::stream! {
        let mut may_warn = false;
        loop {
            let response = tokio::select! {
                response = responses.recv() => response,
                () = draining.cancelled(), if may_warn => {
                    Some(Ok(wire::ExecResponse { output: Some(Output::Draining(wire::Draining {})) }))
                }
            };
            let Some(response) = response else { break };
            may_warn = match response.as_ref().map(|it| &it.output) {
                Ok(Some(Output::Started(_))) => true,
                Ok(Some(Output::Stdout(_) | Output::Stderr(_))) => may_warn,
                _ => false,
            };
            yield response;
        }
    }
}
