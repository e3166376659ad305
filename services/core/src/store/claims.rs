//! Claims on the ledger's rows, and the writes that only a claim's holder may make.
//!
//! Each write here is fenced: with a token that is no longer the row's, it changes nothing.
//! The outcomes of destroys are in `cleanups`.

use std::time::Duration;

use leasehold_settings::Settings;
use sqlx::types::Json;
use sqlx::{Connection, PgConnection, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes, column};
use super::connections::{BEGIN_BRIEF, with_timeout};
use super::leases::Lease;
use super::locator::impl_locator;
use super::{Result, Store, Written};
use crate::ids::{AccountId, ClaimToken, EnvironmentId, LeaseId, ResourceId, RevisionId};
use crate::states::{KeepMode, LeaseState, ResourceKind, ResourceState};
use crate::timestamps::whole_millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    pub(crate) id: ResourceId,
    pub(crate) token: ClaimToken,
}

/// A claimed row, as it was when it was claimed.
#[derive(Clone, Debug)]
pub(crate) struct Claimed {
    pub(crate) id: ResourceId,
    pub(crate) token: ClaimToken,
    pub(crate) kind: ResourceKind,
    pub(crate) handle: String,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    pub(crate) revision_id: RevisionId,
    pub(crate) pinned_secrets: Vec<i64>,
    pub(crate) claimed_at: OffsetDateTime,
    pub(crate) state: ResourceState,
    pub(crate) tries: i32,
    pub(crate) environment_id: Option<EnvironmentId>,
    pub(crate) lease_id: Option<LeaseId>,
    pub(crate) lease_state: Option<LeaseState>,
    pub(crate) source_id: Option<ResourceId>,
    pub(crate) settings: Json<Settings>,
    pub(crate) label: Option<String>,
    pub(crate) trace_parent: Option<String>,
    pub(crate) requested_deadline: Option<OffsetDateTime>,
    pub(crate) usable_until: Option<OffsetDateTime>,
    pub(crate) create_settles_at: Option<OffsetDateTime>,
    pub(crate) stop_settles_at: Option<OffsetDateTime>,
    pub(crate) keep_mode: Option<KeepMode>,
    pub(crate) attempt_started_at: Option<OffsetDateTime>,
    /// Set if the claim has already recorded a create, as [`Store::record_call`] would. The other
    /// fields are as they were before that.
    pub(crate) not_after: Option<OffsetDateTime>,
}

impl_locator!(Claimed);

impl Claimed {
    /// A lease's sandbox, if the statement that returned the lease has claimed it in this state. That
    /// statement claims only a row with no call on record; what else it has set is for the caller to add.
    pub(super) fn of(lease: &Lease, state: ResourceState) -> Option<Self> {
        Some(Self {
            id: lease.sandbox_id,
            token: lease.claim?,
            kind: ResourceKind::Sandbox,
            handle: lease.handle.clone(),
            provider: lease.provider.clone(),
            account_id: lease.account_id,
            revision_id: lease.revision_id,
            pinned_secrets: lease.pinned_secrets.clone(),
            claimed_at: lease.read_at,
            state,
            tries: 0,
            environment_id: None,
            lease_id: Some(lease.id),
            lease_state: Some(lease.state),
            source_id: lease.template_id,
            settings: lease.settings.clone(),
            label: None,
            trace_parent: lease.trace_parent.clone(),
            requested_deadline: None,
            usable_until: Some(lease.max_expires_at),
            create_settles_at: None,
            stop_settles_at: None,
            keep_mode: None,
            attempt_started_at: None,
            not_after: None,
        })
    }

    pub(crate) fn claim(&self) -> Claim {
        Claim { id: self.id, token: self.token }
    }

    /// The environment whose warm pool the sandbox is for, unless it is for a lease.
    pub(crate) fn pool(&self) -> Option<EnvironmentId> {
        self.environment_id.filter(|_| self.lease_id.is_none())
    }

