//! Running a command in the sandbox of an active lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub(crate) use leasehold_proto::provider::v1::exec_request::Input;
pub(crate) use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::exec_result::Status;
use leasehold_proto::provider::v1::{self as pb, Capability, ErrorReason};
use tokio::sync::mpsc;

use super::leases::{about, ended_error};
use crate::Core;
use crate::caller::{Caller, SYSTEM};
use crate::error::{Error, Reason, Result};
use crate::states::{EndReason, LeaseState, Role};
use crate::store::endings::Ending;
use crate::store::leases::Lease;
use crate::workers::Fault;
use crate::workers::exec::Outputs;

const STDIN_CHUNK: usize = 256 * 1024;
/// Watching a lease takes a read of the database, which a command that is over by then is spared.
const WATCH_LEASE_AFTER: Duration = Duration::from_millis(10);

/// It has no `Debug`, since `env` may hold secrets.
#[derive(Default)]
pub(crate) struct Command {
    pub(crate) argv: Vec<String>,
    /// Absolute, or relative to the work directory.
    pub(crate) cwd: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) pty: Option<pb::TerminalSize>,
}

/// A command that runs. Dropping `output` before the result kills it.
pub(crate) struct Execution {
    /// Only `CloseStdin` is an end of file: dropping this is not.
    pub(crate) input: mpsc::Sender<Input>,
    /// Chunks, and then one result or one error.
    pub(crate) output: mpsc::Receiver<Result<Output>>,
}

/// What a finished command wrote, up to a limit.
#[derive(Default)]
pub(crate) struct Captured {
    pub(crate) bytes: Vec<u8>,
    pub(crate) truncated: bool,
}

pub(crate) struct Finished {
    pub(crate) result: pb::ExecResult,
    pub(crate) stdout: Captured,
    pub(crate) stderr: Captured,
}

