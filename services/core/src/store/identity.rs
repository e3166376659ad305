//! Tells the deployment's own database from a copy of it.
//!
//! A copy has the original's ledger, and would expire and destroy the original's sandboxes. So does a
//! restored backup, which should. Only an operator knows which of the two a database is.

use sqlx::PgConnection;
use uuid::Uuid;

use super::events::NewEvent;
use super::{Store, begin};
use crate::error::{Error, Reason, Result};

#[derive(Clone, Copy, PartialEq, sqlx::FromRow)]
pub(crate) struct Identity {
    pub(crate) deployment_id: Uuid,
    /// The ledger was made in another database, and no operator has said what this one is.
    pub(crate) is_unconfirmed: bool,
}

impl Identity {
    pub(super) async fn read(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let select = "SELECT id AS deployment_id, is_another_database(identity) AS is_unconfirmed FROM deployment";
        sqlx::query_as(select).fetch_one(connection).await
    }

    pub(crate) fn ensure_confirmed(self) -> Result<()> {
        let message = "this database is a restored backup or a copy, so nothing expires and no provider is \
            called. If it replaces the original, run `leasehold sandbox reconcile --after-restore`; if the \
            original lives on, `leasehold sandbox declare-copy`";
        if self.is_unconfirmed {
            Err(Error::new(Reason::DatabaseUnconfirmed, message))
        } else {
            Ok(())
        }
    }
}

impl Store {
    /// As of the last heartbeat.
    pub(crate) fn identity(&self) -> Identity {
        *self.identity.read()
    }

    pub(super) fn note_identity(&self, identity: Identity) {
        let old = std::mem::replace(&mut *self.identity.write(), identity);
        if let (false, Err(error)) = (old.is_unconfirmed, identity.ensure_confirmed()) {
            tracing::error!("{error}");
        }
    }

    /// Makes this the deployment's database, with the ledger as it is.
    pub(crate) async fn confirm_restore(&self, actor: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let confirm =
            "UPDATE deployment SET identity = new_identity() WHERE is_another_database(identity)";
        if sqlx::query(confirm).execute(&mut *tx).await?.rows_affected() > 0 {
            NewEvent { kind: "database_restored", actor, ..NewEvent::default() }
                .record(&mut *tx)
                .await?;
        }
        let identity = Identity::read(&mut tx).await?;
        tx.commit().await?;
        self.note_identity(identity);
        Ok(())
    }

    /// Makes this a deployment of its own, which has no sandbox, template or warm pool. `None` if it
    /// is not a copy.
    pub(crate) async fn declare_copy(&self, actor: &str) -> Result<Option<Uuid>> {
        let mut tx = begin(&self.pool).await?;
        let part = "UPDATE deployment SET id = gen_random_uuid(), identity = new_identity()
                    WHERE is_another_database(identity)";
        if sqlx::query(part).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(None);
        }
        let empty = "TRUNCATE leases, lease_labels, resources, cleanup_attempts, orphans;
            WITH revised AS (
                INSERT INTO revisions
                SELECT (jsonb_populate_record(v, jsonb_build_object(
                    'id', gen_random_uuid(), 'number', v.number + 1, 'generation', v.generation + 1,
                    'warm_pool_size', 0, 'template_id', NULL, 'created_at', now()))).*
                FROM environments e JOIN revisions v ON v.id = e.revision_id
                WHERE e.state <> 'deleted' AND (v.warm_pool_size > 0 OR v.template_id IS NOT NULL)
                RETURNING id, environment_id
            )
            UPDATE environments e SET revision_id = revised.id FROM revised WHERE e.id = revised.environment_id";
        sqlx::raw_sql(empty).execute(&mut *tx).await?;
        let identity = Identity::read(&mut tx).await?;
        let reason = &format!("it is now the deployment {}", identity.deployment_id);
        NewEvent { kind: "database_copied", actor, reason, ..NewEvent::default() }
            .record(&mut *tx)
            .await?;
        tx.commit().await?;
        self.note_identity(identity);
        Ok(Some(identity.deployment_id))
    }
}
