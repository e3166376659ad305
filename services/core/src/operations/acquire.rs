//! Acquire: check what can be checked, commit the lease and its row, and only then set to work.

use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use leasehold_proto::provider::v1::Capability;
use tokio::time::Instant;
use tracing::{Instrument, Span, field};

use super::leases::{check_ttl, ended_error, require_keep};
use crate::Core;
use crate::budget::Slot;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::states::{LeaseState, Origin};
use crate::store::environments::Environment;
use crate::store::leases::Lease;
use crate::store::placement::{Blueprint, NewLease, Placed};
use crate::store::work::Work;
use crate::watcher::{News, Subscription};
use crate::workers::Description;

/// How long an acquire waits for the sandbox under its key to finish stopping.
const PARKING_PATIENCE: Duration = Duration::from_secs(10);
const SLOW_CHECK: Duration = Duration::from_millis(50);
/// How often it starts over because something changed under it.
const MAX_ROUNDS: usize = 10;

pub(crate) struct Acquire {
    pub(crate) tenant: String,
    pub(crate) environment: String,
    pub(crate) ttl: Option<Duration>,
    pub(crate) min_lifetime: Duration,
    pub(crate) template_setup: bool,
    pub(crate) no_wait: bool,
    pub(crate) lease: NewLease,
}

/// A request that the environment and its provider can serve.
struct Checked {
    blueprint: Blueprint,
    ttl: Duration,
    /// Held until the provider has answered, so that one that never does can tie up only so many calls.
    slots: [Slot; 2],
}

