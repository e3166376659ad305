//! Claims on the ledger's rows, and the writes that only a claim's holder may make.
//!
//! Each write here is fenced: with a token that is no longer the row's, it changes nothing.
//! The outcomes of teardowns are in `cleanups`.

use std::time::Duration;

use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{PgConnection, Postgres};
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes, column, for_mode};
use super::leases::{Lease, lease_columns};
use super::ledger::Address;
use super::{Interval, Store, Written, promptly};
use crate::caller::SYSTEM;
use crate::error::Result;
use crate::ids::{AccountId, ClaimToken, EnvironmentId, LeaseId, ResourceId};
use crate::states::{KeepMode, LeaseState, ResourceState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, sqlx::FromRow)]
pub(crate) struct Claim {
    pub(crate) id: ResourceId,
    #[sqlx(rename = "claim")]
    pub(crate) token: ClaimToken,
}

/// A claimed row, as it was when it was claimed.
#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Work {
    #[sqlx(flatten)]
    pub(crate) claim: Claim,
    #[sqlx(flatten)]
    pub(crate) address: Address,
    pub(crate) claimed_at: OffsetDateTime,
    pub(crate) state: ResourceState,
    pub(crate) tries: i32,
    pub(crate) environment_id: Option<EnvironmentId>,
    pub(crate) lease_id: Option<LeaseId>,
    pub(crate) lease_state: Option<LeaseState>,
    pub(crate) source_id: Option<ResourceId>,
    pub(crate) source_handle: Option<String>,
    pub(crate) label: Option<String>,
    pub(crate) trace_parent: Option<String>,
    pub(crate) requested_deadline: Option<OffsetDateTime>,
    pub(crate) usable_until: Option<OffsetDateTime>,
    pub(crate) create_settles_at: Option<OffsetDateTime>,
    pub(crate) stop_settles_at: Option<OffsetDateTime>,
    pub(crate) attempt_started_at: Option<OffsetDateTime>,
    /// Set if the claim has already recorded a create, as [`Store::record_call`] would. The other
    /// fields are as they were before that.
    #[sqlx(skip)]
    pub(crate) not_after: Option<OffsetDateTime>,
}

impl Work {
    /// How long after the claim was taken an unanswered call can still land. `None` if it cannot,
    /// so that whatever is found under this claim is final.
    pub(crate) fn unsettled_for(&self, settles_at: Option<OffsetDateTime>) -> Option<Duration> {
        (settles_at? - self.claimed_at).try_into().ok()
    }
}

/// Rows are claimed in separate queues, so that hung teardowns hold up no create, and slow creates
/// and stops no keep-alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Queue {
    Cleanup,
    Provision,
    Upkeep,
}