impl Core {
    /// Adds to a caller's command the secrets that its environment, and then it, names.
    pub(crate) async fn add_secret_env(
        &self,
        caller: &Caller,
        lease: &Lease,
        command: &mut Command,
        secret_env: BTreeMap<String, String>,
    ) -> Result<()> {
        let names = Vec::from_iter(secret_env.values());
        if caller.role < Role::Admin
            && !names.is_empty()
            && let Some(secret) = self.store.first_closed_secret(&lease.tenant, &names).await?
        {
            let why = if secret.is_credential {
                "is a provider's credential"
            } else {
                "is closed to callers"
            };
            let message = format!(
                "the secret {} {why}, so a caller's key cannot put it in a command; ask an admin for \
                 one that is meant for commands",
                secret.name
            );
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        let revision = self
            .workers
            .revision(lease.current_revision_id.unwrap_or(lease.sandbox.revision_id))
            .await?;
        let mut references = revision.spec.secret_env.clone();
        references.extend(secret_env);
        references.retain(|name, _| !command.env.contains_key(name));
        command.env.extend(self.workers.newest_secrets(&lease.tenant, &references).await?.0);
        Ok(())
    }

    /// Starts a command. The end of the lease kills it, and is then the last item of its output.
    pub(crate) async fn exec(
        self: &Arc<Self>,
        lease: &Lease,
        command: Command,
    ) -> Result<Execution> {
        let provider = self.workers.describe_for(&lease.sandbox).await?;
        provider.require(Capability::Exec, "run commands")?;
        if command.pty.is_some() {
            provider.require(Capability::ExecPty, "give a command a terminal")?;
        }
        let start = pb::ExecStart {
            argv: command.argv,
            cwd: match command.cwd.as_str() {
                cwd if cwd.is_empty() || cwd.starts_with('/') => command.cwd,
                cwd => format!("{}/{cwd}", lease.work_dir),
            },
            env: command.env,
            timeout: command.timeout.and_then(|timeout| timeout.try_into().ok()),
            pty: command.pty,
            ..pb::ExecStart::default()
        };
        let (input, outputs) =
            self.while_running(lease, || self.workers.exec(&lease.sandbox, &start)).await?;

        let (sender, output) = mpsc::channel(2);
        let (core, lease) = (self.clone(), lease.clone());
        // A task of its own, so that the end of the lease reaches the worker even if nobody reads.
        tokio::spawn(async move {
            let lease_end = async {
                tokio::time::sleep(WATCH_LEASE_AFTER).await;
                core.lease_end(&lease).await
            };
            let last = tokio::select! {
                last = core.forward(&lease, outputs, &sender) => last,
                ended = lease_end => Err(ended),
                () = sender.closed() => return,
            };
            sender.send(last).await.ok();
        });
        Ok(Execution { input, output })
    }

    /// Passes on the chunks, and returns the result.
    async fn forward(
        self: &Arc<Self>,
        lease: &Lease,
        mut outputs: Outputs,
        sender: &mpsc::Sender<Result<Output>>,
    ) -> Result<Output> {
        loop {
            match outputs.next().await {
                Ok(Output::Result(result)) => {
                    outputs.finish();
                    // A teardown may be what killed it.
                    if let Some(Status::Signal(_)) = result.status {
                        self.ensure_not_ended(lease).await?;
                    }
                    return Ok(Output::Result(result));
                }
                Ok(chunk) => drop(sender.send(Ok(chunk)).await),
                Err(fault) => return Err(self.explain(lease, fault).await),
            }
        }
    }

    /// Runs a command to its end. Output past `limit` is read and dropped.
    pub(crate) async fn run(
        self: &Arc<Self>,
        lease: &Lease,
        command: Command,
        stdin: Bytes,
        limit: usize,
    ) -> Result<Finished> {
        let Execution { input, mut output } = self.exec(lease, command).await?;
        let feed = async move {
            for chunk in stdin.chunks(STDIN_CHUNK) {
                input.send(Input::Stdin(stdin.slice_ref(chunk))).await.ok();
            }
            input.send(Input::CloseStdin(pb::CloseStdin {})).await.ok();
            std::future::pending().await
        };
        let collect = async {
            let (mut stdout, mut stderr) = (Captured::default(), Captured::default());
            while let Some(next) = output.recv().await {
                match next? {
                    Output::Stdout(chunk) => stdout.push(&chunk, limit),
                    Output::Stderr(chunk) => stderr.push(&chunk, limit),
                    Output::Result(result) => return Ok(Finished { result, stdout, stderr }),
                    Output::Started(_) => {}
                }
            }
            Err(Error::internal("a command's output ended without a result"))
        };
        tokio::select! { never = feed => never, finished = collect => finished }
    }

    /// Makes a call that needs the sandbox to run, and starts the sandbox if it turns out not to.
    pub(crate) async fn while_running<T, F>(
        self: &Arc<Self>,
        lease: &Lease,
        call: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let outcome = async {
            match call().await {
                Err(fault) if fault.reason() == Some(ErrorReason::NotRunning) => {}
                outcome => return outcome,
            }
            // It may have been stopped to be kept, and must then stay so.
            self.ensure_not_ended(lease).await?;
            if self.workers.ensure_running(&lease.sandbox).await? {
                self.store.note_recovery(lease.id).await?;
            }
            // A start can take minutes, after which the sandbox may be another lease's.
            self.ensure_not_ended(lease).await?;
            call().await
        };
        match outcome.await {
            Ok(answer) => Ok(answer),
            Err(fault) => Err(self.explain(lease, fault).await),
        }
    }

    /// What to tell the caller of a fault in a leased sandbox. A dead sandbox ends its lease.
    pub(crate) async fn explain(self: &Arc<Self>, lease: &Lease, fault: Fault) -> Error {
        if let Some(cause) = fault.cause_of_death() {
            let lost = Ending::new(SYSTEM, EndReason::Lost).because(cause);
            match self.store.end_lease(&lost, None, lease.id).await {
                Err(error) => return error,
                Ok(None) => {}
                Ok(Some(ended)) => {
                    self.teardown_is_owed(&ended.sandbox);
                    let message = format!(
                        "the sandbox {} cannot be recovered ({cause}), so its lease has ended; acquire a new one",
                        lease.sandbox.id
                    );
                    return about(Error::new(Reason::SandboxUnrecoverable, message), lease)
                        .with("provider_reason", cause);
                }
            }
        }
        self.ensure_not_ended(lease).await.err().unwrap_or_else(|| fault.into())
    }

    /// If the database cannot say, the lease counts as live.
    pub(super) async fn ensure_not_ended(&self, lease: &Lease) -> Result<()> {
        match self.store.lease(lease.id).await {
            Ok(Some(lease)) if lease.state == LeaseState::Ended => Err(ended_error(&lease)),
            _ => Ok(()),
        }
    }
}

impl Captured {
    fn push(&mut self, chunk: &[u8], limit: usize) {
        let room = limit.saturating_sub(self.bytes.len());
        self.truncated |= chunk.len() > room;
        self.bytes.extend(chunk.iter().take(room));
    }
}
