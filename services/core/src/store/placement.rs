//! The transactions that add to the ledger: leases, replacements and templates.
//!
//! Each holds its environment, so that no delete or edit can slip between its check and its
//! commit, and each commits before the provider hears of anything.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use leasehold_telemetry::TraceParent;
use sqlx::types::Json;
use sqlx::{Connection, PgConnection};

use super::batch::{Job, Mode, Outcomes, column};
use super::connections::BEGIN;
use super::environments::{Hold, hold};
use super::leases::{Lease, lease_columns, used_request_ids};
use super::quotas::{Quotas, Room, hold_quotas};
pub(crate) use super::sourcing::Blueprint;
use super::sourcing::{
    Kept, SPENT, Tenancy, insert_sandboxes, or_key_busy, take_kept, take_pooled,
};
use super::work::{Claim, Work, claim_one};
use super::{Store, Written, begin, violates};
use crate::caller::SYSTEM;
use crate::error::{Error, Result};
use crate::ids::{LeaseId, ResourceId, RevisionId};
use crate::states::{KeepMode, Origin};

#[derive(Clone)]
pub(crate) struct NewLease {
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: [u8; 32],
    pub(crate) reuse_key: Option<String>,
    pub(crate) on_expiry: Option<KeepMode>,
}

#[derive(Clone)]
pub(crate) enum Placed {
    /// Committed. There is work if the sandbox has yet to be created or resumed.
    Lease(Box<(Lease, Option<Work>)>),
    /// The sandbox kept under the reuse key is still being stopped.
    Parking(ResourceId),
    /// The environment changed, or the request id is taken. Look again.
    Stale,
}

/// A lease to be placed.
pub(super) struct Order {
    id: LeaseId,
    actor: String,
    trace_parent: Option<String>,
    blueprint: Blueprint,
    new: NewLease,
    ttl: Duration,
    needed: Duration,
}

/// An order, and the sandbox that has been found for it.
struct Match<'a> {
    order: &'a Order,
    sandbox: ResourceId,
    origin: Origin,
}

#[derive(Default)]
struct Found<'a> {
    matches: Vec<Match<'a>>,
    work: Vec<Work>,
    /// For the orders that have no match.
    refusal: Option<Error>,
}

impl Order {
    fn tenancy(&self) -> Tenancy<'_> {
        Tenancy {
            actor: &self.actor,
            lease: Some(self.id),
            reuse_key: self.new.reuse_key.as_deref(),
            trace_parent: self.trace_parent.as_deref(),
        }
    }
}

/// Orders wait for their environment's lock even together, since they all have the same one. An order
/// with a reuse key runs alone.
impl Job for Order {
    type Kind = (RevisionId, bool, Duration);
    type Id = LeaseId;
    /// A refusal is an outcome too, or a tenant at its quota would have every order run again alone.
    type Outcome = Result<Placed>;
    const GATHERS: bool = true;

    fn kind(&self) -> Self::Kind {
        let environment = &self.blueprint.environment;
        (environment.revision.id, environment.tenant_has_quota, self.needed)
    }

    fn id(&self) -> LeaseId {
        self.id
    }

    async fn run(
        connection: &mut PgConnection,
        orders: &[Self],
        _: Mode,
    ) -> Result<Outcomes<Self>> {
        let Self { blueprint, needed, .. } = &orders[0];
        // An order stays stale unless something else is found for it.
        let mut outcomes: Outcomes<Self> =
            orders.iter().map(|it| (it.id, Ok(Placed::Stale))).collect();
        let mut tx = connection.begin_with(BEGIN).await?;
        if hold(&mut tx, &blueprint.environment, Hold::Shared).await? == Written::Stale {
            return Ok(outcomes);
        }
        let orders = without_repeats(&mut tx, orders).await?;
        let Some(first) = orders.first() else { return Ok(outcomes) };
        let quotas = hold_quotas(&mut tx, &blueprint.environment).await?;

        let kept = take_kept(&mut tx, &blueprint.environment, &first.tenancy(), *needed).await?;
        let Found { matches, mut work, refusal } = match kept {
            Kept::Parking(sandbox) => return Ok([(first.id, Ok(Placed::Parking(sandbox)))].into()),
            Kept::Taken(sandbox) => Found {
                matches: vec![Match { order: first, sandbox, origin: Origin::Resumed }],
                ..Found::default()
            },
            Kept::Nothing | Kept::Spent => find_sandboxes(&mut tx, &orders, quotas).await?,
        };
        let refused =
            refusal.iter().flat_map(|it| orders.iter().map(|order| (order.id, Err(it.clone()))));
        outcomes.extend(refused);
        if matches.is_empty() {
            return Ok(outcomes);
        }
        let replace_reason = matches!(kept, Kept::Spent).then_some(SPENT);
        let leases =
            insert_leases(&mut tx, &matches, replace_reason, blueprint.acquire_timeout).await;
        if leases.as_ref().is_err_and(|error| violates(error, "one_lease_for_a_request")) {
            return Ok(Outcomes::<Self>::new());
        }
        let leases = leases.map_err(or_key_busy)?;
        if let Kept::Taken(sandbox) = kept {
            work.extend(claim_one(&mut tx, sandbox, blueprint.claim_ttl).await?);
        }
        tx.commit().await?;

        let mut work: HashMap<_, _> = work.into_iter().map(|it| (it.claim.id, it)).collect();
        let placed = leases.into_iter().map(|lease| {
            let work = work.remove(&lease.sandbox.id);
            (lease.id, Ok(Placed::Lease(Box::new((lease, work)))))
        });
        outcomes.extend(placed);
        Ok(outcomes)
    }
}

