//! The outcomes of teardown attempts, and what people can do about a teardown.

use std::time::Duration;

use sqlx::PgConnection;
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes, column, for_mode};
use super::work::{Claim, Work, fenced};
use super::{BATCH, Store, Written};
use crate::caller::SYSTEM;
use crate::error::Result;
use crate::ids::{AccountId, EnvironmentId, LeaseId, ResourceId};
use crate::settings::whole_millis;

#[derive(sqlx::FromRow)]
pub(crate) struct Attempt {
    pub(crate) number: i32,
    pub(crate) started_at: OffsetDateTime,
    pub(crate) ended_at: OffsetDateTime,
    pub(crate) error: Option<String>,
}

/// Which teardowns an explicit retry covers.
pub(crate) enum RetryScope {
    /// The only scope that takes up an abandoned row.
    Resource(ResourceId),
    Lease(LeaseId),
    Holder(String),
    EnvironmentNamed(String),
    Environment(EnvironmentId),
    Provider(String),
}

/// An owed row in a retry's scope.
#[derive(sqlx::FromRow)]
pub(crate) struct Owed {
    pub(crate) id: ResourceId,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    /// How many attempts had failed before the retry.
    pub(crate) tries: i32,
}

/// An attempt to which the provider answered "gone".
pub(super) struct Gone {
    claim: Claim,
    started_at: Option<OffsetDateTime>,
    check_in: Option<Duration>,
}

impl Job for Gone {
    type Kind = ();
    type Id = Claim;
    type Outcome = ();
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
        macro_rules! close {
            ($skip:literal) => {
                concat!(
                    "WITH held AS (
                        SELECT job.* FROM unnest($2, $3, $4, $5) AS job (id, claim, started_at, check_in),
                            LATERAL (SELECT FROM resources WHERE id = job.id AND claim = job.claim FOR NO KEY UPDATE", $skip, ") r
                    ), closed AS (
                        UPDATE resources r SET claim = NULL, attempt_started_at = NULL, actor = $1,
                            due_at = now() + check_in, tries = 0, last_error = NULL,
                            state = CASE WHEN check_in IS NULL THEN 'destroyed' ELSE 'unconfirmed' END::resource_state,
                            reason = CASE WHEN check_in IS NULL THEN 'the provider confirmed that it is gone'
                                ELSE 'it is not there now, but a create went unanswered' END
                        FROM held WHERE r.id = held.id
                        RETURNING held.*, attempts
                    ), kept AS (
                        INSERT INTO cleanup_attempts (resource_id, number, started_at)
                        SELECT id, attempts, started_at FROM closed
                    )
                    SELECT id, claim FROM closed"
                )
            };
        }
        let close = sqlx::query_as(for_mode!(mode, close))
            .bind(SYSTEM)
            .bind(column(jobs, |it| it.claim.id))
            .bind(column(jobs, |it| it.claim.token))
            .bind(column(jobs, |it| it.started_at))
            .bind(column(jobs, |it| it.check_in));
        Ok(close.fetch_all(connection).await?.into_iter().map(|claim| (claim, ())).collect())
    }
}

impl Store {
    /// The provider says that it is gone. With `check_in`, a late create is still to be ruled out.
    pub(crate) async fn attempt_succeeded(
        &self,
        work: &Work,
        check_in: Option<Duration>,
    ) -> Result<Written> {
        let (claim, started_at) = (work.claim, work.attempt_started_at);
        let gone = Gone { claim, started_at, check_in: check_in.map(whole_millis) };
        Ok(self.batchers.teardowns.write(gone).await?.map_or(Written::Stale, |()| Written::Applied))
    }

