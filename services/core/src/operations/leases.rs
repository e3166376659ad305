//! A lease after it has been acquired: reading, waiting for, renewing and ending it.

use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use leasehold_proto::provider::v1::Capability;
use tokio::time::Instant;

use super::cleanups::Cleanups;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::LeaseId;
use crate::policy::lease_end::Cause;
use crate::refusals::old_replicas_would;
use crate::scheduler::Scheduler;
use crate::states::{KeepMode, LeaseState};
use crate::store::claims::Queue;
use crate::store::environments::Spec;
use crate::store::lease_ends::Selection;
use crate::store::leases::Lease;
use crate::store::{self, Store, Written};
use crate::watcher::Watcher;
use crate::workers::{CallError, Description, Workers};

/// So that releasing a holder who keeps acquiring comes to an end.
const MAX_HOLDER_LEASES: usize = 50_000;

pub(crate) struct Leases {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) cleanups: Arc<Cleanups>,
    pub(crate) poll_interval: Duration,
}

impl Leases {
    pub(crate) async fn get(&self, caller: &Caller, id: LeaseId) -> Result<Lease> {
        let lease = self.store.lease(id).await?.filter(|lease| caller.can_use(lease));
        lease.ok_or_else(|| Error::not_found("lease", id))
    }

    pub(crate) async fn get_active(&self, caller: &Caller, id: LeaseId) -> Result<Lease> {
        let lease = self.get(caller, id).await?;
        match lease.state {
            LeaseState::Active => Ok(lease),
            LeaseState::Ended => Err(ended_error(&lease)),
            LeaseState::Acquiring => {
                let message = format!("the lease {id} is still acquiring; WaitLease waits for it");
                Err(Error::new(Reason::LeaseNotActive, message).with("lease_id", id))
            }
        }
    }

    /// Waits until the lease is in `state` or past it. Its expiry bounds the wait.
    pub(super) async fn wait_for_state(&self, lease: Lease, state: LeaseState) -> Result<Lease> {
        self.wait_until(lease, |lease| lease.state >= state).await
    }

    /// `holds` is asked after each change of the lease's state or its sandbox's.
    pub(super) async fn wait_until(
        &self,
        mut lease: Lease,
        holds: impl Fn(&Lease) -> bool,
    ) -> Result<Lease> {
        while !holds(&lease) {
            let (id, sandbox) = (lease.id, lease.sandbox_id);
            let mut subscription = self.watcher.subscribe(sandbox);
            loop {
                lease = self.store.lease(id).await?.ok_or_else(|| Error::not_found("lease", id))?;
                if holds(&lease) || lease.sandbox_id != sandbox {
                    break;
                }
                subscription.changed().await;
            }
        }
        Ok(lease)
    }

    pub(crate) async fn wait_until_active(&self, lease: Lease) -> Result<Lease> {
        let lease = self.wait_for_state(lease, LeaseState::Active).await?;
        let failure = lease.error_reason.as_deref().and_then(Reason::from_short_name);
        match (lease.state, failure, &lease.end_detail) {
            (LeaseState::Ended, Some(reason), Some(detail)) => {
                Err(with_ids(Error::new(reason, detail), &lease))
            }
            (LeaseState::Ended, ..) => Err(ended_error(&lease)),
            _ => Ok(lease),
        }
    }

    /// Resolves, with the error that cuts its streams, once the lease has ended. An outage of the
    /// database ends no lease, so it cuts no stream.
    pub(super) async fn wait_until_ended(&self, lease: &Lease) -> Error {
        loop {
            match self.wait_for_state(lease.clone(), LeaseState::Ended).await {
                Ok(ended) => return ended_error(&ended),
                Err(error) if error.reason == Reason::NotFound => return error,
                Err(_) => tokio::time::sleep(self.poll_interval).await,
            }
        }
    }