/// The orders whose request ids are unused.
async fn without_repeats<'a>(tx: &mut PgConnection, orders: &'a [Order]) -> Result<Vec<&'a Order>> {
    let tenant = &orders[0].blueprint.environment.revision.tenant;
    let ids = orders.iter().filter_map(|it| it.new.request_id.as_deref()).collect();
    let used = used_request_ids(tx, tenant, ids).await?;
    let is_new = |it: &&Order| it.new.request_id.as_ref().is_none_or(|id| !used.contains(id));
    Ok(orders.iter().filter(is_new).collect())
}

/// From the pool, and then new rows.
async fn find_sandboxes<'a>(
    tx: &mut PgConnection,
    orders: &[&'a Order],
    quotas: Quotas,
) -> Result<Found<'a>> {
    let Order { blueprint, needed, .. } = orders[0];
    let mut tenancies = column(orders, |it| it.tenancy());
    let pooled = take_pooled(tx, blueprint, &tenancies, *needed).await?;
    tenancies.retain(|it| it.lease.is_some_and(|lease| !pooled.contains_key(&lease)));
    let room =
        if tenancies.is_empty() { None } else { quotas.room(tx, &blueprint.environment).await? };
    tenancies.truncate(room.as_ref().map_or(usize::MAX, |it| it.left));
    let work = insert_sandboxes(tx, blueprint, &tenancies).await?;
    let created: HashMap<_, _> = work.iter().map(|it| (it.lease_id, it.claim.id)).collect();
    let matches = orders.iter().filter_map(|order| match pooled.get(&order.id) {
        Some(&sandbox) => Some(Match { order, sandbox, origin: Origin::Pool }),
        None => {
            Some(Match { order, sandbox: *created.get(&Some(order.id))?, origin: Origin::Created })
        }
    });
    Ok(Found { matches: matches.collect(), work, refusal: room.map(|it| it.refusal) })
}

/// A lease from the pool is active at once. One that resumes a sandbox keeps it again if it lapses.
async fn insert_leases(
    tx: &mut PgConnection,
    matches: &[Match<'_>],
    replace_reason: Option<&str>,
    acquire_timeout: Duration,
) -> sqlx::Result<Vec<Lease>> {
    let new = column(matches, |it| &it.order.new);
    sqlx::query_as(concat!(
        "WITH l AS (
            INSERT INTO leases (id, sandbox_id, holder, labels, request_id, request_sha256, on_expiry, ttl,
                origin, replace_reason, tenant, environment_id, environment, reuse_key, actor, state,
                expires_at, max_expires_at)
            SELECT new.id, r.id, holder, labels, request_id, request_sha256,
                coalesce(on_expiry, keep_mode), ttl, CASE WHEN $10 IS NULL THEN origin ELSE 'replaced' END, $10,
                tenant, environment_id, environment, reuse_key, actor,
                CASE origin WHEN 'pool' THEN 'active' ELSE 'acquiring' END::lease_state,
                least(now() + CASE origin WHEN 'pool' THEN ttl ELSE $11 END, usable_until), usable_until
            FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9) AS new (id, sandbox_id, holder, labels,
                    request_id, request_sha256, on_expiry, ttl, origin)
                JOIN resources r ON r.id = new.sandbox_id
            RETURNING *
        )
        SELECT",
        lease_columns!(),
        "FROM l JOIN resources r ON r.id = l.sandbox_id"
    ))
    .bind(column(matches, |it| it.order.id))
    .bind(column(matches, |it| it.sandbox))
    .bind(column(&new, |it| it.holder.as_deref()))
    .bind(column(&new, |it| Json(&it.labels)))
    .bind(column(&new, |it| it.request_id.as_deref()))
    .bind(column(&new, |it| it.request_id.as_ref().map(|_| &it.request_sha256[..])))
    .bind(column(&new, |it| it.on_expiry))
    .bind(column(matches, |it| it.order.ttl))
    .bind(column(matches, |it| it.origin))
    .bind(replace_reason)
    .bind(acquire_timeout)
    .fetch_all(tx)
    .await
}

