//! Ending leases. One statement ends a lease and settles what becomes of its sandbox, whoever asks.

use futures::TryStreamExt;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryAs;
use sqlx::{PgConnection, Postgres};

use super::batch::{Job, Mode, Outcomes, column, for_mode};
use super::leases::{Lease, lease_columns};
use super::sourcing::or_key_busy;
use super::work::Claim;
use super::{BATCH, Store, promptly};
use crate::caller::SYSTEM;
use crate::error::{Error, Reason, Result};
use crate::ids::{EnvironmentId, LeaseId, ResourceId};
use crate::states::{EndReason, KeepMode};

/// Who ends a lease, and why.
pub(crate) struct Ending<'a> {
    actor: &'a str,
    reason: EndReason,
    detail: Option<&'a str>,
    error: Option<Reason>,
    keep: Option<KeepMode>,
    is_dead: bool,
    keeps_as_on_expiry: bool,
}

impl<'a> Ending<'a> {
    pub(crate) fn new(actor: &'a str, reason: EndReason) -> Self {
        Self {
            actor,
            reason,
            detail: None,
            error: None,
            keep: None,
            is_dead: false,
            keeps_as_on_expiry: false,
        }
    }

    pub(crate) fn failure(error: &'a Error) -> Self {
        Self {
            error: Some(error.reason),
            ..Self::new(SYSTEM, EndReason::Failed).because(&error.message)
        }
    }

    pub(crate) fn because(self, detail: &'a str) -> Self {
        Self { detail: Some(detail), ..self }
    }

    pub(crate) fn keeping(self, keep: Option<KeepMode>) -> Self {
        Self { keep, ..self }
    }

    pub(crate) fn keeping_as_on_expiry(self) -> Self {
        Self { keeps_as_on_expiry: true, ..self }
    }

    pub(crate) fn of_dead_sandbox(self) -> Self {
        Self { is_dead: true, ..self }
    }

    fn query(&self, sql: &'static str) -> QueryAs<'_, Postgres, Lease, PgArguments> {
        sqlx::query_as(sql)
            .bind(self.actor)
            .bind(self.reason)
            .bind(self.detail)
            .bind(self.error.map(Reason::short_name))
            .bind(self.keep)
            .bind(self.is_dead)
            .bind(self.keeps_as_on_expiry)
    }
}

/// Ends the unended leases `l`, with sandboxes `r`, that `$which` selects and locks. It takes an
/// [`Ending`] as `$1` to `$7`.
///
/// A sandbox is kept only if it has been ready and has a reuse key.
/// A failed resume puts it back as it was: a passing outage must not cost its files.
/// A lease whose sandbox is replaced at the same moment is passed over, so callers look again.
macro_rules! end_leases {
    ($($which:literal),+) => {
        concat!(
            "WITH chosen AS (
                SELECT l.id AS ending_id, l.state = 'acquiring' AND $2 = 'expired' AS timed_out,
                    r.state = 'leased' AND l.reuse_key IS NOT NULL AND NOT $6 AS can_be_kept,
                    r.keep_mode AS kept_as
                FROM leases l JOIN resources r ON r.id = l.sandbox_id
                WHERE l.ended_at IS NULL AND ",
            $($which,)+
            "), ended AS (
                UPDATE leases SET state = 'ended', ended_at = now(), actor = $1,
                    end_reason = CASE WHEN timed_out THEN 'failed' ELSE $2 END,
                    end_detail = CASE WHEN timed_out THEN 'its sandbox was not ready in time' ELSE $3 END,
                    error_reason = CASE WHEN timed_out THEN 'PROVIDER_TIMEOUT' ELSE $4 END
                FROM chosen WHERE id = ending_id
                RETURNING leases.*, end_reason <> 'failed' AS was_used,
                    'its lease ended: ' || concat_ws(': ', end_reason, end_detail) AS why,
                    CASE WHEN can_be_kept THEN CASE end_reason
                        WHEN 'released' THEN CASE WHEN $7 THEN on_expiry ELSE $5 END
                        WHEN 'expired' THEN on_expiry
                        WHEN 'failed' THEN kept_as
                    END END AS keep
            ), kept AS (
                UPDATE resources r SET actor = $1, reason = why, keep_mode = keep,
                    state = CASE WHEN keep = 'stopped' AND was_used THEN 'parking' ELSE 'idle' END::resource_state,
                    due_at = CASE WHEN keep = 'running' THEN now() + r.keep_alive_interval WHEN was_used THEN now() END,
                    claim = NULL, tries = 0, last_error = NULL,
                    expires_at = least(now() + current.keep_duration, r.usable_until)
                FROM ended l, environments e, revisions current
                WHERE r.id = l.sandbox_id AND keep IS NOT NULL
                    AND e.id = r.environment_id AND current.id = e.revision_id
                RETURNING",
            lease_columns!(),
            "), owed AS (
                UPDATE resources r SET ",
            owe_teardown!("why"),
            "FROM ended l WHERE r.id = l.sandbox_id AND l.id NOT IN (SELECT id FROM kept)
                RETURNING",
            lease_columns!(),
            ") SELECT * FROM kept UNION ALL SELECT * FROM owed"
        )
    };
}

/// The caller holds the environment exclusively, so no sandbox can be replaced meanwhile.
pub(super) async fn end_leases_of_environment(
    tx: &mut PgConnection,
    ending: &Ending<'_>,
    id: EnvironmentId,
) -> Result<()> {
    let end = ending.query(end_leases!(
        "l.id = ANY(ARRAY(
            SELECT id FROM leases WHERE indexed_by('leases_of_environment', id)
                AND environment_id = $8 AND state < 'ended'))
         ORDER BY l.id FOR UPDATE OF l, r"
    ));
    Ok(end.bind(id).fetch(tx).try_for_each(|_| async { Ok(()) }).await?)
}

