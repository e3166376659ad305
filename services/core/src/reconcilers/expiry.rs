//! Ends what has run out of time: leases, and rows that waited too long. It needs no worker.

use std::sync::Arc;

use crate::Core;
use crate::error::Result;
use crate::store::BATCH;

pub(super) async fn expire(core: Arc<Core>) -> Result<()> {
    // A replica that drains takes no renewals. If it is the last, that is an outage.
    while !core.draining.is_cancelled() && beat(&core).await? {
        let graced = core.store.grant_grace().await?;
        let ended = core.store.expire_leases().await?;
        let retired = core.store.retire_expired().await?;
        for address in ended.iter().map(|it| &it.sandbox).chain(&retired) {
            core.teardown_is_owed(address);
        }
        if (graced as usize + ended.len()).max(retired.len()) < BATCH as usize {
            break;
        }
    }
    Ok(())
}

/// Says whether anything may be due. It comes before each batch, so that a backlog does not pass for
/// an outage.
async fn beat(core: &Core) -> Result<bool> {
    let beat = core.store.heartbeat(core.settings.outage_threshold).await;
    core.reaches_database
        .send_if_modified(|known| std::mem::replace(known, beat.is_ok()) != beat.is_ok());
    let beat = beat?;
    if beat.ends_outage {
        tracing::warn!("after an outage, the leases that were live get a fresh TTL");
    }
    Ok(beat.has_overdue && !beat.identity.is_unconfirmed)
}