impl Core {
    /// With `no_wait`, returns the lease as soon as it is committed, and else once it is active.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        caller: &Caller,
        request: Acquire,
    ) -> Result<Lease> {
        // Apart from the call, so that a caller who leaves cannot part the commit from the step.
        let (core, actor, no_wait) = (self.clone(), caller.actor(), request.no_wait);
        let placing = async move { core.place(&actor, &request).await };
        let (lease, step) =
            tokio::spawn(placing.in_current_span()).await.map_err(Error::internal)??;
        if no_wait {
            return Ok(lease);
        }
        if let Some(mut step) = step
            && let Some(News::Active(active)) = step.changed().await
            && active.id == lease.id
        {
            return Ok(Arc::unwrap_or_clone(active));
        }
        self.await_active(lease).await
    }

    /// The subscription is to the row on which a step has been started, if one has.
    ///
    /// The first try takes the environment to be as it was lately, and the request to be new. The
    /// transaction checks both, and no refusal stands until they have been read.
    async fn place(
        self: &Arc<Self>,
        actor: &str,
        request: &Acquire,
    ) -> Result<(Lease, Option<Subscription>)> {
        let began = Instant::now();
        let (store, name) =
            (self.store.clone(), (request.tenant.clone(), request.environment.clone()));
        let read = || {
            let (tenant, name) = name.clone();
            async move { store.shared_environment(&tenant, &name).await }
        };
        let mut environment = self.environments.get(name.clone(), read).await;
        for _ in 0..MAX_ROUNDS {
            let checked = match &environment {
                Ok(environment) => tokio::select! {
                    biased;
                    checked = self.check(request, environment.clone()) => checked,
                    Some(answer) = self.earlier_answer_soon(request) => return Ok((answer?, None)),
                },
                Err(error) => Err(error.clone()),
            };
            let outcome = async {
                let Checked { blueprint, ttl, slots } = checked?;
                let needed = ttl.max(request.min_lifetime);
                let placed = self.store.place_lease(actor, blueprint, &request.lease, ttl, needed);
                Result::<_>::Ok((placed.await?, slots))
            };
            let setback = match outcome.await {
                Ok((Placed::Lease(placed), slots)) => {
                    return Ok(self.set_to_work(*placed, slots, began));
                }
                Ok((Placed::Parking(sandbox), _)) => Ok(Some(sandbox)),
                Ok((Placed::Stale, _)) => Ok(None),
                Err(error) if error.reason == Reason::Conflict => Ok(None),
                Err(error) if error.reason == Reason::DatabaseUnavailable => return Err(error),
                Err(refusal) => Err(refusal),
            };
            let current = self.store.shared_environment(&request.tenant, &request.environment);
            let (earlier, current) = tokio::join!(self.earlier_answer(request), current);
            if let Some(lease) = earlier? {
                return Ok((lease, None));
            }
            let current = current?;
            match setback {
                _ if !environment.is_ok_and(|it| it.is_same_as(&current)) => {
                    self.environments.forget(&name)
                }
                Err(refusal) => return Err(refusal),
                Ok(Some(sandbox)) => {
                    self.await_rest(sandbox, began + PARKING_PATIENCE)
                        .await
                        .map_err(|_| still_parking(sandbox))?;
                }
                Ok(None) => {}
            }
            environment = Ok(current);
        }
        Err(Error::conflict("the environment"))
    }

    fn set_to_work(
        self: &Arc<Self>,
        (lease, work): (Lease, Option<Work>),
        slots: [Slot; 2],
        began: Instant,
    ) -> (Lease, Option<Subscription>) {
        Span::current().record("id", field::display(lease.id));
        let step = work.as_ref().map(|work| self.watcher.subscribe(work.claim.id));
        match work {
            Some(work) => self.start_step(work, slots, ()),
            None => self.metrics.acquired(&lease.sandbox.provider, lease.origin, began.elapsed()),
        }
        if lease.origin == Origin::Replaced {
            self.teardown_is_owed(&lease.sandbox);
        }
        (lease, step)
    }

    /// So that a repeat need not wait for a worker that is slow to say how it is.
    async fn earlier_answer_soon(&self, request: &Acquire) -> Option<Result<Lease>> {
        tokio::time::sleep(SLOW_CHECK).await;
        self.earlier_answer(request).await.transpose()
    }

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

    async fn check(&self, request: &Acquire, environment: Arc<Environment>) -> Result<Checked> {
        environment.ensure_active()?;
        let spec = &environment.revision.spec;
        let ttl = check_ttl(request.ttl.unwrap_or(spec.default_ttl), spec)?;
        let [of_tenant, of_provider] = &self.acquires;
        let slots = [
            of_tenant.take(&format!("{}/{}", request.tenant, spec.provider), &self.metrics)?,
            of_provider.take(&spec.provider, &self.metrics)?,
        ];

        let (provider, blueprint) =
            self.blueprint(environment.clone(), request.lease.reuse_key.is_some()).await?;
        require_keep(&provider, request.lease.on_expiry)?;
        if request.template_setup {
            provider.require(Capability::Templates, "capture a template")?;
            self.require_capture_now(&environment.revision).await?;
        }
        let longest = blueprint.lifetime - blueprint.margin;
        // With a key, a TTL that no sandbox can cover would replace the kept one every time.
        let binding_ttl = if request.lease.reuse_key.is_some() { ttl } else { Duration::ZERO };
        for (field, wanted) in [("min_lifetime", request.min_lifetime), ("ttl", binding_ttl)] {
            if wanted > longest {
                let longest = format_duration(longest);
                let problem =
                    format!("is more than a sandbox here can give; the most is {longest}");
                return Err(Error::invalid(field, problem));
            }
        }
        Ok(Checked { blueprint, ttl, slots })
    }

    /// How the environment's provider would make a sandbox now. Fails if no worker is ready.
    pub(crate) async fn blueprint(
        &self,
        environment: Arc<Environment>,
        may_be_kept: bool,
    ) -> Result<(Description, Blueprint)> {
        let (revision, settings) = (&environment.revision, &self.settings);
        let provider =
            self.workers.describe(&revision.spec.provider).await?.narrowed(&revision.findings);
        let granted = |wanted| provider.max_lifetime.map_or(wanted, |longest| longest.min(wanted));
        let keyless = granted(settings.lifetime);
        let lifetime = if may_be_kept { granted(settings.reuse_lifetime) } else { keyless };
        let blueprint = Blueprint {
            environment: environment.clone(),
            settle_window: provider.settle_window,
            lifetime,
            keyless_use: keyless - settings.margin(keyless),
            margin: settings.margin(lifetime),
            keep_alive_interval: provider
                .can(Capability::KeepAlive)
                .then_some(revision.findings.keep_alive_interval),
            acquire_timeout: settings.acquire_timeout,
            claim_ttl: settings.claim_ttl,
        };
        Ok((provider, blueprint))
    }
}

fn still_parking(sandbox: ResourceId) -> Error {
    let message = format!(
        "the sandbox under this reuse key is being stopped, or a stop that went unanswered can still \
         land; try again later, or see `leasehold cleanup get {sandbox}`"
    );
    Error::new(Reason::ReuseKeyBusy, message).with("sandbox_id", sandbox)
}
