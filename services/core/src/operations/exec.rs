//! Running a command in the sandbox of an active lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub(crate) use leasehold_proto::provider::v1::exec_request::Input;
pub(crate) use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::exec_result::Status;
use leasehold_proto::provider::v1::{self as pb, Capability};
use leasehold_transport::capture::Capture;
use tokio::sync::mpsc;

use super::leases::Leases;
use super::sandbox_calls::SandboxCalls;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::states::Role;
use crate::store::Store;
use crate::store::leases::Lease;
use crate::workers::Workers;
use crate::workers::exec::Outputs;

const STDIN_CHUNK: usize = 256 * 1024;
/// Watching a lease takes a read of the database, so it begins only if the command lasts this long.
const WATCH_LEASE_AFTER: Duration = Duration::from_millis(10);

pub(crate) struct Commands {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) calls: Arc<SandboxCalls>,
}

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

pub(crate) struct Finished {
    pub(crate) result: pb::ExecResult,
    pub(crate) stdout: Capture,
    pub(crate) stderr: Capture,
}

impl Commands {
    /// Adds to a caller's command the secrets that its environment, and then it, names.
    pub(crate) async fn add_secret_env(
        &self,
        caller: &Caller,
        lease: &Lease,
        command: &mut Command,
        secret_env: BTreeMap<String, String>,
    ) -> Result<()> {
        let names = Vec::from_iter(secret_env.values().cloned());
        if caller.role < Role::Admin
            && !names.is_empty()
            && let secrets = self.store.secrets(&lease.tenant, &names).await?
            && let Some(secret) = secrets.iter().find(|it| it.closed_to_callers || it.is_credential)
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
        let revision =
            self.workers.revision(lease.current_revision_id.unwrap_or(lease.revision_id)).await?;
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
        let provider = self.workers.describe_for(lease.revision_id).await?;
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
            self.calls.call(lease, || self.workers.exec(lease.sandbox(), &start)).await?;

        let (sender, output) = mpsc::channel(2);
        let (this, lease) = (self.clone(), lease.clone());
        // A task of its own, so that the end of the lease reaches the worker even if nobody reads.
        tokio::spawn(async move {
            let lease_end = async {
                tokio::time::sleep(WATCH_LEASE_AFTER).await;
                this.leases.wait_until_ended(&lease).await
            };
            let last = tokio::select! {
                last = this.forward(&lease, outputs, &sender) => last,
                ended = lease_end => Err(ended),
                () = sender.closed() => return,
            };
            sender.send(last).await.ok();
        });
        Ok(Execution { input, output })
    }

    /// Passes on the chunks, and returns the result.
    async fn forward(
        &self,
        lease: &Lease,
        mut outputs: Outputs,
        sender: &mpsc::Sender<Result<Output>>,
    ) -> Result<Output> {
        loop {
            match outputs.next().await {
                Ok(Output::Result(result)) => {
                    outputs.finish();
                    // A destroy may be what killed it.
                    if let Some(Status::Signal(_)) = result.status {
                        self.leases.ensure_not_ended(lease).await?;
                    }
                    return Ok(Output::Result(result));
                }
                Ok(chunk) => drop(sender.send(Ok(chunk)).await),
                Err(error) => return Err(self.calls.handle_failure(lease, error).await),
            }
        }
    }

    /// Runs a command to its end. `limit` bounds what is kept of each output.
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
            let (mut stdout, mut stderr) = (Capture::new(limit), Capture::new(limit));
            while let Some(next) = output.recv().await {
                match next? {
                    Output::Stdout(chunk) => stdout.push(&chunk),
                    Output::Stderr(chunk) => stderr.push(&chunk),
                    Output::Result(result) => return Ok(Finished { result, stdout, stderr }),
                    Output::Started(_) => {}
                }
            }
            Err(Error::internal("a command's output ended without a result"))
        };
        tokio::select! { never = feed => never, finished = collect => finished }
    }
}
