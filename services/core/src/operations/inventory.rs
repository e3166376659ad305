//! The inventory: compares what a provider lists with the ledger, and mends the ledger.
//!
//! A listing is only a hint. Every change here follows one order: read the row, confirm by id, and
//! write only if the row has not changed since it was read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::provider::v1::Capability;

use crate::Core;
use crate::caller::SYSTEM;
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::states::{EndReason, ResourceKind, ResourceState};
use crate::store::endings::Ending;
use crate::store::inventory::Account;
use crate::store::ledger::{Address, Resource, ResourceFilter};
use crate::store::paging::Page;
use crate::store::{BATCH, Written};
use crate::workers::{Condition, Fault, Seen};

const TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// These stop a worker whose listing has no end.
const MAX_PAGES: usize = 20_000;
const MAX_LISTED: i64 = 2_000_000;

pub(crate) struct Report {
    pub(crate) account: Account,
    pub(crate) listed: i64,
    pub(crate) reopened: i64,
    pub(crate) orphans: i64,
    pub(crate) lost: i64,
    pub(crate) error: Option<String>,
}

struct Survey<'a> {
    core: &'a Arc<Core>,
    report: Report,
    /// What was listed, and not as dead.
    alive: HashSet<ResourceId>,
    /// The first failure to confirm something. It does not stop the rest.
    failure: Option<Error>,
}

impl Core {
    pub(crate) async fn take_inventory(self: &Arc<Self>, account: Account) -> Report {
        let report = Report { account, listed: 0, reopened: 0, orphans: 0, lost: 0, error: None };
        let mut survey = Survey { core: self, report, alive: HashSet::new(), failure: None };
        let outcome = tokio::time::timeout(TIMEOUT, survey.run()).await;
        let outcome = outcome
            .unwrap_or_else(|_| Err(Error::new(Reason::ProviderTimeout, "it took too long")));
        let (mut report, failure) = (survey.report, outcome.err().or(survey.failure));

        // A provider that cannot list is not at fault, and no later round would learn more.
        let fault = failure
            .as_ref()
            .filter(|error| error.reason != Reason::CapabilityUnsupported)
            .map(Error::summary);
        if let Some(error) = &fault {
            tracing::warn!(
                provider = report.account.provider,
                error,
                "the inventory is incomplete"
            );
        }
        let is_clean = fault.is_none() && report.listed == 0;
        let recorded =
            self.store.finish_inventory(&report.account, fault.as_deref(), is_clean).await;
        report.error = failure.or(recorded.err()).map(|error| error.summary());
        report
    }
}

