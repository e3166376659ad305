//! The inventory's round of accounts, and the orphans that it finds.

use std::time::Duration;

use time::OffsetDateTime;

use super::events::NewEvent;
use super::ledger::Address;
use super::paging::{Listing, Page, Select, SortBy};
use super::{Store, begin};
use crate::error::{Error, Reason, Result};
use crate::ids::{AccountId, ResourceId, RevisionId};

#[derive(Clone, sqlx::FromRow)]
pub(crate) struct Account {
    pub(crate) id: AccountId,
    pub(crate) provider: String,
    pub(crate) name: Option<String>,
    /// When this was read, which is before its listing begins.
    pub(crate) now: OffsetDateTime,
}

#[derive(sqlx::FromRow)]
pub(crate) struct Orphan {
    #[sqlx(flatten)]
    pub(crate) address: Address,
    pub(crate) account: Option<String>,
    pub(crate) first_seen_at: OffsetDateTime,
}

/// True of an account `a` with no environment and no unfinished row.
macro_rules! is_unused {
    () => {
        concat!(
            " NOT EXISTS (
                SELECT FROM environments e JOIN revisions v ON v.id = e.revision_id
                WHERE v.account_id = a.id AND e.state <> 'deleted'
            ) AND (
                SELECT true FROM resources WHERE indexed_by('resources_of_account', id) AND account_id = a.id AND",
            is_unfinished!(),
            "LIMIT 1) IS NULL "
        )
    };
}

impl Store {
    /// The accounts on the round: those that are due, or all.
    pub(crate) async fn accounts_on_round(
        &self,
        provider: Option<&str>,
        due_only: bool,
    ) -> Result<Vec<Account>> {
        let select = sqlx::query_as(
            "SELECT *, now() FROM accounts
             WHERE inventory_due_at <= CASE WHEN $2 THEN now() ELSE 'infinity' END
                AND provider = coalesce($1, provider)
             ORDER BY provider, name",
        );
        Ok(select.bind(provider).bind(due_only).fetch_all(&self.pool).await?)
    }

    /// Takes this turn at a due account from the other replicas. The inventory's writes are all
    /// conditional, so two at once would be only a waste, and a lost turn only a delay.
    pub(crate) async fn take_inventory_turn(
        &self,
        id: AccountId,
        next_in: Duration,
    ) -> Result<super::Written> {
        let take = "UPDATE accounts SET inventory_due_at = now() + $2 WHERE id = $1 AND inventory_due_at <= now()";
        Ok(sqlx::query(take).bind(id).bind(next_in).execute(&self.pool).await?.into())
    }

    /// Revisions with which to list an account, the most promising first.
    pub(crate) async fn revisions_for_listing(&self, id: AccountId) -> Result<Vec<RevisionId>> {
        let select = sqlx::query_scalar(
            "SELECT v.id FROM revisions v JOIN environments e ON e.id = v.environment_id
             WHERE v.account_id = $1 AND (e.revision_id = v.id AND e.state <> 'deleted'
                OR NOT EXISTS (SELECT FROM revisions WHERE account_id = $1 AND id > v.id))
             ORDER BY v.id DESC LIMIT 5",
        );
        Ok(select.bind(id).fetch_all(&self.pool).await?)
    }

