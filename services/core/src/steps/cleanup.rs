//! The steps that end a row, for sandboxes and templates alike. Only evidence ends one: an error or
//! a timeout never does, nor does "not there" while an unanswered create can still take effect.

use std::time::Duration;

use super::context::{Context, Next};
use crate::error::{Error, Reason, Result};
use crate::store::Written;
use crate::store::claims::Claimed;
use crate::store::locator::Locator;
use crate::watcher::StepResult;
use crate::workers::{CallError, Destroyed};

const LONGEST_POLL: Duration = Duration::from_secs(15);

/// For a row that is PENDING_CLEANUP: destroy it, or ask again if that is in progress.
pub(super) async fn destroy(context: &Context, row: &Claimed, permits: impl Send) -> Result<Next> {
    let Context { store, workers, settings, watcher, metrics } = context;
    let failures = row.tries.saturating_add(1);
    let cooldown = settings.cleanup_cooldown(failures);
    let open_for = row
        .attempt_started_at
        .map_or(Duration::ZERO, |start| (row.claimed_at - start).unsigned_abs());

    let answer = workers.destroy(row.locator()).await;
    // The next destroy need not wait for this outcome's commit.
    drop(permits);
    let (error, cooldown) = match answer {
        Ok(Destroyed::Gone) => {
            metrics.attempt_ended(&row.provider, "gone");
            let recheck_in = next_check(row, settings.cooldown);
            if store.finish_attempt(row, recheck_in).await? == Written::Applied {
                watcher.notify_with(row.id, StepResult::Gone);
            }
            return Ok(Next::Nothing);
        }
        Ok(Destroyed::Found(handle)) => {
            store.set_handle(row, &handle).await?;
            store.pause_attempt(row, Duration::ZERO).await?;
            return Ok(Next::Cleanup);
        }
        Ok(Destroyed::InProgress) if open_for < settings.attempt_timeout => {
            let wait = (open_for / 4).min(LONGEST_POLL).max(settings.poll_interval);
            store.pause_attempt(row, wait).await?;
            return Ok(Next::Nothing);
        }
        Ok(Destroyed::InProgress) => {
            let limit = humantime::format_duration(settings.attempt_timeout);
            let message =
                format!("the provider accepted the destroy, and has not finished it in {limit}");
            (Error::new(Reason::ProviderTimeout, message), cooldown)
        }
        Err(CallError::NotSent(_)) => {
            return Ok(store.undo_claim(row).await.map(|_| Next::Nothing)?);
        }
        Err(error) => {
            let cooldown = error.wait_at_least(cooldown);
            (error.into_destroy_error(&row.provider), cooldown)
        }
    };
    metrics.attempt_ended(&row.provider, "failed");
    tracing::warn!(%error, failures, "cleanup failed");
    store.fail_attempt(row, &error.summary(), cooldown, settings.is_past_cap(failures)).await?;
    Ok(Next::Nothing)
}

/// When to look for a late create, now that a destroy has answered "gone". `None` if there can be none.
fn next_check(row: &Claimed, first_wait: Duration) -> Option<Duration> {
    row.create_settles_at?;
    match row.unsettled_for(row.create_settles_at) {
        Some(left) => Some(left.min(first_wait)),
        // That destroy searched by id, after the window had closed.
        None if row.handle.is_empty() => None,
        // A destroy by handle says nothing of a second sandbox under another handle.
        None => Some(Duration::ZERO),
    }
}

/// For a row that is UNCONFIRMED: look for a late create.
pub(super) async fn confirm(context: &Context, row: &Claimed) -> Result<Next> {
    let (store, tries) = (&context.store, row.tries.saturating_add(1));
    let wait = context.settings.slow_backoff().after(tries + 1);
    // By id: what a late create made has a handle that we never saw.
    match context.workers.get(Locator { handle: "", ..row.locator() }).await {
        Ok(Some(found)) => {
            store.send_claimed_to_cleanup(row, "a late create landed", Some(&found.handle)).await?;
            Ok(Next::Cleanup)
        }
        Ok(None) => {
            match row.unsettled_for(row.create_settles_at) {
                Some(left) => store.postpone(row, wait.min(left), tries, None).await?,
                None => store.confirm_gone(row).await?,
            };
            Ok(Next::Nothing)
        }
        Err(error) => context.retry(row, error, wait, tries).await,
    }
}
