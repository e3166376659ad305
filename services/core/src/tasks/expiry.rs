//! Ends what has run out of time: leases, and resources that waited too long. It needs no worker.

use std::sync::Arc;

use tokio::sync::watch;

use crate::error::Result;
use crate::policy::lease_end::Cause;
use crate::refusals::ensure_confirmed;
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::shutdown::Shutdown;
use crate::store::lease_ends::Selection;
use crate::store::{BATCH, SYSTEM, Store};

pub(super) async fn expire(
    settings: &Settings,
    store: &Store,
    scheduler: &Arc<Scheduler>,
    database_is_up: &watch::Sender<bool>,
    shutdown: &Shutdown,
) -> Result<()> {
    // A draining replica takes no renewals, so it sends no heartbeat. If it is the last, that is an outage.
    while !shutdown.draining.is_cancelled() {
        let was_confirmed = ensure_confirmed(store).is_ok();
        // One before each batch, so that a backlog does not look like an outage.
        let heartbeat = store.heartbeat(settings.outage_threshold).await;
        let is_up = heartbeat.is_ok();
        database_is_up.send_if_modified(|was_up| std::mem::replace(was_up, is_up) != is_up);
        let heartbeat = heartbeat?;
        if let Err(error) = ensure_confirmed(store) {
            if was_confirmed {
                tracing::error!("{error}");
            }
            break;
        }
        if heartbeat.ends_outage {
            tracing::warn!("after an outage, the leases that were live get a fresh TTL");
        }
        if !heartbeat.has_overdue {
            break;
        }
        let postponed = store.postpone_expiry().await? as usize;
        let leases = store.end_leases(Selection::Expired, Cause::Expired.by(SYSTEM)).await?;
        leases.iter().for_each(|lease| scheduler.wake_cleanup(lease.sandbox()));
        let resources = store.send_expired_to_cleanup().await?;
        scheduler.wake_cleanups(&resources);
        if (postponed + leases.len()).max(resources.len()) < BATCH as usize {
            break;
        }
    }
    Ok(())
}
