//! The transactions that add leases and replacement sandboxes to the ledger.
//!
//! Each keeps deletes and edits of its environment out between its check and its commit, and each
//! commits before the provider hears of anything.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehold_settings::Settings;
use leasehold_telemetry::TraceParent;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{Connection, PgConnection, query_file, query_file_as, query_file_scalar};

use super::batch::{Job, Outcomes, column};
use super::claims::{Claimed, claim};
use super::connections::{BEGIN, begin};
use super::environments::lock_shared;
use super::error::violated;
use super::leases::Lease;
use super::quotas::lock_quotas;
use super::resources::send_to_cleanup;
use super::shares::ShareOptions;
use super::sourcing::{self, Kept, Recipe, Recipient, SandboxPlan};
use super::{Error, Quota, Result, SYSTEM, Store, Written};
use crate::ids::{LeaseId, ResourceId, RevisionId};
use crate::states::{KeepMode, LeaseState, ResourceState};

/// What an acquire asks for in place of its environment's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choices {
    #[serde(flatten)]
    pub(crate) settings: Settings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) template_id: Option<ResourceId>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) env: BTreeMap<String, String>,
    /// Once the lease is placed, this is the environment's unless the acquire named one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sleep_after_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fork: Option<Parentage>,
    /// The lease that it carries on from. No sandbox but that one's will do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resumes: Option<LeaseId>,
    /// A trigger makes the share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) share: Option<ShareOptions>,
}

impl Choices {
    pub(crate) fn sleep_after(&self) -> Option<Duration> {
        self.sleep_after_ms.map(Duration::from_millis)
    }
}

/// Where a fork's child is from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parentage {
    pub(crate) source: LeaseId,
    /// Its files come through the agent, and not from a snapshot.
    pub(crate) by_copy: bool,
}

#[derive(Clone, Default)]
pub(crate) struct NewLease {
    pub(crate) choices: Choices,
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: [u8; 32],
    pub(crate) reuse_key: Option<String>,
    pub(crate) on_expiry: Option<KeepMode>,
}

/// A lease that is to be given a sandbox.
#[derive(Clone)]
pub(crate) struct Placement {
    pub(crate) id: LeaseId,
    pub(crate) actor: String,
    pub(crate) trace_parent: Option<String>,
    pub(crate) plan: SandboxPlan,
    pub(crate) lease: NewLease,
    pub(crate) ttl: Duration,
    /// How long an idle sandbox must still be usable.
    pub(crate) needed: Duration,
    /// Its place in the queue at the quota.
    pub(crate) position: i64,
    pub(crate) reuse: fn(&Kept, &Self) -> Reuse,
}

/// What to do with the sandbox that has the lease's reuse key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reuse {
    /// Take it, with this as the lease's `on_expiry`, and these settings from now on.
    Resume(Option<KeepMode>, Settings),
    /// Send it to cleanup for this reason, and find another.
    Replace(&'static str),
    /// Place nothing.
    Leave,
}

#[derive(Clone, Debug)]
pub(crate) enum Placed {
    /// Committed. The sandbox is claimed if it has yet to be created or resumed.
    Lease(Box<(Lease, Option<Claimed>)>),
    /// After [`Reuse::Leave`].
    KeyTaken(Box<Kept>),
    /// The environment changed, or the request id is taken. Look again.
    Stale,
}

/// Where the sandboxes of a batch may come from.
#[derive(Default)]
struct Supply {
    /// The kept one that its only lease resumes, and that lease's `on_expiry`.
    resumed: Option<(ResourceId, Option<KeepMode>)>,
    /// Why the kept one has been sent to cleanup instead.
    replace_reason: Option<&'static str>,
    max_new: usize,
}

impl Placement {
    /// A fork's children are one batch, and are placed all or none.
    fn is_child(&self) -> bool {
        self.lease.choices.fork.is_some()
    }

    /// Whether nothing must be locked or decided before it is placed.
    fn is_plain(&self) -> bool {
        let SandboxPlan { environment, .. } = &self.plan;
        !(environment.has_quota()
            || self.plan.own_template().is_some()
            || self.lease.reuse_key.is_some()
            || self.is_child())
    }

    fn recipient(&self) -> Recipient<'_> {
        Recipient {
            actor: &self.actor,
            lease: Some(self.id),
            reuse_key: self.lease.reuse_key.as_deref(),
            trace_parent: self.trace_parent.as_deref(),
        }
    }
}

/// A batch waits for its environment's lock, since all its jobs need the same one. A placement with
/// a reuse key runs alone.
impl Job for Placement {
    type Kind = (RevisionId, bool, Duration, Recipe, i64);
    type Id = LeaseId;
    /// A refusal is an outcome too, or a tenant at its quota would have every job run again alone.
    type Outcome = Result<Placed>;
    const LINGERS: bool = true;

    fn kind(&self) -> Self::Kind {
        let environment = &self.plan.environment;
        (
            environment.revision.id,
            environment.tenant_has_quota,
            self.needed,
            self.plan.recipe.clone(),
            self.position,
        )
    }

