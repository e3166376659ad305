//! A *lane* serves one queue of one account, and bounds how many of its steps run at once. So a
//! backend that hangs fills its own lanes and no others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::ids::AccountId;
use crate::settings::Settings;
use crate::store::claims::Queue;

const MAX_TURNS_AT_ONCE: usize = 128;
const MAX_AHEAD: usize = 64;
/// How long a lane trusts that its worker is ready and that nothing else is due.
const CAUGHT_UP_FOR: Duration = Duration::from_millis(250);

pub(super) struct Lane {
    pub(super) queue: Queue,
    pub(super) account: AccountId,
    pub(super) provider: String,
    pub(super) wake: Notify,
    /// How long a claimed row may wait for its turn. Then it is given back, for other replicas.
    pub(super) max_wait: Duration,
    concurrency: usize,
    /// Twice the calls, so that one round of outcomes can be written while the next is sent.
    step_permits: Arc<Semaphore>,
    account_permits: Arc<Semaphore>,
    /// Shared with the same queue of the provider's other accounts.
    provider_permits: Arc<Semaphore>,
    last_call_was_quick: AtomicBool,
    caught_up_at: Mutex<Option<Instant>>,
}

/// Room for one step.
pub(super) struct Turn {
    step: OwnedSemaphorePermit,
    call: [OwnedSemaphorePermit; 2],
}

/// The part of a turn that is held until the provider has answered.
pub(super) struct Call {
    lane: Arc<Lane>,
    began: Instant,
    _permits: [OwnedSemaphorePermit; 2],
}

impl Drop for Call {
    fn drop(&mut self) {
        let was_quick = self.began.elapsed() < self.lane.max_wait / 4;
        self.lane.last_call_was_quick.store(was_quick, Ordering::Relaxed);
    }
}

impl Lane {
    /// `sibling` is any open lane of the same queue and provider.
    pub(super) fn new(
        (queue, account): (Queue, AccountId),
        provider: &str,
        sibling: Option<&Self>,
        settings: &Settings,
    ) -> Self {
        let permits = |count: u32| Arc::new(Semaphore::new(count as usize));
        let shared = sibling.map(|it| it.provider_permits.clone());
        Self {
            queue,
            account,
            provider: provider.to_owned(),
            wake: Notify::new(),
            max_wait: settings.claim_ttl / 30,
            concurrency: settings.account_concurrency as usize,
            step_permits: permits(2 * settings.account_concurrency),
            account_permits: permits(settings.account_concurrency),
            provider_permits: shared.unwrap_or_else(|| permits(settings.provider_concurrency)),
            last_call_was_quick: false.into(),
            caught_up_at: None.into(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.step_permits.available_permits() == 2 * self.concurrency
    }

    fn semaphores(&self) -> [Arc<Semaphore>; 3] {
        [&self.step_permits, &self.account_permits, &self.provider_permits].map(Arc::clone)
    }

    pub(super) async fn turn(&self) -> Turn {
        let wait =
            async |it: Arc<Semaphore>| it.acquire_owned().await.expect("none is ever closed");
        let [step, account, provider] = self.semaphores();
        Turn { step: wait(step).await, call: [wait(account).await, wait(provider).await] }
    }

    /// Waits for one turn, and takes whatever further ones are free.
    pub(super) async fn turns(&self) -> Vec<Turn> {
        let take = |it: Arc<Semaphore>| it.try_acquire_owned().ok();
        let free = || {
            let [step, account, provider] = self.semaphores();
            Some(Turn { step: take(step)?, call: [take(account)?, take(provider)?] })
        };
        std::iter::once(self.turn().await)
            .chain(std::iter::from_fn(free))
            .take(MAX_TURNS_AT_ONCE)
            .collect()
    }

    /// Splits a turn into what the whole step holds, and what its call does.
    pub(super) fn begin(self: &Arc<Self>, turn: Turn) -> (OwnedSemaphorePermit, Call) {
        (turn.step, Call { lane: self.clone(), began: Instant::now(), _permits: turn.call })
    }

    /// How many rows to claim beyond the free turns. While calls are quick, those get a turn soon, and
    /// keep the provider busy while the next claim commits.
    pub(super) fn ahead(&self) -> usize {
        if self.last_call_was_quick.load(Ordering::Relaxed) {
            self.concurrency.min(MAX_AHEAD)
        } else {
            0
        }
    }

    pub(super) fn set_caught_up(&self, is_caught_up: bool) {
        *self.caught_up_at.lock() = is_caught_up.then(Instant::now);
    }

    /// Whether that many rows would soon start if they fell due now, and would pass no other.
    pub(super) fn can_take(&self, count: usize) -> bool {
        let has_room =
            |it: &Arc<Semaphore>| it.available_permits() > count.saturating_sub(self.ahead() + 1);
        self.caught_up_at.lock().is_some_and(|it| it.elapsed() < CAUGHT_UP_FOR)
            && self.semaphores().iter().all(has_room)
    }
}
