//! Ends what has run out of time: leases, and rows that waited too long. It needs no worker.

use std::sync::Arc;

use crate::Core;
use crate::error::Result;
use crate::store::BATCH;
use crate::store::outages::Beat;

pub(super) async fn expire(core: Arc<Core>) -> Result<()> {
    let beat = core.store.heartbeat(core.settings.outage_threshold).await;
    core.reaches_database
        .send_if_modified(|known| std::mem::replace(known, beat.is_ok()) != beat.is_ok());
    let Beat { graced, has_overdue } = beat?;
    if graced > 0 {
        tracing::warn!(leases = graced, "after an outage, live leases got a fresh TTL");
    }
    if !has_overdue {
        return Ok(());
    }
    // Bounded, so that a backlog cannot hold up the heartbeat until it looks like an outage.
    for _ in 0..10 {
        let ended = core.store.expire_leases().await?;
        let retired = core.store.retire_expired().await?;
        for address in ended.iter().map(|it| &it.sandbox).chain(&retired) {
            core.teardown_is_owed(address);
        }
        if ended.len().max(retired.len()) < BATCH as usize {
            break;
        }
    }
    Ok(())
}
