//! Counts the ledger for the gauges. A scrape reads the last count, so it costs Postgres nothing.

use crate::error::Result;
use crate::metrics::Metrics;
use crate::store::Store;
use crate::workers::Workers;

pub(super) async fn update(store: &Store, workers: &Workers, metrics: &Metrics) -> Result<()> {
    let counts = store.counts_by_provider(None).await.inspect_err(|_| metrics.publish(None))?;
    let with_readiness = counts.into_iter().map(|counts| async {
        let is_ready = workers.readiness(&counts.provider).await.is_ok();
        (counts, is_ready)
    });
    metrics.publish(Some(futures::future::join_all(with_readiness).await));
    Ok(())
}
