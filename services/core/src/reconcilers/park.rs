//! The step for a sandbox that is PARKING: stop it, and keep it from its next lease for as long as
//! an unanswered stop could still land on that.

use std::sync::Arc;

use leasehold_proto::provider::v1::ErrorReason;

use crate::Core;
use crate::error::{Error, Result};
use crate::states::KeepMode;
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
    let at_rest = match outcome.as_ref().map_err(Fault::reason) {
        Ok(()) => Some(KeepMode::Stopped),
        // The release could not ask, as the worker was away. Its files matter more than its mode.
        Err(Some(ErrorReason::Unsupported)) => Some(KeepMode::Running),
        Err(_) => None,
    };
    if let (Some(mode), None) = (at_rest, unsettled) {
        return store.finish_parking(work.claim, mode).await.map(drop);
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
