//! The step for a template that is CREATING: ask for the capture once, then poll it.
//!
//! Its timeout is the row's expiry. Whatever happens here, the sandbox's lease is left alone.

use std::sync::Arc;

use super::create::report_late;
use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::store::Written;
use crate::store::work::{LateCall, Work};
use crate::workers::{Condition, Fault, Seen};

pub(super) async fn step(core: &Arc<Core>, work: &Work) -> Result<()> {
    if work.tries == 0 { begin(core, work).await } else { poll(core, work).await }
}

async fn begin(core: &Arc<Core>, work: &Work) -> Result<()> {
    let Core { store, workers, settings, .. } = &**core;
    let outcome = match workers.describe(&work.address.provider).await {
        Ok(provider) => {
            let record = store.record_call(
                work.claim,
                LateCall::Create,
                settings.claim_ttl,
                provider.settle_window,
            );
            let Some(not_after) = record.await? else { return Ok(()) };
            workers.capture(work, not_after).await
        }
        Err(fault) => Err(fault),
    };
    if !outcome.as_ref().is_err_and(Fault::may_land) {
        let cleared = store.clear_call(work).await;
        if !matches!(cleared, Ok(Written::Applied)) {
            if let Ok(seen) = outcome {
                report_late(core, work, &seen.handle).await?;
            }
            return cleared.map(drop);
        }
    }
    match outcome {
        Ok(seen) => advance(core, work, seen).await,
        Err(Fault::NotSent(_)) => store.give_back(work).await.map(drop),
        Err(fault) if fault.may_land() => look_again(core, work, Some(fault.into())).await,
        Err(fault) => fail(core, work, fault.into()).await,
    }
}

async fn poll(core: &Arc<Core>, work: &Work) -> Result<()> {
    match core.workers.get(&work.address).await {
        Ok(Some(seen)) => advance(core, work, seen).await,
        Ok(None) => {
            let message =
                "the capture's answer was lost, and the provider has no such template; try again";
            fail(core, work, Error::new(Reason::ProviderUnavailable, message)).await
        }
        Err(fault) if fault.may_pass() => look_again(core, work, Some(fault.into())).await,
        Err(fault) => fail(core, work, fault.into()).await,
    }
}

async fn advance(core: &Arc<Core>, work: &Work, seen: Seen) -> Result<()> {
    if seen.handle != work.address.handle {
        core.store.note_handle(work.claim, &seen.handle).await?;
    }
    match seen.condition {
        Condition::Ready => core.store.finish_capture(work.claim).await.map(drop),
        Condition::InTransition | Condition::Resting => look_again(core, work, None).await,
        Condition::Dead(reason) => {
            fail(
                core,
                work,
                Error::new(Reason::ProviderRefused, format!("the capture failed: {reason}")),
            )
            .await
        }
    }
}

async fn look_again(core: &Core, work: &Work, error: Option<Error>) -> Result<()> {
    let tries = work.tries.saturating_add(1);
    let error = error.map(|error| error.summary());
    core.store
        .postpone(work.claim, core.settings.eager().after(tries), tries, error.as_deref())
        .await
        .map(drop)
}

async fn fail(core: &Arc<Core>, work: &Work, error: Error) -> Result<()> {
    core.store.discard(work.claim, &error.summary(), None).await?;
    core.teardown_is_owed(&work.address);
    Ok(())
}
