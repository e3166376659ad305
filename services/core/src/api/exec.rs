//! `ExecService`.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use leasehold_proto::provider::v1 as plugin;
use leasehold_proto::v1::exec_service_server::ExecService;
use leasehold_proto::v1::{self, *};
use leasehold_transport::capture::{RUN_LIMIT, run_response};
use leasehold_transport::heartbeat;
use tokio::sync::mpsc;
use tonic::{Request, Status, Streaming};

use super::call::Call;
use super::{Api, Replies, Reply, parse, reply};
use crate::error::{Error, Result};
use crate::operations::detached::{Attached, Detached, State};
use crate::operations::exec::{Command, Execution, Input, Output};
use crate::store::leases::Lease;

const START_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STDIN_CHUNK: usize = 1024 * 1024;
/// Linux takes no longer argument or variable.
const MAX_WORD_LEN: usize = 128 * 1024 - 1;
const MAX_COMMAND_LEN: usize = 1024 * 1024;
/// Exit codes, as `timeout` and the shell have them.
const TIMED_OUT: i32 = 124;
const LOST: i32 = 125;
const KILLED: i32 = 137;

#[tonic::async_trait]
impl ExecService for Api {
    type ExecStream = Replies<ExecResponse>;
    type AttachExecStream = Replies<AttachExecResponse>;

    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> Reply<Self::ExecStream> {
        let (call, mut requests) = Call::split(request)?;
        let first =
            tokio::time::timeout(START_TIMEOUT, requests.message()).await.unwrap_or(Ok(None))?;
        let Some(exec_request::Input::Start(start)) = first.and_then(|it| it.input) else {
            return Err(Error::invalid("start", "must be the first message").into());
        };
        let pty = start.pty.map(terminal_size).transpose()?;
        let (lease, command) = self.command(&call, &start.lease_id, start.command).await?;
        let Execution { input, mut output } =
            self.commands.exec(&lease, Command { pty, ..command }).await?;

        // A task of its own, so that input flows while the caller is not reading, and the reverse.
        let mut feeding =
            tokio_util::task::AbortOnDropHandle::new(tokio::spawn(feed(requests, input)));
        let replies = async_stream::try_stream! {
            yield ExecResponse { output: Some(exec_response::Output::Started(ExecStarted {})) };
            loop {
                let next = tokio::select! {
                    next = output.recv() => next.map(|next| next.map_err(Status::from)),
                    failure = &mut feeding => Some(Err(failure.unwrap_or_else(|panic| Error::internal(panic).into()))),
                };
                let Some(next) = next else { break };
                yield exec_response(next?);
            }
        };
        let beat = || exec_response(Output::Stdout(Bytes::new()));
        Ok(heartbeat::respond(replies.boxed(), self.settings.heartbeat_interval, beat))
    }

    async fn run(&self, request: Request<RunRequest>) -> Reply<RunResponse> {
        let (call, request) = Call::split(request)?;
        let (lease, command) = self.command(&call, &request.lease_id, request.command).await?;
        let finished = self.commands.run(&lease, command, request.stdin, RUN_LIMIT).await?;
        reply(run_response(exec_result(finished.result), finished.stdout, finished.stderr))
    }

