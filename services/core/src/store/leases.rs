//! Reading and activating leases. Adding one is in `placement`, renewing one in `renewals`, and ending
//! one in `lease_ends`.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use sqlx::types::Json;
use sqlx::{Connection, PgConnection, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes, column};
use super::claims::{Claim, Claimed, Created};
use super::connections::{BEGIN_BRIEF, with_timeout};
use super::locator::Locator;
use super::paging::{Listing, Page};
use super::placement::Choices;
use super::{BATCH, Result, Store, Written};
use crate::ids::{AccountId, ClaimToken, LeaseId, ResourceId, RevisionId};
use crate::states::{EndReason, KeepMode, LeaseState, Origin, ResourceKind, ResourceState};

#[derive(Clone, Debug)]
pub(crate) struct Lease {
    pub(crate) id: LeaseId,
    pub(crate) tenant: String,
    pub(crate) environment: String,
    /// Its environment's, which may be newer than its sandbox's.
    pub(crate) current_revision_id: Option<RevisionId>,
    pub(crate) origin: Origin,
    pub(crate) replace_reason: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) labels: Json<BTreeMap<String, String>>,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: Option<Vec<u8>>,
    pub(crate) reuse_key: Option<String>,
    pub(crate) on_expiry: Option<KeepMode>,
    pub(crate) ttl: Duration,
    pub(crate) choices: Json<Choices>,
    pub(crate) state: LeaseState,
    pub(crate) end_reason: Option<EndReason>,
    pub(crate) end_detail: Option<String>,
    pub(crate) error_reason: Option<String>,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) expires_at: OffsetDateTime,
    pub(crate) max_expires_at: OffsetDateTime,
    pub(crate) recovered_at: Option<OffsetDateTime>,
    pub(crate) ended_at: Option<OffsetDateTime>,
    pub(crate) read_at: OffsetDateTime,

    // The rest is its sandbox's.
    pub(crate) sandbox_id: ResourceId,
    pub(crate) handle: String,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    pub(crate) revision_id: RevisionId,
    pub(crate) pinned_secrets: Vec<i64>,
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) settings: Json<leasehold_settings::Settings>,
    pub(crate) sandbox_changed_at: OffsetDateTime,
    pub(crate) work_dir: String,
    pub(crate) shell: String,
    /// From a release, or a placement in a new row, it is that statement's own.
    pub(crate) claim: Option<ClaimToken>,
    pub(crate) trace_parent: Option<String>,
}

impl Lease {
    pub(crate) fn sandbox(&self) -> Locator<'_> {
        Locator {
            id: self.sandbox_id,
            kind: ResourceKind::Sandbox,
            handle: &self.handle,
            provider: &self.provider,
            account_id: self.account_id,
            revision_id: self.revision_id,
            pinned_secrets: &self.pinned_secrets,
        }
    }
}

/// A locked lease, with what it takes to decide how it ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EndingLease {
    pub(crate) id: LeaseId,
    pub(crate) state: LeaseState,
    pub(crate) has_reuse_key: bool,
    pub(crate) on_expiry: Option<KeepMode>,
    pub(crate) sandbox_state: ResourceState,
    /// How its sandbox was kept before this lease.
    pub(crate) last_kept_as: Option<KeepMode>,
}

#[derive(Default)]
pub(crate) struct LeaseFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) include_ended: bool,
}

/// Locks those of the leases that have not ended, and their sandboxes.
pub(super) async fn lock(
    tx: &mut PgConnection,
    ids: &[LeaseId],
    tenant: Option<&str>,
) -> Result<Vec<EndingLease>> {
    let query = query_file_as!(EndingLease, "queries/leases/lock.sql", ids as _, tenant);
    Ok(query.fetch_all(tx).await?)
}

/// For adding a preview or a detached command. It is `Stale` if the lease is not active.
pub(super) async fn mark_extras(tx: &mut PgConnection, id: LeaseId) -> Result<Written> {
    Ok(query_file!("queries/leases/mark_extras.sql", id.0).execute(tx).await?.into())
}

impl Job for LeaseId {
    type Kind = ();
    type Id = Self;
    type Outcome = Lease;

    fn kind(&self) {}

    fn id(&self) -> Self {
        *self
    }

    async fn run(connection: &mut PgConnection, ids: &[Self]) -> Result<Outcomes<Self>> {
        let query = query_file_as!(Lease, "queries/leases/get.sql", ids as _);
        Ok(query.fetch_all(connection).await?.into_iter().map(|it| (it.id, it)).collect())
    }
}

/// A sandbox that is ready for its lease.
pub(super) struct Activation {
    claim: Claim,
    lease_id: Option<LeaseId>,
    /// Of earlier creates, which the answer to this one does not clear.
    create_settles_at: Option<OffsetDateTime>,
    created: Option<Created>,
}