/// A call that may take effect although its answer never comes.
#[derive(Clone, Copy)]
pub(crate) enum LateCall {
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

/// A lease that has just turned active.
#[derive(Clone, sqlx::FromRow)]
pub(crate) struct Activated {
    token: ClaimToken,
    #[sqlx(flatten)]
    pub(crate) lease: Lease,
    #[sqlx(try_from = "Interval")]
    pub(crate) took: Duration,
}

/// Claims the rows whose ids `$which` selects, for `$1`. An owed row's attempt begins with that,
/// unless one is open.
macro_rules! claim {
    ($($which:tt)*) => {
        concat!(
            "UPDATE resources r SET claim = gen_random_uuid(), due_at = now() + $1,
                attempts = attempts + (state = 'pending_cleanup' AND attempt_started_at IS NULL)::int,
                attempt_started_at =
                    CASE state WHEN 'pending_cleanup' THEN coalesce(attempt_started_at, now()) END
             WHERE id = ANY(ARRAY(", $($which)*, "))
             RETURNING r.*, r.id AS resource_id, now() AS claimed_at,
                (SELECT state FROM leases WHERE id = r.lease_id) AS lease_state,
                (SELECT handle FROM resources WHERE id = r.source_id) AS source_handle"
        )
    };
}

/// True of the rows `r` of a queue that can be claimed now.
macro_rules! is_due {
    (Cleanup) => {
        is_due!("due_cleanups", "'pending_cleanup', 'unconfirmed'")
    };
    (Provision) => {
        is_due!("due_provisions", "'creating', 'parking'")
    };
    (Upkeep) => {
        is_due!("due_upkeeps", "'leased', 'idle'")
    };
    ($index:literal, $states:literal) => {
        concat!(
            " indexed_by('",
            $index,
            "', r.id) AND r.state IN (",
            $states,
            ") AND r.due_at <= now() AND NOT (r.state IN ('pending_cleanup', 'parking') AND",
            has_dependent!(),
            ") "
        )
    };
}

/// Picks a statement by queue, since a partial index serves only a statement that spells it out.
macro_rules! for_queue {
    ($queue:expr, $statement:ident) => {
        match $queue {
            Queue::Cleanup => $statement!(Cleanup),
            Queue::Provision => $statement!(Provision),
            Queue::Upkeep => $statement!(Upkeep),
        }
    };
}

/// A fenced update of a resource: `$1` is the actor, and `$2` and `$3` the claim.
macro_rules! fenced {
    ($($assignments:tt)*) => {
        concat!("UPDATE resources SET ", $($assignments)*, " WHERE id = $2 AND claim = $3")
    };
}
pub(super) use fenced;

impl Claim {
    pub(super) fn query(self, sql: &'static str) -> Query<'static, Postgres, PgArguments> {
        sqlx::query(sql).bind(SYSTEM).bind(self.id).bind(self.token)
    }
}

pub(super) async fn claim_one(
    tx: &mut PgConnection,
    id: ResourceId,
    ttl: Duration,
) -> Result<Option<Work>> {
    Ok(sqlx::query_as(claim!("SELECT $2")).bind(ttl).bind(id).fetch_optional(tx).await?)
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
    type Outcome = Activated;
    const GATHERS: bool = true;

    fn kind(&self) {}

    fn id(&self) -> Claim {
        self.claim
    }

    async fn run(
        connection: &mut PgConnection,
        jobs: &[Self],
        mode: Mode,
    ) -> Result<Outcomes<Self>> {
        macro_rules! activate {
            ($skip:literal) => {
                concat!(
                    "WITH job AS MATERIALIZED (
                        SELECT job.* FROM unnest($2, $3, $4, $5, $6, $7, $8, $9, $10) AS job (id, claim,
                                lease_id, settles_at, handle, work_dir, shell, hard_deadline, usable_until),
                            LATERAL (SELECT FROM leases l, resources r
                                WHERE l.id = job.lease_id AND l.state = 'acquiring' AND r.id = job.id AND r.claim = job.claim
                                FOR NO KEY UPDATE OF l, r", $skip, ") held
                    ), r AS (
                        UPDATE resources r SET state = 'leased', actor = $1, reason = 'it is ready',
                            claim = NULL, tries = 0, last_error = NULL, due_at = now() + keep_alive_interval,
                            create_settles_at = job.settles_at, handle = coalesce(job.handle, r.handle),
                            work_dir = coalesce(job.work_dir, r.work_dir), shell = coalesce(job.shell, r.shell),
                            hard_deadline = coalesce(job.hard_deadline, r.hard_deadline),
                            usable_until = coalesce(job.usable_until, r.usable_until)
                        FROM job WHERE r.id = job.id
                        RETURNING r.*, job.claim AS token
                    )
                    UPDATE leases l SET state = 'active', actor = $1, max_expires_at = usable_until,
                        expires_at = least(now() + ttl, usable_until)
                    FROM r WHERE l.id = r.lease_id
                    RETURNING token, now() - l.created_at AS took,",
                    lease_columns!()
                )
            };
        }
        let created = column(jobs, |it| it.created.as_ref());
        let activate = sqlx::query_as::<_, Activated>(for_mode!(mode, activate))
            .bind(SYSTEM)
            .bind(column(jobs, |it| it.claim.id))
            .bind(column(jobs, |it| it.claim.token))
            .bind(column(jobs, |it| it.lease_id))
            .bind(column(jobs, |it| it.create_settles_at))
            .bind(column(&created, |it| it.map(|it| &*it.handle)))
            .bind(column(&created, |it| it.map(|it| &*it.work_dir)))
            .bind(column(&created, |it| it.map(|it| &*it.shell)))
            .bind(column(&created, |it| it.and_then(|it| it.hard_deadline)))
            .bind(column(&created, |it| it.and_then(|it| it.usable_until)));
        let keyed = |it: Activated| (Claim { id: it.lease.sandbox.id, token: it.token }, it);
        Ok(activate.fetch_all(connection).await?.into_iter().map(keyed).collect())
    }
}

impl Store {
    /// Each queue and account that has due rows, with the account's provider.
    pub(crate) async fn lanes_with_work(&self) -> Result<Vec<(Queue, AccountId, String)>> {
        macro_rules! has_work {
            ($queue:ident) => {
                concat!(
                    "(SELECT true FROM resources r WHERE r.account_id = a.id AND",
                    is_due!($queue),
                    "ORDER BY r.due_at LIMIT 1) IS NOT NULL"
                )
            };
        }
        let select = sqlx::query_as::<_, (AccountId, String, Vec<bool>)>(concat!(
            "SELECT a.id, a.provider, ARRAY[",
            has_work!(Cleanup),
            ",",
            has_work!(Provision),
            ",",
            has_work!(Upkeep),
            "] FROM accounts a"
        ));
        let mut lanes = Vec::new();
        for (account, provider, has_work) in promptly(select.fetch_all(&self.reserve)).await? {
            let queues =
                [Queue::Cleanup, Queue::Provision, Queue::Upkeep].into_iter().zip(has_work);
            lanes.extend(
                queues.filter(|(_, has)| *has).map(|(it, _)| (it, account, provider.clone())),
            );
        }
        Ok(lanes)
    }

