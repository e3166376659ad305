//! Acquire: check what can be checked, commit the lease and its sandbox's row, and only then start
//! the step that makes the sandbox ready.

use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use leasehold_proto::provider::v1::Capability;
use tokio::time::Instant;
use tracing::{Instrument, Span, field};

use super::cleanups::Cleanups;
use super::environments::{Environments, ensure_active};
use super::leases::{Leases, check_ttl, ended_error, require_keep};
use crate::cache::{self, Cache};
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::limits::{ConcurrencyLimit, Permit};
use crate::metrics::Metrics;
use crate::policy::sandboxes::{plan, reuse};
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::states::{LeaseState, Origin, ResourceState};
use crate::store::claims::Claimed;
use crate::store::environments::Environment;
use crate::store::leases::Lease;
use crate::store::placement::{NewLease, Placed, Placement, trace_parent};
use crate::store::{self, Store};
use crate::watcher::{Outcome, Subscription, Watcher};
use crate::workers::Workers;

/// How long an acquire waits for the sandbox under its key to finish stopping.
const PARKING_TIMEOUT: Duration = Duration::from_secs(10);
const SLOW_CHECK: Duration = Duration::from_millis(50);
/// How often it starts over because something changed under it.
const MAX_ROUNDS: usize = 10;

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
    pub(crate) state: State,
}

/// What a replica's acquires share.
pub(crate) struct State {
    /// By tenant and name. An entry may be stale.
    environments: Cache<(String, String), Arc<Environment>>,
    tenant_limit: ConcurrencyLimit,
    provider_limit: ConcurrencyLimit,
}

