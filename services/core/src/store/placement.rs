//! The transactions that add to the ledger: leases, pool sandboxes, replacements and templates.
//!
//! Each holds its environment, so that no delete or edit can slip between its check and its
//! commit, and each commits before the provider hears of anything.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehold_telemetry::TraceParent;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::environments::{Environment, Hold, hold};
use super::leases::{Lease, lease};
use super::work::{Claim, Work, claim_one};
use super::{Store, Written, tenants, violates};
use crate::caller::SYSTEM;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::states::{KeepMode, Origin, ResourceState};

/// How a new sandbox of an environment is to be made.
pub(crate) struct Blueprint<'a> {
    pub(crate) environment: &'a Environment,
    pub(crate) lifetime: Duration,
    pub(crate) margin: Duration,
    pub(crate) keep_alive_interval: Option<Duration>,
    pub(crate) acquire_timeout: Duration,
    pub(crate) claim_ttl: Duration,
}

pub(crate) struct NewLease {
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: [u8; 32],
    pub(crate) reuse_key: Option<String>,
    pub(crate) on_expiry: Option<KeepMode>,
}

pub(crate) enum Placed {
    /// Committed. There is work if the sandbox has yet to be created or resumed.
    Lease(Box<(Lease, Option<Work>)>),
    /// The sandbox kept under the reuse key is still being stopped.
    Parking(ResourceId),
    /// The environment changed, or the request id was taken meanwhile. Look again.
    Stale,
}

/// What a reuse key has to offer.
enum Kept {
    Nothing,
    Parking(ResourceId),
    Taken(ResourceId),
    /// There was a sandbox, too old for this lease. It has gone to cleanup.
    Spent,
}

const SPENT: &str = "the kept sandbox was too close to its hard deadline";

impl Store {
    /// Gives a new lease the kept sandbox, else one from the pool, else a new row. A waiting
    /// sandbox must be usable for `needed` from now.
    pub(crate) async fn place_lease(
        &self,
        actor: &str,
        blueprint: &Blueprint<'_>,
        new: &NewLease,
        ttl: Duration,
        needed: Duration,
    ) -> Result<Placed> {
        let environment = blueprint.environment;
        let mut tx = self.pool.begin().await?;
        if hold(&mut tx, environment, Hold::Shared).await? == Written::Stale {
            return Ok(Placed::Stale);
        }
        let quotas = hold_quotas(&mut tx, environment).await?;
        let id = LeaseId::generate();
        let tenancy = Tenancy { actor, lease: Some(id), reuse_key: new.reuse_key.as_deref() };

        let kept = take_kept(&mut tx, environment, &tenancy, needed).await?;
        let (sandbox, origin) = match kept {
            Kept::Parking(sandbox) => return Ok(Placed::Parking(sandbox)),
            Kept::Taken(sandbox) => (sandbox, Origin::Resumed),
            Kept::Nothing | Kept::Spent => {
                match take_pooled(&mut tx, environment, &tenancy, needed).await? {
                    Some(sandbox) => (sandbox, Origin::Pool),
                    None => {
                        quotas.ensure_room(&mut tx, environment).await?;
                        (insert_sandbox(&mut tx, blueprint, &tenancy).await?, Origin::Created)
                    }
                }
            }
        };
        let is_ready = origin == Origin::Pool;
        let replace_reason = matches!(kept, Kept::Spent).then_some(SPENT);

        let inserted = sqlx::query(
            "INSERT INTO leases (id, tenant, environment_id, environment, sandbox_id, origin,
                replace_reason, holder, labels, request_id, request_sha256, reuse_key, on_expiry, ttl,
                actor, state, expires_at, max_expires_at)
             SELECT $2, tenant, environment_id, environment, id, $3, $4, $5, $6, $7, $8, reuse_key, $9,
                $10, actor, CASE WHEN $11 THEN 'active' ELSE 'acquiring' END::lease_state,
                least(now() + CASE WHEN $11 THEN $10 ELSE $12 END, usable_until), usable_until
             FROM resources WHERE id = $1",
        )
        .bind(sandbox)
        .bind(id)
        .bind(replace_reason.map_or(origin, |_| Origin::Replaced))
        .bind(replace_reason)
        .bind(&new.holder)
        .bind(Json(&new.labels))
        .bind(&new.request_id)
        .bind(new.request_id.as_ref().map(|_| new.request_sha256))
        .bind(new.on_expiry)
        .bind(ttl)
        .bind(is_ready)
        .bind(blueprint.acquire_timeout)
        .execute(&mut *tx)
        .await;
        if inserted.as_ref().is_err_and(|error| violates(error, "one_lease_for_a_request")) {
            return Ok(Placed::Stale);
        }
        inserted.map_err(or_key_busy)?;

