//! Moving and listing the files of an active lease's sandbox: through the worker's own sync where it
//! declares that, and otherwise over its exec. Scan, in and out are each chosen on their own.

mod commands;
mod fallback;
mod single;

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use leasehold_proto::provider::v1::Capability;
use leasehold_workspace::{self as workspace, Entry, Matcher, RelPath, Rules};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tracing::Instrument;

use self::commands::run_after_upload;
use self::fallback::Shell;
use super::exec::{Command, Commands};
use super::leases::Leases;
use super::sandbox_calls::SandboxCalls;
use crate::error::{Error, Reason, Result};
use crate::store::leases::Lease;
pub(crate) use crate::workers::sync::{Inbound, Outbound};
use crate::workers::{CallError, Workers};

/// How long a caller may neither send nor read before its transfer is given up.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// A stream that ends at its first error.
pub(crate) type Items<T> = BoxStream<'static, Result<T>>;

pub(crate) struct Files {
    pub(crate) workers: Arc<Workers>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) calls: Arc<SandboxCalls>,
    pub(crate) commands: Arc<Commands>,
}

impl Files {
    /// `None` if the worker does `native` itself.
    async fn fallback_for(&self, lease: &Lease, native: Capability) -> Result<Option<Shell>> {
        let provider = self.workers.describe_for(lease.revision_id).await?;
        if provider.can(native) {
            return Ok(None);
        }
        if provider.can(Capability::Exec) {
            return Ok(Some(Shell::new(
                &self.commands,
                lease,
                provider.can(Capability::ExecBinarySafe),
            )));
        }
        let (provider, native) = (&lease.provider, native.short_name());
        let message = format!(
            "the provider {provider} has neither {native} nor EXEC, so files cannot move; use a \
             provider that has one"
        );
        let error = Error::new(Reason::SyncUnsupported, message);
        Err(error.with("provider", provider).with("capability", native))
    }

    pub(crate) async fn scan(
        self: &Arc<Self>,
        lease: &Lease,
        directory: RelPath,
        rules: Rules,
    ) -> Result<Items<Vec<Entry>>> {
        Matcher::new(&rules)?;
        let entries = match self.fallback_for(lease, Capability::Scan).await? {
            Some(shell) => fallback::scan(shell, directory, rules),
            None => {
                self.native(lease, || self.workers.scan(lease.sandbox(), &directory, &rules))
                    .await?
            }
        };
        Ok(self.until_lease_end(lease, entries))
    }

    pub(crate) async fn sync_out(
        self: &Arc<Self>,
        lease: &Lease,
        directory: RelPath,
        paths: Vec<RelPath>,
    ) -> Result<Items<Outbound>> {
        let paths = outermost(paths);
        let parts = match self.fallback_for(lease, Capability::SyncOut).await? {
            Some(shell) => fallback::sync_out(shell, &directory, &paths),
            None => {
                self.native(lease, || self.workers.sync_out(lease.sandbox(), &directory, &paths))
                    .await?
            }
        };
        Ok(self.until_lease_end(lease, parts))
    }

    pub(crate) async fn sync_in(
        self: &Arc<Self>,
        lease: &Lease,
        directory: RelPath,
        parts: Items<Inbound>,
        commands: Vec<Command>,
    ) -> Result<()> {
        if !commands.is_empty() {
            self.workers
                .describe_for(lease.revision_id)
                .await?
                .require(Capability::Exec, "run commands")?;
        }
        let shell = self.fallback_for(lease, Capability::SyncIn).await?;
        let (this, held) = (self.clone(), lease.clone());
        // A task of its own outlives a cancelled call, so that a partial upload is cleared away.
        let unpacking = async move {
            let unpack = async {
                let Some(shell) = shell else {
                    return this.native_in(&held, &directory, parts).await;
                };
                fallback::sync_in(shell, directory.clone(), parts).await
            };
            tokio::select! { done = unpack => done, ended = this.leases.wait_until_ended(&held) => Err(ended) }
        };
        tokio::spawn(unpacking.in_current_span()).await.map_err(Error::internal)??;
        for (index, command) in commands.into_iter().enumerate() {
            run_after_upload(&self.commands, lease, index, command).await?;
        }
        Ok(())
    }

    async fn native_in(
        &self,
        lease: &Lease,
        directory: &RelPath,
        parts: Items<Inbound>,
    ) -> Result<()> {
        let upload =
            self.calls.call(lease, || self.workers.sync_in(lease.sandbox(), directory)).await?;
        match upload.send(parts).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.calls.handle_failure(lease, error).await),
        }
    }

    async fn native<T: Send + 'static, F>(
        self: &Arc<Self>,
        lease: &Lease,
        open: impl Fn() -> F,
    ) -> Result<Items<T>>
    where
        F: Future<Output = Result<BoxStream<'static, Result<T, CallError>>, CallError>>,
    {
        let items = tokio::select! {
            items = self.calls.call(lease, open) => items?,
            ended = self.leases.wait_until_ended(lease) => return Err(ended),
        };
        let held = Arc::new((self.clone(), lease.clone()));
        let handle = move |error| {
            let held = held.clone();
            async move { Err(held.0.calls.handle_failure(&held.1, error).await) }
        };
        Ok(items.or_else(handle).boxed())
    }

    /// Drives `source` in a task of its own, so that it is dropped at the lease's end even if nobody reads.
    fn until_lease_end<T: Send + 'static>(
        self: &Arc<Self>,
        lease: &Lease,
        mut source: Items<T>,
    ) -> Items<T> {
        let (sender, items) = mpsc::channel(2);
        let (this, lease) = (self.clone(), lease.clone());
        let driving = async move {
            let forwarded = sender.clone();
            let forward = async move {
                while let Some(item) = source.try_next().await? {
                    let sent = forwarded.send_timeout(Ok(item), STALL_TIMEOUT).await;
                    sent.or(Err(workspace::Error::Incomplete))?;
                }
                Ok(())
            };
            let outcome = tokio::select! {
                outcome = forward => outcome,
                ended = this.leases.wait_until_ended(&lease) => Err(ended),
                () = sender.closed() => return,
            };
            if let Err(error) = outcome {
                sender.send(Err(error)).await.ok();
            }
        };
        tokio::spawn(driving.in_current_span());
        ReceiverStream::new(items).boxed()
    }
}

/// Drops the paths that others cover, so that nothing is packed twice. None at all means the root.
fn outermost(paths: Vec<RelPath>) -> Vec<RelPath> {
    let all: std::collections::BTreeSet<_> = paths.into_iter().collect();
    if all.first().is_none_or(RelPath::is_root) {
        return vec![RelPath::default()];
    }
    all.iter().filter(|path| !path.ancestors().any(|dir| all.contains(dir))).cloned().collect()
}

impl From<workspace::Error> for Error {
    fn from(error: workspace::Error) -> Self {
        let reason = match error {
            workspace::Error::Invalid(_) => Reason::InvalidArgument,
            workspace::Error::Limit(_) => Reason::SyncLimitExceeded,
            workspace::Error::NotFound(_) => Reason::FileNotFound,
            workspace::Error::Incomplete => Reason::TransferIncomplete,
            _ => Reason::FileError,
        };
        Self::new(reason, error.to_string())
    }
}