/// The usual ending: a release that keeps nothing.
pub(super) struct Release {
    actor: String,
    tenant: Option<String>,
    id: LeaseId,
}

impl Job for Release {
    /// The actor is a key, and so has one tenant.
    type Kind = String;
    type Id = LeaseId;
    type Outcome = Lease;
    const GATHERS: bool = true;

    fn kind(&self) -> String {
        self.actor.clone()
    }

    fn id(&self) -> LeaseId {
        self.id
    }

    async fn run(
        connection: &mut PgConnection,
        jobs: &[Self],
        mode: Mode,
    ) -> Result<Outcomes<Self>> {
        macro_rules! end {
            ($skip:literal) => {
                end_leases!(
                    "l.id = ANY($8) AND l.tenant = coalesce($9, l.tenant) FOR UPDATE OF l, r",
                    $skip
                )
            };
        }
        let (ending, tenant) = (Ending::new(&jobs[0].actor, EndReason::Released), &jobs[0].tenant);
        let end = ending.query(for_mode!(mode, end)).bind(column(jobs, |it| it.id)).bind(tenant);
        Ok(end.fetch_all(connection).await?.into_iter().map(|it| (it.id, it)).collect())
    }
}

impl Store {
    /// `None` if there is no such lease in the tenant, it has ended, or it must be tried again.
    pub(crate) async fn end_lease(
        &self,
        ending: &Ending<'_>,
        tenant: Option<&str>,
        id: LeaseId,
    ) -> Result<Option<Lease>> {
        if let Ending { actor, reason: EndReason::Released, detail: None, keep: None, .. } = ending
        {
            let release = Release { actor: (*actor).into(), tenant: tenant.map(Into::into), id };
            return self.batchers.releases.write(release).await;
        }
        let end = end_leases!("l.id = $8 AND l.tenant = coalesce($9, l.tenant) FOR UPDATE OF l, r");
        Ok(ending.query(end).bind(id).bind(tenant).fetch_optional(&self.reserve).await?)
    }

    /// Gives an unended lease and its sandbox another reuse key.
    pub(crate) async fn set_reuse_key(&self, id: LeaseId, reuse_key: &str) -> Result<()> {
        let update = sqlx::query(
            "WITH l AS (UPDATE leases SET reuse_key = $2 WHERE id = $1 AND ended_at IS NULL RETURNING sandbox_id)
             UPDATE resources r SET reuse_key = $2 FROM l WHERE r.id = l.sandbox_id",
        );
        update.bind(id).bind(reuse_key).execute(&self.reserve).await.map_err(or_key_busy)?;
        Ok(())
    }

    /// Ends the lease whose sandbox is being made ready under this claim.
    pub(crate) async fn end_claimed_lease(
        &self,
        ending: &Ending<'_>,
        claim: Claim,
    ) -> Result<Option<Lease>> {
        let end = ending.query(end_leases!(
            "l.id = r.lease_id AND r.id = $8 AND r.claim = $9 FOR UPDATE OF l, r"
        ));
        Ok(end.bind(claim.id).bind(claim.token).fetch_optional(&self.reserve).await?)
    }

    /// Ends a sandbox's active lease, if the sandbox's row is still at this version.
    pub(crate) async fn end_lease_of_unchanged(
        &self,
        ending: &Ending<'_>,
        sandbox: ResourceId,
        version: i64,
    ) -> Result<Option<Lease>> {
        let end = ending.query(end_leases!(
            "l.id = r.lease_id AND l.state = 'active' AND r.id = $8 AND r.version = $9 FOR UPDATE OF l, r"
        ));
        Ok(end.bind(sandbox).bind(version).fetch_optional(&self.reserve).await?)
    }

    pub(crate) async fn unended_leases_of_holder(
        &self,
        tenant: &str,
        holder: &str,
    ) -> Result<Vec<LeaseId>> {
        let select = sqlx::query_scalar(
            "SELECT id FROM leases WHERE indexed_by('leases_of_holder', id)
                AND tenant = $1 AND holder = $2 AND state < 'ended'
             ORDER BY state, id LIMIT (SELECT $3)",
        );
        Ok(select.bind(tenant).bind(holder).bind(BATCH).fetch_all(&self.reserve).await?)
    }

    pub(crate) async fn end_leases(
        &self,
        ending: &Ending<'_>,
        ids: &[LeaseId],
    ) -> Result<Vec<Lease>> {
        let end = ending.query(end_leases!("l.id = ANY($8) ORDER BY l.id FOR UPDATE OF l, r"));
        Ok(end.bind(ids).fetch_all(&self.reserve).await?)
    }

    /// Ends a batch of the leases that were due at the last heartbeat.
    pub(crate) async fn expire_leases(&self) -> Result<Vec<Lease>> {
        let ending = Ending::new(SYSTEM, EndReason::Expired);
        let end = ending.query(end_leases!(
            "l.id = ANY(ARRAY(
                SELECT id FROM leases
                WHERE indexed_by('expiring_leases', id) AND state <> 'ended'
                    AND expires_at <= (SELECT least(heartbeat_at, now()) FROM deployment)
                ORDER BY expires_at LIMIT (SELECT $8) FOR UPDATE SKIP LOCKED))
             AND graced_expiry(l) = l.expires_at FOR UPDATE OF l, r SKIP LOCKED"
        ));
        promptly(end.bind(BATCH).fetch_all(&self.reserve)).await
    }
}
