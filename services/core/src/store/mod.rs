//! Everything that is kept in Postgres. The statements are the files in `queries/`.
//!
//! The store enforces invariants, such as quotas and references, but has no policy: it is told what to
//! write, or is given a function that decides while the rows are locked. It calls no provider, and no
//! transaction outlives one of its methods. Times come from the database's clock. Triggers in the
//! schema write an event for each change of state.

mod batch;
pub(crate) mod budgets;
pub(crate) mod claims;
pub(crate) mod cleanups;
mod columns;
pub(crate) mod commands;
mod connections;
pub(crate) mod deletion;
mod dependents;
pub(crate) mod deployment;
mod encryption;
pub(crate) mod environments;
mod error;
pub(crate) mod events;
mod forks;
pub(crate) mod inventory;
pub(crate) mod keys;
pub(crate) mod lease_ends;
pub(crate) mod leases;
pub(crate) mod locator;
pub(crate) mod paging;
pub(crate) mod placement;
mod pools;
pub(crate) mod previews;
pub(crate) mod providers;
mod pruning;
mod queue;
mod quotas;
mod renewals;
pub(crate) mod resources;
pub(crate) mod revisions;
mod schema;
pub(crate) mod secrets;
pub(crate) mod sessions;
pub(crate) mod shares;
pub(crate) mod sleepers;
pub(crate) mod sourcing;
pub(crate) mod status;
pub(crate) mod templates;
pub(crate) mod tenants;
#[cfg(test)]
mod tests;
pub(crate) mod usage;

use std::sync::Arc;

use parking_lot::RwLock;
use sqlx::{ConnectOptions, Connection, PgPool};

use self::batch::Batcher;
pub(crate) use self::connections::LastUsed;
use self::connections::{CONNECT_TIMEOUT, migrate, pool};
use self::deployment::Identity;
use self::error::Result;
pub(crate) use self::error::{Dependent, Error, Quota};
pub(crate) use self::quotas::UNQUEUED;
use crate::database::{Database, Tunnel};
use crate::ids::{LeaseId, ResourceId};
use crate::start_error::StartError;

/// The most rows that one statement changes, so that none holds its locks for long.
pub(crate) const BATCH: i64 = 500;
/// The actor of what Leasehold does by itself. Some statements spell it out.
pub(crate) const SYSTEM: &str = "system";

/// Clones share their connections.
#[derive(Clone)]
pub(crate) struct Store {
    pool: PgPool,
    /// For the short statements that leases depend on: renewals, ends of leases, claims and their
    /// outcomes. However many other statements queue or wait for locks, these have connections.
    reserve: PgPool,
    batchers: Arc<Batchers>,
    identity: Arc<RwLock<Identity>>,
    _tunnel: Option<Arc<Tunnel>>,
}

/// The statements that every lease goes through.
struct Batchers {
    keys: Batcher<keys::TokenHash>,
    previews: Batcher<previews::Lookup>,
    sessions: Batcher<sessions::Lookup>,
    shares: Batcher<shares::Lookup>,
    environments: Batcher<environments::Named>,
    placements: Batcher<placement::Placement>,
    activations: Batcher<leases::Activation>,
    leases: Batcher<LeaseId>,
    renewals: Batcher<renewals::Renewal>,
    repeated_renewals: Batcher<renewals::Renewal>,
    keep_alives: Batcher<claims::KeptAlive>,
    releases: Batcher<lease_ends::Release>,
    resources: Batcher<ResourceId>,
    cleanups: Batcher<cleanups::Gone>,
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
            keys: Batcher::new(&reserve),
            previews: Batcher::new(&pool),
            sessions: Batcher::new(&pool),
            shares: Batcher::new(&pool),
            environments: Batcher::new(&pool),
            placements: Batcher::new(&pool),
            activations: Batcher::new(&reserve),
            leases: Batcher::new(&reserve),
            renewals: Batcher::with_timeout(&reserve, renewals::FIRST_TIMEOUT),
            repeated_renewals: Batcher::new(&reserve),
            keep_alives: Batcher::new(&reserve),
            releases: Batcher::new(&reserve),
            resources: Batcher::new(&reserve),
            cleanups: Batcher::new(&reserve),
        });
        let identity = Arc::new(RwLock::new(identity));
        Ok(Self { pool, reserve, batchers, identity, _tunnel: tunnel.map(Arc::new) })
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

/// From the outcome of a batched write.
impl From<Option<()>> for Written {
    fn from(outcome: Option<()>) -> Self {
        outcome.map_or(Self::Stale, |()| Self::Applied)
    }
}