    /// How long after the claim was taken an unanswered call can still take effect. `None` if it
    /// cannot, so that whatever is found under this claim is final.
    pub(crate) fn unsettled_for(&self, settles_at: Option<OffsetDateTime>) -> Option<Duration> {
        (settles_at? - self.claimed_at).try_into().ok()
    }
}

/// Rows are claimed in separate queues, so that hung destroys hold up no create, and slow creates
/// and stops no keep-alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Queue {
    Cleanup,
    Provision,
    KeepAlive,
}

/// A call that may take effect although its answer never comes.
#[derive(Clone, Copy)]
pub(crate) enum RecordedCall {
    /// Also a capture.
    Create,
    Stop,
}

/// What a create answered.
#[derive(Clone)]
pub(crate) struct Created {
    pub(crate) handle: String,
    pub(crate) work_dir: String,
    pub(crate) shell: String,
    pub(crate) hard_deadline: Option<OffsetDateTime>,
    pub(crate) usable_until: Option<OffsetDateTime>,
}

pub(super) async fn claim(
    tx: &mut PgConnection,
    id: ResourceId,
    ttl: Duration,
) -> Result<Option<Claimed>> {
    Ok(query_file_as!(Claimed, "queries/claims/claim.sql", id.0, ttl).fetch_optional(tx).await?)
}

/// A keep-alive that the provider has answered.
pub(super) struct KeptAlive(Claim);

impl Job for KeptAlive {
    type Kind = ();
    type Id = Claim;
    type Outcome = ();
    const LINGERS: bool = true;

    fn kind(&self) {}

    fn id(&self) -> Claim {
        self.0
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let (ids, tokens) = (column(jobs, |it| it.0.id.0), column(jobs, |it| it.0.token.0));
        let query = query_file_as!(Claim, "queries/claims/finish_keep_alive.sql", &ids, &tokens);
        Ok(query.fetch_all(connection).await?.into_iter().map(|claim| (claim, ())).collect())
    }

    async fn run_alone(self, connection: &mut PgConnection) -> Result<Outcomes<Self>> {
        run_with_row(connection, self.0.id, self).await
    }
}

/// Waits for a row's lock, and runs a job that would skip it.
pub(super) async fn run_with_row<J: Job>(
    connection: &mut PgConnection,
    id: ResourceId,
    job: J,
) -> Result<Outcomes<J>> {
    let mut tx = connection.begin_with(BEGIN_BRIEF).await?;
    query_file!("queries/resources/lock.sql", id.0).execute(&mut *tx).await?;
    let outcomes = J::run(&mut tx, &[job]).await?;
    tx.commit().await?;
    Ok(outcomes)
}

impl Store {
    /// Each queue and account that has due rows, with the account's provider.
    pub(crate) async fn due_lanes(&self) -> Result<Vec<(Queue, AccountId, String)>> {
        let query = query_file!("queries/claims/due_lanes.sql");
        let mut lanes = Vec::new();
        for account in with_timeout(query.fetch_all(&self.reserve)).await? {
            let queues = [
                account.cleanup.then_some(Queue::Cleanup),
                account.provision.then_some(Queue::Provision),
                account.keep_alive.then_some(Queue::KeepAlive),
            ];
            let lane = |queue| (queue, account.id, account.provider.clone());
            lanes.extend(queues.into_iter().flatten().map(lane));
        }
        Ok(lanes)
    }

    pub(crate) async fn claim_due(
        &self,
        queue: Queue,
        account: AccountId,
        limit: i64,
        ttl: Duration,
    ) -> Result<Vec<Claimed>> {
        let queue = match queue {
            Queue::Cleanup => "cleanup",
            Queue::Provision => "provision",
            Queue::KeepAlive => "keep_alive",
        };
        let query =
            query_file_as!(Claimed, "queries/claims/claim_due.sql", queue, account.0, limit, ttl);
        with_timeout(query.fetch_all(&self.reserve)).await
    }

