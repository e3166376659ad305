//! Adds rows to warm pools that are short. The create step makes their sandboxes.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::error::Result;
use crate::policy::sandboxes::plan;
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::store::Store;
use crate::store::claims::Queue;
use crate::store::environments::Environment;
use crate::store::placement::Choices;
use crate::workers::Workers;

const CREATES_AT_ONCE: i64 = 32;
const POOLS_AT_ONCE: usize = 8;

pub(super) async fn refill(
    settings: &Settings,
    store: &Store,
    workers: &Workers,
    scheduler: &Arc<Scheduler>,
) -> Result<()> {
    let refill = |environment: Environment| async move {
        // While the worker is away, nothing is recorded that it would then have to catch up on.
        let provider = workers.describe_for(environment.revision.id);
        let Ok(Ok(provider)) = tokio::time::timeout(settings.poll_interval, provider).await else {
            return Ok(());
        };
        // While creates fail, one at a time finds out whether they still do.
        let at_once = if environment.pool_failures > 0 { 1 } else { CREATES_AT_ONCE };
        // A lease with a reuse key may get any of these sandboxes, so each has the longer lifetime.
        let may_be_kept = settings.reuse_lifetime >= settings.lifetime;
        // If the provider can no longer enforce the environment's settings, each acquire says so.
        let Ok(plan) =
            plan(settings, &provider, environment.into(), &Choices::default(), may_be_kept)
        else {
            return Ok(());
        };
        store.refill_pool(&plan, at_once).await?;
        let revision = &plan.environment.revision;
        scheduler.wake(Queue::Provision, revision.account_id, &revision.spec.provider);
        Ok(())
    };
    let short = futures::stream::iter(store.environments_with_short_pool().await?);
    short.map(refill).buffer_unordered(POOLS_AT_ONCE).try_collect().await
}
