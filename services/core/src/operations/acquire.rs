//! Acquire: check what can be checked, commit the lease and its sandbox's row, and only then start
//! the step that makes the sandbox ready.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use humantime::format_duration;
use leasehold_proto::provider::v1::Capability;
use tokio::time::Instant;
use tracing::{Instrument, Span, field};

use super::budgets::ensure_within_budget;
use super::cleanups::Cleanups;
use super::environments::{Environments, ensure_active};
use super::leases::{Leases, check_ttl, ended_error, require_keep};
use super::queue::Queue;
use crate::cache::Loads;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::limits::{ConcurrencyLimit, Permit};
use crate::metrics::Metrics;
use crate::policy::recipes::check_kept;
use crate::policy::sandboxes::{plan, reuse};
use crate::policy::sleep;
use crate::refusals::{old_replicas_would, reuse_key_busy};
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::states::{EndReason, LeaseState, Origin, ResourceState};
use crate::store::claims::Claimed;
use crate::store::environments::Environment;
use crate::store::leases::Lease;
use crate::store::placement::{Choices, NewLease, Placed, Placement, trace_parent};
use crate::store::sourcing::SandboxPlan;
use crate::store::{self, Quota, Store, UNQUEUED};
use crate::watcher::{StepResult, Subscription, Watcher};
use crate::workers::Workers;

/// How long an acquire waits for the sandbox under its key to finish stopping.
const PARKING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it waits for a pooled sandbox to give way, and the pool then stays short.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(20);
const SLOW_CHECK: Duration = Duration::from_millis(50);
/// How often it starts over because something changed under it.
pub(super) const MAX_ROUNDS: usize = 10;
const MAX_FAILED_RESUMES: usize = 100;

pub(crate) struct Acquires {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) environments: Arc<Environments>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) cleanups: Arc<Cleanups>,
    pub(crate) queue: Arc<Queue>,
    pub(crate) state: State,
}

/// What a replica's acquires share.
pub(crate) struct State {
    /// By tenant and name. An entry may be stale.
    environments: Loads<(String, String), Arc<Environment>, Error>,
    tenant_limit: ConcurrencyLimit,
    provider_limit: ConcurrencyLimit,
}

impl State {
    pub(crate) fn new(max_per_provider: u32) -> Self {
        Self {
            environments: Loads::new(Duration::from_secs(10)),
            tenant_limit: ConcurrencyLimit::new(
                "tenant-acquires",
                "acquires under way for this tenant at this provider",
                max_per_provider.div_ceil(2),
            ),
            provider_limit: ConcurrencyLimit::new(
                "--max-provider-acquires",
                "acquires under way at this provider",
                max_per_provider,
            ),
        }
    }
}

#[derive(Default)]
pub(crate) struct Acquire {
    pub(crate) tenant: String,
    pub(crate) environment: String,
    pub(crate) ttl: Option<Duration>,
    pub(crate) min_lifetime: Duration,
    pub(crate) template_setup: bool,
    pub(crate) no_wait: bool,
    /// How long to wait at a quota.
    pub(crate) queue: Duration,
    pub(crate) lease: NewLease,
}

/// Held until the step has ended, so that a provider that never answers can tie up only so many calls.
pub(super) type Permits = [Permit; 2];

/// How one try to place a lease ended.
enum Try {
    Placed(Box<(Lease, Option<Claimed>)>, Permits),
    Refused(Error),
    /// The sandbox under the reuse key is still being stopped.
    Parking(ResourceId),
    /// Something changed under it.
    Stale,
}