    /// Records how an inventory went. After a clean one, an account leaves the round if no
    /// environment points at it and nothing that we made there can be alive.
    pub(crate) async fn finish_inventory(
        &self,
        account: &Account,
        error: Option<&str>,
        is_clean: bool,
    ) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        // Waits for a revision that is being pointed at the account, so that the check sees it.
        let note = sqlx::query("UPDATE accounts SET inventory_error = $2 WHERE id = $1");
        note.bind(account.id).bind(error).execute(&mut *tx).await?;
        sqlx::query(concat!(
            "UPDATE accounts a SET inventory_due_at = NULL WHERE id = $1 AND $3 AND",
            is_unused!(),
            // Newest first, so that it reads all of the account's rows only once: when it leaves.
            "AND (
                SELECT true FROM resources WHERE indexed_by('resources_of_account', id) AND account_id = a.id
                    AND greatest(state_changed_at, coalesce(hard_deadline, requested_deadline)) > $2
                ORDER BY state DESC, kind DESC, id DESC LIMIT 1) IS NULL"
        ))
        .bind(account.id)
        .bind(account.now)
        .bind(is_clean)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// After a restore: any of them may have been used since the backup.
    pub(crate) async fn put_accounts_on_round(&self, provider: Option<&str>) -> Result<()> {
        let put = sqlx::query(
            "UPDATE accounts a SET inventory_due_at = now()
             WHERE inventory_due_at IS NULL AND provider = coalesce($1, provider)
                AND provider IN (SELECT name FROM providers)
                AND EXISTS (SELECT FROM revisions WHERE account_id = a.id)",
        );
        put.bind(provider).execute(&self.pool).await?;
        Ok(())
    }

    /// Takes an account off the round without a clean listing. `None` is all that have no name.
    pub(crate) async fn abandon_account(
        &self,
        actor: &str,
        reason: &str,
        provider: &str,
        name: Option<&str>,
    ) -> Result<()> {
        let mut tx = begin(&self.pool).await?;
        let lock = sqlx::query_scalar(
            "SELECT id FROM accounts WHERE provider = $1 AND name IS NOT DISTINCT FROM $2 FOR UPDATE",
        );
        let ids: Vec<AccountId> = lock.bind(provider).bind(name).fetch_all(&mut *tx).await?;
        if ids.is_empty() {
            let message = format!(
                "the provider {provider} has no such account; `leasehold sandbox reconcile` shows them"
            );
            return Err(Error::new(Reason::NotFound, message).with("kind", "account"));
        }
        let abandon = sqlx::query_scalar(concat!(
            "WITH abandoned AS (
                UPDATE accounts a SET inventory_due_at = NULL, inventory_error = NULL
                WHERE id = ANY($1) AND",
            is_unused!(),
            "RETURNING id
            ), forgotten AS (
                DELETE FROM orphans o USING revisions v, abandoned
                WHERE v.id = o.revision_id AND v.account_id = abandoned.id
            )
            SELECT count(*) > 0 FROM abandoned"
        ));
        if !abandon.bind(ids).fetch_one(&mut *tx).await? {
            let message = "an environment or an unfinished sandbox is in the account; delete or abandon those first";
            return Err(Error::new(Reason::InUse, message));
        }
        let reason = &format!("{}: {reason}", name.unwrap_or("unnamed"));
        NewEvent {
            kind: "account_abandoned",
            actor,
            reason,
            subject: Some(provider),
            ..NewEvent::default()
        }
        .record(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    pub(crate) async fn note_orphan(&self, found: &Address) -> Result<()> {
        sqlx::query(
            "WITH noted AS (
                INSERT INTO orphans (id, kind, revision_id, handle)
                SELECT $1, $2, $3, $4 WHERE NOT EXISTS (SELECT FROM resources WHERE id = $1)
                ON CONFLICT (id) DO UPDATE SET revision_id = $3, handle = $4
                RETURNING first_seen_at
            )
            INSERT INTO new_events (type, actor, reason, resource_id, subject)
            SELECT 'orphan_found', 'system', 'the ledger has no such ' || $2::text, $1, $5
            FROM noted WHERE first_seen_at = now()",
        )
        .bind(found.id)
        .bind(found.kind)
        .bind(found.revision_id)
        .bind(&found.handle)
        .bind(&found.provider)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub(crate) async fn forget_orphan(&self, id: ResourceId) -> Result<()> {
        sqlx::query("DELETE FROM orphans WHERE id = $1").bind(id).execute(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn list_orphans(
        &self,
        provider: Option<&str>,
        account: Option<AccountId>,
        page: Page<ResourceId>,
    ) -> Result<Listing<Orphan>> {
        Select::new(
            "SELECT o.*, o.id AS resource_id, v.provider, v.account_id, v.pinned_secrets, a.name AS account
             FROM orphans o JOIN revisions v ON v.id = o.revision_id JOIN accounts a ON a.id = v.account_id
             WHERE true",
        )
        .filter("v.provider =", provider)
        .filter("v.account_id =", account)
        .page(&self.pool, SortBy::Descending("o.id"), page, |orphan: &Orphan| orphan.address.id)
        .await
    }

    /// Takes orphans into the ledger, owed: the one with this id, or those known for `grace`.
    pub(crate) async fn adopt_orphans(
        &self,
        actor: &str,
        id: Option<ResourceId>,
        grace: Option<Duration>,
    ) -> Result<Vec<Address>> {
        let adopt = sqlx::query_as(concat!(
            "WITH adopted AS (DELETE FROM orphans WHERE id = $2 OR first_seen_at <= now() - $3 RETURNING *)
             INSERT INTO resources AS r (id, kind, handle, revision_id, provider, account_id,
                pinned_secrets, state, actor, reason, due_at)
             SELECT o.id, o.kind, o.handle, v.id, v.provider, v.account_id, v.pinned_secrets,
                'pending_cleanup', $1, 'it is an orphan', now()
             FROM adopted o JOIN revisions v ON v.id = o.revision_id
             ON CONFLICT DO NOTHING RETURNING",
            address_columns!()
        ));
        Ok(adopt.bind(actor).bind(id).bind(grace).fetch_all(&self.pool).await?)
    }
}
