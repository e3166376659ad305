//! The events of commands.

use std::sync::Arc;
use std::time::Instant;

use sqlx::{query_file, query_file_scalar};

use super::batch::column;
use super::connections::{BEGIN_BRIEF, LastUsed, with_timeout};
use super::leases::mark_extras;
use super::{Result, Store, Written};
use crate::ids::{LeaseId, ResourceId};
use crate::timestamps::whole_millis;

/// Who runs which program, and where.
pub(crate) struct Execution {
    pub(crate) actor: String,
    pub(crate) tenant: String,
    pub(crate) environment: String,
    pub(crate) lease_id: LeaseId,
    pub(crate) sandbox_id: ResourceId,
    pub(crate) program: String,
}

pub(crate) struct CommandEvent {
    pub(crate) kind: &'static str,
    pub(crate) of: Arc<Execution>,
    pub(crate) reason: String,
    pub(crate) time: Instant,
}

pub(crate) enum DetachedStart {
    New,
    Repeat,
    /// The lease has used the id for another program, or with other secrets.
    IdTaken,
    LeaseEnded,
}

impl Store {
    pub(crate) async fn record_command_events(
        &self,
        last: &mut LastUsed,
        events: &[CommandEvent],
    ) -> Result<()> {
        let query = query_file!(
            "queries/commands/insert_events.sql",
            column(events, |it| it.kind) as _,
            column(events, |it| &*it.of.actor) as _,
            column(events, |it| &*it.reason) as _,
            column(events, |it| &*it.of.tenant) as _,
            column(events, |it| &*it.of.environment) as _,
            &column(events, |it| it.of.lease_id.0),
            &column(events, |it| it.of.sandbox_id.0),
            column(events, |it| &*it.of.program) as _,
            column(events, |it| whole_millis(it.time.elapsed())) as _,
        );
        let mut connection = last.take(&self.pool).await?;
        with_timeout(query.execute(&mut *connection)).await?;
        last.keep(&self.pool, connection);
        Ok(())
    }

    pub(crate) async fn record_detached_start(
        &self,
        Execution { actor, lease_id, program, .. }: &Execution,
        id: &str,
        reason: &str,
    ) -> Result<DetachedStart> {
        let mut tx = self.pool.begin_with(BEGIN_BRIEF).await?;
        if mark_extras(&mut tx, *lease_id).await? == Written::Stale {
            return Ok(DetachedStart::LeaseEnded);
        }
        let query = query_file_scalar!(
            "queries/commands/start_detached.sql",
            lease_id.0,
            id,
            actor,
            program,
            reason
        );
        let is_same = query.fetch_optional(&mut *tx).await?;
        tx.commit().await?;
        Ok(match is_same {
            None => DetachedStart::New,
            Some(true) => DetachedStart::Repeat,
            Some(false) => DetachedStart::IdTaken,
        })
    }

    /// Each is a command's id and how it ended. An end that is on record already is skipped.
    pub(crate) async fn record_detached_ends(
        &self,
        lease: LeaseId,
        ends: &[(&str, String)],
    ) -> Result<()> {
        let (ids, hows) = (column(ends, |it| it.0), column(ends, |it| &*it.1));
        let query = query_file!("queries/commands/end_detached.sql", lease.0, ids as _, hows as _);
        with_timeout(query.execute(&self.pool)).await.map(drop)
    }

    /// Frees the id of a command that never started, or was removed.
    pub(crate) async fn forget_detached(&self, lease: LeaseId, id: &str) -> Result<()> {
        query_file!("queries/commands/forget_detached.sql", lease.0, id)
            .execute(&self.pool)
            .await?;
        Ok(())
    }
}