    /// Claims the rows that have been due longest. One whose claim has lapsed is simply due.
    pub(crate) async fn claim_due(
        &self,
        queue: Queue,
        account: AccountId,
        limit: usize,
        ttl: Duration,
    ) -> Result<Vec<Work>> {
        macro_rules! update {
            ($queue:ident) => {
                claim!(
                    "SELECT id FROM resources r WHERE account_id = $2 AND",
                    is_due!($queue),
                    "ORDER BY due_at LIMIT (SELECT $3) FOR UPDATE SKIP LOCKED"
                )
            };
        }
        let claim = sqlx::query_as(for_queue!(queue, update)).bind(ttl).bind(account);
        promptly(claim.bind(limit as i64).fetch_all(&self.reserve)).await
    }

    /// Makes the claims last for `ttl` from now. Zero hands them back.
    pub(crate) async fn extend_claims(&self, claims: &[Claim], ttl: Duration) -> Result<()> {
        let (ids, tokens): (Vec<_>, Vec<_>) = claims.iter().map(|it| (it.id, it.token)).unzip();
        // A locked row is being written, most likely by the claim's own last write.
        let extend = sqlx::query(
            "UPDATE resources SET due_at = now() + $3 WHERE id = ANY(ARRAY(
                SELECT id FROM resources JOIN unnest($1, $2) AS held (id, claim) USING (id, claim)
                FOR UPDATE OF resources SKIP LOCKED))",
        );
        promptly(extend.bind(ids).bind(tokens).bind(ttl).execute(&self.reserve)).await?;
        Ok(())
    }

    /// Records a call before it is sent, and returns its `not_after`: the moment at which the
    /// claim would lapse. `None` if the claim is no longer ours, and the call must not be sent.
    pub(crate) async fn record_call(
        &self,
        claim: Claim,
        call: LateCall,
        claim_ttl: Duration,
        settle_window: Duration,
    ) -> Result<Option<OffsetDateTime>> {
        let record = sqlx::query_scalar(match call {
            LateCall::Create => {
                "UPDATE resources SET due_at = now() + $3, tries = tries + 1,
                    create_settles_at = greatest(create_settles_at, now() + $3 + $4)
                 WHERE id = $1 AND claim = $2 RETURNING due_at"
            }
            LateCall::Stop => {
                "UPDATE resources SET due_at = now() + $3,
                    stop_settles_at = greatest(stop_settles_at, now() + $3 + $4)
                 WHERE id = $1 AND claim = $2 RETURNING due_at"
            }
        });
        let record = record.bind(claim.id).bind(claim.token).bind(claim_ttl).bind(settle_window);
        Ok(record.fetch_optional(&self.reserve).await?)
    }

    /// Clears the call that this claim recorded, as it was refused for good or never sent. Earlier
    /// unanswered calls stay on record.
    pub(crate) async fn clear_call(&self, work: &Work) -> Result<Written> {
        let clear = work.claim.query(fenced!("create_settles_at = $4, stop_settles_at = $5"));
        let clear = clear.bind(work.create_settles_at).bind(work.stop_settles_at);
        Ok(clear.execute(&self.reserve).await?.into())
    }

    /// Lets go of the row until `wait` from now.
    pub(crate) async fn postpone(
        &self,
        claim: Claim,
        wait: Duration,
        tries: i32,
        error: Option<&str>,
    ) -> Result<Written> {
        let postpone =
            claim.query(fenced!("claim = NULL, due_at = now() + $4, tries = $5, last_error = $6"));
        let wait = crate::settings::whole_millis(wait);
        Ok(postpone.bind(wait).bind(tries).bind(error).execute(&self.reserve).await?.into())
    }

    /// Lets go of a running sandbox until its next keep-alive, if it needs any.
    pub(crate) async fn rest(&self, claim: Claim) -> Result<Written> {
        let rest = claim.query(fenced!(
            "claim = NULL, due_at = now() + keep_alive_interval, tries = 0, last_error = NULL"
        ));
        Ok(rest.execute(&self.reserve).await?.into())
    }

    /// Sends a claimed row that has no unended lease to cleanup.
    pub(crate) async fn discard(
        &self,
        claim: Claim,
        reason: &str,
        handle: Option<&str>,
    ) -> Result<Written> {
        // A pool's sandbox can be leased during a keep-alive, under the same claim.
        let discard = claim.query(concat!(
            fenced!("handle = coalesce($5, handle), ", owe_teardown!("$4")),
            " AND state <> 'leased'"
        ));
        Ok(discard.bind(reason).bind(handle).execute(&self.reserve).await?.into())
    }

    /// Makes a lease active, now that its sandbox has been created, or else resumed. `None` if the
    /// claim is stale.
    pub(crate) async fn activate(
        &self,
        work: &Work,
        created: Option<&Created>,
    ) -> Result<Option<Activated>> {
        let Work { claim, lease_id, create_settles_at, .. } = *work;
        self.batchers
            .activations
            .write(Activation { claim, lease_id, create_settles_at, created: created.cloned() })
            .await
    }

    /// A parking sandbox is at rest, and no stop can land on it any more.
    pub(crate) async fn finish_parking(&self, claim: Claim, mode: KeepMode) -> Result<Written> {
        let finish = claim.query(fenced!(
            "state = 'idle', actor = $1, keep_mode = $4, claim = NULL, tries = 0, last_error = NULL,
             stop_settles_at = NULL, due_at = CASE $4 WHEN 'running' THEN now() + keep_alive_interval END,
             reason = CASE $4 WHEN 'running' THEN 'the provider cannot stop it, so it is kept running'
                ELSE 'it is stopped' END"
        ));
        Ok(finish.bind(mode).execute(&self.reserve).await?.into())
    }

    /// Notes what the provider knows it by.
    pub(crate) async fn note_handle(&self, claim: Claim, handle: &str) -> Result<Written> {
        Ok(claim.query(fenced!("handle = $4")).bind(handle).execute(&self.reserve).await?.into())
    }

    pub(crate) async fn finish_capture(&self, claim: Claim) -> Result<Written> {
        let finish = claim.query(fenced!(
            "state = 'ready', actor = $1, reason = 'it was captured', claim = NULL, due_at = NULL,
             expires_at = NULL, tries = 0, last_error = NULL"
        ));
        Ok(finish.execute(&self.reserve).await?.into())
    }
}
