//! The shares of leased and kept sandboxes. Triggers remove one when its sandbox goes to cleanup.

use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgExecutor, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;
use uuid::Uuid;

use super::batch::{Job, Outcomes, column};
use super::connections::begin;
use super::leases::mark_extras;
use super::paging::{Listing, Page};
use super::{Result, Store, Written};
use crate::ids::{KeyId, LeaseId, ResourceId};

const MAX_KEYS: i32 = 100;

#[derive(Clone)]
pub(crate) struct Share {
    pub(crate) name: Uuid,
    pub(crate) sandbox_id: ResourceId,
    pub(crate) tenant: String,
    pub(crate) public_ports: bool,
    pub(crate) resume_on_use: bool,
    /// The current or last one.
    pub(crate) lease_id: LeaseId,
    /// Those that have been given tokens, and are not revoked.
    pub(crate) key_ids: Vec<KeyId>,
    pub(crate) kept_until: Option<OffsetDateTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShareOptions {
    pub(crate) public_ports: bool,
    pub(crate) resume_on_use: bool,
    /// Who asks for it. Even public ports are open only for as long as one of its keys is valid.
    pub(crate) key: KeyId,
}

/// Batched, since anyone can make a gateway ask for made-up names.
pub(super) struct Lookup(Uuid);

impl Job for Lookup {
    type Kind = ();
    type Id = Uuid;
    type Outcome = Share;

    fn kind(&self) {}

    fn id(&self) -> Uuid {
        self.0
    }

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let found = get(connection, &column(jobs, Self::id)).await?;
        Ok(found.into_iter().map(|it| (it.name, it)).collect())
    }
}

async fn get(connection: impl PgExecutor<'_>, names: &[Uuid]) -> Result<Vec<Share>> {
    Ok(query_file_as!(Share, "queries/shares/get.sql", names).fetch_all(connection).await?)
}

impl Store {
    /// The name of the sandbox's share, new or not. `None` if the lease is not active.
    pub(crate) async fn insert_share(
        &self,
        actor: &str,
        lease: LeaseId,
        new: ShareOptions,
    ) -> Result<Option<Uuid>> {
        let mut tx = begin(&self.pool).await?;
        if mark_extras(&mut tx, lease).await? == Written::Stale {
            return Ok(None);
        }
        let query = query_file_scalar!(
            "queries/shares/insert.sql",
            Uuid::from_u128(rand::random()),
            lease.0,
            new.public_ports,
            new.resume_on_use,
            actor,
            new.key.0,
        );
        let name = query.fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(Some(name))
    }

    pub(crate) async fn share(&self, name: Uuid) -> Result<Option<Share>> {
        self.batchers.shares.read(Lookup(name)).await
    }

    pub(crate) async fn list_shares(
        &self,
        tenant: Option<&str>,
        page: Page<Uuid>,
    ) -> Result<Listing<Share>> {
        let after = page.after.unwrap_or_default();
        let query = query_file_scalar!("queries/shares/list.sql", after, page.limit(), tenant);
        let Listing { items, has_more } = page.of(query.fetch_all(&self.pool).await?);
        Ok(Listing { items: get(&self.pool, &items).await?, has_more })
    }

    /// Makes this key's tokens valid.
    pub(crate) async fn add_key_to_share(&self, name: Uuid, key: KeyId) -> Result<()> {
        query_file!("queries/shares/add_key.sql", name, key.0, MAX_KEYS)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn delete_share(&self, actor: &str, name: Uuid) -> Result<()> {
        query_file!("queries/shares/delete.sql", name, actor).execute(&self.reserve).await?;
        Ok(())
    }
}
