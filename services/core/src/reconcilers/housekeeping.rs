//! Small chores that need only the database.

use std::sync::Arc;

use crate::Core;
use crate::caller::SYSTEM;
use crate::error::Result;
use crate::store::BATCH;

/// Batches of pruning in one go. The rest waits for the next.
const PRUNE_BATCHES: usize = 200;

pub(super) async fn tidy(core: Arc<Core>) -> Result<()> {
    let Core { store, settings, .. } = &*core;
    store.mark_stuck(settings.stuck_after).await?;
    store.finish_deletions(SYSTEM, None).await?;
    if settings.orphan_grace.is_some() {
        for orphan in store.adopt_orphans(SYSTEM, None, settings.orphan_grace).await? {
            core.teardown_is_owed(&orphan);
        }
    }
    // Readers do this too. Doing it here keeps their share small.
    store.sequence_events().await.map(drop)
}

pub(super) async fn prune(core: Arc<Core>) -> Result<()> {
    core.store.mark_events().await?;
    for _ in 0..PRUNE_BATCHES {
        if core.store.prune(core.settings.retention).await? < BATCH as u64 {
            break;
        }
    }
    Ok(())
}

pub(super) async fn analyze(core: Arc<Core>) -> Result<()> {
    core.store.analyze_grown_tables().await
}

pub(super) async fn finish_migration(core: Arc<Core>) -> Result<()> {
    while let Some(subject) = core.store.take_migration_step().await? {
        tracing::info!(subject, "took a step of the migration");
    }
    Ok(())
}
