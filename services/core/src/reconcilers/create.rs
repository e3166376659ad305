//! The step for a sandbox that is CREATING, for a lease or for a pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use leasehold_proto::provider::v1::Capability;

use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::store::Written;
use crate::store::endings::Ending;
use crate::store::work::{Activated, Created, LateCall, Work};
use crate::watcher::News;
use crate::workers::Fault;

pub(super) async fn step(core: &Arc<Core>, work: &Work) -> Result<()> {
    let Core { store, workers, settings, .. } = &**core;
    let provider = match workers.describe_for(&work.address).await {
        Ok(provider) => provider,
        Err(fault) => {
            store.clear_call(work).await?;
            return retry_or_give_up(core, work, fault, work.tries).await;
        }
    };
    let can_repeat = provider.can(Capability::IdempotentCreate);
    if work.tries > 0 && !can_repeat {
        let message = format!(
            "provider {}: a create went unanswered, and it cannot be sent twice; try again",
            work.address.provider
        );
        return give_up(core, work, &Error::new(Reason::ProviderUnavailable, message)).await;
    }

    let record =
        store.record_call(work.claim, LateCall::Create, settings.claim_ttl, provider.settle_window);
    let not_after = if work.not_after.is_some() { work.not_after } else { record.await? };
    let Some(not_after) = not_after else { return Ok(()) };
    match workers.create(work, not_after).await {
        Ok(created) => hand_over(core, work, &created).await,
        Err(fault) => {
            if !fault.may_land() {
                store.clear_call(work).await?;
            }
            match fault {
                Fault::Failed(_) if !can_repeat => give_up(core, work, &fault.into()).await,
                _ => retry_or_give_up(core, work, fault, work.tries + 1).await,
            }
        }
    }
}

async fn hand_over(core: &Arc<Core>, work: &Work, created: &Created) -> Result<()> {
    let written = record(core, work, created).await;
    if !matches!(written, Ok(Written::Applied)) {
        report_late(core, work, &created.handle).await?;
    }
    written.map(drop)
}

/// Has a create or a capture destroyed if its row was given up meanwhile. Past the settle window nothing
/// else may ever find it, so unlike any other write, this one sits out an outage.
pub(super) async fn report_late(core: &Arc<Core>, work: &Work, handle: &str) -> Result<()> {
    let deadline = Instant::now() + core.settings.settle_window;
    loop {
        match core.store.reopen(work.claim.id, handle).await {
            Err(error)
                if error.reason == Reason::DatabaseUnavailable && Instant::now() < deadline =>
            {
                tokio::time::sleep(core.settings.poll_interval).await;
            }
            reopened => return reopened.map(|()| core.teardown_is_owed(&work.address)),
        }
    }
}

async fn record(core: &Core, work: &Work, created: &Created) -> Result<Written> {
    match (work.lease_id, work.environment_id) {
        (None, Some(environment)) => {
            let revision = core.workers.revision(work.address.revision_id).await?;
            core.store.pace_pool(environment, 0, Duration::ZERO).await?;
            core.store
                .add_to_pool(work, created, revision.spec.default_ttl, core.settings.lifetime)
                .await
        }
        _ => activate(core, work, Some(created)).await,
    }
}

/// Also for a resume, which has created nothing.
pub(super) async fn activate(
    core: &Core,
    work: &Work,
    created: Option<&Created>,
) -> Result<Written> {
    let Some(Activated { lease, took, .. }) = core.store.activate(work, created).await? else {
        return Ok(Written::Stale);
    };
    core.metrics.acquired(&work.address.provider, lease.origin, took);
    core.watcher.tell(work.claim.id, News::Active(lease.into()));
    Ok(Written::Applied)
}

/// Also for a resume. `tries` counts the call that has just failed.
pub(super) async fn retry_or_give_up(
    core: &Arc<Core>,
    work: &Work,
    fault: Fault,
    tries: i32,
) -> Result<()> {
    if let Fault::NotSent(_) = fault {
        return core.store.give_back(work).await.map(drop);
    }
    let may_retry =
        fault.may_pass() && i64::from(tries) < i64::from(core.settings.acquire_attempts);
    let wait = fault.wait_at_least(core.settings.eager().after(tries));
    let error = Error::from(fault);
    if may_retry {
        core.store.postpone(work.claim, wait, tries, Some(&error.summary())).await.map(drop)
    } else {
        give_up(core, work, &error).await
    }
}

pub(super) async fn give_up(core: &Arc<Core>, work: &Work, error: &Error) -> Result<()> {
    tracing::warn!(%error, "the sandbox could not be made ready");
    match (work.lease_id, work.environment_id) {
        (None, Some(id)) => {
            // The pool is held back first, or its shortfall could be refilled in between.
            let failures =
                core.store.environment_by_id(id).await?.map_or(0, |it| it.pool_failures) + 1;
            core.store.pace_pool(id, failures, core.settings.patient().after(failures)).await?;
            core.store.discard(work.claim, &error.summary(), None).await?;
        }
        _ => drop(core.store.end_claimed_lease(&Ending::failure(error), work.claim).await?),
    }
    core.teardown_is_owed(&work.address);
    Ok(())
}
