//! The inventory: compares what a provider lists with the ledger, and corrects the ledger.
//!
//! A listing is only a hint. Every change here follows one order: read the row, confirm by id, and
//! write only if the row has not changed since it was read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use leasehold_proto::provider::v1::Capability;

use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::policy::lease_end::Cause;
use crate::refusals::ensure_confirmed;
use crate::scheduler::Scheduler;
use crate::states::{ResourceKind, ResourceState};
use crate::store::inventory::Account;
use crate::store::lease_ends::Selection;
use crate::store::locator::Locator;
use crate::store::paging::Page;
use crate::store::resources::{Resource, ResourceFilter};
use crate::store::{BATCH, SYSTEM, Store, Written};
use crate::workers::{CallError, Condition, Observed, Workers};

const ACCOUNTS_AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// These stop a worker whose listing has no end.
const MAX_PAGES: usize = 20_000;
const MAX_LISTED: i64 = 2_000_000;

pub(crate) struct Inventory {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) scheduler: Arc<Scheduler>,
}

pub(crate) struct Report {
    pub(crate) account: Account,
    pub(crate) listed: i64,
    pub(crate) reopened: i64,
    pub(crate) orphans: i64,
    pub(crate) lost: i64,
    pub(crate) error: Option<String>,
}

/// One inventory of one account.
struct Run<'a> {
    store: &'a Store,
    workers: &'a Workers,
    scheduler: &'a Arc<Scheduler>,
    report: Report,
    /// What was listed, and not as dead.
    alive: HashSet<ResourceId>,
    /// The first failure to confirm something. It does not stop the rest.
    failure: Option<Error>,
}

impl Inventory {
    /// Takes the inventory of one provider's accounts now, or of all.
    pub(crate) async fn run_all(&self, provider: Option<&str>) -> Result<Vec<Report>> {
        ensure_confirmed(&self.store)?;
        let accounts =
            futures::stream::iter(self.store.inventoried_accounts(provider, false).await?);
        Ok(accounts.map(|account| self.run(account)).buffered(ACCOUNTS_AT_ONCE).collect().await)
    }

    /// An account whose worker is away stays due until that is back.
    pub(crate) async fn run_if_due(&self, account: Account, interval: Duration) -> Result<()> {
        self.workers.readiness(&account.provider).await?;
        if self.store.claim_inventory(account.id, interval).await? == Written::Applied {
            self.run(account).await;
        }
        Ok(())
    }

    /// Accepts a restored database. Its pools' sandboxes may have been used since the backup, so they
    /// go to cleanup; it says how many.
    pub(crate) async fn accept_restore(&self, actor: &str, provider: Option<&str>) -> Result<u64> {
        // Confirming the database opens every provider's pools to callers, so all must be emptied.
        let provider = provider.filter(|_| !self.store.identity().is_unconfirmed);
        let reason = "the database was restored, so it may have been used";
        let emptied = self.store.empty_pools(actor, reason, provider).await?;
        self.store.schedule_all_inventories(provider).await?;
        self.store.confirm_restore(actor).await?;
        Ok(emptied)
    }

    async fn run(&self, account: Account) -> Report {
        let Self { store, workers, scheduler } = self;
        let report = Report { account, listed: 0, reopened: 0, orphans: 0, lost: 0, error: None };
        let mut run =
            Run { store, workers, scheduler, report, alive: HashSet::new(), failure: None };
        let outcome = tokio::time::timeout(TIMEOUT, run.compare()).await;
        let outcome = outcome
            .unwrap_or_else(|_| Err(Error::new(Reason::ProviderTimeout, "it took too long")));
        let (mut report, failure) = (run.report, outcome.err().or(run.failure));

        // A provider that cannot list has not failed, and no later inventory would learn more.
        let error = failure
            .as_ref()
            .filter(|error| error.reason != Reason::CapabilityUnsupported)
            .map(Error::summary);
        if let Some(error) = &error {
            tracing::warn!(
                provider = report.account.provider,
                error,
                "the inventory is incomplete"
            );
        }
        let is_clean = error.is_none() && report.listed == 0;
        let recorded =
            self.store.finish_inventory(&report.account, error.as_deref(), is_clean).await;
        report.error = failure.or(recorded.err().map(Error::from)).map(|error| error.summary());
        report
    }
}