    fn id(&self) -> LeaseId {
        self.id
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        // A job stays stale unless something else is found for it.
        let mut outcomes: Outcomes<Self> =
            jobs.iter().map(|it| (it.id, Ok(Placed::Stale))).collect();
        let placed = if jobs.iter().all(Self::is_plain) {
            let supply = Supply { max_new: jobs.len(), ..Supply::default() };
            insert_leases(connection, &Vec::from_iter(jobs), &supply).await?
        } else {
            place_with_locks(connection, jobs, &mut outcomes).await?
        };
        let Some(placed) = placed else { return Ok(Outcomes::<Self>::new()) };
        outcomes.extend(placed.into_iter().map(|it| (it.0.id, Ok(Placed::Lease(it.into())))));
        Ok(outcomes)
    }
}

/// New leases, each with its sandbox's claim if it has one. `None` if a request id has just been taken,
/// and so none was placed.
type Placements = Option<Vec<(Lease, Option<Claimed>)>>;

/// For leases that a quota, a reuse key, a template or a fork has a say in. Refusals go to `outcomes`.
async fn place_with_locks(
    connection: &mut PgConnection,
    all: &[Placement],
    outcomes: &mut Outcomes<Placement>,
) -> Result<Placements> {
    let (Placement { plan, needed, position, .. }, none) = (&all[0], Ok(Some(Vec::new())));
    let mut tx = connection.begin_with(BEGIN).await?;
    if lock_shared(&mut tx, &plan.environment).await? == Written::Stale {
        return none;
    }
    let jobs = without_repeats(&mut tx, all).await?;
    let Some(&first) = jobs.first().filter(|it| !it.is_child() || jobs.len() == all.len()) else {
        return none;
    };
    let quotas = lock_quotas(&mut tx, &plan.environment).await?;

    let key = first.lease.reuse_key.as_deref();
    let kept = sourcing::lock_kept(&mut tx, &plan.environment, key, *needed).await?;
    let (mut supply, last) = (Supply::default(), first.lease.choices.resumes);
    match kept.map(|kept| ((first.reuse)(&kept, first), kept)) {
        Some((Reuse::Leave, kept)) => {
            outcomes.insert(first.id, Ok(Placed::KeyTaken(kept.into())));
            return none;
        }
        Some((Reuse::Resume(on_expiry, settings), kept)) => {
            sourcing::take_kept(&mut tx, kept.id, first.recipient(), &settings, last.is_some())
                .await?;
            supply.resumed = Some((kept.id, on_expiry));
        }
        Some((Reuse::Replace(why), kept)) => {
            send_to_cleanup(&mut *tx, (kept.id, kept.version), &first.actor, why, None).await?;
            supply.replace_reason = Some(why);
        }
        None if let Some(last) = last => {
            outcomes.insert(first.id, Err(Error::NotKept(last)));
            return none;
        }
        None => {}
    }
    if supply.resumed.is_none() {
        let quota = quotas.tightest(&mut tx, &plan.environment, *position).await?;
        let room = quota.as_ref().map_or(usize::MAX, Quota::room);
        supply.max_new =
            if first.is_child() && room < jobs.len() { 0 } else { room.min(jobs.len()) };
        // Those that are placed after all get another outcome.
        if let Some(full) = quota.filter(|_| room < jobs.len()) {
            outcomes.extend(jobs.iter().map(|it| (it.id, Err(Error::QuotaExceeded(full.clone())))));
        }
    }
    if supply.max_new > 0 {
        sourcing::lock_template(&mut tx, plan).await?;
    }
    let Some(mut placed) = insert_leases(&mut tx, &jobs, &supply).await? else { return Ok(None) };
    if placed.is_empty() || first.is_child() && placed.len() < jobs.len() {
        return none;
    }
    if let Some((sandbox, _)) = supply.resumed {
        placed[0].1 = claim(&mut tx, sandbox, plan.claim_ttl).await?;
    }
    tx.commit().await?;
    Ok(Some(placed))
}

/// The placements whose request ids are unused.
async fn without_repeats<'a>(
    tx: &mut PgConnection,
    jobs: &'a [Placement],
) -> Result<Vec<&'a Placement>> {
    let tenant = &jobs[0].plan.environment.revision.tenant;
    let mut ids: Vec<_> = jobs.iter().filter_map(|it| it.lease.request_id.clone()).collect();
    if !ids.is_empty() {
        let used = query_file_scalar!("queries/placement/used_request_ids.sql", tenant, &ids);
        ids = used.fetch_all(tx).await?;
    }
    let is_new = |it: &&Placement| it.lease.request_id.as_ref().is_none_or(|id| !ids.contains(id));
    Ok(jobs.iter().filter(is_new).collect())
}