impl Survey<'_> {
    async fn run(&mut self) -> Result<()> {
        let (like, first_page) = self.open_account().await?;
        self.read_listing(&like, first_page).await?;
        if self.core.workers.describe_for(&like).await?.can(Capability::Templates) {
            let like = Address { kind: ResourceKind::Template, ..like };
            let first_page = self.core.workers.list(&like, "").await?;
            self.read_listing(&like, first_page).await?;
        }
        self.find_lost().await?;
        self.forget_vanished_orphans().await
    }

    /// Finds a revision whose credentials can list the account. Returns the address that any
    /// sandbox found with it would have, and the first page.
    async fn open_account(&self) -> Result<(Address, (Vec<Seen>, String))> {
        let Core { store, workers, .. } = &**self.core;
        let account = &self.report.account;
        let mut failure = Error::conflict("the account");
        for revision_id in store.revisions_for_listing(account.id).await? {
            let like = Address {
                id: ResourceId::generate(),
                kind: ResourceKind::Sandbox,
                handle: String::new(),
                provider: account.provider.clone(),
                account_id: account.id,
                revision_id,
                pinned_secrets: workers
                    .revision(revision_id)
                    .await?
                    .findings
                    .pinned_secrets
                    .clone(),
            };
            let page = async {
                workers
                    .describe_for(&like)
                    .await?
                    .require(Capability::List, "be compared with the ledger")?;
                Ok(workers.list(&like, "").await?)
            };
            match page.await {
                Ok(page) => return Ok((like, page)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn read_listing(&mut self, like: &Address, mut page: (Vec<Seen>, String)) -> Result<()> {
        for _ in 0..MAX_PAGES {
            let (listed, next_page_token) = page;
            self.read_page(like, listed).await?;
            if next_page_token.is_empty() {
                return Ok(());
            } else if self.report.listed > MAX_LISTED {
                break;
            }
            page = self.core.workers.list(like, &next_page_token).await?;
            if page.1 == next_page_token {
                break;
            }
        }
        Err(Fault::nonsense(&like.provider, "a listing without end").into())
    }

    async fn read_page(&mut self, like: &Address, listed: Vec<Seen>) -> Result<()> {
        let ids: Vec<_> = listed.iter().filter_map(|seen| seen.id).collect();
        let rows = self.core.store.resources(&ids).await?;
        let rows: HashMap<_, _> = rows.iter().map(|row| (row.address.id, row)).collect();
        for Seen { id, handle, condition } in listed {
            let Some(id) = id else { continue };
            self.report.listed += 1;
            if !matches!(condition, Condition::Dead(_)) {
                self.alive.insert(id);
            }
            let row = rows.get(&id).copied();
            let is_unexpected = row.is_none_or(|row| {
                matches!(row.state, ResourceState::Destroyed | ResourceState::Unconfirmed)
            });
            let found = Address { id, handle, ..like.clone() };
            if is_unexpected && let Some(Some(seen)) = self.confirm(&found).await {
                self.record_unexpected(row, Address { handle: seen.handle, ..found }).await?;
            }
        }
        Ok(())
    }

    async fn record_unexpected(&mut self, row: Option<&Resource>, found: Address) -> Result<()> {
        let Some(row) = row else {
            self.report.orphans += 1;
            return self.core.store.note_orphan(&found).await;
        };
        if self
            .core
            .store
            .retire(SYSTEM, "the inventory saw it again", row, Some(&found.handle))
            .await?
            == Written::Applied
        {
            self.report.reopened += 1;
            self.core.teardown_is_owed(&row.address);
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
            let page = self
                .core
                .store
                .list_resources(&filter, Page { size: BATCH as usize, after })
                .await?;
            for row in &page.items {
                // What was made after the listing began was bound to be missing from it.
                if !self.alive.contains(&row.address.id) && row.created_at < self.report.account.now
                {
                    self.check_missing(row).await?;
                }
            }
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            after = page.items.last().map(|row| row.address.id);
        }
    }

    async fn check_missing(&mut self, row: &Resource) -> Result<()> {
        let cause = match self.confirm(&row.address).await {
            Some(None) => "the provider no longer has it".to_owned(),
            Some(Some(Seen { condition: Condition::Dead(cause), .. })) => cause,
            _ => return Ok(()),
        };
        let store = &self.core.store;
        let was_lost = if row.state == ResourceState::Leased {
            let ending = Ending::new(SYSTEM, EndReason::Lost).because(&cause);
            store.end_lease_of_unchanged(&ending, row.address.id, row.version).await?.is_some()
        } else {
            store.retire(SYSTEM, &cause, row, None).await? == Written::Applied
        };
        if was_lost {
            self.report.lost += 1;
            self.core.teardown_is_owed(&row.address);
        }
        Ok(())
    }

    async fn forget_vanished_orphans(&mut self) -> Result<()> {
        let (store, account) = (&self.core.store, Some(self.report.account.id));
        let mut after = None;
        loop {
            let page =
                store.list_orphans(None, account, Page { size: BATCH as usize, after }).await?;
            for orphan in &page.items {
                if !self.alive.contains(&orphan.address.id)
                    && matches!(self.confirm(&orphan.address).await, Some(None))
                {
                    store.forget_orphan(orphan.address.id).await?;
                }
            }
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            after = page.items.last().map(|orphan| orphan.address.id);
        }
    }

    /// Gets it by id. The outer `None` means that there is no evidence either way.
    async fn confirm(&mut self, address: &Address) -> Option<Option<Seen>> {
        let answer = self.core.workers.get(address).await;
        answer.map_err(|fault| self.failure.get_or_insert(fault.into())).ok()
    }
}
