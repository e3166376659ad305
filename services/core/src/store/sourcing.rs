//! Where a sandbox comes from: a reuse key, the warm pool, or a new row. These are the statements;
//! the transactions that hold the environment around them are in `placement`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;

use super::batch::column;
use super::environments::Environment;
use super::work::Work;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::states::ResourceState;

pub(super) const SPENT: &str = "the kept sandbox was too close to its hard deadline";

/// How a new sandbox of an environment is to be made.
pub(crate) struct Blueprint {
    pub(crate) environment: Arc<Environment>,
    pub(crate) lifetime: Duration,
    /// How long a lease without a reuse key may use a sandbox from the pool, which lasts longer.
    pub(crate) keyless_use: Duration,
    pub(crate) margin: Duration,
    pub(crate) keep_alive_interval: Option<Duration>,
    pub(crate) settle_window: Duration,
    pub(crate) acquire_timeout: Duration,
    pub(crate) claim_ttl: Duration,
}

/// Whom a sandbox is for. A pool's has neither lease nor key.
#[derive(Clone, Copy, Default)]
pub(super) struct Tenancy<'a> {
    pub(super) actor: &'a str,
    pub(super) lease: Option<LeaseId>,
    pub(super) reuse_key: Option<&'a str>,
    /// What the steps on the row will be traced back to, on whichever replica they run.
    pub(super) trace_parent: Option<&'a str>,
}

/// What a reuse key has to offer.
pub(super) enum Kept {
    Nothing,
    Parking(ResourceId),
    Taken(ResourceId),
    /// There was a sandbox, too old for this lease. It has gone to cleanup.
    Spent,
}

pub(super) async fn take_kept(
    tx: &mut PgConnection,
    environment: &Environment,
    tenancy: &Tenancy<'_>,
    needed: Duration,
) -> Result<Kept> {
    let Some(reuse_key) = tenancy.reuse_key else { return Ok(Kept::Nothing) };
    let found: Option<(ResourceId, ResourceState, bool)> = sqlx::query_as(
        "SELECT id, state, usable_until >= now() + $3 FROM resources
         WHERE indexed_by('one_sandbox_per_reuse_key', id) AND environment_id = $1 AND reuse_key = $2
            AND state IN ('creating', 'leased', 'parking', 'idle')
         FOR UPDATE",
    )
    .bind(environment.id)
    .bind(reuse_key)
    .bind(needed)
    .fetch_optional(&mut *tx)
    .await?;
    match found {
        None => Ok(Kept::Nothing),
        Some((id, ResourceState::Parking, ..)) => Ok(Kept::Parking(id)),
        Some((id, ResourceState::Idle, true)) => {
            sqlx::query(
                "UPDATE resources SET state = 'leased', actor = $1, reason = 'it is being resumed',
                    lease_id = $2, due_at = now(), claim = NULL, tries = 0, expires_at = NULL,
                    trace_parent = $4
                 WHERE id = $3",
            )
            .bind(tenancy.actor)
            .bind(tenancy.lease)
            .bind(id)
            .bind(tenancy.trace_parent)
            .execute(tx)
            .await?;
            Ok(Kept::Taken(id))
        }
        Some((id, ResourceState::Idle, false)) => {
            let retire =
                sqlx::query(concat!("UPDATE resources SET ", owe_teardown!("$2"), "WHERE id = $3"));
            retire.bind(tenancy.actor).bind(SPENT).bind(id).execute(tx).await?;
            Ok(Kept::Spent)
        }
        Some(_) => Err(key_busy()),
    }
}

