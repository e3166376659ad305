//! The steps that end a row, for sandboxes and templates alike. Only evidence ends one: an error or
//! a timeout never does, nor does "not there" while an unanswered create can still land.

use std::sync::Arc;
use std::time::Duration;

use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::store::Written;
use crate::store::work::Work;
use crate::watcher::News;
use crate::workers::{Destroyed, Fault};

const LONGEST_POLL: Duration = Duration::from_secs(15);

/// For a row that is PENDING_CLEANUP: destroy it, or ask again if that is in progress.
pub(super) async fn attempt(core: &Arc<Core>, work: &Work, call_permits: impl Send) -> Result<()> {
    let Core { store, workers, settings, .. } = &**core;
    let failures = work.tries.saturating_add(1);
    let cooldown = settings.teardown_cooldown(failures);
    let open_for = work
        .attempt_started_at
        .map_or(Duration::ZERO, |start| (work.claimed_at - start).unsigned_abs());

    let answer = workers.destroy(&work.address).await;
    // The next destroy need not wait for this outcome's commit.
    drop(call_permits);
    let (error, cooldown) = match answer {
        Ok(Destroyed::Gone) => {
            core.metrics.attempt_ended(&work.address.provider, "gone");
            let check_in = next_check(work, settings.cooldown);
            if store.attempt_succeeded(work, check_in).await? == Written::Applied {
                core.watcher.tell(work.claim.id, News::Gone);
            }
            return Ok(());
        }
        Ok(Destroyed::Found(handle)) => {
            store.note_handle(work.claim, &handle).await?;
            store.attempt_continues(work.claim, Duration::ZERO).await?;
            core.teardown_is_owed(&work.address);
            return Ok(());
        }
        Ok(Destroyed::InProgress) if open_for < settings.attempt_timeout => {
            let wait = (open_for / 4).min(LONGEST_POLL).max(settings.poll_interval);
            return store.attempt_continues(work.claim, wait).await.map(drop);
        }
        Ok(Destroyed::InProgress) => {
            let limit = humantime::format_duration(settings.attempt_timeout);
            let message =
                format!("the provider accepted the destroy, and has not finished it in {limit}");
            (Error::new(Reason::ProviderTimeout, message), cooldown)
        }
        Err(Fault::NotSent(_)) => return store.give_back(work).await.map(drop),
        Err(fault) => {
            let cooldown = fault.wait_at_least(cooldown);
            (fault.of_teardown(&work.address.provider), cooldown)
        }
    };
    core.metrics.attempt_ended(&work.address.provider, "failed");
    tracing::warn!(%error, failures, "teardown failed");
    store
        .attempt_failed(work, &error.summary(), cooldown, settings.is_past_cap(failures))
        .await
        .map(drop)
}

/// When to look for a late create, now that a destroy has answered "gone". `None` if there can be none.
fn next_check(work: &Work, first_wait: Duration) -> Option<Duration> {
    work.create_settles_at?;
    match work.unsettled_for(work.create_settles_at) {
        Some(left) => Some(left.min(first_wait)),
        // That destroy searched by id, after the window had closed.
        None if work.address.handle.is_empty() => None,
        // A destroy by handle says nothing of a twin that landed under another.
        None => Some(Duration::ZERO),
    }
}

/// For a row that is UNCONFIRMED: look for a late create.
pub(super) async fn check(core: &Arc<Core>, work: &Work) -> Result<()> {
    let store = &core.store;
    let tries = work.tries.saturating_add(1);
    let wait = core.settings.patient().after(tries + 1);
    match core.workers.get(&work.address.without_handle()).await {
        Ok(Some(seen)) => {
            store.discard(work.claim, "a late create landed", Some(&seen.handle)).await?;
            core.teardown_is_owed(&work.address);
            return Ok(());
        }
        Ok(None) => match work.unsettled_for(work.create_settles_at) {
            Some(left) => store.postpone(work.claim, wait.min(left), tries, None).await?,
            None => store.confirm_gone(work.claim).await?,
        },
        Err(Fault::NotSent(_)) => store.give_back(work).await?,
        Err(fault) => {
            let wait = fault.wait_at_least(wait);
            store.postpone(work.claim, wait, tries, Some(&Error::from(fault).summary())).await?
        }
    };
    Ok(())
}