    async fn start_exec(&self, request: Request<StartExecRequest>) -> Reply<StartExecResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::name("exec_id", &request.exec_id)?;
        let (lease, command) = self.command(&call, &request.lease_id, request.command).await?;
        reply(StartExecResponse {
            exec: Some(self.detached.start(&lease, &id, command).await?.into()),
        })
    }

    async fn get_exec(&self, request: Request<GetExecRequest>) -> Reply<GetExecResponse> {
        let (call, request) = Call::split(request)?;
        let id = parse::name("exec_id", &request.exec_id)?;
        let lease = self.active_lease(&call, &request.lease_id).await?;
        reply(GetExecResponse { exec: Some(self.detached.get(&lease, &id).await?.into()) })
    }

    async fn list_execs(&self, request: Request<ListExecsRequest>) -> Reply<ListExecsResponse> {
        let (call, request) = Call::split(request)?;
        let lease = self.active_lease(&call, &request.lease_id).await?;
        reply(ListExecsResponse {
            execs: self.detached.list(&lease).await?.into_iter().map(Into::into).collect(),
        })
    }

    async fn signal_exec(&self, request: Request<SignalExecRequest>) -> Reply<SignalExecResponse> {
        let (call, request) = Call::split(request)?;
        let (id, signal) = (parse::name("exec_id", &request.exec_id)?, signal(request.signal)?);
        let lease = self.active_lease(&call, &request.lease_id).await?;
        self.detached.signal(&lease, &id, signal).await?;
        reply(SignalExecResponse {})
    }

    async fn attach_exec(
        &self,
        request: Request<AttachExecRequest>,
    ) -> Reply<Self::AttachExecStream> {
        let (call, request) = Call::split(request)?;
        let id = parse::name("exec_id", &request.exec_id)?;
        let offsets = [request.stdout_offset, request.stderr_offset];
        if offsets.iter().any(|&offset| i64::try_from(offset).is_err()) {
            return Err(Error::invalid(
                "stdout_offset",
                "or stderr_offset is beyond any stream's end",
            )
            .into());
        }
        let lease = self.active_lease(&call, &request.lease_id).await?;
        let attached = self.detached.clone().attach(lease, id, offsets);
        let replies = attached.map_ok(attach_response).map_err(Status::from).boxed();
        let beat = || attach_response(Attached::Bytes(0, Bytes::new()));
        Ok(heartbeat::respond(replies, self.settings.heartbeat_interval, beat))
    }
}

impl Api {
    pub(super) async fn active_lease(&self, call: &Call, lease_id: &str) -> Result<Lease> {
        self.leases.get_active(&call.caller, parse::id("lease_id", lease_id)?).await
    }

    /// The lease, and the command with its secrets resolved.
    pub(super) async fn command(
        &self,
        call: &Call,
        lease_id: &str,
        command: Option<v1::Command>,
    ) -> Result<(Lease, Command)> {
        let v1::Command { argv, cwd, env, secret_env, timeout } =
            parse::required("command", command)?;
        if argv.first().is_none_or(String::is_empty) {
            return Err(Error::invalid("argv", "must begin with the program to run"));
        }
        argv.iter().try_for_each(|word| parse::bounded("argv", word, MAX_WORD_LEN))?;
        parse::bounded("cwd", &cwd, 4096)?;
        for (name, value) in &env {
            parse::variable("env", name)?;
            parse::bounded("env", value, MAX_WORD_LEN.saturating_sub(name.len() + 1))?;
        }
        let words = argv.iter().chain(env.keys()).chain(env.values());
        if words.map(|word| word.len() + size_of::<usize>()).sum::<usize>() > MAX_COMMAND_LEN {
            return Err(Error::invalid(
                "argv",
                "and env are over 1 MiB together; pass the bulk as input",
            ));
        }
        let secret_env = parse::secret_env(secret_env)?;
        let mut command =
            Command { argv, cwd, env, timeout: parse::duration("timeout", timeout)?, pty: None };
        let lease = self.active_lease(call, lease_id).await?;
        self.commands.add_secret_env(&call.caller, &lease, &mut command, secret_env).await?;
        Ok((lease, command))
    }
}

/// Passes the caller's messages on. It returns only if they are at fault, or cut.
async fn feed(mut requests: Streaming<ExecRequest>, input: mpsc::Sender<Input>) -> Status {
    let fed = async {
        while let Some(request) = requests.message().await? {
            // If the command has ended, its result is on its way.
            input.send(parse_input(request)?).await.ok();
        }
        input.send(Input::CloseStdin(plugin::CloseStdin {})).await.ok();
        Ok(())
    };
    match fed.await {
        Ok(()) => std::future::pending().await,
        Err(status) => status,
    }
}

