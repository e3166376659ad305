//! What steps work with, and the endings that several of them share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::metrics::Metrics;
use crate::policy::lease_end::Cause;
use crate::settings::Settings;
use crate::store::claims::Claimed;
use crate::store::lease_ends::Selection;
use crate::store::{self, SYSTEM, Store};
use crate::watcher::Watcher;
use crate::workers::{CallError, Workers};

pub(crate) struct Context {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) metrics: Arc<Metrics>,
}

/// What a step leaves for the scheduler to start at once. If that is lost, the timers find it.
pub(crate) enum Next {
    Nothing,
    /// The row's cleanup is due.
    Cleanup,
    /// The row's cleanup is due, and this new row takes its place.
    Replacement(Box<Claimed>),
}

impl Context {
    /// Tries again after `wait`, or later if the provider asked for that. A call that was never sent
    /// does not count.
    pub(super) async fn retry(
        &self,
        row: &Claimed,
        error: CallError,
        wait: Duration,
        tries: i32,
    ) -> Result<Next> {
        if let CallError::NotSent(_) = error {
            self.store.undo_claim(row).await?;
        } else {
            let wait = error.wait_at_least(wait);
            self.store.postpone(row, wait, tries, Some(&error.summary())).await?;
        }
        Ok(Next::Nothing)
    }

    /// Ends the row's lease, and says whether it had one.
    pub(super) async fn end_lease(&self, row: &Claimed, cause: Cause<'_>) -> Result<bool> {
        let ended =
            self.store.end_leases(Selection::Claimed(row.claim()), cause.by(SYSTEM)).await?;
        Ok(!ended.is_empty())
    }

    /// For a create or a capture whose success could not be recorded: if the row was given up
    /// meanwhile, what was made must be destroyed. After the settle window nothing else may ever find
    /// it, so unlike any other write, this one waits out an outage of the database.
    pub(super) async fn record_late_create(&self, row: &Claimed, handle: &str) -> Result<Next> {
        let deadline = Instant::now() + self.settings.settle_window;
        loop {
            match self.store.reopen_cleanup(row.id, handle).await {
                Err(store::Error::Unavailable(_)) if Instant::now() < deadline => {
                    tokio::time::sleep(self.settings.poll_interval).await;
                }
                reopened => return Ok(reopened.map(|()| Next::Cleanup)?),
            }
        }
    }
}