async fn insert_leases(
    connection: &mut PgConnection,
    jobs: &[&Placement],
    supply: &Supply,
) -> Result<Placements> {
    let (Placement { plan, needed, .. }, new) = (jobs[0], column(jobs, |it| &it.lease));
    let query = query_file_as!(
        Lease,
        "queries/placement/place.sql",
        plan.environment.id.0,
        plan.environment.revision.id.0,
        plan.environment.tenant_has_quota,
        plan.environment.is_over_budget,
        &column(jobs, |it| it.id.0),
        column(jobs, |it| &*it.actor) as _,
        column(&new, |it| it.holder.as_deref()) as _,
        column(&new, |it| Json(&it.labels)) as _,
        column(&new, |it| it.request_id.as_deref()) as _,
        column(&new, |it| it.request_id.as_ref().map(|_| &it.request_sha256[..])) as _,
        column(&new, |it| it.reuse_key.as_deref()) as _,
        column(&new, |it| supply.resumed.map_or(it.on_expiry, |(_, on_expiry)| on_expiry)) as _,
        column(jobs, |it| it.ttl) as _,
        column(&new, |it| Json(&it.choices)) as _,
        column(jobs, |it| it.trace_parent.as_deref()) as _,
        &column(jobs, |_| ResourceId::generate().0),
        supply.resumed.map(|(sandbox, _)| sandbox.0),
        supply.replace_reason,
        Json(&plan.recipe.settings) as _,
        plan.acquire_timeout,
        plan.uses_pool() && supply.resumed.is_none(),
        *needed,
        plan.max_use_without_key,
        supply.max_new as i64,
        plan.recipe.template_id as _,
        plan.lifetime,
        plan.margin,
        plan.keep_alive_interval,
        plan.claim_ttl,
        plan.settle_window,
    );
    let leases = match query.fetch_all(connection).await {
        Err(error) if violated(&error) == Some("one_lease_for_a_request") => return Ok(None),
        leases => leases?,
    };
    let with_claim = |lease: Lease| {
        let new_row = Claimed::of(&lease, ResourceState::Creating)
            .filter(|_| lease.state == LeaseState::Acquiring);
        let (requested_deadline, not_after) =
            (Some(lease.created_at + plan.lifetime), Some(lease.read_at + plan.claim_ttl));
        (lease, new_row.map(|row| Claimed { requested_deadline, not_after, ..row }))
    };
    Ok(Some(leases.into_iter().map(with_claim).collect()))
}

impl Store {
    /// Gives a new lease the kept sandbox, else one from the pool, else a new row.
    pub(crate) async fn place_lease(&self, placement: Placement) -> Result<Placed> {
        let placed = match placement.lease.reuse_key {
            Some(_) => self.batchers.placements.alone(placement).await,
            None => self.batchers.placements.write(placement).await,
        };
        placed?.unwrap_or(Ok(Placed::Stale))
    }

    /// Places a fork's children, in their order. `None` as for [`Placed::Stale`].
    pub(crate) async fn place_children(
        &self,
        children: &[Placement],
    ) -> Result<Option<Vec<(Lease, Option<Claimed>)>>> {
        let mut outcomes = Placement::run(&mut *self.pool.acquire().await?, children).await?;
        let placed = |child: &Placement| match outcomes.remove(&child.id).transpose()? {
            Some(Placed::Lease(placed)) => Ok(Some(*placed)),
            _ => Ok(None),
        };
        children.iter().map(placed).collect()
    }

    /// Sends the kept sandbox of an acquiring lease to cleanup, and gives the lease a new row.
    pub(crate) async fn replace_sandbox(
        &self,
        plan: &SandboxPlan,
        lease: LeaseId,
        dead: &Claimed,
        reason: &str,
    ) -> Result<Option<Claimed>> {
        let mut tx = begin(&self.pool).await?;
        if lock_shared(&mut tx, &plan.environment).await? == Written::Stale {
            return Err(Error::Conflict("the environment"));
        }
        let quotas = lock_quotas(&mut tx, &plan.environment).await?;
        let query = query_file_scalar!(
            "queries/placement/send_replaced_to_cleanup.sql",
            dead.id.0,
            dead.token.0,
            lease.0,
            reason,
        );
        let Some(reuse_key) = query.fetch_optional(&mut *tx).await? else { return Ok(None) };
        // Its lease was placed before any acquire that waits now.
        let quota = quotas.tightest(&mut tx, &plan.environment, 0).await?;
        if let Some(full) = quota.filter(|it| it.room() == 0) {
            return Err(Error::QuotaExceeded(full));
        }

        let trace_parent = trace_parent();
        let (reuse_key, trace_parent) = (reuse_key.as_deref(), trace_parent.as_deref());
        let recipient = Recipient { actor: SYSTEM, lease: Some(lease), reuse_key, trace_parent };
        let id = sourcing::insert_sandboxes(&mut tx, plan, recipient, 1).await?[0];
        let query = query_file!("queries/placement/replace_sandbox.sql", lease.0, id.0, reason);
        query.execute(&mut *tx).await?;
        let row = claim(&mut tx, id, plan.claim_ttl).await?;
        tx.commit().await?;
        Ok(row)
    }
}

/// The current span, in the form in which the ledger keeps it.
pub(crate) fn trace_parent() -> Option<String> {
    TraceParent::current().map(|it| it.to_string())
}