    pub(crate) async fn attempt_failed(
        &self,
        work: &Work,
        error: &str,
        cooldown: Duration,
        is_stuck: bool,
    ) -> Result<Written> {
        let close = work.claim.query(concat!(
            "WITH closed AS (",
            fenced!(
                "claim = NULL, attempt_started_at = NULL, due_at = now() + $6, tries = tries + 1,
                 last_error = $5, stuck_at = coalesce(stuck_at, CASE WHEN $7 THEN now() END)"
            ),
            " RETURNING id, attempts)
             INSERT INTO cleanup_attempts (resource_id, number, started_at, error)
             SELECT id, attempts, $4, $5 FROM closed"
        ));
        let close = close.bind(work.attempt_started_at).bind(error).bind(cooldown).bind(is_stuck);
        Ok(close.execute(&self.reserve).await?.into())
    }

    /// Lets go of the row until `wait` from now, and leaves its attempt open.
    pub(crate) async fn attempt_continues(&self, claim: Claim, wait: Duration) -> Result<Written> {
        let pause =
            claim.query(fenced!("claim = NULL, due_at = now() + $4")).bind(whole_millis(wait));
        Ok(pause.execute(&self.reserve).await?.into())
    }

    /// Undoes a claim under which nothing was sent, and the attempt if this claim began it.
    pub(crate) async fn give_back(&self, work: &Work) -> Result<Written> {
        let give_back = work.claim.query(fenced!(
            "claim = NULL, due_at = now(), tries = $5,
             attempts = attempts - (attempt_started_at IS NOT DISTINCT FROM $4)::int,
             attempt_started_at = nullif(attempt_started_at, $4)"
        ));
        Ok(give_back.bind(work.claimed_at).bind(work.tries).execute(&self.reserve).await?.into())
    }

    /// A check that began after the settle window found nothing.
    pub(crate) async fn confirm_gone(&self, claim: Claim) -> Result<Written> {
        let confirm = claim.query(fenced!(
            "state = 'destroyed', actor = $1, reason = 'no late create landed', claim = NULL,
             due_at = NULL, tries = 0, last_error = NULL, create_settles_at = NULL"
        ));
        Ok(confirm.execute(&self.reserve).await?.into())
    }

    /// A create has answered for a row that was given up. That is evidence, so it needs no claim, and
    /// it fences a destroy that may have found nothing a moment too soon.
    pub(crate) async fn reopen(&self, id: ResourceId, handle: &str) -> Result<()> {
        // With two handles, only a search by id finds both.
        let reopen = sqlx::query(concat!(
            "UPDATE resources SET handle = CASE WHEN handle IN ('', $3) THEN $3 ELSE '' END, ",
            owe_teardown!(
                "CASE state WHEN 'pending_cleanup' THEN reason ELSE 'a late create landed' END"
            ),
            "WHERE id = $2 AND state IN ('pending_cleanup', 'unconfirmed', 'destroyed')"
        ));
        reopen.bind(SYSTEM).bind(id).bind(handle).execute(&self.reserve).await?;
        Ok(())
    }