    /// If the database cannot say, the lease counts as live.
    pub(super) async fn ensure_not_ended(&self, lease: &Lease) -> Result<()> {
        match self.store.lease(lease.id).await {
            Ok(Some(lease)) if lease.state == LeaseState::Ended => Err(ended_error(&lease)),
            _ => Ok(()),
        }
    }

    pub(crate) async fn renew(
        &self,
        caller: &Caller,
        id: LeaseId,
        ttl: Option<Duration>,
    ) -> Result<Lease> {
        if let Some(ttl) = ttl
            && let Some(revision) = self.get(caller, id).await?.current_revision_id
        {
            check_ttl(ttl, &self.workers.revision(revision).await?.spec)?;
        }
        if let Some(renewed) = self.store.renew_lease(caller.tenant.as_deref(), id, ttl).await? {
            return Ok(renewed);
        }
        let lease = self.get(caller, id).await?;
        if lease.state == LeaseState::Ended {
            return Err(ended_error(&lease));
        }
        let message = format!("the lease {id} has reached its max_expire_time; acquire a new one");
        Err(Error::new(Reason::MaxLifetimeReached, message).with("lease_id", id))
    }

    /// With a `deadline`, also waits for the sandbox to be gone, or kept. It is `Stale` if the
    /// lease had ended before.
    pub(crate) async fn release(
        &self,
        caller: &Caller,
        id: LeaseId,
        keep: Option<KeepMode>,
        new_key: Option<&str>,
        deadline: Option<Instant>,
    ) -> Result<(Lease, Written)> {
        if keep.is_some() {
            self.prepare_to_keep(&self.get(caller, id).await?, keep, new_key).await?;
        }
        let (lease, written) = self.end(caller, id, Cause::Released(keep)).await?;
        if keep.is_some() {
            self.scheduler.wake(Queue::Provision, lease.account_id, &lease.provider);
        }
        let Some(deadline) = deadline else { return Ok((lease, written)) };
        let is_newly_pending = keep.is_none() && written == Written::Applied;
        if !(is_newly_pending && self.cleanups.is_gone_soon(lease.sandbox(), deadline).await) {
            let done = self.cleanups.wait_until_done(lease.sandbox_id, deadline);
            done.await.map_err(|error| with_ids(error, &lease))?;
        }
        Ok((lease, written))
    }

    /// It is `Stale` if the lease had ended before.
    pub(super) async fn end(
        &self,
        caller: &Caller,
        id: LeaseId,
        cause: Cause<'_>,
    ) -> Result<(Lease, Written)> {
        let (actor, tenant) = (caller.actor(), caller.tenant.as_deref());
        // A second try is needed only if the sandbox was replaced during the first.
        for _ in 0..3 {
            if let Some(ended) = self.try_end(&actor, tenant, id, cause).await? {
                return Ok((ended, Written::Applied));
            }
            let lease = self.get(caller, id).await?;
            if lease.state == LeaseState::Ended {
                return Ok((lease, Written::Stale));
            }
        }
        Err(Error::conflict("the lease"))
    }

    /// `None` if the tenant has no such lease, it has ended, or its sandbox was just replaced.
    pub(super) async fn try_end(
        &self,
        actor: &str,
        tenant: Option<&str>,
        id: LeaseId,
        cause: Cause<'_>,
    ) -> Result<Option<Lease>> {
        let selection = Selection::Ids { ids: &[id], tenant };
        let ended = match cause {
            // Its outcome depends on nothing in the lease, so it can skip the read and join a batch.
            Cause::Released(None) => {
                self.store.release_and_clean_up(actor, tenant, id, self.scheduler.clone()).await?
            }
            _ => self.store.end_leases(selection, cause.by(actor)).await?.pop(),
        };
        Ok(ended.inspect(|lease| match lease.claim {
            Some(_) => self.watcher.notify(lease.sandbox_id),
            None => self.scheduler.wake_cleanup(lease.sandbox()),
        }))
    }

