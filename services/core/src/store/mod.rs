//! All the SQL. The store decides nothing and calls no provider, and no transaction outlives one of
//! its methods. Times come from the database's clock.
//!
//! Changes of state write their own events, by triggers in the schema.
//!
//! No plan may depend on statistics. So a statement reads a large table by its primary key, or names its
//! index with `indexed_by`. A limit is written `LIMIT (SELECT $n)` after an `ORDER BY`, and a filter
//! before it in `likely`: a planner that expected fewer rows than the limit might read them all and sort.
//! States are chosen by their order, since it may leave an `IN` out of an index's condition.

/// Assignments that send a resource to cleanup, whoever had a claim on it. `$1` is the actor.
macro_rules! owe_teardown {
    ($reason:literal) => {
        concat!(
            "state = 'pending_cleanup', actor = $1, reason = ",
            $reason,
            ", due_at = now(), claim = NULL, tries = 0, last_error = NULL, expires_at = NULL, \
             stuck_at = NULL "
        )
    };
}

/// The states in which a resource counts against quotas and holds up its environment's delete.
macro_rules! costs_money {
    () => {
        " state <= 'pending_cleanup' "
    };
}

/// The states in which a resource needs its provider and its credentials.
macro_rules! is_unfinished {
    () => {
        " state < 'destroyed' "
    };
}

/// True of a sandbox that is in a warm pool, or on its way there.
macro_rules! in_pool {
    () => {
        " (state IN ('creating', 'idle') AND kind = 'sandbox' AND lease_id IS NULL
            AND indexed_by('pooled_sandboxes', id)) "
    };
}

/// True of a resource `r` from which something is being made right now.
macro_rules! has_dependent {
    () => {
        " (SELECT true FROM resources d WHERE indexed_by('dependent_resources', d.id)
            AND d.source_id = r.id AND d.state = 'creating' LIMIT 1) IS NOT NULL "
    };
}

/// The columns of a [`ledger::Address`], from a resource `r`.
macro_rules! address_columns {
    () => {
        " r.id AS resource_id, r.kind, r.handle, r.provider, r.account_id, r.revision_id, \
          r.pinned_secrets "
    };
}

mod batch;
pub(crate) mod cleanups;
mod connections;
pub(crate) mod deletion;
pub(crate) mod endings;
pub(crate) mod environments;
pub(crate) mod events;
mod identity;
pub(crate) mod inventory;
pub(crate) mod keys;
pub(crate) mod leases;
pub(crate) mod ledger;
mod migration_steps;
mod needs;
pub(crate) mod outages;
pub(crate) mod paging;
pub(crate) mod placement;
mod pools;
pub(crate) mod providers;
mod pruning;
mod quotas;
pub(crate) mod revisions;
pub(crate) mod secrets;
mod sourcing;
mod statistics;
pub(crate) mod status;
pub(crate) mod tenants;
pub(crate) mod work;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use sqlx::postgres::types::PgInterval;
use sqlx::{ConnectOptions, Connection, PgPool};

use self::batch::Batcher;
use self::connections::{CONNECT_TIMEOUT, begin, migrate, pool, promptly};
use self::identity::Identity;
use crate::database::Tunnel;
use crate::ids::{LeaseId, ResourceId};
use crate::{Database, StartError};

/// The most rows that one statement changes, so that none holds its locks for long.
pub(crate) const BATCH: i64 = 500;

#[derive(Clone)]
pub(crate) struct Store {
    pool: PgPool,
    /// For the short statements that keep the promises: renewals, ends of leases, claims and their
    /// outcomes. However many other statements queue or wait for locks, these have connections.
    reserve: PgPool,
    batchers: Arc<Batchers>,
    identity: Arc<RwLock<Identity>>,
    _tunnel: Option<Arc<Tunnel>>,
}

/// The statements that every lease goes through.
struct Batchers {
    callers: Batcher<keys::TokenHash>,
    environments: Batcher<environments::Named>,
    placements: Batcher<placement::Order>,
    activations: Batcher<work::Activation>,
    leases: Batcher<LeaseId>,
    releases: Batcher<endings::Release>,
    resources: Batcher<ResourceId>,
    teardowns: Batcher<cleanups::Gone>,
}

impl Store {
    /// Connects, and brings the schema up to date. Replicas that start together take turns.
    pub(crate) async fn open(database: &Database, connections: u32) -> Result<Self, StartError> {
        let (options, tunnel) = database.open()?;
        let options = options.application_name("leasehold-core").disable_statement_logging();
        let unreachable = |error: sqlx::Error| StartError::Database(error.to_string());

        let mut connection = tokio::time::timeout(CONNECT_TIMEOUT, options.connect())
            .await
            .map_err(|_| StartError::Database("no answer".into()))?
            .map_err(unreachable)?;
        migrate(&mut connection).await?;
        let identity = Identity::read(&mut connection).await.map_err(unreachable)?;
        connection.close().await.map_err(unreachable)?;

        let half = (connections / 2).max(1);
        let (pool, reserve) = (pool(options.clone(), half), pool(options, half));
        let batchers = Arc::new(Batchers {
            callers: Batcher::new(&reserve),
            environments: Batcher::new(&pool),
            placements: Batcher::new(&pool),
            activations: Batcher::new(&reserve),
            leases: Batcher::new(&reserve),
            releases: Batcher::new(&reserve),
            resources: Batcher::new(&reserve),
            teardowns: Batcher::new(&reserve),
        });
        let assumed = Arc::new(RwLock::new(Identity { is_unconfirmed: false, ..identity }));
        let store =
            Self { pool, reserve, batchers, identity: assumed, _tunnel: tunnel.map(Arc::new) };
        store.note_identity(identity);
        Ok(store)
    }
}

/// Reads an `interval` as a `Duration`, which sqlx can only write.
#[derive(sqlx::Type)]
#[sqlx(transparent)]
struct Interval(PgInterval);

impl From<Interval> for Duration {
    fn from(Interval(interval): Interval) -> Self {
        let days = i64::from(interval.days) + 30 * i64::from(interval.months);
        let micros = interval.microseconds.saturating_add(days.saturating_mul(86_400_000_000));
        Self::from_micros(micros.try_into().unwrap_or(0))
    }
}

/// Whether a conditional write happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Written {
    Applied,
    /// The row had moved on, or the claim was no longer ours. Nothing changed.
    Stale,
}

impl From<sqlx::postgres::PgQueryResult> for Written {
    fn from(result: sqlx::postgres::PgQueryResult) -> Self {
        if result.rows_affected() > 0 { Self::Applied } else { Self::Stale }
    }
}

fn violates(error: &sqlx::Error, constraint: &str) -> bool {
    error.as_database_error().and_then(|error| error.constraint()) == Some(constraint)
}