impl Run<'_> {
    async fn compare(&mut self) -> Result<()> {
        let Account { id: account_id, provider, .. } = self.report.account.clone();
        let mut failure = Error::conflict("the account");
        // The first revision whose credentials can list the account is used throughout.
        for revision_id in self.store.revisions_for_listing(account_id).await? {
            let revision = self.workers.revision(revision_id).await?;
            let like = Locator {
                id: ResourceId::generate(),
                kind: ResourceKind::Sandbox,
                handle: "",
                provider: &provider,
                account_id,
                revision_id,
                pinned_secrets: &revision.validation.pinned_secrets,
            };
            match self.first_page(like).await {
                Ok(page) => return self.compare_from(like, page).await,
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn first_page(&self, like: Locator<'_>) -> Result<(Vec<Observed>, String)> {
        let provider = self.workers.describe_for(like.revision_id).await?;
        provider.require(Capability::List, "be compared with the ledger")?;
        Ok(self.workers.list(like, "").await?)
    }

    /// `like` locates any sandbox that the listing finds, but for its id and handle.
    async fn compare_from(
        &mut self,
        like: Locator<'_>,
        page: (Vec<Observed>, String),
    ) -> Result<()> {
        self.read_listing(like, page).await?;
        if self.workers.describe_for(like.revision_id).await?.can(Capability::Templates) {
            let like = Locator { kind: ResourceKind::Template, ..like };
            self.read_listing(like, self.first_page(like).await?).await?;
        }
        self.find_lost().await?;
        self.forget_vanished_orphans().await
    }

    async fn read_listing(
        &mut self,
        like: Locator<'_>,
        mut page: (Vec<Observed>, String),
    ) -> Result<()> {
        for _ in 0..MAX_PAGES {
            let (listed, next_page_token) = page;
            self.read_page(like, listed).await?;
            if next_page_token.is_empty() {
                return Ok(());
            } else if self.report.listed > MAX_LISTED {
                break;
            }
            page = self.workers.list(like, &next_page_token).await?;
            if page.1 == next_page_token {
                break;
            }
        }
        Err(CallError::invalid_response(like.provider, "a listing without end").into())
    }

    async fn read_page(&mut self, like: Locator<'_>, listed: Vec<Observed>) -> Result<()> {
        let ids: Vec<_> = listed.iter().filter_map(|it| it.id).collect();
        let rows = self.store.resources(&ids).await?;
        let rows: HashMap<_, _> = rows.iter().map(|row| (row.id, row)).collect();
        for Observed { id, handle, condition } in listed {
            let Some(id) = id else { continue };
            self.report.listed += 1;
            if !matches!(condition, Condition::Dead(_)) {
                self.alive.insert(id);
            }
            let row = rows.get(&id).copied();
            let is_unexpected = row.is_none_or(|row| {
                matches!(row.state, ResourceState::Destroyed | ResourceState::Unconfirmed)
            });
            let found = Locator { id, handle: &handle, ..like };
            if is_unexpected && let Some(Some(confirmed)) = self.confirm(found).await {
                self.record_unexpected(row, Locator { handle: &confirmed.handle, ..found }).await?;
            }
        }
        Ok(())
    }

    async fn record_unexpected(
        &mut self,
        row: Option<&Resource>,
        found: Locator<'_>,
    ) -> Result<()> {
        let Some(row) = row else {
            self.report.orphans += 1;
            return Ok(self.store.record_orphan(found).await?);
        };
        let (reason, handle) = ("the inventory saw it again", Some(found.handle));
        if self.store.send_to_cleanup(SYSTEM, reason, row, handle).await? == Written::Applied {
            self.report.reopened += 1;
            self.scheduler.wake_cleanup(row.locator());
        }
        Ok(())
    }

    async fn find_lost(&mut self) -> Result<()> {
        let filter = ResourceFilter {
            account: Some(self.report.account.id),
            states: vec![ResourceState::Leased, ResourceState::Idle],
            ..ResourceFilter::default()
        };
        let mut after = None;
        loop {
            let page =
                self.store.list_resources(&filter, Page { size: BATCH as usize, after }).await?;
            for row in &page.items {
                // What was made after the listing began was bound to be missing from it.
                if !self.alive.contains(&row.id) && row.created_at < self.report.account.read_at {
                    self.check_missing(row).await?;
                }
            }
            if !page.has_more {
                return Ok(());
            }
            after = page.items.last().map(|row| row.id);
        }
    }

    async fn check_missing(&mut self, row: &Resource) -> Result<()> {
        let cause = match self.confirm(row.locator()).await {
            Some(None) => "the provider no longer has it".to_owned(),
            Some(Some(Observed { condition: Condition::Dead(cause), .. })) => cause,
            _ => return Ok(()),
        };
        let was_lost = if row.state == ResourceState::Leased {
            let selection = Selection::Unchanged { sandbox: row.id, version: row.version };
            !self.store.end_leases(selection, Cause::Lost(&cause).by(SYSTEM)).await?.is_empty()
        } else {
            self.store.send_to_cleanup(SYSTEM, &cause, row, None).await? == Written::Applied
        };
        if was_lost {
            self.report.lost += 1;
            self.scheduler.wake_cleanup(row.locator());
        }
        Ok(())
    }

    async fn forget_vanished_orphans(&mut self) -> Result<()> {
        let (store, account) = (self.store, Some(self.report.account.id));
        let mut after = None;
        loop {
            let page =
                store.list_orphans(None, account, Page { size: BATCH as usize, after }).await?;
            for orphan in &page.items {
                if !self.alive.contains(&orphan.id)
                    && matches!(self.confirm(orphan.locator()).await, Some(None))
                {
                    store.delete_orphan(orphan.id).await?;
                }
            }
            if !page.has_more {
                return Ok(());
            }
            after = page.items.last().map(|orphan| orphan.id);
        }
    }

    /// Gets it by id. The outer `None` means that there is no evidence either way.
    async fn confirm(&mut self, resource: Locator<'_>) -> Option<Option<Observed>> {
        let answer = self.workers.get(resource).await;
        answer.map_err(|error| self.failure.get_or_insert(error.into())).ok()
    }
}
