//! The deployment's own row: its heartbeat, and the identity of its database.
//!
//! The heartbeat tells an outage of Leasehold from a caller who stopped renewing. The identity tells
//! the database from a copy, which must not expire and destroy the original's sandboxes. A restored
//! backup should, and only an operator knows which of the two a database is.

use std::time::Duration;

use sqlx::{PgConnection, query_file, query_file_as};
use uuid::Uuid;

use super::connections::{begin, with_timeout};
use super::events::NewEvent;
use super::{Result, Store};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Identity {
    pub(crate) deployment_id: Uuid,
    /// The ledger was made in another database, and no operator has said what this one is.
    pub(crate) is_unconfirmed: bool,
}

impl Identity {
    pub(super) async fn read(connection: &mut PgConnection) -> sqlx::Result<Self> {
        query_file_as!(Self, "queries/deployment/identity.sql").fetch_one(connection).await
    }
}

pub(crate) struct Heartbeat {
    pub(crate) ends_outage: bool,
    /// Whether any lease or resource may have run out of time.
    pub(crate) has_overdue: bool,
}

impl Store {
    /// As of the last heartbeat.
    pub(crate) fn identity(&self) -> Identity {
        *self.identity.read()
    }

    /// Records that a replica can take renewals, and an outage if none could for longer than `outage`.
    /// Expiry goes by the heartbeat and not by the clock, so it cannot run ahead of this.
    pub(crate) async fn heartbeat(&self, outage: Duration) -> Result<Heartbeat> {
        let query = query_file!("queries/deployment/heartbeat.sql", outage);
        let row = with_timeout(query.fetch_one(&self.reserve)).await?;
        *self.identity.write() =
            Identity { deployment_id: row.deployment_id, is_unconfirmed: row.is_unconfirmed };
        Ok(Heartbeat { ends_outage: row.ends_outage, has_overdue: row.has_overdue })
    }

    /// Makes this the deployment's database, with the ledger as it is.
    pub(crate) async fn confirm_restore(&self, actor: &str) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let confirm = query_file!("queries/deployment/confirm_restore.sql");
        if confirm.execute(&mut *tx).await?.rows_affected() > 0 {
            let event = NewEvent { kind: "database_restored", actor, ..NewEvent::default() };
            event.record(&mut tx).await?;
        }
        let identity = Identity::read(&mut tx).await?;
        tx.commit().await?;
        *self.identity.write() = identity;
        Ok(())
    }

    /// Makes this a deployment of its own, which has no sandbox, template or warm pool. `None` if it
    /// is not a copy.
    pub(crate) async fn declare_copy(&self, actor: &str) -> Result<Option<Uuid>> {
        let mut tx = begin(&self.pool).await?;
        let declare = query_file!("queries/deployment/declare_copy.sql");
        if declare.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(None);
        }
        query_file!("queries/deployment/empty_ledger.sql").execute(&mut *tx).await?;
        query_file!("queries/deployment/drop_pools_and_templates.sql").execute(&mut *tx).await?;
        let identity = Identity::read(&mut tx).await?;
        let reason = &format!("it is now the deployment {}", identity.deployment_id);
        let event = NewEvent { kind: "database_copied", actor, reason, ..NewEvent::default() };
        event.record(&mut tx).await?;
        tx.commit().await?;
        *self.identity.write() = identity;
        Ok(Some(identity.deployment_id))
    }
}
