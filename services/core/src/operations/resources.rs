//! Finding a sandbox or a template in the ledger, and destroying a sandbox on request.

use std::sync::Arc;

use super::leases::Leases;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::policy::lease_end::Cause;
use crate::scheduler::Scheduler;
use crate::states::ResourceState::*;
use crate::states::{ResourceKind, Role};
use crate::store::resources::Resource;
use crate::store::{Store, Written};

pub(crate) struct Resources {
    pub(crate) store: Store,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) leases: Arc<Leases>,
}

impl Resources {
    /// `kind` is `None` where either will do.
    pub(crate) async fn get(
        &self,
        caller: &Caller,
        kind: Option<ResourceKind>,
        id: ResourceId,
    ) -> Result<Resource> {
        let is_match = |it: &Resource| {
            caller.can_access(it.tenant.as_deref()) && kind.is_none_or(|kind| kind == it.kind)
        };
        let name = if kind == Some(ResourceKind::Template) { "template" } else { "sandbox" };
        self.store.resource(id).await?.filter(is_match).ok_or_else(|| Error::not_found(name, id))
    }

    pub(crate) async fn sandbox_under_key(
        &self,
        tenant: String,
        environment: String,
        key: String,
    ) -> Result<ResourceId> {
        let missing =
            Error::not_found("sandbox", format!("under that key in the environment {environment}"));
        self.store.sandbox_under_key(tenant, environment, key).await?.map(|it| it.id).ok_or(missing)
    }

    /// Sends a sandbox, or an orphan of either kind, to cleanup. It is `Stale` if that had been done.
    pub(crate) async fn destroy(
        &self,
        caller: &Caller,
        id: ResourceId,
        revoke_lease: bool,
    ) -> Result<Written> {
        let (actor, mut written) = (caller.actor(), Written::Stale);
        if caller.is_operator() {
            let adopted = self.store.adopt_orphans(&actor, Some(id), None).await?;
            self.scheduler.wake_cleanups(&adopted);
            if !adopted.is_empty() {
                return Ok(Written::Applied);
            }
        }
        for _ in 0..10 {
            let row = self.get(caller, None, id).await?;
            match (row.state, row.lease_id) {
                (PendingCleanup | Unconfirmed | Destroyed | Abandoned, _) => return Ok(written),
                (state, _)
                    if caller.role == Role::Caller
                        && !(matches!(state, Parking | Idle) && row.reuse_key.is_some()) =>
                {
                    let message = "a caller's key can destroy only a sandbox that is kept under a reuse key; \
                                   if it has a lease, release that";
                    return Err(Error::new(Reason::PermissionDenied, message));
                }
                _ if row.kind == ResourceKind::Template => {
                    let problem = "names a template; use `leasehold template delete`";
                    return Err(Error::invalid("sandbox_id", problem));
                }
                (Creating | Leased, Some(lease)) if revoke_lease => {
                    let cause = Cause::Revoked("its sandbox was destroyed");
                    written = self.leases.end(caller, lease, cause).await?.1;
                }
                (Creating | Leased, Some(lease)) => {
                    let message = format!(
                        "the sandbox {id} has the lease {lease}; release that, or set revoke_lease"
                    );
                    return Err(Error::new(Reason::WrongState, message).with("lease_id", lease));
                }
                _ => {
                    let reason = "it was destroyed on request";
                    written = self.store.send_to_cleanup(&actor, reason, &row, None).await?;
                    self.scheduler.wake_cleanup(row.locator());
                }
            }
        }
        Err(Error::conflict("the sandbox"))
    }
}
