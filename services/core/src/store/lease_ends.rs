//! Ending leases. A lease's end and what becomes of its sandbox are always written together.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{Connection, PgConnection, query_file_as};

use super::batch::{Job, Outcomes, column};
use super::claims::{Claim, Claimed};
use super::connections::{BEGIN_BRIEF, with_timeout};
use super::leases::{EndingLease, Lease, lock};
use super::{BATCH, Result, Store};
use crate::ids::{AccountId, LeaseId, ResourceId, RevisionId};
use crate::states::{EndReason, KeepMode, ResourceState};

/// Which unended leases to end.
#[derive(Clone, Copy)]
pub(crate) enum Selection<'a> {
    /// It misses a lease whose sandbox is replaced at the same moment, so callers look again.
    Ids { ids: &'a [LeaseId], tenant: Option<&'a str> },
    /// The one whose sandbox is under this claim.
    Claimed(Claim),
    /// The active one of this sandbox, if the sandbox's row is still at this version.
    Unchanged { sandbox: ResourceId, version: i64 },
    /// A batch of those that were due at the last heartbeat.
    Expired,
}

/// How a lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeaseEnd<'a> {
    pub(crate) actor: &'a str,
    pub(crate) reason: EndReason,
    pub(crate) detail: Option<&'a str>,
    /// The error reason with which to answer those who wait for the lease.
    pub(crate) error: Option<&'a str>,
    pub(crate) sandbox: Disposition,
}

/// What becomes of the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Disposition {
    CleanUp,
    /// It is stopped or frozen, and then kept.
    Park(KeepMode),
    /// It is kept as it is.
    Keep(KeepMode),
}

/// Whoever runs cleanups. A release claims its own for it, which saves a statement and a commit.
pub(crate) trait Cleaner: Send + Sync {
    /// Where it could soon start that many.
    fn demand(&self, count: usize) -> Demand;

    /// The store calls this, so that a caller who leaves strands no claim.
    fn start(self: Arc<Self>, rows: Vec<Claimed>);
}

/// Where a release is to claim its cleanup, and for how long.
#[derive(Default)]
pub(crate) struct Demand {
    pub(crate) accounts: Vec<AccountId>,
    pub(crate) claim_ttl: Duration,
}

/// Locks the selected leases, and ends each as `decide` says.
pub(super) async fn end_leases<'a>(
    tx: &mut PgConnection,
    selection: Selection<'_>,
    decide: impl Fn(&EndingLease) -> LeaseEnd<'a>,
) -> Result<Vec<Lease>> {
    let locked = match selection {
        Selection::Ids { ids, tenant } => lock(tx, ids, tenant).await?,
        Selection::Claimed(claim) => lock_by_sandbox(tx, claim.id, Some(claim), None).await?,
        Selection::Unchanged { sandbox, version } => {
            lock_by_sandbox(tx, sandbox, None, Some(version)).await?
        }
        Selection::Expired => {
            let query = query_file_as!(EndingLease, "queries/leases/lock_expired.sql", BATCH);
            query.fetch_all(&mut *tx).await?
        }
    };
    let (mut groups, mut ended) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for lease in locked {
        groups.entry(decide(&lease)).or_default().push(lease.id);
    }
    for (end, ids) in groups {
        ended.extend(write_end(tx, &ids, None, end, &Demand::default()).await?);
    }
    Ok(ended)
}

async fn lock_by_sandbox(
    tx: &mut PgConnection,
    id: ResourceId,
    claim: Option<Claim>,
    version: Option<i64>,
) -> Result<Vec<EndingLease>> {
    let token = claim.map(|it| it.token.0);
    let query =
        query_file_as!(EndingLease, "queries/leases/lock_by_sandbox.sql", id.0, token, version);
    Ok(query.fetch_all(tx).await?)
}

