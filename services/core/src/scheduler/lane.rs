//! A *lane* serves one queue of one account, and bounds how many of its steps run at once. So a
//! backend that hangs fills its own lanes and no others.

use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};
use crate::ids::AccountId;
use crate::settings::Settings;
use crate::store::claims::Queue;

const MAX_CLAIMS_AT_ONCE: usize = 128;

pub(super) struct Lane {
    pub(super) queue: Queue,
    pub(super) account: AccountId,
    pub(super) provider: String,
    pub(super) wake: Notify,
    /// Twice the calls, so that one round of outcomes can be written while the next is sent.
    max_steps: usize,
    step_permits: Arc<Semaphore>,
    account_permits: Arc<Semaphore>,
    /// Shared with the same queue of the provider's other accounts.
    provider_permits: Arc<Semaphore>,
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
            max_steps: 2 * settings.account_concurrency as usize,
            step_permits: permits(2 * settings.account_concurrency),
            account_permits: permits(settings.account_concurrency),
            provider_permits: shared.unwrap_or_else(|| permits(settings.provider_concurrency)),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.step_permits.available_permits() == self.max_steps
    }

    /// Waits for room for one step, and takes whatever further room there is. Of each three permits,
    /// the first is for the whole step, and the others for its call.
    pub(super) async fn permits(&self) -> Result<Vec<[OwnedSemaphorePermit; 3]>> {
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
