//! A lease after it has been acquired: reading, awaiting, renewing and ending it.

use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use leasehold_proto::provider::v1::{Capability, SshAccess};
use tokio::time::{Instant, timeout_at};

use crate::Core;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::LeaseId;
use crate::states::{EndReason, KeepMode, LeaseState};
use crate::store::Written;
use crate::store::endings::Ending;
use crate::store::environments::Spec;
use crate::store::leases::Lease;
use crate::store::ledger::Address;
use crate::store::work::Queue;
use crate::watcher::News;
use crate::workers::{Description, Fault};

/// So that releasing a holder who keeps acquiring comes to an end.
const MAX_HOLDER_LEASES: usize = 50_000;

impl Core {
    pub(crate) async fn lease(&self, caller: &Caller, id: LeaseId) -> Result<Lease> {
        let lease = self.store.lease(id).await?.filter(|lease| caller.reaches(Some(&lease.tenant)));
        lease.ok_or_else(|| Error::not_found("lease", id))
    }

    pub(crate) async fn active_lease(&self, caller: &Caller, id: LeaseId) -> Result<Lease> {
        let lease = self.lease(caller, id).await?;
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
    async fn await_state(&self, mut lease: Lease, state: LeaseState) -> Result<Lease> {
        while lease.state < state {
            let (id, sandbox) = (lease.id, lease.sandbox.id);
            let mut subscription = self.watcher.subscribe(sandbox);
            loop {
                lease = self.store.lease(id).await?.ok_or_else(|| Error::not_found("lease", id))?;
                if lease.state >= state || lease.sandbox.id != sandbox {
                    break;
                }
                subscription.changed().await;
            }
        }
        Ok(lease)
    }

    pub(crate) async fn await_active(&self, lease: Lease) -> Result<Lease> {
        let lease = self.await_state(lease, LeaseState::Active).await?;
        let failure = lease.error_reason.as_deref().and_then(Reason::from_short_name);
        match (lease.state, failure, &lease.end_detail) {
            (LeaseState::Ended, Some(reason), Some(detail)) => {
                Err(about(Error::new(reason, detail), &lease))
            }
            (LeaseState::Ended, ..) => Err(ended_error(&lease)),
            _ => Ok(lease),
        }
    }

    /// Resolves, with the error that cuts its streams, once the lease has ended. An outage of the
    /// database ends no lease, so it cuts no stream.
    pub(crate) async fn lease_end(&self, lease: &Lease) -> Error {
        loop {
            match self.await_state(lease.clone(), LeaseState::Ended).await {
                Ok(ended) => return ended_error(&ended),
                Err(error) if error.reason == Reason::NotFound => return error,
                Err(_) => tokio::time::sleep(self.settings.poll_interval).await,
            }
        }
    }

    pub(crate) async fn renew(
        &self,
        caller: &Caller,
        id: LeaseId,
        ttl: Option<Duration>,
    ) -> Result<Lease> {
        if let Some(ttl) = ttl
            && let Some(revision) = self.lease(caller, id).await?.current_revision_id
        {
            check_ttl(ttl, &self.workers.revision(revision).await?.spec)?;
        }
        let tenant = caller.tenant_filter(None)?;
        if let Some(renewed) = self.store.renew_lease(tenant.as_deref(), id, ttl).await? {
            return Ok(renewed);
        }
        let lease = self.lease(caller, id).await?;
        if lease.state == LeaseState::Ended {
            return Err(ended_error(&lease));
        }
        let message = format!("the lease {id} has reached its max_expire_time; acquire a new one");
        Err(Error::new(Reason::MaxLifetimeReached, message).with("lease_id", id))
    }

    pub(crate) async fn ssh_access(
        self: &Arc<Self>,
        caller: &Caller,
        lease: &Lease,
        ttl: Duration,
    ) -> Result<SshAccess> {
        let provider = self.workers.describe_for(&lease.sandbox).await?;
        provider
            .require(Capability::SshAccess, "be reached by SSH (`leasehold shell` needs none)")?;
        let ssh =
            self.while_running(lease, || self.workers.ssh_access(&lease.sandbox, ttl)).await?;
        // Nobody gets in unrecorded, nor into what has become another lease's.
        match self.store.note_access(&caller.actor(), lease.id, ttl).await? {
            Written::Applied => Ok(ssh),
            Written::Stale => Err(ended_error(&self.lease(caller, lease.id).await?)),
        }
    }

    /// With `wait_until`, also waits for the sandbox to be gone, or kept.
    pub(crate) async fn release(
        self: &Arc<Self>,
        caller: &Caller,
        id: LeaseId,
        keep: Option<KeepMode>,
        new_key: Option<&str>,
        wait_until: Option<Instant>,
    ) -> Result<Lease> {
        if keep.is_some() {
            self.prepare_to_keep(&self.lease(caller, id).await?, keep, new_key).await?;
        }
        let actor = caller.actor();
        let ending = Ending::new(&actor, EndReason::Released).keeping(keep);
        let (lease, written) = self.end_lease(caller, id, &ending).await?;
        if keep.is_some() {
            self.wake_lane(Queue::Provision, lease.sandbox.account_id, &lease.sandbox.provider);
        }
        let Some(until) = wait_until else { return Ok(lease) };
        let is_newly_owed = keep.is_none() && written == Written::Applied;
        if !(is_newly_owed && self.hears_it_is_gone(&lease.sandbox, until).await) {
            self.await_rest(lease.sandbox.id, until).await.map_err(|error| about(error, &lease))?;
        }
        Ok(lease)
    }

    /// Waits for the first word of a teardown.
    async fn hears_it_is_gone(&self, sandbox: &Address, until: Instant) -> bool {
        let mut subscription = self.watcher.subscribe(sandbox.id);
        let until = until.min(Instant::now() + self.settings.poll_interval);
        self.workers.readiness(&sandbox.provider).await.is_ok()
            && matches!(timeout_at(until, subscription.changed()).await, Ok(Some(News::Gone)))
    }

    /// It is `Stale` if the lease had ended before.
    pub(crate) async fn end_lease(
        self: &Arc<Self>,
        caller: &Caller,
        id: LeaseId,
        ending: &Ending<'_>,
    ) -> Result<(Lease, Written)> {
        let tenant = caller.tenant_filter(None)?;
        // A second try is needed only if the sandbox was replaced during the first.
        for _ in 0..3 {
            if let Some(ended) = self.store.end_lease(ending, tenant.as_deref(), id).await? {
                self.teardown_is_owed(&ended.sandbox);
                return Ok((ended, Written::Applied));
            }
            let lease = self.lease(caller, id).await?;
            if lease.state == LeaseState::Ended {
                return Ok((lease, Written::Stale));
            }
        }
        Err(Error::conflict("the lease"))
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
        match self.workers.describe_for(&lease.sandbox).await {
            Ok(provider) => require_keep(&provider, keep)?,
            // A release does not wait for a worker. The stop does.
            Err(Fault::NotSent(_)) => {}
            Err(fault) => return Err(fault.into()),
        }
        let Some(key) = new_key else { return Ok(()) };
        self.store.set_reuse_key(lease.id, key).await.map_err(|error| match error.reason {
            Reason::ReuseKeyBusy => {
                let message =
                    "another sandbox has this reuse key; choose another. The lease lives on";
                about(Error::new(error.reason, message), lease)
            }
            _ => error,
        })
    }

    pub(crate) async fn release_holder(
        self: &Arc<Self>,
        caller: &Caller,
        tenant: &str,
        holder: &str,
        wait_until: Option<Instant>,
    ) -> Result<Vec<LeaseId>> {
        let actor = caller.actor();
        let ending = Ending::new(&actor, EndReason::Released)
            .because("all its holder's leases were released")
            .keeping_as_on_expiry();
        let mut ended = Vec::new();
        loop {
            let ids = self.store.unended_leases_of_holder(tenant, holder).await?;
            if ids.is_empty() {
                break;
            } else if ended.len() >= MAX_HOLDER_LEASES {
                let message = format!(
                    "{} leases were released, and the holder has more; call again",
                    ended.len()
                );
                return Err(Error::new(Reason::Conflict, message));
            }
            let batch = self.store.end_leases(&ending, &ids).await?;
            batch.iter().for_each(|it| self.teardown_is_owed(&it.sandbox));
            ended.extend(batch.iter().map(|it| (it.id, it.sandbox.id)));
        }
        if let Some(until) = wait_until {
            for &(_, sandbox) in &ended {
                self.await_rest(sandbox, until).await?;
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

pub(super) fn require_keep(provider: &Description, keep: Option<KeepMode>) -> Result<()> {
    if keep == Some(KeepMode::Stopped) {
        provider.require(Capability::Stop, "keep a sandbox stopped")?;
        provider.require(Capability::Start, "keep a sandbox stopped")?;
    }
    Ok(())
}

pub(super) fn ended_error(lease: &Lease) -> Error {
    let reason = lease.end_reason.map(|reason| reason.to_string()).unwrap_or_default();
    let detail = lease.end_detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let message = format!("the lease {} has ended ({reason}{detail}); acquire a new one", lease.id);
    about(Error::new(Reason::LeaseEnded, message), lease)
}

pub(super) fn about(error: Error, lease: &Lease) -> Error {
    let error = error.with("lease_id", lease.id).with("sandbox_id", lease.sandbox.id);
    match lease.end_reason {
        Some(reason) => error.with("end_reason", reason),
        None => error,
    }
}
