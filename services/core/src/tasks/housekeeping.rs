//! Small chores that need only the database.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::scheduler::Scheduler;
use crate::settings::Settings;
use crate::store::{BATCH, SYSTEM, Store};

/// In one go. The rest waits for the next.
const MAX_BATCHES: usize = 200;
/// For at least this long, a repeat of an acquire finds its lease.
const REQUEST_ID_RETENTION: Duration = Duration::from_hours(7 * 24);

pub(super) async fn tidy(
    settings: &Settings,
    store: &Store,
    scheduler: &Arc<Scheduler>,
) -> Result<()> {
    for _ in 0..MAX_BATCHES {
        if store.mark_stuck(settings.stuck_after).await? < BATCH as u64 {
            break;
        }
    }
    store.finish_deletions(SYSTEM, None).await?;
    if settings.orphan_grace.is_some() {
        scheduler.wake_cleanups(&store.adopt_orphans(SYSTEM, None, settings.orphan_grace).await?);
    }
    Ok(())
}

/// Readers of the log and of the counts are right without this. It keeps their share of the work small.
pub(super) async fn catch_up(store: &Store) -> Result<()> {
    if store.has_new_events_or_counts().await? {
        store.add_up_counts().await?;
        store.sequence_events().await?;
    }
    Ok(())
}

pub(super) async fn add_up_usage(store: &Store) -> Result<()> {
    for _ in 0..MAX_BATCHES {
        if !store.add_up_usage().await? {
            break;
        }
    }
    Ok(())
}

pub(super) async fn prune(settings: &Settings, store: &Store) -> Result<()> {
    store.mark_events().await?;
    for _ in 0..MAX_BATCHES {
        if store.prune(settings.retention, settings.retention.max(REQUEST_ID_RETENTION)).await?
            < BATCH as u64
        {
            break;
        }
    }
    Ok(())
}

pub(super) async fn finish_migration(store: &Store) -> Result<()> {
    while let Some(subject) = store.run_migration_step().await? {
        tracing::info!(subject, "took a step of the migration");
    }
    Ok(())
}