    /// Marks a batch of the rows that have been owed for longer than `limit`.
    pub(crate) async fn mark_stuck(&self, limit: Duration) -> Result<u64> {
        let mark = sqlx::query(
            "UPDATE resources SET stuck_at = now() WHERE id = ANY(ARRAY(
                SELECT id FROM resources
                WHERE indexed_by('unstuck_cleanups', id)
                    AND state = 'pending_cleanup' AND stuck_at IS NULL AND state_changed_at <= now() - $1
                ORDER BY state_changed_at LIMIT (SELECT $2) FOR UPDATE SKIP LOCKED))",
        );
        Ok(mark.bind(limit).bind(BATCH).execute(&self.pool).await?.rows_affected())
    }

    pub(crate) async fn attempts(&self, id: ResourceId) -> Result<Vec<Attempt>> {
        let select =
            "SELECT * FROM cleanup_attempts WHERE resource_id = $1 ORDER BY number DESC LIMIT 1000";
        Ok(sqlx::query_as(select).bind(id).fetch_all(&self.pool).await?)
    }

    pub(crate) async fn owed_in(
        &self,
        tenant: Option<&str>,
        scope: &RetryScope,
    ) -> Result<Vec<Owed>> {
        macro_rules! select {
            ($($condition:literal),+) => {
                sqlx::query_as(concat!(
                    "SELECT id, provider, account_id, CASE state WHEN 'abandoned' THEN 0 ELSE tries END AS tries
                     FROM resources WHERE ($1 IS NULL OR tenant = $1) AND ",
                    $($condition),+
                ))
                .bind(tenant)
            };
        }
        macro_rules! owed {
            ($condition:literal) => {
                select!(
                    "indexed_by('resources_in_state', id) AND state = 'pending_cleanup' AND ",
                    $condition
                )
            };
        }
        let select = match scope {
            RetryScope::Resource(id) => {
                select!("state IN ('pending_cleanup', 'abandoned') AND id = $2").bind(id)
            }
            RetryScope::Environment(id) => select!(
                "indexed_by('resources_of_environment', id) AND state = 'pending_cleanup' AND environment_id = $2"
            )
            .bind(id),
            RetryScope::Lease(id) => owed!("lease_id = $2").bind(id),
            RetryScope::Holder(holder) => {
                owed!("(SELECT holder FROM leases WHERE id = lease_id) = $2").bind(holder)
            }
            RetryScope::EnvironmentNamed(name) => owed!("environment = $2").bind(name),
            RetryScope::Provider(name) => owed!("provider = $2").bind(name),
        };
        Ok(select.fetch_all(&self.pool).await?)
    }

    /// Moves owed rows to the head of their queue, but for those under a live claim. Returns the
    /// ids of those that it moved.
    pub(crate) async fn expedite(
        &self,
        actor: &str,
        reason: &str,
        ids: &[ResourceId],
    ) -> Result<Vec<ResourceId>> {
        let expedite = sqlx::query_scalar(
            "WITH moved AS (
                UPDATE resources SET due_at = 'epoch', claim = NULL, state = 'pending_cleanup',
                    actor = CASE state WHEN 'abandoned' THEN $1 ELSE actor END,
                    reason = CASE state WHEN 'abandoned' THEN $2 ELSE reason END,
                    tries = CASE state WHEN 'abandoned' THEN 0 ELSE tries END
                WHERE id = ANY(ARRAY(
                    SELECT id FROM resources
                    WHERE id = ANY($3) AND state IN ('pending_cleanup', 'abandoned')
                        AND (claim IS NULL OR due_at <= now())
                    ORDER BY id FOR UPDATE))
                RETURNING *
            )
            INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id, subject)
            SELECT 'cleanup_retried', $1, $2, tenant, environment, lease_id, id, provider FROM moved
            RETURNING resource_id",
        );
        Ok(expedite.bind(actor).bind(reason).bind(ids).fetch_all(&self.pool).await?)
    }

    pub(crate) async fn abandon(
        &self,
        actor: &str,
        reason: &str,
        id: ResourceId,
    ) -> Result<Written> {
        let abandon = sqlx::query(
            "WITH owed AS (
                SELECT id, attempts, attempt_started_at FROM resources
                WHERE id = $3 AND state = 'pending_cleanup' FOR UPDATE
            ), closed AS (
                INSERT INTO cleanup_attempts (resource_id, number, started_at, error)
                SELECT id, attempts, attempt_started_at, 'ABANDONED: it was given up unfinished'
                FROM owed WHERE attempt_started_at IS NOT NULL
            )
            UPDATE resources SET state = 'abandoned', actor = $1, reason = $2, due_at = NULL,
                claim = NULL, attempt_started_at = NULL, stuck_at = NULL
            WHERE id = (SELECT id FROM owed)",
        );
        Ok(abandon.bind(actor).bind(reason).bind(id).execute(&self.pool).await?.into())
    }
}
