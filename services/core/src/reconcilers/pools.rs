//! Adds rows to warm pools that are short. The create step makes their sandboxes.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use crate::Core;
use crate::error::Result;
use crate::store::environments::Environment;
use crate::store::work::Queue;

const CREATES_AT_ONCE: i64 = 32;
const POOLS_AT_ONCE: usize = 8;

pub(super) async fn refill(core: Arc<Core>) -> Result<()> {
    let short = core.store.environments_to_refill().await?;
    let refills =
        futures::stream::iter(short).map(|environment| refill_one(core.clone(), environment));
    refills.buffer_unordered(POOLS_AT_ONCE).try_collect().await
}

async fn refill_one(core: Arc<Core>, environment: Environment) -> Result<()> {
    let environment = Arc::new(environment);
    // While the worker is away, nothing is recorded that it would then have to catch up on.
    // A lease with a reuse key may draw any of these sandboxes, so each must last as long as those do.
    let blueprint = tokio::time::timeout(
        core.settings.poll_interval,
        core.blueprint(environment.clone(), core.settings.reuse_lifetime >= core.settings.lifetime),
    );
    let Ok(Ok((_, blueprint))) = blueprint.await else { return Ok(()) };
    // While creates fail, one at a time finds out whether they still do.
    let at_once = if environment.pool_failures > 0 { 1 } else { CREATES_AT_ONCE };
    core.store.refill_pool(&blueprint, at_once).await?;
    let revision = &environment.revision;
    core.wake_lane(Queue::Provision, revision.account_id, &revision.spec.provider);
    Ok(())
}
