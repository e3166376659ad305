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

use self::fallback::Shell;
use super::exec::Command;
use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::store::leases::Lease;
use crate::workers::Fault;
pub(crate) use crate::workers::sync::{Inbound, Outbound};

/// How long a caller may neither send nor read before its transfer is given up.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// A stream that ends at its first error.
pub(crate) type Flow<T> = BoxStream<'static, Result<T>>;

impl Core {
    /// `None` if the worker does `native` itself.
    async fn fallback_for(
        self: &Arc<Self>,
        lease: &Lease,
        native: Capability,
    ) -> Result<Option<Shell>> {
        let provider = self.workers.describe_for(&lease.sandbox).await?;
        if provider.can(native) {
            return Ok(None);
        }
        if provider.can(Capability::Exec) {
            return Ok(Some(Shell::new(self, lease, provider.can(Capability::ExecBinarySafe))));
        }
        let (provider, native) = (&lease.sandbox.provider, native.short_name());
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
    ) -> Result<Flow<Vec<Entry>>> {
        Matcher::new(&rules)?;
        let entries = match self.fallback_for(lease, Capability::Scan).await? {
            Some(shell) => fallback::scan(shell, directory, rules),
            None => {
                self.native(lease, || self.workers.scan(&lease.sandbox, &directory, &rules)).await?
            }
        };
        Ok(self.until_lease_end(lease, entries))
    }

    pub(crate) async fn sync_out(
        self: &Arc<Self>,
        lease: &Lease,
        directory: RelPath,
        paths: Vec<RelPath>,
    ) -> Result<Flow<Outbound>> {
        let paths = outermost(paths);
        let parts = match self.fallback_for(lease, Capability::SyncOut).await? {
            Some(shell) => fallback::sync_out(shell, &directory, &paths),
            None => {
                self.native(lease, || self.workers.sync_out(&lease.sandbox, &directory, &paths))
                    .await?
            }
        };
        Ok(self.until_lease_end(lease, parts))
    }

    pub(crate) async fn sync_in(
        self: &Arc<Self>,
        lease: &Lease,
        directory: RelPath,
        parts: Flow<Inbound>,
        commands: Vec<Command>,
    ) -> Result<()> {
        if !commands.is_empty() {
            self.workers
                .describe_for(&lease.sandbox)
                .await?
                .require(Capability::Exec, "run commands")?;
        }
        let shell = self.fallback_for(lease, Capability::SyncIn).await?;
        let (core, held) = (self.clone(), lease.clone());
        // A task of its own outlives a cancelled call, so that the half that came is cleared away.
        let unpacking = async move {
            let unpack = async {
                let Some(shell) = shell else {
                    return core.native_in(&held, &directory, parts).await;
                };
                fallback::sync_in(shell, directory.clone(), parts).await
            };
            tokio::select! { done = unpack => done, ended = core.lease_end(&held) => Err(ended) }
        };
        tokio::spawn(unpacking.in_current_span()).await.map_err(Error::internal)??;
        for (index, command) in commands.into_iter().enumerate() {
            self.run_after_upload(lease, index, command).await?;
        }
        Ok(())
    }

    async fn native_in(
        self: &Arc<Self>,
        lease: &Lease,
        directory: &RelPath,
        parts: Flow<Inbound>,
    ) -> Result<()> {
        let upload =
            self.while_running(lease, || self.workers.sync_in(&lease.sandbox, directory)).await?;
        match upload.send(parts).await {
            Ok(()) => Ok(()),
            Err(fault) => Err(self.explain(lease, fault).await),
        }
    }

    async fn native<T: Send + 'static, F>(
        self: &Arc<Self>,
        lease: &Lease,
        open: impl Fn() -> F,
    ) -> Result<Flow<T>>
    where
        F: Future<Output = Result<BoxStream<'static, Result<T, Fault>>, Fault>>,
    {
        let items = tokio::select! {
            items = self.while_running(lease, open) => items?,
            ended = self.lease_end(lease) => return Err(ended),
        };
        let held = Arc::new((self.clone(), lease.clone()));
        let explain = move |fault| {
            let held = held.clone();
            async move { Err(held.0.explain(&held.1, fault).await) }
        };
        Ok(items.or_else(explain).boxed())
    }

    /// Drives `flow` in a task of its own, so that it is dropped at the lease's end even if nobody reads.
    fn until_lease_end<T: Send + 'static>(
        self: &Arc<Self>,
        lease: &Lease,
        mut flow: Flow<T>,
    ) -> Flow<T> {
        let (sender, items) = mpsc::channel(2);
        let (core, lease) = (self.clone(), lease.clone());
        let driving = async move {
            let forwarded = sender.clone();
            let forward = async move {
                while let Some(item) = flow.try_next().await? {
                    let sent = forwarded.send_timeout(Ok(item), STALL_TIMEOUT).await;
                    sent.or(Err(workspace::Error::Incomplete))?;
                }
                Ok(())
            };
            let outcome = tokio::select! {
                outcome = forward => outcome,
                ended = core.lease_end(&lease) => Err(ended),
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