fn parse_input(request: ExecRequest) -> Result<Input> {
    use exec_request::Input as Sent;
    Ok(match parse::required("input", request.input)? {
        Sent::Start(_) => return Err(Error::invalid("start", "can be sent only once")),
        Sent::Stdin(bytes) if bytes.len() > MAX_STDIN_CHUNK => {
            return Err(Error::invalid("stdin", "must come in chunks of at most 1 MiB"));
        }
        Sent::Stdin(bytes) => Input::Stdin(bytes),
        Sent::CloseStdin(_) => Input::CloseStdin(plugin::CloseStdin {}),
        // The two APIs number signals alike.
        Sent::Signal(number) => Input::Signal(signal(number)?.into()),
        Sent::Resize(size) => Input::Resize(terminal_size(size)?),
    })
}

fn signal(number: i32) -> Result<Signal> {
    parse::required("signal", parse::choice("signal", number)?)
}

fn terminal_size(TerminalSize { rows, columns }: TerminalSize) -> Result<plugin::TerminalSize> {
    if [rows, columns].iter().any(|&side| u16::try_from(side).is_err()) {
        return Err(Error::invalid("rows", "and columns must be at most 65535"));
    }
    Ok(plugin::TerminalSize { rows, columns })
}

/// `exit_code` is always set, since a field that is not reads as 0 in most languages. It has the lower
/// number and so is encoded first, which leaves `signal` to win in stubs that have both in one oneof.
pub(super) fn exec_result(result: plugin::ExecResult) -> ExecResult {
    use plugin::exec_result::Status::{ExitCode, Signal};
    let plugin::ExecResult { status, timed_out, out_of_memory } = result;
    let exit_code = match status {
        _ if timed_out => TIMED_OUT,
        Some(Signal(signal)) => 128 + signal.clamp(0, 127),
        Some(ExitCode(0)) if out_of_memory => KILLED,
        Some(ExitCode(code)) => code,
        None => LOST,
    };
    let status = match status {
        Some(Signal(signal)) => Some(exec_result::Status::Signal(signal)),
        _ => None,
    };
    ExecResult { exit_code: Some(exit_code), status, timed_out, out_of_memory }
}

fn exec_response(output: Output) -> ExecResponse {
    let output = match output {
        Output::Started(_) => exec_response::Output::Started(ExecStarted {}),
        Output::Stdout(bytes) => exec_response::Output::Stdout(bytes),
        Output::Stderr(bytes) => exec_response::Output::Stderr(bytes),
        Output::Result(result) => exec_response::Output::Result(exec_result(result)),
    };
    ExecResponse { output: Some(output) }
}

fn attach_response(attached: Attached) -> AttachExecResponse {
    use attach_exec_response::Output;
    let output = match attached {
        Attached::Bytes(0, bytes) => Output::Stdout(bytes),
        Attached::Bytes(_, bytes) => Output::Stderr(bytes),
        Attached::Gap(0, size) => Output::StdoutGap(size),
        Attached::Gap(_, size) => Output::StderrGap(size),
        Attached::Result(result) => Output::Result(exec_result(result)),
    };
    AttachExecResponse { output: Some(output) }
}

impl From<Detached> for DetachedExec {
    fn from(Detached { id, program, started_at, state, kept: [stdout, stderr] }: Detached) -> Self {
        let (state, result) = match state {
            State::Running => (ExecState::Running, None),
            State::Finished(result) => (ExecState::Finished, Some(exec_result(result))),
            State::Lost => (ExecState::Lost, Some(exec_result(Default::default()))),
        };
        let start_time = prost_types::Timestamp { seconds: started_at, nanos: 0 };
        Self {
            id,
            program,
            state: state.into(),
            result,
            stdout_size: stdout.end,
            stderr_size: stderr.end,
            start_time: crate::timestamps::decode(start_time).map(|_| start_time),
        }
    }
}