impl Job for Activation {
    type Kind = ();
    type Id = Claim;
    type Outcome = Lease;
    const LINGERS: bool = true;

    fn kind(&self) {}

    fn id(&self) -> Claim {
        self.claim
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        // One job for each sandbox, so that an outcome shows whose claim held.
        let by_sandbox: HashMap<_, _> = jobs.iter().map(|it| (it.claim.id, it)).collect();
        let jobs = Vec::from_iter(by_sandbox.values());
        let created = column(&jobs, |it| it.created.as_ref());
        let query = query_file_as!(
            Lease,
            "queries/leases/activate.sql",
            &column(&jobs, |it| it.claim.id.0),
            &column(&jobs, |it| it.claim.token.0),
            column(&jobs, |it| it.lease_id) as _,
            column(&jobs, |it| it.create_settles_at) as _,
            column(&created, |it| it.map(|it| &*it.handle)) as _,
            column(&created, |it| it.map(|it| &*it.work_dir)) as _,
            column(&created, |it| it.map(|it| &*it.shell)) as _,
            column(&created, |it| it.and_then(|it| it.hard_deadline)) as _,
            column(&created, |it| it.and_then(|it| it.usable_until)) as _,
        );
        let leases = query.fetch_all(connection).await?;
        Ok(leases.into_iter().map(|it| (by_sandbox[&it.sandbox_id].claim, it)).collect())
    }

    async fn run_alone(self, connection: &mut PgConnection) -> Result<Outcomes<Self>> {
        let mut tx = connection.begin_with(BEGIN_BRIEF).await?;
        lock(&mut tx, self.lease_id.as_slice(), None).await?;
        let outcomes = Self::run(&mut tx, &[self]).await?;
        tx.commit().await?;
        Ok(outcomes)
    }
}

impl Store {
    pub(crate) async fn lease(&self, id: LeaseId) -> Result<Option<Lease>> {
        self.batchers.leases.read(id).await
    }

    pub(crate) async fn lease_for_request(&self, tenant: &str, id: &str) -> Result<Option<Lease>> {
        let query = query_file_scalar!("queries/leases/find_by_request.sql", tenant, id);
        match with_timeout(query.fetch_optional(&self.pool)).await? {
            Some(id) => self.lease(id).await,
            None => Ok(None),
        }
    }

    /// A batch of a holder's unended leases.
    pub(crate) async fn leases_of_holder(
        &self,
        tenant: &str,
        holder: &str,
    ) -> Result<Vec<LeaseId>> {
        let query = query_file_scalar!("queries/leases/find_by_holder.sql", tenant, holder, BATCH);
        Ok(query.fetch_all(&self.reserve).await?)
    }

    pub(crate) async fn list_leases(
        &self,
        filter: LeaseFilter,
        page: Page<LeaseId>,
    ) -> Result<Listing<Lease>> {
        let index = match &filter {
            LeaseFilter { holder: Some(_), .. } => "holder",
            LeaseFilter { labels, .. }
                if !labels.is_empty() && !self.has_migration_step("lease_labels").await? =>
            {
                "label"
            }
            LeaseFilter { environment: Some(_), .. } => "environment",
            LeaseFilter { tenant: Some(_), .. } => "tenant",
            _ => "state",
        };
        let query = query_file_as!(
            Lease,
            "queries/leases/list.sql",
            page.after as _,
            page.limit(),
            filter.include_ended,
            filter.tenant,
            filter.environment,
            filter.holder,
            Json(filter.labels) as _,
            index,
        );
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    /// Makes a lease active, now that its sandbox has been created, or else resumed. `None` if the
    /// claim is stale.
    pub(crate) async fn activate_lease(
        &self,
        row: &Claimed,
        created: Option<&Created>,
    ) -> Result<Option<Lease>> {
        let (claim, created) = (row.claim(), created.cloned());
        let Claimed { lease_id, create_settles_at, .. } = *row;
        let activation = Activation { claim, lease_id, create_settles_at, created };
        self.batchers.activations.write(activation).await
    }

    pub(crate) async fn set_reuse_key(&self, id: LeaseId, key: &str) -> Result<()> {
        query_file!("queries/leases/set_reuse_key.sql", id.0, key).execute(&self.reserve).await?;
        Ok(())
    }

    pub(crate) async fn record_recovery(&self, id: LeaseId) -> Result<()> {
        query_file!("queries/leases/record_recovery.sql", id.0).execute(&self.pool).await?;
        Ok(())
    }

    /// It is `Stale` if the lease is not active.
    pub(crate) async fn record_access(
        &self,
        actor: &str,
        id: LeaseId,
        how: &str,
    ) -> Result<Written> {
        let query = query_file!("queries/leases/record_access.sql", id.0, actor, how);
        Ok(query.execute(&self.pool).await?.into())
    }
}