        let work =
            if is_ready { None } else { claim_one(&mut tx, sandbox, blueprint.claim_ttl).await? };
        let lease = lease(&mut *tx, id).await?.ok_or_else(|| Error::conflict("the lease"))?;
        tx.commit().await?;
        Ok(Placed::Lease(Box::new((lease, work))))
    }

    /// Sends the kept sandbox of an acquiring lease to cleanup, and gives the lease a new row.
    pub(crate) async fn replace_sandbox(
        &self,
        blueprint: &Blueprint<'_>,
        lease: LeaseId,
        dead: Claim,
        reason: &str,
    ) -> Result<Option<Work>> {
        let mut tx = self.pool.begin().await?;
        if hold(&mut tx, blueprint.environment, Hold::Shared).await? == Written::Stale {
            return Err(Error::conflict("the environment"));
        }
        let quotas = hold_quotas(&mut tx, blueprint.environment).await?;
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
        quotas.ensure_room(&mut tx, blueprint.environment).await?;

        let tenancy =
            Tenancy { actor: SYSTEM, lease: Some(lease), reuse_key: reuse_key.as_deref() };
        let sandbox = insert_sandbox(&mut tx, blueprint, &tenancy).await?;
        sqlx::query(
            "UPDATE leases SET sandbox_id = $2, origin = 'replaced', replace_reason = $3,
                max_expires_at = (SELECT usable_until FROM resources WHERE id = $2)
             WHERE id = $1",
        )
        .bind(lease)
        .bind(sandbox)
        .bind(reason)
        .execute(&mut *tx)
        .await?;
        let work = claim_one(&mut tx, sandbox, blueprint.claim_ttl).await?;
        tx.commit().await?;
        Ok(work)
    }

    /// Adds rows to a warm pool until it is full, a quota is, or `in_flight` are being created.
    pub(crate) async fn refill_pool(
        &self,
        blueprint: &Blueprint<'_>,
        in_flight: i64,
    ) -> Result<()> {
        let environment = blueprint.environment;
        let mut tx = self.pool.begin().await?;
        if hold(&mut tx, environment, Hold::Shared).await? == Written::Stale {
            return Ok(());
        }
        // One refill at a time, or two replicas would both count the same shortfall.
        let turn =
            sqlx::query_scalar("SELECT pg_try_advisory_xact_lock(hashtextextended($1::text, 1))");
        if !turn.bind(environment.id).fetch_one(&mut *tx).await? {
            return Ok(());
        }
        let quotas = hold_quotas(&mut tx, environment).await?;
        let (pooled, creating, is_due): (i64, i64, bool) = sqlx::query_as(concat!(
            "SELECT count(*), count(*) FILTER (WHERE state = 'creating'),
                (SELECT pool_due_at <= clock_timestamp() FROM environments WHERE id = $1)
             FROM resources WHERE environment_id = $1 AND",
            in_pool!()
        ))
        .bind(environment.id)
        .fetch_one(&mut *tx)
        .await?;
        let shortfall = i64::from(environment.revision.spec.warm_pool_size) - pooled;
        let room = quotas.room(&mut tx, environment).await?.map_or(i64::MAX, |(room, _)| room);
        let wanted = if is_due { shortfall.min(in_flight - creating).min(room) } else { 0 };
        for _ in 0..wanted {
            insert_sandbox(
                &mut tx,
                blueprint,
                &Tenancy { actor: SYSTEM, lease: None, reuse_key: None },
            )
            .await?;
        }
        Ok(tx.commit().await?)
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
        let mut tx = self.pool.begin().await?;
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

/// What the steps on a row will be traced back to, on whichever replica they run.
fn trace_parent() -> Option<String> {
    TraceParent::current().map(|it| it.to_string())
}

/// Whom a sandbox is for. A pool's has neither lease nor key.
struct Tenancy<'a> {
    actor: &'a str,
    lease: Option<LeaseId>,
    reuse_key: Option<&'a str>,
}

