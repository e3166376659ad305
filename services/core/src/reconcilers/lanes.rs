//! Decides when rows are claimed. What is then done with them is the steps' job.
//!
//! A *lane* serves one queue of one account. It claims only while the provider's worker is ready,
//! and only as many rows as it has permits to work on, so a backend that hangs fills its own lane
//! and no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::ids::AccountId;
use crate::store::ledger::Address;
use crate::store::work::Queue;

const MAX_CLAIMS_AT_ONCE: usize = 128;
const CLOSE_WHEN_IDLE_FOR: Duration = Duration::from_secs(60);
const CLAIM_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Lanes {
    open: Mutex<HashMap<(Queue, AccountId), Arc<Lane>>>,
}

struct Lane {
    queue: Queue,
    account: AccountId,
    provider: String,
    /// Twice the calls, so that one round of outcomes can be written while the next is sent.
    step_permits: Arc<Semaphore>,
    account_permits: Arc<Semaphore>,
    /// Shared with the same queue of the provider's other accounts.
    provider_permits: Arc<Semaphore>,
    wake: Notify,
}

pub(super) async fn open_where_due(core: Arc<Core>) -> Result<()> {
    for (queue, account, provider) in core.store.lanes_with_work().await? {
        core.wake_lane(queue, account, &provider);
    }
    Ok(())
}

impl Core {
    /// Says that a row has just been sent to cleanup. If this is lost, the timers find it.
    pub(crate) fn teardown_is_owed(self: &Arc<Self>, address: &Address) {
        self.watcher.announce(address.id);
        self.wake_lane(Queue::Cleanup, address.account_id, &address.provider);
    }

    pub(crate) fn wake_lane(self: &Arc<Self>, queue: Queue, account: AccountId, provider: &str) {
        let mut open = self.lanes.open.lock();
        if let Some(lane) = open.get(&(queue, account)) {
            return lane.wake.notify_one();
        }
        let permits = |count: u32| Arc::new(Semaphore::new(count as usize));
        let sibling = open.values().find(|lane| lane.queue == queue && lane.provider == provider);
        let lane = Arc::new(Lane {
            queue,
            account,
            provider: provider.to_owned(),
            step_permits: permits(2 * self.settings.account_concurrency),
            account_permits: permits(self.settings.account_concurrency),
            provider_permits: sibling.map_or_else(
                || permits(self.settings.provider_concurrency),
                |sibling| sibling.provider_permits.clone(),
            ),
            wake: Notify::new(),
        });
        open.insert((queue, account), lane.clone());
        tokio::spawn(self.draining.clone().run_until_cancelled_owned(lane.run(self.clone())));
    }
}

impl Lane {
    async fn run(self: Arc<Self>, core: Arc<Core>) {
        let mut was_ready = true;
        loop {
            let outcome = self.drain(&core).await;
            let is_ready =
                !outcome.as_ref().is_err_and(|error| error.reason == Reason::WorkerNotReady);
            match outcome {
                Err(error) if was_ready && !is_ready => tracing::warn!(%error, "work waits"),
                Err(error) => tracing::debug!(%error, "nothing was claimed"),
                Ok(()) => {}
            }
            was_ready = is_ready;
            while tokio::time::timeout(CLOSE_WHEN_IDLE_FOR, self.wake.notified()).await.is_err() {
                if self.step_permits.available_permits()
                    == 2 * core.settings.account_concurrency as usize
                {
                    core.lanes.open.lock().remove(&(self.queue, self.account));
                    return;
                }
            }
        }
    }

    async fn drain(&self, core: &Arc<Core>) -> Result<()> {
        loop {
            let permits = self.permits().await?;
            // Readiness comes before the claim: a worker that is away costs no attempt.
            core.workers.readiness(&self.provider).await?;
            let claim = core.store.claim_due(
                self.queue,
                self.account,
                permits.len(),
                core.settings.claim_ttl,
            );
            let claimed =
                tokio::time::timeout(CLAIM_TIMEOUT, claim).await.map_err(Error::internal)??;
            let has_run_dry = claimed.len() < permits.len();
            for (work, [step, account, provider]) in claimed.into_iter().zip(permits) {
                core.start_step(work, step, [account, provider]);
            }
            if has_run_dry {
                return Ok(());
            }
        }
    }

    /// Waits for room for one step, and takes whatever further room there is.
    async fn permits(&self) -> Result<Vec<[OwnedSemaphorePermit; 3]>> {
        let [step, account, provider] =
            [&self.step_permits, &self.account_permits, &self.provider_permits];
        let wait =
            async |it: &Arc<Semaphore>| it.clone().acquire_owned().await.map_err(Error::internal);
        let take = |it: &Arc<Semaphore>| it.clone().try_acquire_owned().ok();
        let first = [wait(step).await?, wait(account).await?, wait(provider).await?];
        let more = std::iter::from_fn(|| Some([take(step)?, take(account)?, take(provider)?]));
        Ok(std::iter::once(first).chain(more).take(MAX_CLAIMS_AT_ONCE).collect())
    }
}
