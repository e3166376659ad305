//! The step for a sandbox that should be running, leased or idle: hold off the provider's idle timer.

use std::sync::Arc;

use crate::Core;
use crate::caller::SYSTEM;
use crate::error::{Error, Result};
use crate::states::EndReason;
use crate::store::endings::Ending;
use crate::store::work::Work;
use crate::workers::Fault;

pub(super) async fn step(core: &Arc<Core>, work: &Work) -> Result<()> {
    let store = &core.store;
    let fault = match core.workers.keep_alive(&work.address).await {
        Ok(()) => return store.rest(work.claim).await.map(drop),
        Err(Fault::NotSent(_)) => return store.give_back(work).await.map(drop),
        Err(fault) => fault,
    };
    if let Some(cause) = fault.cause_of_death() {
        let lost = Ending::new(SYSTEM, EndReason::Lost).because(cause);
        if store.end_claimed_lease(&lost, work.claim).await?.is_none() {
            store.discard(work.claim, cause, None).await?;
        }
        core.teardown_is_owed(&work.address);
        return Ok(());
    }
    let tries = work.tries.saturating_add(1);
    let wait = fault.wait_at_least(core.settings.eager().after(tries));
    store.postpone(work.claim, wait, tries, Some(&Error::from(fault).summary())).await.map(drop)
}
