//! The files of an active lease's sandbox.
//!
//! The agent does the work. A worker's own sync carries archives where it declares that, and a
//! [`script`] stands in where there is no agent.

mod as_archive;
mod commands;
mod script;
mod single;
mod sync_in;
mod trees;

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use leasehold_proto::provider::v1::Capability;
use leasehold_workspace as workspace;

use self::script::Shell;
use super::agents::{Agents, failed};
use super::exec::Commands;
use super::sandbox_calls::{Items, SandboxCalls};
use crate::error::{Error, Reason, Result};
use crate::store::leases::Lease;
use crate::workers::Workers;
pub(crate) use crate::workers::sync::{Inbound, Outbound};

/// How long a caller may neither send nor read before its transfer is given up.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub(crate) struct Files {
    pub(crate) workers: Arc<Workers>,
    pub(crate) calls: Arc<SandboxCalls>,
    pub(crate) agents: Arc<Agents>,
    pub(crate) commands: Arc<Commands>,
}

impl Files {
    async fn worker_can(&self, lease: &Lease, capability: Capability) -> Result<bool> {
        Ok(self.workers.describe_for(lease.revision_id).await?.can(capability))
    }

    /// What does the work of `native` in a sandbox without an agent.
    async fn shell(&self, lease: &Lease, native: Capability) -> Result<Shell> {
        let provider = self.workers.describe_for(lease.revision_id).await?;
        if provider.can(Capability::Exec) {
            return Ok(Shell::new(&self.commands, lease, provider.can(Capability::ExecBinarySafe)));
        }
        let (provider, native) = (&lease.provider, native.short_name());
        let message = format!(
            "the provider {provider} has neither {native} nor EXEC, so files cannot move; use a \
             provider that has one"
        );
        let error = Error::new(Reason::SyncUnsupported, message);
        Err(error.with("provider", provider).with("capability", native))
    }

    /// A stream for the caller, which fails once the `cost`s of its items pass `limit`.
    fn bounded<T: Send + 'static>(
        &self,
        lease: &Lease,
        items: Items<T>,
        mut limit: u64,
        cost: fn(&T) -> u64,
    ) -> Items<T> {
        let spend = move |item: T| {
            let left = limit.checked_sub(cost(&item).max(1)).inspect(|left| limit = *left);
            std::future::ready(left.map(|_| item).ok_or_else(|| failed("does not stop sending")))
        };
        self.calls.until_lease_end(lease, STALL_TIMEOUT, items.and_then(spend).boxed())
    }
}

impl From<workspace::Error> for Error {
    fn from(error: workspace::Error) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}
