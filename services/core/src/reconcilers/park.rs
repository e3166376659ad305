//! The step for a sandbox that is PARKING: stop it, and keep it from its next lease for as long as
//! an unanswered stop could still land on that.

use std::sync::Arc;

use crate::Core;
use crate::error::{Error, Result};
use crate::store::work::{LateCall, Work};
use crate::workers::Fault;

pub(super) async fn step(core: &Arc<Core>, work: &Work) -> Result<()> {
    let Core { store, workers, settings, .. } = &**core;
    let outcome = match workers.describe(&work.address.provider).await {
        Ok(provider) => {
            let record = store.record_call(
                work.claim,
                LateCall::Stop,
                settings.claim_ttl,
                provider.settle_window,
            );
            let Some(not_after) = record.await? else { return Ok(()) };
            workers.stop(&work.address, not_after).await
        }
        Err(fault) => Err(fault),
    };
    let unsettled = work.unsettled_for(work.stop_settles_at);
    if outcome.is_ok() && unsettled.is_none() {
        return store.finish_parking(work.claim).await.map(drop);
    }
    if !outcome.as_ref().is_err_and(Fault::may_land) {
        store.clear_call(work).await?;
    }

    let tries = work.tries.saturating_add(1);
    let wait = settings.patient().after(tries);
    match outcome {
        Ok(()) => {
            store.postpone(work.claim, wait.min(unsettled.unwrap_or(wait)), tries, None).await?
        }
        Err(Fault::NotSent(_)) => store.give_back(work).await?,
        Err(fault) => match fault.cause_of_death() {
            Some(cause) => store.discard(work.claim, cause, None).await?,
            None => {
                let wait = fault.wait_at_least(wait);
                store.postpone(work.claim, wait, tries, Some(&Error::from(fault).summary())).await?
            }
        },
    };
    Ok(())
}