impl Store {
    /// Gives a new lease the kept sandbox, else one from the pool, else a new row. A waiting
    /// sandbox must be usable for `needed` from now.
    pub(crate) async fn place_lease(
        &self,
        actor: &str,
        blueprint: Blueprint,
        new: &NewLease,
        ttl: Duration,
        needed: Duration,
    ) -> Result<Placed> {
        let (id, actor, trace_parent) = (LeaseId::generate(), actor.to_owned(), trace_parent());
        let order = Order { id, actor, trace_parent, blueprint, new: new.clone(), ttl, needed };
        let placed = match new.reuse_key {
            Some(_) => self.batchers.placements.alone(order).await,
            None => self.batchers.placements.write(order).await,
        };
        placed?.unwrap_or(Ok(Placed::Stale))
    }

    /// Sends the kept sandbox of an acquiring lease to cleanup, and gives the lease a new row.
    pub(crate) async fn replace_sandbox(
        &self,
        blueprint: &Blueprint,
        lease: LeaseId,
        dead: Claim,
        reason: &str,
    ) -> Result<Option<Work>> {
        let mut tx = begin(&self.pool).await?;
        if hold(&mut tx, &blueprint.environment, Hold::Shared).await? == Written::Stale {
            return Err(Error::conflict("the environment"));
        }
        let quotas = hold_quotas(&mut tx, &blueprint.environment).await?;
        let retired: Option<Option<String>> = sqlx::query_scalar(concat!(
            "WITH lease AS (SELECT FROM leases WHERE id = $3 AND state = 'acquiring' FOR UPDATE)
             UPDATE resources SET ",
            owe_teardown!("'it was replaced: ' || $2"),
            "WHERE id = $4 AND claim = $5 AND EXISTS (SELECT FROM lease) RETURNING reuse_key"
        ))
        .bind(SYSTEM)
        .bind(reason)
        .bind(lease)
        .bind(dead.id)
        .bind(dead.token)
        .fetch_optional(&mut *tx)
        .await?;
        let Some(reuse_key) = retired else { return Ok(None) };
        if let Some(Room { left: 0, refusal }) =
            quotas.room(&mut tx, &blueprint.environment).await?
        {
            return Err(refusal);
        }

        let (reuse_key, trace_parent) = (reuse_key.as_deref(), trace_parent());
        let tenancy = Tenancy {
            actor: SYSTEM,
            lease: Some(lease),
            reuse_key,
            trace_parent: trace_parent.as_deref(),
        };
        let work = insert_sandboxes(&mut tx, blueprint, &[tenancy]).await?.pop();
        sqlx::query(
            "UPDATE leases SET sandbox_id = $2, origin = 'replaced', replace_reason = $3,
                max_expires_at = (SELECT usable_until FROM resources WHERE id = $2)
             WHERE id = $1",
        )
        .bind(lease)
        .bind(work.as_ref().map(|it| it.claim.id))
        .bind(reason)
        .execute(&mut *tx)
        .await?;
        tx.commit().await?;
        Ok(work)
    }

    /// Records a capture of an active lease's sandbox. `None` if the lease is not active.
    pub(crate) async fn place_template(
        &self,
        actor: &str,
        of: &Lease,
        label: &str,
        timeout: Duration,
        claim_ttl: Duration,
    ) -> Result<Option<Work>> {
        let mut tx = begin(&self.pool).await?;
        // A delete revokes the lease before it looks for templates, so holding the lease is enough.
        let id = ResourceId::generate();
        sqlx::query(
            "INSERT INTO resources (id, kind, tenant, environment_id, environment, provider,
                account_id, revision_id, pinned_secrets, state, actor, reason, due_at, expires_at,
                source_id, label, trace_parent)
             SELECT $1, 'template', tenant, environment_id, environment, provider, account_id,
                revision_id, pinned_secrets, 'creating', $2, 'a capture was asked for', now(),
                now() + $3, id, $4, $6
             FROM resources
             WHERE id = (SELECT sandbox_id FROM leases WHERE id = $5 AND state = 'active' FOR SHARE)",
        )
        .bind(id)
        .bind(actor)
        .bind(timeout)
        .bind(label)
        .bind(of.id)
        .bind(trace_parent())
        .execute(&mut *tx)
        .await?;
        let work = claim_one(&mut tx, id, claim_ttl).await?;
        tx.commit().await?;
        Ok(work)
    }
}

fn trace_parent() -> Option<String> {
    TraceParent::current().map(|it| it.to_string())
}
