//! The outcomes of cleanup attempts, and what people can do about a cleanup.

use std::time::Duration;

use sqlx::{PgConnection, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes, column};
use super::claims::{Claim, Claimed, run_with_row};
use super::{BATCH, Result, Store, Written};
use crate::ids::{AccountId, ClaimToken, EnvironmentId, LeaseId, ResourceId};
use crate::timestamps::whole_millis;

pub(crate) struct Attempt {
    pub(crate) number: i32,
    pub(crate) started_at: OffsetDateTime,
    pub(crate) ended_at: OffsetDateTime,
    pub(crate) error: Option<String>,
}

/// Which cleanups an explicit retry covers.
pub(crate) enum RetryScope {
    /// The only scope that takes up an abandoned row.
    Resource(ResourceId),
    Lease(LeaseId),
    Holder(String),
    EnvironmentNamed(String),
    Environment(EnvironmentId),
    Provider(String),
}

pub(crate) struct PendingCleanup {
    pub(crate) id: ResourceId,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    /// How many attempts have failed.
    pub(crate) tries: i32,
}

/// An attempt to which the provider answered "gone".
pub(super) struct Gone {
    claim: Claim,
    started_at: Option<OffsetDateTime>,
    recheck_in: Option<Duration>,
}

impl Job for Gone {
    type Kind = ();
    type Id = Claim;
    type Outcome = ();
    const LINGERS: bool = true;

    fn kind(&self) {}

    fn id(&self) -> Claim {
        self.claim
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let query = query_file_as!(
            Claim,
            "queries/cleanups/finish_attempts.sql",
            &column(jobs, |it| it.claim.id.0),
            &column(jobs, |it| it.claim.token.0),
            column(jobs, |it| it.started_at) as _,
            column(jobs, |it| it.recheck_in) as _,
        );
        Ok(query.fetch_all(connection).await?.into_iter().map(|claim| (claim, ())).collect())
    }

    async fn run_alone(self, connection: &mut PgConnection) -> Result<Outcomes<Self>> {
        run_with_row(connection, self.claim.id, self).await
    }
}

impl Store {
    /// The provider says that it is gone. With `recheck_in`, a late create is still to be ruled out.
    pub(crate) async fn finish_attempt(
        &self,
        row: &Claimed,
        recheck_in: Option<Duration>,
    ) -> Result<Written> {
        let (claim, started_at) = (row.claim(), row.attempt_started_at);
        let gone = Gone { claim, started_at, recheck_in: recheck_in.map(whole_millis) };
        Ok(self.batchers.cleanups.write(gone).await?.into())
    }

    pub(crate) async fn fail_attempt(
        &self,
        row: &Claimed,
        error: &str,
        cooldown: Duration,
        is_stuck: bool,
    ) -> Result<Written> {
        let query = query_file!(
            "queries/cleanups/fail_attempt.sql",
            row.id.0,
            row.token.0,
            row.attempt_started_at,
            error,
            cooldown,
            is_stuck,
        );
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// Ends the claim, and goes on with the same attempt after `wait`.
    pub(crate) async fn pause_attempt(&self, row: &Claimed, wait: Duration) -> Result<Written> {
        let wait = whole_millis(wait);
        let query = query_file!("queries/cleanups/pause_attempt.sql", row.id.0, row.token.0, wait);
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// A check that began after the settle window found nothing.
    pub(crate) async fn confirm_gone(&self, row: &Claimed) -> Result<Written> {
        let query = query_file!("queries/cleanups/confirm_gone.sql", row.id.0, row.token.0);
        Ok(query.execute(&self.reserve).await?.into())
    }

    /// A create has answered for a row that was given up. That is evidence, so it needs no claim. It
    /// also ends the claim of any destroy, which may have looked a moment too soon.
    pub(crate) async fn reopen_cleanup(&self, id: ResourceId, handle: &str) -> Result<()> {
        query_file!("queries/cleanups/reopen.sql", id.0, handle).execute(&self.reserve).await?;
        Ok(())
    }

    /// Marks a batch of the cleanups that have been pending for longer than `limit`, and says how many.
    pub(crate) async fn mark_stuck(&self, limit: Duration) -> Result<u64> {
        let query = query_file!("queries/cleanups/mark_stuck.sql", limit, BATCH);
        Ok(query.execute(&self.pool).await?.rows_affected())
    }

    pub(crate) async fn attempts(&self, id: ResourceId) -> Result<Vec<Attempt>> {
        let query = query_file_as!(Attempt, "queries/cleanups/list_attempts.sql", id.0);
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub(crate) async fn pending_cleanups(
        &self,
        tenant: Option<&str>,
        scope: &RetryScope,
    ) -> Result<Vec<PendingCleanup>> {
        use PendingCleanup as Row;
        let (mut lease, mut holder, mut name, mut provider) = (None, None, None, None);
        match scope {
            RetryScope::Resource(id) => {
                let query = query_file_as!(Row, "queries/cleanups/find_by_id.sql", tenant, id.0);
                return Ok(query.fetch_all(&self.pool).await?);
            }
            RetryScope::Environment(id) => {
                let query =
                    query_file_as!(Row, "queries/cleanups/find_by_environment.sql", tenant, id.0);
                return Ok(query.fetch_all(&self.pool).await?);
            }
            RetryScope::Lease(id) => lease = Some(id.0),
            RetryScope::Holder(it) => holder = Some(it),
            RetryScope::EnvironmentNamed(it) => name = Some(it),
            RetryScope::Provider(it) => provider = Some(it),
        }
        let query =
            query_file_as!(Row, "queries/cleanups/find.sql", tenant, lease, holder, name, provider);
        Ok(query.fetch_all(&self.pool).await?)
    }

    /// Makes cleanups due at once, but for those under a live claim. Returns those that it changed.
    pub(crate) async fn retry_now(
        &self,
        actor: &str,
        reason: &str,
        ids: &[ResourceId],
    ) -> Result<Vec<ResourceId>> {
        let query = query_file_scalar!("queries/cleanups/retry_now.sql", ids as _, actor, reason);
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub(crate) async fn abandon(
        &self,
        actor: &str,
        reason: &str,
        id: ResourceId,
    ) -> Result<Written> {
        let query = query_file!("queries/cleanups/abandon.sql", id.0, actor, reason);
        Ok(query.execute(&self.pool).await?.into())
    }
}
