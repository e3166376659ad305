//! The part of `leasehold run` that `--workspace` adds: a push before the command, and a pull after.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use leasehold_client::Client;
use leasehold_client::v1::{Command, ErrorReason, Lease, RenewLeaseRequest};
use leasehold_client::workspace::{Push, SyncOptions, forget_baseline};

use super::workspace::SyncFlags;
use crate::interrupts::Interrupts;
use crate::relay::{killed_by, relay};
use crate::transfer;

/// How long a person gets to try again.
const GRACE: Duration = Duration::from_secs(60 * 60);
const RENEW_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Workspace {
    dir: PathBuf,
    options: SyncOptions,
}

/// The work is still in the sandbox, which must therefore not be released. It says what to do.
#[derive(Debug)]
pub(super) struct Stranded(String);

impl fmt::Display for Stranded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Stranded {}

impl Workspace {
    pub(super) fn new(dir: &Path, flags: SyncFlags) -> Result<Self> {
        let dir = dir.canonicalize().with_context(|| format!("cannot use --workspace {dir:?}"))?;
        ensure!(dir.is_dir(), "--workspace {dir:?} is not a directory");
        Ok(Self { dir, options: flags.options(false) })
    }

    /// Returns the command's exit code. The pull follows however the command ends.
    pub(super) async fn run(
        &self,
        client: &Client,
        lease: &Lease,
        mut command: Command,
        tty: bool,
        interrupts: &mut Interrupts,
    ) -> Result<u8> {
        let pushing = client.push(&lease.id, Push::new(&self.dir), &self.options);
        let pushed = match transfer::watch("pushing", &self.options, interrupts, pushing).await? {
            Ok(pushed) => pushed,
            Err(signal) => return Ok(killed_by(signal.into())),
        };
        transfer::summarize_push(&pushed, false);
        if let Some(staged) = pushed.workspace {
            command.cwd = Path::new(&staged.directory).join(&command.cwd).to_string_lossy().into();
        }

        let outcome = relay(client, &lease.id, command, tty, interrupts).await;

        match self.pull(client, lease, interrupts).await {
            Ok(()) => outcome,
            Err(cause) if has_ended(&cause) => Err(cause.context("the work is lost")),
            Err(cause) => Err(self.strand(client, lease, &cause).await.into()),
        }
    }

    async fn pull(
        &self,
        client: &Client,
        lease: &Lease,
        interrupts: &mut Interrupts,
    ) -> Result<()> {
        let pulling = client.pull(&lease.id, &self.dir, &self.options);
        let pulled = transfer::watch("pulling", &self.options, interrupts, pulling).await?;
        let pulled = pulled.map_err(|_| anyhow!("the pull was interrupted"))?;
        transfer::summarize_pull(&pulled, false);
        ensure!(pulled.is_complete(), "some of it could not be read");
        Ok(())
    }

    async fn strand(&self, client: &Client, lease: &Lease, cause: &anyhow::Error) -> Stranded {
        let id = &lease.id;
        let renew = RenewLeaseRequest { lease_id: id.clone(), ttl: GRACE.try_into().ok() };
        let lasts =
            match tokio::time::timeout(RENEW_TIMEOUT, client.leases().renew_lease(renew)).await {
                Ok(Ok(_)) => "for an hour",
                _ => "until its lease expires",
            };
        let store =
            self.options.baseline_dir.iter().map(|dir| format!(" --baseline-dir {}", quoted(dir)));
        let flags: String = store.chain(self.options.no_git.then(|| " --no-git".into())).collect();
        let keep = if lease.reuse_key.is_empty() { "" } else { " --keep" };
        Stranded(format!(
            "the work could not all be brought back: {cause:#}\nThe sandbox is kept {lasts}. To try \
             again:\n  leasehold pull {id} {}{flags}\n  leasehold lease release {id}{keep}",
            quoted(&self.dir)
        ))
    }

    /// A baseline that stays behind is only clutter, and expires.
    pub(super) fn forget(&self, lease: &Lease) {
        forget_baseline(&lease.sandbox_id, &self.dir, &self.options).ok();
    }
}

fn has_ended(error: &anyhow::Error) -> bool {
    let reason = error.downcast_ref().and_then(leasehold_client::Error::reason);
    matches!(reason, Some(ErrorReason::LeaseEnded | ErrorReason::SandboxUnrecoverable))
}

/// A path as it can be pasted into a shell.
pub(super) fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).map(Into::into).unwrap_or_default()
}
