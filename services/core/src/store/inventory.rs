//! When each account's inventory is due, and the orphans that inventories find.

use std::time::Duration;

use sqlx::{query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::cleanups::PendingCleanup;
use super::connections::begin;
use super::events::NewEvent;
use super::locator::{Locator, impl_locator};
use super::paging::{Listing, Page};
use super::{Error, Result, Store, Written};
use crate::ids::{AccountId, ResourceId, RevisionId};
use crate::states::ResourceKind;

#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) id: AccountId,
    pub(crate) provider: String,
    pub(crate) name: Option<String>,
    /// This is before its listing begins.
    pub(crate) read_at: OffsetDateTime,
}

pub(crate) struct Orphan {
    pub(crate) id: ResourceId,
    pub(crate) kind: ResourceKind,
    pub(crate) handle: String,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    pub(crate) revision_id: RevisionId,
    pub(crate) pinned_secrets: Vec<i64>,
    pub(crate) account: Option<String>,
    pub(crate) first_seen_at: OffsetDateTime,
}

impl_locator!(Orphan);

impl Store {
    /// The accounts that have an inventory scheduled: those that are due, or all.
    pub(crate) async fn inventoried_accounts(
        &self,
        provider: Option<&str>,
        due_only: bool,
    ) -> Result<Vec<Account>> {
        let query =
            query_file_as!(Account, "queries/inventory/list_accounts.sql", provider, due_only);
        Ok(query.fetch_all(&self.pool).await?)
    }

    /// Takes a due inventory from the other replicas. It needs no token: an inventory's writes are all
    /// conditional, so two at once would only waste work, and a lost one is only a delay.
    pub(crate) async fn claim_inventory(
        &self,
        id: AccountId,
        next_in: Duration,
    ) -> Result<Written> {
        let query = query_file!("queries/inventory/claim.sql", id.0, next_in);
        Ok(query.execute(&self.pool).await?.into())
    }

    /// Revisions with which to list an account, the most promising first.
    pub(crate) async fn revisions_for_listing(&self, id: AccountId) -> Result<Vec<RevisionId>> {
        let query = query_file_scalar!("queries/inventory/list_revisions.sql", id.0);
        Ok(query.fetch_all(&self.pool).await?)
    }

    /// Records how an inventory went. A clean one is the last, if the account is no longer in use.
    pub(crate) async fn finish_inventory(
        &self,
        account: &Account,
        error: Option<&str>,
        is_clean: bool,
    ) -> Result<()> {
        let (mut tx, id) = (begin(&self.pool).await?, account.id.0);
        // This waits for a revision that is being pointed at the account, so the check below sees it.
        query_file!("queries/inventory/set_error.sql", id, error).execute(&mut *tx).await?;
        if is_clean {
            let query = query_file!("queries/inventory/unschedule.sql", id, account.read_at);
            query.execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// After a restore: any account may have been used since the backup.
    pub(crate) async fn schedule_all_inventories(&self, provider: Option<&str>) -> Result<()> {
        query_file!("queries/inventory/schedule_all.sql", provider).execute(&self.pool).await?;
        Ok(())
    }

    /// Ends an account's inventories without a clean listing. `None` is all that have no name.
    pub(crate) async fn abandon_account(
        &self,
        actor: &str,
        reason: &str,
        provider: &str,
        name: Option<&str>,
    ) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let lock = query_file_scalar!("queries/inventory/lock_accounts.sql", provider, name);
        let ids = lock.fetch_all(&mut *tx).await?;
        if ids.is_empty() {
            return Err(Error::NoSuchAccount(provider.into()));
        }
        let abandon = query_file_scalar!("queries/inventory/abandon_accounts.sql", ids as _);
        if !abandon.fetch_one(&mut *tx).await? {
            return Err(Error::AccountInUse);
        }
        let (reason, subject) =
            (&format!("{}: {reason}", name.unwrap_or("unnamed")), Some(provider));
        let kind = "account_abandoned";
        NewEvent { kind, actor, reason, subject, ..NewEvent::default() }.record(&mut tx).await?;
        Ok(tx.commit().await?)
    }

    pub(crate) async fn record_orphan(&self, found: Locator<'_>) -> Result<()> {
        let Locator { id, kind, revision_id, handle, provider, .. } = found;
        query_file!("queries/orphans/upsert.sql", id.0, kind, revision_id.0, handle, provider)
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub(crate) async fn delete_orphan(&self, id: ResourceId) -> Result<()> {
        query_file!("queries/orphans/delete.sql", id.0).execute(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn list_orphans(
        &self,
        provider: Option<&str>,
        account: Option<AccountId>,
        page: Page<ResourceId>,
    ) -> Result<Listing<Orphan>> {
        let (after, account) = (page.after.map(|it| it.0), account.map(|it| it.0));
        let limit = page.limit();
        let query =
            query_file_as!(Orphan, "queries/orphans/list.sql", after, limit, provider, account);
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    /// Takes orphans into the ledger for cleanup: the one with this id, or those known for `grace`.
    pub(crate) async fn adopt_orphans(
        &self,
        actor: &str,
        id: Option<ResourceId>,
        grace: Option<Duration>,
    ) -> Result<Vec<PendingCleanup>> {
        let query =
            query_file_as!(PendingCleanup, "queries/orphans/adopt.sql", id as _, grace, actor);
        Ok(query.fetch_all(&self.pool).await?)
    }
}