async fn take_kept(
    tx: &mut PgConnection,
    environment: &Environment,
    tenancy: &Tenancy<'_>,
    needed: Duration,
) -> Result<Kept> {
    let Some(reuse_key) = tenancy.reuse_key else { return Ok(Kept::Nothing) };
    let found: Option<(ResourceId, ResourceState, bool, bool)> = sqlx::query_as(
        "SELECT r.id, r.state, v.generation = $3, r.usable_until >= now() + $4
         FROM resources r JOIN revisions v ON v.id = r.revision_id
         WHERE r.environment_id = $1 AND r.reuse_key = $2
            AND r.state IN ('creating', 'leased', 'parking', 'idle')
         FOR UPDATE OF r",
    )
    .bind(environment.id)
    .bind(reuse_key)
    .bind(environment.revision.generation)
    .bind(needed)
    .fetch_optional(&mut *tx)
    .await?;
    match found {
        None => Ok(Kept::Nothing),
        Some((id, ResourceState::Parking, ..)) => Ok(Kept::Parking(id)),
        Some((id, ResourceState::Idle, true, true)) => {
            sqlx::query(
                "UPDATE resources SET state = 'leased', actor = $1, reason = 'it is being resumed',
                    lease_id = $2, due_at = now(), claim = NULL, tries = 0, expires_at = NULL,
                    trace_parent = $4
                 WHERE id = $3",
            )
            .bind(tenancy.actor)
            .bind(tenancy.lease)
            .bind(id)
            .bind(trace_parent())
            .execute(tx)
            .await?;
            Ok(Kept::Taken(id))
        }
        Some((id, ResourceState::Idle, is_current, _)) => {
            let reason = if is_current { SPENT } else { "its environment was changed" };
            let retire =
                sqlx::query(concat!("UPDATE resources SET ", owe_teardown!("$2"), "WHERE id = $3"));
            retire.bind(tenancy.actor).bind(reason).bind(id).execute(tx).await?;
            Ok(if is_current { Kept::Spent } else { Kept::Nothing })
        }
        Some(_) => Err(key_busy()),
    }
}

/// An edit retires the pool in its own transaction, so whatever is in it is current.
async fn take_pooled(
    tx: &mut PgConnection,
    environment: &Environment,
    tenancy: &Tenancy<'_>,
    needed: Duration,
) -> Result<Option<ResourceId>> {
    if environment.revision.spec.warm_pool_size == 0 {
        return Ok(None);
    }
    let take = sqlx::query_scalar(
        "UPDATE resources SET state = 'leased', actor = $1, reason = 'it was taken from the pool',
            lease_id = $2, reuse_key = $3, expires_at = NULL, trace_parent = $6
         WHERE id = (
            SELECT id FROM resources
            WHERE environment_id = $4 AND state = 'idle' AND lease_id IS NULL
                AND usable_until >= now() + $5
            LIMIT 1 FOR UPDATE SKIP LOCKED)
         RETURNING id",
    );
    let take = take.bind(tenancy.actor).bind(tenancy.lease).bind(tenancy.reuse_key);
    take.bind(environment.id)
        .bind(needed)
        .bind(trace_parent())
        .fetch_optional(tx)
        .await
        .map_err(or_key_busy)
}

