//! Counts the ledger for the gauges. A scrape reads the last count, so it costs Postgres nothing.

use std::sync::Arc;

use crate::Core;
use crate::error::Result;

pub(super) async fn take(core: Arc<Core>) -> Result<()> {
    let counts = core.store.counts_by_provider(None).await;
    let counts = counts.inspect_err(|_| core.metrics.publish(None))?;
    let with_readiness = counts.into_iter().map(|counts| async {
        let is_ready = core.workers.readiness(&counts.provider).await.is_ok();
        (counts, is_ready)
    });
    core.metrics.publish(Some(futures::future::join_all(with_readiness).await));
    Ok(())
}
