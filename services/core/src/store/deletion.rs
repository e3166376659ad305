//! Deleting an environment: what it holds, sending that to cleanup, and the final removal.

use sqlx::{PgExecutor, query_file, query_file_scalar};

use super::connections::begin;
use super::environments::lock_exclusive;
use super::lease_ends::{LeaseEnd, Selection, end_leases};
use super::leases::EndingLease;
use super::{BATCH, Result, Store};
use crate::ids::EnvironmentId;
use crate::states::EnvironmentState;

/// What an environment holds, as of one moment.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub(crate) protected: bool,
    pub(crate) leases: Group,
    pub(crate) kept: Group,
    pub(crate) pending_cleanups: Group,
    pub(crate) templates: Group,
    /// Those that are current in another environment.
    pub(crate) templates_in_use: Group,
    pub(crate) pool: Group,
}

#[derive(Debug, Default)]
pub(crate) struct Group {
    pub(crate) count: i64,
    /// The first 100.
    pub(crate) ids: Vec<String>,
}

async fn contents(executor: impl PgExecutor<'_>, id: EnvironmentId) -> Result<Contents> {
    let mut contents = Contents::default();
    for row in query_file!("queries/deletion/contents.sql", id.0).fetch_all(executor).await? {
        let group = Group { count: row.count, ids: row.ids };
        match row.name.as_str() {
            "protected" => contents.protected = true,
            "leases" => contents.leases = group,
            "kept" => contents.kept = group,
            "pending_cleanups" => contents.pending_cleanups = group,
            "templates" => contents.templates = group,
            "templates_in_use" => contents.templates_in_use = group,
            "pool" => contents.pool = group,
            _ => {}
        }
    }
    Ok(contents)
}

impl Store {
    pub(crate) async fn environment_contents(&self, id: EnvironmentId) -> Result<Contents> {
        contents(&self.pool, id).await
    }

    /// Marks an environment DELETING, ends its leases as `decide` says, and sends all else in it to
    /// cleanup, unless `approve` refuses what it holds. Nothing can be added in between.
    pub(crate) async fn begin_deletion<'a, E>(
        &self,
        actor: &str,
        id: EnvironmentId,
        approve: impl FnOnce(&Contents) -> Result<(), E>,
        decide: impl Fn(&EndingLease) -> LeaseEnd<'a>,
    ) -> Result<Result<(), E>> {
        let mut tx = begin(&self.pool).await?;
        let Some(environment) = lock_exclusive(&mut tx, id).await? else { return Ok(Ok(())) };
        // One that is DELETING has been approved before.
        if environment.state == EnvironmentState::Active {
            query_file!("queries/deletion/lock_templates.sql", id.0).execute(&mut *tx).await?;
            if let Err(refusal) = approve(&contents(&mut *tx, id).await?) {
                return Ok(Err(refusal));
            }
            query_file!("queries/deletion/begin.sql", id.0).execute(&mut *tx).await?;
            environment.event("environment_deleting", actor).record(&mut tx).await?;
        }
        let query = query_file_scalar!("queries/deletion/unended_leases.sql", id.0);
        let mut leases = query.fetch_all(&mut *tx).await?;
        // Leases are always locked in this order.
        leases.sort();
        for ids in leases.chunks(BATCH as usize) {
            end_leases(&mut tx, Selection::Ids { ids, tenant: None }, &decide).await?;
        }
        query_file!("queries/deletion/send_to_cleanup.sql", id.0, actor).execute(&mut *tx).await?;
        Ok(Ok(tx.commit().await?))
    }

    /// Deletes the DELETING environments that hold nothing any more: one, or all of them.
    pub(crate) async fn finish_deletions(
        &self,
        actor: &str,
        only: Option<EnvironmentId>,
    ) -> Result<()> {
        query_file!("queries/deletion/finish.sql", only as _, actor).execute(&self.pool).await?;
        Ok(())
    }
}