    /// Makes the claims last for `ttl` from now. Zero hands them back.
    pub(crate) async fn extend_claims(&self, claims: &[Claim], ttl: Duration) -> Result<()> {
        let (ids, tokens) = (column(claims, |it| it.id.0), column(claims, |it| it.token.0));
        let query = query_file!("queries/claims/extend.sql", &ids, &tokens, ttl);
        with_timeout(query.execute(&self.reserve)).await.map(drop)
    }

    /// Records a call before it is sent, and returns its `not_after`: the moment at which the
    /// claim would lapse. `None` if the claim is no longer ours, and the call must not be sent.
    pub(crate) async fn record_call(
        &self,
        row: &Claimed,
        call: RecordedCall,
        ttl: Duration,
        window: Duration,
    ) -> Result<Option<OffsetDateTime>> {
        let (id, token) = (row.id.0, row.token.0);
        let query = match call {
            RecordedCall::Create => {
                query_file_scalar!("queries/claims/record_create.sql", id, token, ttl, window)
            }
            RecordedCall::Stop => {
                query_file_scalar!("queries/claims/record_stop.sql", id, token, ttl, window)
            }
        };
        Ok(query.fetch_optional(&self.reserve).await?)
    }

    /// Clears the call that this claim recorded, as it was answered or never sent. Earlier
    /// unanswered calls stay on record.
    pub(crate) async fn clear_call(&self, row: &Claimed) -> Result<Written> {
        let (create, stop) = (row.create_settles_at, row.stop_settles_at);
        let query =
            query_file!("queries/claims/clear_call.sql", row.id.0, row.token.0, create, stop);
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// Ends the claim, and makes the row due again after `wait`.
    pub(crate) async fn postpone(
        &self,
        row: &Claimed,
        wait: Duration,
        tries: i32,
        error: Option<&str>,
    ) -> Result<Written> {
        let wait = whole_millis(wait);
        let query =
            query_file!("queries/claims/postpone.sql", row.id.0, row.token.0, wait, tries, error);
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// For a claim under which nothing was sent: it costs the row no try and no attempt.
    pub(crate) async fn undo_claim(&self, row: &Claimed) -> Result<Written> {
        let (id, token) = (row.id.0, row.token.0);
        let query = query_file!("queries/claims/undo.sql", id, token, row.claimed_at, row.tries);
        Ok(query.execute(&self.reserve).await?.into())
    }

    pub(crate) async fn set_handle(&self, row: &Claimed, handle: &str) -> Result<Written> {
        let query = query_file!("queries/claims/set_handle.sql", row.id.0, row.token.0, handle);
        Ok(query.execute(&self.reserve).await?.into())
    }

    pub(crate) async fn finish_keep_alive(&self, row: &Claimed) -> Result<Written> {
        Ok(self.batchers.keep_alives.write(KeptAlive(row.claim())).await?.into())
    }

    /// Makes a PARKING sandbox IDLE, once no stop can take effect on it any more.
    pub(crate) async fn finish_parking(
        &self,
        row: &Claimed,
        mode: KeepMode,
        reason: &str,
    ) -> Result<Written> {
        let query =
            query_file!("queries/claims/finish_parking.sql", row.id.0, row.token.0, mode, reason);
        Ok(query.execute(&self.reserve).await?.into())
    }

    pub(crate) async fn finish_capture(&self, row: &Claimed) -> Result<Written> {
        let query = query_file!("queries/claims/finish_capture.sql", row.id.0, row.token.0);
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// For a row that has no unended lease.
    pub(crate) async fn send_claimed_to_cleanup(
        &self,
        row: &Claimed,
        reason: &str,
        handle: Option<&str>,
    ) -> Result<Written> {
        let (id, token) = (row.id.0, row.token.0);
        let query = query_file!("queries/claims/send_to_cleanup.sql", id, token, reason, handle);
        Ok(query.execute(&self.reserve).await?.into())
    }
}