    async fn prepare_to_keep(
        &self,
        lease: &Lease,
        keep: Option<KeepMode>,
        new_key: Option<&str>,
    ) -> Result<()> {
        if lease.state == LeaseState::Ended {
            return Ok(());
        }
        if lease.reuse_key.is_none() && new_key.is_none() {
            return Err(Error::invalid(
                "keep",
                "needs a reuse_key, as the lease was acquired without one",
            ));
        }
        match self.workers.describe_for(lease.revision_id).await {
            Ok(provider) => require_keep(&self.store, &provider, keep).await?,
            // A release does not wait for a worker. The stop does.
            Err(CallError::NotSent(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let Some(key) = new_key else { return Ok(()) };
        match self.store.set_reuse_key(lease.id, key).await {
            Err(store::Error::ReuseKeyBusy) => {
                let holder = self.store.sandbox_under_key(
                    lease.tenant.clone(),
                    lease.environment.clone(),
                    key.into(),
                );
                Err(crate::refusals::reuse_key_busy(
                    holder.await?,
                    "choose another. This lease lives on",
                ))
            }
            set => Ok(set?),
        }
    }

    pub(crate) async fn release_holder(
        &self,
        caller: &Caller,
        tenant: &str,
        holder: &str,
        deadline: Option<Instant>,
    ) -> Result<Vec<LeaseId>> {
        let actor = caller.actor();
        let mut ended = Vec::new();
        loop {
            let ids = self.store.leases_of_holder(tenant, holder).await?;
            if ids.is_empty() {
                break;
            } else if ended.len() >= MAX_HOLDER_LEASES {
                let message = format!(
                    "{} leases were released, and the holder has more; call again",
                    ended.len()
                );
                return Err(Error::new(Reason::Conflict, message));
            }
            let selection = Selection::Ids { ids: &ids, tenant: None };
            let batch = self.store.end_leases(selection, Cause::HolderReleased.by(&actor)).await?;
            batch.iter().for_each(|it| self.scheduler.wake_cleanup(it.sandbox()));
            ended.extend(batch.iter().map(|it| (it.id, it.sandbox_id)));
        }
        if let Some(deadline) = deadline {
            for &(_, sandbox) in &ended {
                self.cleanups.wait_until_done(sandbox, deadline).await?;
            }
        }
        Ok(ended.into_iter().map(|(lease, _)| lease).collect())
    }
}

pub(super) fn check_ttl(ttl: Duration, spec: &Spec) -> Result<Duration> {
    if ttl > spec.max_ttl {
        let limit = format_duration(spec.max_ttl);
        let problem =
            format!("is past the environment's limit of {limit}; ask for less, and renew");
        return Err(Error::invalid("ttl", problem));
    }
    Ok(ttl)
}

pub(super) async fn require_keep(
    store: &Store,
    provider: &Description,
    keep: Option<KeepMode>,
) -> Result<()> {
    let (needed, action) = match keep {
        Some(KeepMode::Stopped) => (Capability::Stop, "keep a sandbox stopped"),
        Some(KeepMode::Frozen) if store.has_old_replicas().await? => {
            return Err(old_replicas_would("stop a sandbox that is to be frozen"));
        }
        Some(KeepMode::Frozen) => (Capability::Freeze, "keep a sandbox frozen"),
        Some(KeepMode::Running) | None => return Ok(()),
    };
    provider.require(needed, action)?;
    provider.require(Capability::Start, action)
}

pub(super) fn ended_error(lease: &Lease) -> Error {
    let reason = lease.end_reason.map(|reason| reason.to_string()).unwrap_or_default();
    let detail = lease.end_detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let message = format!("the lease {} has ended ({reason}{detail}); acquire a new one", lease.id);
    with_ids(Error::new(Reason::LeaseEnded, message), lease)
}

pub(super) fn with_ids(error: Error, lease: &Lease) -> Error {
    let error = error.with("lease_id", lease.id).with("sandbox_id", lease.sandbox_id);
    match lease.end_reason {
        Some(reason) => error.with("end_reason", reason),
        None => error,
    }
}