async fn write_end(
    tx: &mut PgConnection,
    ids: &[LeaseId],
    tenant: Option<&str>,
    LeaseEnd { actor, reason, detail, error, sandbox }: LeaseEnd<'_>,
    demand: &Demand,
) -> Result<Vec<Lease>> {
    let (state, mode) = match sandbox {
        Disposition::Park(mode) => (ResourceState::Parking, mode),
        Disposition::Keep(mode) => (ResourceState::Idle, mode),
        Disposition::CleanUp => {
            let query = query_file_as!(
                Lease,
                "queries/leases/end_and_clean_up.sql",
                ids as _,
                actor,
                reason,
                detail,
                error,
                tenant,
                &demand.accounts as _,
                demand.claim_ttl,
            );
            return Ok(query.fetch_all(tx).await?);
        }
    };
    let query = query_file_as!(
        Lease,
        "queries/leases/end_and_keep.sql",
        ids as _,
        actor,
        reason,
        detail,
        error,
        state,
        mode,
    );
    Ok(query.fetch_all(tx).await?)
}

/// A release that keeps nothing. It is the usual end, and needs no decision, so it is one statement.
pub(super) struct Release {
    actor: String,
    tenant: Option<String>,
    id: LeaseId,
    cleaner: Arc<dyn Cleaner>,
}

impl Release {
    async fn write(
        connection: &mut PgConnection,
        jobs: &[Self],
        demand: &Demand,
    ) -> Result<Outcomes<Self>> {
        let Self { actor, tenant, .. } = &jobs[0];
        let (reason, sandbox) = (EndReason::Released, Disposition::CleanUp);
        let end = LeaseEnd { actor, reason, detail: None, error: None, sandbox };
        let ended =
            write_end(connection, &column(jobs, Self::id), tenant.as_deref(), end, demand).await?;
        Ok(ended.into_iter().map(|it| (it.id, it)).collect())
    }
}

/// The cleanup that the end of a lease has just claimed, if it did.
fn claimed_cleanup(lease: &Lease) -> Option<Claimed> {
    let row = Claimed::of(lease, ResourceState::PendingCleanup)?;
    Some(Claimed { attempt_started_at: Some(row.claimed_at), ..row })
}

impl Job for Release {
    /// The actor is a key, and so has one tenant.
    type Kind = String;
    type Id = LeaseId;
    type Outcome = Lease;
    const LINGERS: bool = true;

    fn kind(&self) -> String {
        self.actor.clone()
    }

    fn id(&self) -> LeaseId {
        self.id
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let cleaner = jobs[0].cleaner.clone();
        let ended = Self::write(connection, jobs, &cleaner.demand(jobs.len())).await?;
        cleaner.start(ended.values().filter_map(claimed_cleanup).collect());
        Ok(ended)
    }

    async fn run_alone(self, connection: &mut PgConnection) -> Result<Outcomes<Self>> {
        let mut tx = connection.begin_with(BEGIN_BRIEF).await?;
        lock(&mut tx, &[self.id], self.tenant.as_deref()).await?;
        let outcomes = Self::write(&mut tx, &[self], &Demand::default()).await?;
        tx.commit().await?;
        Ok(outcomes)
    }
}

impl Store {
    /// Ends each selected lease as `decide` says, and returns those that it ended.
    pub(crate) async fn end_leases<'a>(
        &self,
        selection: Selection<'_>,
        decide: impl Fn(&EndingLease) -> LeaseEnd<'a>,
    ) -> Result<Vec<Lease>> {
        let end = async {
            let mut tx = self.reserve.begin_with(BEGIN_BRIEF).await?;
            let ended = end_leases(&mut tx, selection, decide).await?;
            tx.commit().await?;
            Ok(ended)
        };
        // Heartbeats wait for the expiry, which waits for no lock.
        if let Selection::Expired = selection { with_timeout(end).await } else { end.await }
    }

    /// Releases a lease, and sends its sandbox to cleanup. `None` as for [`Selection::Ids`].
    pub(crate) async fn release_and_clean_up(
        &self,
        actor: &str,
        tenant: Option<&str>,
        id: LeaseId,
        cleaner: Arc<dyn Cleaner>,
    ) -> Result<Option<Lease>> {
        let release = Release { actor: actor.into(), tenant: tenant.map(Into::into), id, cleaner };
        self.batchers.releases.write(release).await
    }
}
