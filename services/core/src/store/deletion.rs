//! Deleting an environment: what it holds, condemning that, and the final removal.

use sqlx::PgExecutor;

use super::endings::{Ending, end_leases_of_environment};
use super::environments::{environment_by_id, seize};
use super::{Store, begin};
use crate::error::Result;
use crate::ids::EnvironmentId;
use crate::states::{EndReason, EnvironmentState};

/// What an environment holds, as of one moment.
#[derive(Debug, Default)]
pub(crate) struct Holdings {
    pub(crate) protected: bool,
    pub(crate) leases: Group,
    pub(crate) kept: Group,
    pub(crate) owed: Group,
    pub(crate) templates: Group,
    pub(crate) pool: Group,
}

#[derive(Debug, Default)]
pub(crate) struct Group {
    pub(crate) count: i64,
    /// The first 100.
    pub(crate) ids: Vec<String>,
}

/// One statement, and so one snapshot.
async fn holdings(executor: impl PgExecutor<'_>, id: EnvironmentId) -> Result<Holdings> {
    let groups: Vec<(String, i64, Vec<String>)> = sqlx::query_as(concat!(
        "SELECT name, count(*), (array_agg(id::text ORDER BY id))[:100] FROM (
            SELECT 'protected', e.id FROM environments e JOIN revisions v ON v.id = e.revision_id
            WHERE e.id = $1 AND v.protected
            UNION ALL
            SELECT 'leases', id FROM leases
            WHERE indexed_by('leases_of_environment', id) AND environment_id = $1 AND state < 'ended'
            UNION ALL
            SELECT CASE
                WHEN kind = 'template' THEN 'templates'
                WHEN state = 'pending_cleanup' THEN 'owed'
                WHEN lease_id IS NULL THEN 'pool'
                WHEN state IN ('parking', 'idle') THEN 'kept'
                ELSE 'leased'
            END, id FROM resources WHERE indexed_by('resources_of_environment', id) AND environment_id = $1 AND",
        costs_money!(),
        ") held (name, id) GROUP BY name"
    ))
    .bind(id)
    .fetch_all(executor)
    .await?;
    let mut holdings = Holdings::default();
    for (name, count, ids) in groups {
        let group = Group { count, ids };
        match name.as_str() {
            "protected" => holdings.protected = true,
            "leases" => holdings.leases = group,
            "kept" => holdings.kept = group,
            "owed" => holdings.owed = group,
            "templates" => holdings.templates = group,
            "pool" => holdings.pool = group,
            _ => {}
        }
    }
    Ok(holdings)
}

impl Store {
    pub(crate) async fn holdings(&self, id: EnvironmentId) -> Result<Holdings> {
        holdings(&self.pool, id).await
    }

    /// If `approve` accepts what the environment holds, marks it DELETING, revokes its leases and
    /// sends all else in it to cleanup. Nothing can be added between the check and the change.
    pub(crate) async fn condemn_environment(
        &self,
        actor: &str,
        id: EnvironmentId,
        approve: impl FnOnce(&Holdings) -> Result<()>,
    ) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        seize(&mut tx, id).await?;
        let Some(environment) = environment_by_id(&mut *tx, id).await? else { return Ok(()) };
        // One that is DELETING has had its consent.
        if environment.state == EnvironmentState::Active {
            approve(&holdings(&mut *tx, id).await?)?;
            let mark = sqlx::query("UPDATE environments SET state = 'deleting' WHERE id = $1");
            mark.bind(id).execute(&mut *tx).await?;
            environment.event("environment_deleting", actor).record(&mut *tx).await?;
        }
        let ending = Ending::new(actor, EndReason::Revoked).because("its environment was deleted");
        end_leases_of_environment(&mut tx, &ending, id).await?;
        sqlx::query(concat!(
            "UPDATE resources SET ",
            owe_teardown!("'its environment was deleted'"),
            "WHERE indexed_by('resources_of_environment', id) AND environment_id = $2
                AND state <= 'ready' AND state <> 'leased'"
        ))
        .bind(actor)
        .bind(id)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// Deletes the DELETING environments that hold nothing any more: one, or all of them.
    pub(crate) async fn finish_deletions(
        &self,
        actor: &str,
        only: Option<EnvironmentId>,
    ) -> Result<()> {
        sqlx::query(concat!(
            "WITH deleted AS (
                UPDATE environments e SET state = 'deleted', deleted_at = now()
                WHERE e.state = 'deleting' AND ($2 IS NULL OR e.id = $2)
                    AND (SELECT true FROM resources
                        WHERE indexed_by('resources_of_environment', id) AND environment_id = e.id AND",
            costs_money!(),
            "LIMIT 1) IS NULL
                RETURNING tenant, name
            )
            INSERT INTO new_events (type, actor, tenant, environment)
            SELECT 'environment_deleted', $1, tenant, name FROM deleted"
        ))
        .bind(actor)
        .bind(only)
        .execute(&self.pool)
        .await?;
        Ok(())
    }
}