/// Gives as many of the leases as it can a sandbox. An edit retires the pool in its own transaction,
/// so whatever is in it is current.
pub(super) async fn take_pooled(
    tx: &mut PgConnection,
    blueprint: &Blueprint,
    tenancies: &[Tenancy<'_>],
    needed: Duration,
) -> Result<HashMap<LeaseId, ResourceId>> {
    let environment = &blueprint.environment;
    if environment.revision.spec.warm_pool_size == 0 || tenancies.is_empty() {
        return Ok(HashMap::new());
    }
    let take = sqlx::query_as(
        "UPDATE resources r SET state = 'leased', actor = taker.actor, reason = 'it was taken from the pool',
            lease_id = taker.lease_id, reuse_key = taker.reuse_key, trace_parent = taker.trace_parent, expires_at = NULL,
            usable_until = least(usable_until, CASE WHEN taker.reuse_key IS NULL THEN now() + $7 END)
         FROM unnest($1, $2, $3, $4, ARRAY(
                SELECT id FROM resources
                WHERE indexed_by('pooled_sandboxes', id) AND environment_id = $5 AND state = 'idle'
                    AND kind = 'sandbox' AND lease_id IS NULL AND likely(usable_until >= now() + $6)
                ORDER BY id LIMIT (SELECT cardinality($2)) FOR UPDATE SKIP LOCKED)
            ) AS taker (actor, lease_id, reuse_key, trace_parent, id)
         WHERE r.id = taker.id
         RETURNING r.lease_id, r.id",
    )
    .bind(column(tenancies, |it| it.actor))
    .bind(column(tenancies, |it| it.lease))
    .bind(column(tenancies, |it| it.reuse_key))
    .bind(column(tenancies, |it| it.trace_parent))
    .bind(environment.id)
    .bind(needed).bind(blueprint.keyless_use);
    Ok(take.fetch_all(tx).await.map_err(or_key_busy)?.into_iter().collect())
}

/// Adds a row for each. One for a lease is born claimed, and with its create on record, so that the
/// create can follow the commit at once; those are returned. The claim runs from this
/// statement, since the transaction may have waited for its locks.
pub(super) async fn insert_sandboxes(
    tx: &mut PgConnection,
    blueprint: &Blueprint,
    tenancies: &[Tenancy<'_>],
) -> Result<Vec<Work>> {
    if tenancies.is_empty() {
        return Ok(Vec::new());
    }
    let Environment { id, name, revision, .. } = &*blueprint.environment;
    let insert = sqlx::query_as::<_, Work>(
        "WITH r AS (
            INSERT INTO resources (id, actor, lease_id, reuse_key, trace_parent, kind, tenant,
                environment_id, environment, provider, account_id, revision_id, source_id, state,
                keep_alive_interval, requested_deadline, usable_until, pinned_secrets,
                reason, expires_at, claim, due_at, tries, create_settles_at)
            SELECT new.*, 'sandbox', $6, $7, $8, $9, $10, $11, $12, 'creating', $13,
                now() + $14, now() + $14 - $15,
                ARRAY(SELECT v.id FROM secrets s
                    JOIN secret_versions v ON (v.secret_id, v.version) = (s.id, s.version)
                    WHERE s.tenant = $6 AND s.name = ANY($16)),
                CASE WHEN for_pool THEN 'the pool was short' ELSE 'a lease needs it' END,
                CASE WHEN for_pool THEN now() + $17 END,
                CASE WHEN NOT for_pool THEN gen_random_uuid() END,
                CASE WHEN for_pool THEN now() ELSE statement_timestamp() + $18 END,
                (NOT for_pool)::int,
                CASE WHEN NOT for_pool THEN statement_timestamp() + $18 + $19 END
            FROM unnest($1, $2, $3, $4, $5) AS new (id, actor, lease_id, reuse_key, trace_parent),
                LATERAL (SELECT lease_id IS NULL AS for_pool) purpose
            RETURNING *
        )
        SELECT r.*, r.id AS resource_id, statement_timestamp() AS claimed_at, 'acquiring'::lease_state AS lease_state,
            (SELECT handle FROM resources WHERE id = $12) AS source_handle
        FROM r WHERE claim IS NOT NULL",
    )
    .bind(column(tenancies, |_| ResourceId::generate()))
    .bind(column(tenancies, |it| it.actor))
    .bind(column(tenancies, |it| it.lease))
    .bind(column(tenancies, |it| it.reuse_key))
    .bind(column(tenancies, |it| it.trace_parent))
    .bind(&revision.tenant)
    .bind(id)
    .bind(name)
    .bind(&revision.spec.provider)
    .bind(revision.account_id)
    .bind(revision.id)
    .bind(revision.spec.template_id)
    .bind(blueprint.keep_alive_interval)
    .bind(blueprint.lifetime)
    .bind(blueprint.margin)
    .bind(revision.spec.secrets.values().collect::<Vec<_>>())
    .bind(blueprint.acquire_timeout)
    .bind(blueprint.claim_ttl)
    .bind(blueprint.settle_window);
    let before_the_record = |work: Work| Work {
        not_after: Some(work.claimed_at + blueprint.claim_ttl),
        tries: 0,
        create_settles_at: None,
        ..work
    };
    Ok(insert
        .fetch_all(tx)
        .await
        .map_err(or_key_busy)?
        .into_iter()
        .map(before_the_record)
        .collect())
}

fn key_busy() -> Error {
    Error::new(
        Reason::ReuseKeyBusy,
        "another lease has this reuse key; try again once that has ended",
    )
}

pub(super) fn or_key_busy(error: sqlx::Error) -> Error {
    let constraint = error.as_database_error().and_then(|it| it.constraint());
    if constraint.is_some_and(|name| name.ends_with("_reuse_key")) {
        key_busy()
    } else {
        error.into()
    }
}
