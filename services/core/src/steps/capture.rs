//! The step for a template that is CREATING: ask for the capture once, then poll it.
//!
//! Its timeout is the row's expiry. Whatever happens here, the sandbox's lease is left alone.

use super::context::{Context, Next};
use crate::error::{Error, Reason, Result};
use crate::store::Written;
use crate::store::claims::{Claimed, RecordedCall};
use crate::workers::{CallError, Condition, Observed};

pub(super) async fn step(context: &Context, row: &Claimed) -> Result<Next> {
    if row.tries == 0 { begin(context, row).await } else { poll(context, row).await }
}

async fn begin(context: &Context, row: &Claimed) -> Result<Next> {
    let Context { store, workers, settings, .. } = context;
    let outcome = match workers.describe(&row.provider).await {
        Ok(provider) => {
            let (ttl, window) = (settings.claim_ttl, provider.settle_window);
            let not_after = store.record_call(row, RecordedCall::Create, ttl, window).await?;
            let Some(not_after) = not_after else { return Ok(Next::Nothing) };
            workers.capture(row, not_after).await
        }
        Err(error) => Err(error),
    };
    if !outcome.as_ref().is_err_and(CallError::may_take_effect) {
        let cleared = store.clear_call(row).await;
        if cleared != Ok(Written::Applied) {
            let next = match outcome {
                Ok(template) => context.record_late_create(row, &template.handle).await?,
                Err(_) => Next::Nothing,
            };
            return Ok(cleared.map(|_| next)?);
        }
    }
    match outcome {
        Ok(template) => advance(context, row, template).await,
        Err(CallError::NotSent(_)) => Ok(store.undo_claim(row).await.map(|_| Next::Nothing)?),
        Err(error) if error.may_take_effect() => poll_later(context, row, Some(error)).await,
        Err(error) => fail(context, row, error.into()).await,
    }
}

async fn poll(context: &Context, row: &Claimed) -> Result<Next> {
    match context.workers.get(row.locator()).await {
        Ok(Some(template)) => advance(context, row, template).await,
        Ok(None) => {
            let message =
                "the capture's answer was lost, and the provider has no such template; try again";
            fail(context, row, Error::new(Reason::ProviderUnavailable, message)).await
        }
        Err(error) if error.is_retryable() => poll_later(context, row, Some(error)).await,
        Err(error) => fail(context, row, error.into()).await,
    }
}

async fn advance(context: &Context, row: &Claimed, template: Observed) -> Result<Next> {
    if template.handle != row.handle {
        context.store.set_handle(row, &template.handle).await?;
    }
    match template.condition {
        Condition::Ready => Ok(context.store.finish_capture(row).await.map(|_| Next::Nothing)?),
        Condition::InTransition | Condition::Stopped => poll_later(context, row, None).await,
        Condition::Dead(reason) => {
            let message = format!("the capture failed: {reason}");
            fail(context, row, Error::new(Reason::ProviderRefused, message)).await
        }
    }
}

async fn poll_later(context: &Context, row: &Claimed, error: Option<CallError>) -> Result<Next> {
    let (tries, error) = (row.tries.saturating_add(1), error.map(CallError::summary));
    let wait = context.settings.fast_backoff().after(tries);
    context.store.postpone(row, wait, tries, error.as_deref()).await?;
    Ok(Next::Nothing)
}

async fn fail(context: &Context, row: &Claimed, error: Error) -> Result<Next> {
    context.store.send_claimed_to_cleanup(row, &error.summary(), None).await?;
    Ok(Next::Cleanup)
}