impl Acquires {
    /// With `no_wait`, returns the lease as soon as it is committed, and else once it is active.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        caller: &Caller,
        request: Acquire,
    ) -> Result<Lease> {
        let (line, request) =
            ((request.tenant.clone(), request.environment.clone()), Arc::new(request));
        let attempt = |position| {
            let (this, actor, request) = (self.clone(), caller.actor(), request.clone());
            // Spawned, so that a cancelled request cannot commit the lease without starting its create.
            let placing = async move { this.place(&actor, &request, position).await };
            tokio::spawn(placing.in_current_span()).map(|it| it.map_err(Error::internal)?)
        };
        let (lease, step) = self.queue.wait_for_room(line, request.queue, attempt).await?;
        if request.no_wait {
            return Ok(lease);
        }
        if let Some(mut step) = step
            && let Some(StepResult::Active(active)) = step.changed().await
            && active.id == lease.id
        {
            return Ok(Arc::unwrap_or_clone(active));
        }
        self.leases.wait_until_active(lease).await
    }

    /// Leases the sandbox that `last` has left kept, as `last` had it.
    pub(crate) async fn resume(
        self: &Arc<Self>,
        caller: &Caller,
        last: &Lease,
        ttl: Option<Duration>,
    ) -> Result<Lease> {
        let last = &self.after_failed_resumes(last.clone()).await?;
        let lease = NewLease {
            choices: Choices {
                fork: None,
                share: None,
                resumes: Some(last.id),
                ..last.choices.0.clone()
            },
            holder: last.holder.clone(),
            labels: last.labels.0.clone(),
            // So that all who resume it at once get the same lease.
            request_id: Some(resume_id(last)),
            request_sha256: [0; 32],
            reuse_key: Some(last.reuse_key.clone().ok_or(store::Error::NotKept(last.id))?),
            on_expiry: last.on_expiry,
        };
        let (tenant, environment) = (last.tenant.clone(), last.environment.clone());
        self.acquire(
            caller,
            Acquire {
                tenant,
                environment,
                ttl: ttl.or(Some(last.ttl)),
                lease,
                ..Acquire::default()
            },
        )
        .await
    }

    /// A resume that fails leaves the sandbox kept again, and is then its last lease.
    async fn after_failed_resumes(&self, mut last: Lease) -> Result<Lease> {
        for _ in 0..MAX_FAILED_RESUMES {
            match self.store.lease_for_request(&last.tenant, &resume_id(&last)).await? {
                Some(next) if next.end_reason == Some(EndReason::Failed) => last = next,
                _ => break,
            }
        }
        Ok(last)
    }

    /// Commits the lease. If that starts a step, it also returns a subscription to the step's row.
    ///
    /// The first try assumes that the cached environment is current and that the request is new, and
    /// the transaction checks both. Before refusing, it rereads both: the refusal may rest on either.
    async fn place(
        &self,
        actor: &str,
        request: &Acquire,
        position: i64,
    ) -> Result<(Lease, Option<Subscription>)> {
        let (began, name) = (Instant::now(), (request.tenant.clone(), request.environment.clone()));
        let read = || {
            let (store, (tenant, name)) = (self.store.clone(), name.clone());
            async move { Ok(store.environment(&tenant, &name).await?) }
        };
        let mut environment = self.state.environments.get(name.clone(), read).await;
        for _ in 0..MAX_ROUNDS {
            let checked = match &environment {
                Ok(environment) => tokio::select! {
                    biased;
                    checked = self.check(actor, request, environment.clone()) => checked,
                    Some(answer) = self.earlier_answer_soon(request) => return Ok((answer?, None)),
                },
                Err(error) => Err(error.clone()),
            };
            let tried = match checked {
                Ok((placement, permits)) => {
                    self.commit(
                        Placement { position, ..placement },
                        permits,
                        &request.lease.choices,
                    )
                    .await
                }
                Err(error) => Try::Refused(error),
            };
            let tried = match tried {
                Try::Placed(placed, permits) => return Ok(self.start(*placed, permits, began)),
                Try::Refused(error) if error.reason == Reason::DatabaseUnavailable => {
                    return Err(error);
                }
                tried => tried,
            };
            let (earlier, current) = tokio::join!(self.earlier_answer(request), read());
            if let Some(lease) = earlier? {
                return Ok((lease, None));
            }
            let current = current?;
            if !environment.is_ok_and(|it| it.is_same_as(&current)) {
                self.state.environments.entries.invalidate(&name);
            } else if let Try::Refused(refusal) = tried {
                return Err(refusal);
            } else if let Try::Parking(sandbox) = tried {
                let parked = self.cleanups.wait_until_done(sandbox, began + PARKING_TIMEOUT);
                parked.await.map_err(|_| still_parking(sandbox))?;
            }
            environment = Ok(current);
        }
        Err(Error::conflict("the environment"))
    }

    /// Whether the environment and its provider can serve the request.
    pub(super) async fn check(
        &self,
        actor: &str,
        request: &Acquire,
        environment: Arc<Environment>,
    ) -> Result<(Placement, Permits)> {
        ensure_active(&environment)?;
        ensure_within_budget(&self.store, &environment).await?;
        let (spec, has_key) = (&environment.revision.spec, request.lease.reuse_key.is_some());
        let ttl = check_ttl(request.ttl.unwrap_or(spec.default_ttl), spec)?;
        let permits = self.permits(&request.tenant, &spec.provider)?;

        let provider = self.workers.describe(&spec.provider).await?;
        let provider = provider.narrowed(&environment.revision.validation);
        require_keep(&self.store, &provider, request.lease.on_expiry).await?;
        if request.template_setup {
            provider.require(Capability::Templates, "capture a template")?;
            self.environments.require_capture_now(&environment.revision).await?;
        }
        let mut lease = request.lease.clone();
        let sleep_after = sleep::resolve(spec, &provider, lease.choices.sleep_after())?;
        lease.choices.sleep_after_ms = sleep_after.map(|it| it.as_millis() as u64);
        let plan = plan(&self.settings, &provider, environment, &lease.choices, has_key)?;
        if request.lease.choices != Choices::default() && self.store.has_old_replicas().await? {
            return Err(old_replicas_would("ignore an acquire's settings"));
        }
        let longest = plan.lifetime - plan.margin;
        // With a key, a TTL that no sandbox can cover would replace the kept one every time.
        let binding_ttl = if has_key { ttl } else { Duration::ZERO };
        for (field, wanted) in [("min_lifetime", request.min_lifetime), ("ttl", binding_ttl)] {
            if wanted > longest {
                let longest = format_duration(longest);
                let problem =
                    format!("is more than a sandbox here can give; the most is {longest}");
                return Err(Error::invalid(field, problem));
            }
        }
        let placement = Placement {
            id: LeaseId::generate(),
            actor: actor.to_owned(),
            trace_parent: trace_parent(),
            lease,
            position: UNQUEUED,
            needed: ttl.max(request.min_lifetime),
            plan,
            ttl,
            reuse,
        };
        Ok((placement, permits))
    }

    pub(super) fn permits(&self, tenant: &str, provider: &str) -> Result<Permits> {
        let State { tenant_limit, provider_limit, .. } = &self.state;
        Ok([tenant_limit.take(&format!("{tenant}/{provider}"))?, provider_limit.take(provider)?])
    }

    async fn commit(&self, placement: Placement, permits: Permits, choices: &Choices) -> Try {
        let (actor, plan) = (placement.actor.clone(), placement.plan.clone());
        match self.store.place_lease(placement).await {
            Ok(Placed::Lease(placed)) => Try::Placed(placed, permits),
            Ok(Placed::KeyTaken(kept)) if kept.state == ResourceState::Parking => {
                Try::Parking(kept.id)
            }
            Ok(Placed::KeyTaken(kept))
                if kept.state == ResourceState::Idle
                    && let Err(mismatch) = check_kept(&kept, &plan, choices) =>
            {
                Try::Refused(mismatch)
            }
            Ok(Placed::KeyTaken(kept)) => {
                let holder = self.store.resource(kept.id).await.unwrap_or_default();
                Try::Refused(reuse_key_busy(holder, "try again once that has ended, or release it"))
            }
            Ok(Placed::Stale) | Err(store::Error::Conflict(_)) => Try::Stale,
            Err(store::Error::QuotaExceeded(quota)) => {
                let mut refusal = Error::from(store::Error::QuotaExceeded(quota.clone()));
                match self.make_room(&actor, &plan, (&quota, 1)).await {
                    Ok(true) => return Try::Stale,
                    Ok(false) => {}
                    Err(error) => {
                        refusal.message += &format!(". A pool is giving way, but {error}")
                    }
                }
                Try::Refused(refusal)
            }
            Err(error) => Try::Refused(error.into()),
        }
    }

    /// Destroys pooled sandboxes that count against the quota and are of no use to this acquire.
    /// Returns whether there were enough.
    pub(super) async fn make_room(
        &self,
        actor: &str,
        plan: &SandboxPlan,
        need: (&Quota, usize),
    ) -> Result<bool> {
        let evicted = self.store.make_room(actor, plan, need, EVICTION_TIMEOUT).await?;
        self.scheduler.wake_cleanups(&evicted);
        let deadline = Instant::now() + EVICTION_TIMEOUT;
        for sandbox in &evicted {
            self.cleanups.wait_until_done(sandbox.id, deadline).await?;
        }
        Ok(!evicted.is_empty())
    }

    pub(super) fn start(
        &self,
        (lease, row): (Lease, Option<Claimed>),
        permits: Permits,
        began: Instant,
    ) -> (Lease, Option<Subscription>) {
        Span::current().record("id", field::display(lease.id));
        let step = row.as_ref().map(|row| self.watcher.subscribe(row.id));
        match row {
            Some(row) => self.scheduler.start_step(row, permits),
            None => self.metrics.acquired(&lease.provider, lease.origin, began.elapsed()),
        }
        if lease.origin == Origin::Replaced {
            self.scheduler.wake_cleanup(lease.sandbox());
        }
        (lease, step)
    }

    /// So that a repeated request need not wait for a worker that is slow to answer a health check.
    async fn earlier_answer_soon(&self, request: &Acquire) -> Option<Result<Lease>> {
        tokio::time::sleep(SLOW_CHECK).await;
        self.earlier_answer(request).await.transpose()
    }

    /// What an earlier request with the same id got.
    async fn earlier_answer(&self, request: &Acquire) -> Result<Option<Lease>> {
        let Some(request_id) = &request.lease.request_id else { return Ok(None) };
        let Some(lease) = self.store.lease_for_request(&request.tenant, request_id).await? else {
            return Ok(None);
        };
        ensure_same_request(&lease, &request.lease.request_sha256)?;
        if lease.state == LeaseState::Ended { Err(ended_error(&lease)) } else { Ok(Some(lease)) }
    }
}

fn resume_id(last: &Lease) -> String {
    format!("resume/{}", last.id)
}

pub(super) fn ensure_same_request(lease: &Lease, request_sha256: &[u8]) -> Result<()> {
    if lease.request_sha256.as_deref() == Some(request_sha256) {
        return Ok(());
    }
    let message = format!(
        "this request_id was used for the lease {} with other content; repeat that request exactly, or \
         use a new id",
        lease.id
    );
    Err(Error::new(Reason::RequestIdReused, message).with("lease_id", lease.id))
}

fn still_parking(sandbox: ResourceId) -> Error {
    let message = format!(
        "the sandbox under this reuse key is being stopped, or a stop that went unanswered can still \
         land; try again later, or see `leasehold cleanup get {sandbox}`"
    );
    Error::new(Reason::ReuseKeyBusy, message).with("sandbox_id", sandbox)
}