impl State {
    pub(crate) fn new(max_per_provider: u32) -> Self {
        Self {
            environments: cache::with_ttl(Duration::from_secs(10)),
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

pub(crate) struct Acquire {
    pub(crate) tenant: String,
    pub(crate) environment: String,
    pub(crate) ttl: Option<Duration>,
    pub(crate) min_lifetime: Duration,
    pub(crate) template_setup: bool,
    pub(crate) no_wait: bool,
    pub(crate) lease: NewLease,
}

/// Held until the provider has answered, so that one that never does can tie up only so many calls.
type Permits = [Permit; 2];

/// Why one try placed no lease.
enum NotPlaced {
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
        // Spawned, so that a cancelled request cannot commit the lease without starting its create.
        let (this, actor, no_wait) = (self.clone(), caller.actor(), request.no_wait);
        let placing = async move { this.place(&actor, &request).await };
        let (lease, step) =
            tokio::spawn(placing.in_current_span()).await.map_err(Error::internal)??;
        if no_wait {
            return Ok(lease);
        }
        if let Some(mut step) = step
            && let Some(Outcome::Active(active)) = step.changed().await
            && active.id == lease.id
        {
            return Ok(Arc::unwrap_or_clone(active));
        }
        self.leases.wait_until_active(lease).await
    }

    /// Commits the lease. If that starts a step, it also returns a subscription to the step's row.
    ///
    /// The first try assumes that the cached environment is current and that the request is new, and
    /// the transaction checks both. Before refusing, it rereads both: the refusal may rest on either.
    async fn place(&self, actor: &str, request: &Acquire) -> Result<(Lease, Option<Subscription>)> {
        let (began, cached) = (Instant::now(), &self.state.environments);
        let name = (request.tenant.clone(), request.environment.clone());
        let mut environment = cached.get(&name).await;
        if environment.is_none() {
            environment = self.load_environment(&name).await.ok();
        }
        for _ in 0..MAX_ROUNDS {
            let mut not_placed = NotPlaced::Stale;
            if let Some(environment) = &environment {
                let checked = tokio::select! {
                    biased;
                    checked = self.check(actor, request, environment.clone()) => checked,
                    Some(answer) = self.earlier_answer_soon(request) => return Ok((answer?, None)),
                };
                not_placed = match self.commit(checked).await? {
                    Ok((lease, row, permits)) => return Ok(self.start(lease, row, permits, began)),
                    Err(not_placed) => not_placed,
                };
            }
            let (earlier, current) =
                tokio::join!(self.earlier_answer(request), self.load_environment(&name));
            if let Some(lease) = earlier? {
                return Ok((lease, None));
            }
            let current = current?;
            match not_placed {
                _ if !environment.is_some_and(|it| it.is_same_as(&current)) => {}
                NotPlaced::Stale => {}
                NotPlaced::Refused(refusal) => return Err(refusal),
                NotPlaced::Parking(sandbox) => {
                    let parked = self.cleanups.wait_until_done(sandbox, began + PARKING_TIMEOUT);
                    parked.await.map_err(|_| still_parking(sandbox))?;
                }
            }
            environment = Some(current);
        }
        Err(Error::conflict("the environment"))
    }

    async fn load_environment(&self, name: &(String, String)) -> Result<Arc<Environment>> {
        let environment = self.store.environment(&name.0, &name.1).await?;
        self.state.environments.insert(name.clone(), environment.clone()).await;
        Ok(environment)
    }

    /// Whether the environment and its provider can serve the request.
    async fn check(
        &self,
        actor: &str,
        request: &Acquire,
        environment: Arc<Environment>,
    ) -> Result<(Placement, Permits)> {
        ensure_active(&environment)?;
        let (spec, has_key) = (&environment.revision.spec, request.lease.reuse_key.is_some());
        let ttl = check_ttl(request.ttl.unwrap_or(spec.default_ttl), spec)?;
        let permits = [
            self.state.tenant_limit.take(&format!("{}/{}", request.tenant, spec.provider))?,
            self.state.provider_limit.take(&spec.provider)?,
        ];

        let provider = self.workers.describe(&spec.provider).await?;
        let provider = provider.narrowed(&environment.revision.validation);
        require_keep(&provider, request.lease.on_expiry)?;
        if request.template_setup {
            provider.require(Capability::Templates, "capture a template")?;
            self.environments.require_capture_now(&environment.revision).await?;
        }
        let plan = plan(&self.settings, &provider, environment, has_key);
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
            lease: request.lease.clone(),
            needed: ttl.max(request.min_lifetime),
            plan,
            ttl,
            reuse,
        };
        Ok((placement, permits))
    }

    /// It fails only if the database is unavailable, since a second look could then learn nothing.
    async fn commit(
        &self,
        checked: Result<(Placement, Permits)>,
    ) -> Result<Result<(Lease, Option<Claimed>, Permits), NotPlaced>> {
        let error = match checked {
            Ok((placement, permits)) => match self.store.place_lease(placement).await {
                Ok(Placed::Lease(placed)) => return Ok(Ok((placed.0, placed.1, permits))),
                Ok(Placed::KeyTaken(kept)) if kept.state == ResourceState::Parking => {
                    return Ok(Err(NotPlaced::Parking(kept.id)));
                }
                Ok(Placed::KeyTaken(_)) => store::Error::ReuseKeyBusy.into(),
                Ok(Placed::Stale) => return Ok(Err(NotPlaced::Stale)),
                Err(error) => error.into(),
            },
            Err(error) => error,
        };
        match error.reason {
            Reason::DatabaseUnavailable => Err(error),
            Reason::Conflict => Ok(Err(NotPlaced::Stale)),
            _ => Ok(Err(NotPlaced::Refused(error))),
        }
    }

    fn start(
        &self,
        lease: Lease,
        row: Option<Claimed>,
        permits: Permits,
        began: Instant,
    ) -> (Lease, Option<Subscription>) {
        Span::current().record("id", field::display(lease.id));
        let step = row.as_ref().map(|row| self.watcher.subscribe(row.id));
        match row {
            Some(row) => self.scheduler.start_step(row, permits, ()),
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
        if lease.request_sha256.as_deref() != Some(&request.lease.request_sha256) {
            let message = format!(
                "this request_id was used for the lease {} with other content; repeat that request \
                 exactly, or use a new id",
                lease.id
            );
            return Err(Error::new(Reason::RequestIdReused, message).with("lease_id", lease.id));
        }
        if lease.state == LeaseState::Ended { Err(ended_error(&lease)) } else { Ok(Some(lease)) }
    }
}

fn still_parking(sandbox: ResourceId) -> Error {
    let message = format!(
        "the sandbox under this reuse key is being stopped, or a stop that went unanswered can still \
         land; try again later, or see `leasehold cleanup get {sandbox}`"
    );
    Error::new(Reason::ReuseKeyBusy, message).with("sandbox_id", sandbox)
}
