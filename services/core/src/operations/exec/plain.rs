//! A command that the worker runs itself, in a sandbox without an agent.

use leasehold_proto::provider::v1::{self as pb, Capability, ErrorReason};
use leasehold_proto::v1::exec_result::Status;
use leasehold_proto::v1::{Command, ExecResult, TerminalSize};
use tokio::sync::mpsc;

use super::grace::Grace;
use super::{Commands, Input, Output};
use crate::error::Result;
use crate::store::leases::Lease;
use crate::workers::CallError;
use crate::workers::exec::Outputs;

pub(super) type Streams = (mpsc::Sender<pb::exec_request::Input>, Outputs);

impl Commands {
    pub(super) async fn start_plainly(
        &self,
        lease: &Lease,
        Command { argv, cwd, env, timeout, .. }: Command,
        pty: Option<TerminalSize>,
    ) -> Result<Streams> {
        let provider = self.workers.describe_for(lease.revision_id).await?;
        provider.require(Capability::Exec, "run commands")?;
        if pty.is_some() {
            provider.require(Capability::ExecPty, "give a command a terminal")?;
        }
        let is_relative = !cwd.is_empty() && !cwd.starts_with('/');
        let cwd = if is_relative { format!("{}/{cwd}", lease.work_dir) } else { cwd };
        let start =
            pb::ExecStart { argv, cwd, env, timeout, pty: pty.map(size), ..Default::default() };
        self.calls.call(lease, || self.workers.exec(lease.sandbox(), &start)).await
    }

    /// Passes on input and output, and returns the result.
    pub(super) async fn relay_plainly(
        &self,
        lease: &Lease,
        (to_worker, mut outputs): Streams,
        mut inputs: mpsc::Receiver<Input>,
        mut grace: Grace,
        sender: &mpsc::Sender<Result<Output>>,
    ) -> Result<ExecResult> {
        let feed = async {
            while let Some(input) = inputs.recv().await.and_then(for_worker) {
                to_worker.send(input).await.ok();
            }
            std::future::pending().await
        };
        let forward = async {
            loop {
                let next = async {
                    match outputs.next().await {
                        Ok(output) => Ok(from_worker(output)),
                        Err(error) => Err(self.calls.handle_failure(lease, error).await),
                    }
                };
                let Some(next) = grace.next(next).await else {
                    let message = "its worker did not end the command at its timeout";
                    return Err(
                        CallError::new(ErrorReason::Transient, &lease.provider, message).into()
                    );
                };
                match next? {
                    Some(Output::Result(result)) => return Ok(result),
                    Some(chunk) => drop(sender.send(Ok(chunk)).await),
                    None => {}
                }
            }
        };
        let outcome = tokio::select! { never = feed => never, outcome = forward => outcome };
        outcome.inspect(|_| outputs.finish())
    }
}

fn size(TerminalSize { rows, columns }: TerminalSize) -> pb::TerminalSize {
    pb::TerminalSize { rows, columns }
}

fn for_worker(input: Input) -> Option<pb::exec_request::Input> {
    use pb::exec_request::Input as Plugin;
    Some(match input {
        Input::Start(_) => return None,
        Input::Stdin(bytes) => Plugin::Stdin(bytes),
        Input::CloseStdin(_) => Plugin::CloseStdin(pb::CloseStdin {}),
        // The two APIs number signals alike.
        Input::Signal(number) => Plugin::Signal(number),
        Input::Resize(new) => Plugin::Resize(size(new)),
    })
}

fn from_worker(output: pb::exec_response::Output) -> Option<Output> {
    use pb::exec_response::Output as Plugin;
    Some(match output {
        Plugin::Started(_) | Plugin::Draining(_) => return None,
        Plugin::Stdout(bytes) => Output::Stdout(bytes),
        Plugin::Stderr(bytes) => Output::Stderr(bytes),
        Plugin::Result(pb::ExecResult { status, timed_out, out_of_memory }) => {
            let (exit_code, status) = match status? {
                pb::exec_result::Status::ExitCode(code) => (Some(code), None),
                pb::exec_result::Status::Signal(signal) => (None, Some(Status::Signal(signal))),
            };
            Output::Result(ExecResult {
                exit_code,
                status,
                timed_out,
                out_of_memory,
                ..Default::default()
            })
        }
    })
}