async fn insert_sandbox(
    tx: &mut PgConnection,
    blueprint: &Blueprint<'_>,
    tenancy: &Tenancy<'_>,
) -> Result<ResourceId> {
    let Environment { revision, .. } = blueprint.environment;
    let id = ResourceId::generate();
    sqlx::query(
        "INSERT INTO resources (id, kind, tenant, environment_id, environment, provider, account_id,
            revision_id, source_id, state, actor, reason, lease_id, reuse_key, keep_alive_interval,
            due_at, expires_at, requested_deadline, usable_until, pinned_secrets, trace_parent)
         VALUES ($1, 'sandbox', $2, $3, $4, $5, $6, $7, $8, 'creating', $9,
            CASE WHEN $10 IS NULL THEN 'the pool was short' ELSE 'a lease needs it' END, $10, $11, $12,
            now(), CASE WHEN $10 IS NULL THEN now() + $13 END, now() + $14, now() + $14 - $15,
            ARRAY(SELECT v.id FROM secrets s
                JOIN secret_versions v ON (v.secret_id, v.version) = (s.id, s.version)
                WHERE s.tenant = $2 AND s.name = ANY($16)), $17)",
    )
    .bind(id)
    .bind(&revision.tenant)
    .bind(blueprint.environment.id)
    .bind(&blueprint.environment.name)
    .bind(&revision.spec.provider)
    .bind(revision.account_id)
    .bind(revision.id)
    .bind(revision.spec.template_id)
    .bind(tenancy.actor)
    .bind(tenancy.lease)
    .bind(tenancy.reuse_key)
    .bind(blueprint.keep_alive_interval)
    .bind(blueprint.acquire_timeout)
    .bind(blueprint.lifetime)
    .bind(blueprint.margin)
    .bind(revision.spec.secrets.values().collect::<Vec<_>>())
    .bind(trace_parent())
    .execute(tx)
    .await
    .map_err(or_key_busy)?;
    Ok(id)
}

/// Proof that whoever else could add a sandbox under the same quotas is waiting.
struct Quotas {
    apply: bool,
}

/// Locks the tenant's row if any quota applies. Without quotas, acquires do not wait for each other.
async fn hold_quotas(tx: &mut PgConnection, environment: &Environment) -> Result<Quotas> {
    let lock = sqlx::query(
        "SELECT FROM tenants WHERE name = $1 AND (max_sandboxes IS NOT NULL OR $2) FOR NO KEY UPDATE",
    );
    let revision = &environment.revision;
    let lock = lock.bind(&revision.tenant).bind(revision.spec.max_sandboxes.is_some());
    Ok(Quotas { apply: lock.execute(tx).await?.rows_affected() > 0 })
}

impl Quotas {
    /// How many more sandboxes the tighter quota allows, and which quota that is.
    async fn room(&self, tx: &mut PgConnection, it: &Environment) -> Result<Option<(i64, String)>> {
        if !self.apply {
            return Ok(None);
        }
        let count = sqlx::query_scalar(concat!(
            "SELECT count(*) FROM resources WHERE environment_id = $1 AND kind = 'sandbox' AND",
            costs_money!()
        ));
        let in_environment: i64 = count.bind(it.id).fetch_one(&mut *tx).await?;
        let tenant = tenants::tenant(tx, &it.revision.tenant).await?;
        let quotas = [
            ("environment", &it.name, it.revision.spec.max_sandboxes, in_environment),
            ("tenant", &tenant.name, tenant.max_sandboxes, tenant.sandboxes),
        ];
        let rooms = quotas.into_iter().filter_map(|(kind, name, max, used)| {
            max.map(|max| {
                (i64::from(max) - used, format!("the {kind} {name} has {used} of its {max}"))
            })
        });
        Ok(rooms.min())
    }

    async fn ensure_room(&self, tx: &mut PgConnection, environment: &Environment) -> Result<()> {
        match self.room(tx, environment).await? {
            Some((..=0, quota)) => Err(Error::new(
                Reason::QuotaExceeded,
                format!(
                    "{quota} sandboxes, counting idle ones and owed teardowns; release a lease, \
                     see `leasehold cleanup list`, or raise max_sandboxes"
                ),
            )),
            _ => Ok(()),
        }
    }
}

fn key_busy() -> Error {
    Error::new(
        Reason::ReuseKeyBusy,
        "another lease has this reuse key; try again once that has ended",
    )
}

fn or_key_busy(error: sqlx::Error) -> Error {
    let constraints = ["one_sandbox_for_a_reuse_key", "one_lease_for_a_reuse_key"];
    if constraints.iter().any(|name| violates(&error, name)) { key_busy() } else { error.into() }
}
