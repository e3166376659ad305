//! `leasehold run`: leases a sandbox for one command, and starts a temporary server if there is none.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::{
    AcquireLeaseRequest, EnvironmentSpec, KeepMode, ListLeasesRequest, ReleaseLeaseRequest,
};
use leasehold_local::SandboxFlags;

use super::exec::CommandFlags;
use super::lease::LeaseFlags;
use super::run_workspace::{UnpulledWork, Workspace};
use super::workspace::SyncFlags;
use crate::interrupts::Interrupts;
use crate::relay::{killed_by, relay};
use crate::session::{Options, Session};
use crate::settings::SettingFlags;
use crate::stack::throwaway::Throwaway;
use crate::stack::{self, LOCAL};
use crate::typed_flags::Typed;
use crate::{flags, output, stats};

#[derive(clap::Args)]
#[command(after_help = super::exec::EXIT_CODES)]
pub(crate) struct Run {
    /// The environment to lease from
    #[arg(long = "env", env = "LEASEHOLD_ENV", value_name = "NAME", default_value = LOCAL)]
    environment: String,
    /// Resume the sandbox kept under this key, and keep it again afterwards
    #[arg(long, value_name = "KEY")]
    reuse_key: Option<String>,
    /// How to keep it
    #[arg(long, value_name = "MODE", default_value = "stopped", requires = "reuse_key")]
    keep: flags::Keep,
    #[command(flatten)]
    lease: LeaseFlags,
    /// Push this directory first, run the command in it, and pull the changes and commits back
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingFlags,
    #[command(flatten)]
    command: CommandFlags,
    #[command(flatten)]
    sync: SyncFlags,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    sandbox_flags: Typed<SandboxFlags>,
}

/// What `run` does once it has a server.
struct Job {
    environment: String,
    reuse_key: String,
    keep: KeepMode,
    lease: LeaseFlags,
    workspace: Option<Workspace>,
    settings: SettingFlags,
    command: CommandFlags,
}

impl Run {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let Self {
            environment,
            reuse_key,
            keep,
            lease,
            workspace,
            settings,
            command,
            sync,
            options,
            sandbox_flags,
        } = self;
        let workspace = workspace.map(|dir| Workspace::new(&dir, sync)).transpose()?;
        let keep = flags::keep_mode(reuse_key.as_ref().map(|_| keep));
        let job = Job {
            environment,
            reuse_key: reuse_key.unwrap_or_default(),
            keep,
            lease,
            workspace,
            settings,
            command,
        };
        let mut interrupts = Interrupts::catch()?;
        if let Some(client) = options.find_server()? {
            if let Some(flag) = sandbox_flags.typed {
                anyhow::bail!(
                    "--{flag} is for a worker that `run` starts itself, and the server at {} has its \
                     own; leave the flag out here, and give it to that worker or to `dev`",
                    client.address()
                );
            }
            let session = options.session(client);
            return job
                .run(&session, &mut interrupts)
                .await
                .map_err(|error| session.explain(error));
        }

        anyhow::ensure!(
            job.reuse_key.is_empty(),
            "--reuse-key needs a server that lasts; start `leasehold dev`"
        );
        let stack = tokio::select! {
            stack = Throwaway::start(&sandbox_flags.flags, job.settings.image.is_some(), None) => stack?,
            signal = interrupts.next() => return Ok(killed_by(signal.into()).into()),
        };
        let outcome = async {
            // This stack is the caller's own, so what they ask for is also its ceiling.
            let AcquireLeaseRequest { cpu, memory, disk, .. } = job.settings.clone().into_request();
            let ceiling = EnvironmentSpec { cpu, memory, disk, ..Default::default() };
            if ceiling != EnvironmentSpec::default() {
                stack::update_environment(&stack.client(), ceiling).await?;
            }
            job.run(&options.session(stack.client()), &mut interrupts).await
        };
        let outcome = outcome.await;
        let outcome = outcome.inspect_err(Throwaway::note_if_full);
        if outcome.as_ref().is_err_and(|error| error.is::<UnpulledWork>()) {
            let advice = stack.how_to_restart();
            stack.keep().await?;
            return outcome.map_err(|error| anyhow::anyhow!("{error:#}\n{advice}"));
        }
        stack.stop().await;
        outcome
    }
}

impl Job {
    async fn run(self, session: &Session, interrupts: &mut Interrupts) -> Result<ExitCode> {
        let (command, streams) = self.command.parse(session)?;
        // By these two we find the lease, even if we are interrupted before its id arrives.
        let request_id = format!("run-{}", uuid::Uuid::new_v4());
        let holder = self.lease.holder.clone().unwrap_or_else(|| request_id.clone());
        let request = AcquireLeaseRequest {
            environment: self.environment,
            tenant: session.tenant(),
            request_id: request_id.clone(),
            holder: holder.clone(),
            reuse_key: self.reuse_key,
            on_expiry: self.keep.into(),
            ..self.lease.add_to(self.settings.into_request())
        };
        let find = async || {
            let request = ListLeasesRequest {
                tenant: session.tenant(),
                holder: holder.clone(),
                page_size: 1000,
                ..Default::default()
            };
            let listed =
                session.client.leases().list_leases(session.request(request)).await.ok()?;
            listed.into_inner().leases.into_iter().find(|it| it.request_id == request_id)
        };
        let lease = tokio::select! {
            lease = session.client.acquire(request) => lease?,
            never = stats::show_progress(&session.client, &find) => never,
            signal = interrupts.next() => {
                if let Some(lease) = find().await {
                    let request = ReleaseLeaseRequest { lease_id: lease.id, keep: lease.on_expiry, ..Default::default() };
                    session.client.release(request).await?;
                }
                return Ok(killed_by(signal.into()).into());
            }
        };
        super::lease::note_lost_work(&lease);

        let outcome = match &self.workspace {
            Some(workspace) => {
                match workspace.run(&session.client, &lease, command, streams, interrupts).await {
                    Err(error) if error.is::<UnpulledWork>() => {
                        return Err(workspace.rescue(lease, error).await.into());
                    }
                    outcome => outcome,
                }
            }
            None => relay(&session.client, &lease.id, command, streams, interrupts).await,
        };
        if let (Some(workspace), KeepMode::Unspecified) = (&self.workspace, self.keep) {
            workspace.forget(&lease);
        }

        let id = lease.id.clone();
        let released = match self.keep {
            KeepMode::Unspecified => lease.release().await,
            mode => lease.keep(mode).await,
        };
        if let Err(error) = released {
            output::note(format_args!(
                "the lease {id} could not be released, and will expire: {error}"
            ));
        }
        outcome.map(ExitCode::from)
    }
}
