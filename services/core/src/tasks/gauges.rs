//! Counts the ledger for the gauges. A scrape reads the last count, so it costs Postgres nothing.

use crate::error::Result;
use crate::metrics::{Counts, Metrics};
use crate::store::Store;
use crate::workers::Workers;

pub(super) async fn update(store: &Store, workers: &Workers, metrics: &Metrics) -> Result<()> {
    let counted = tokio::try_join!(store.counts_by_provider(None), store.count_budgets());
    let (counts, budgets) = counted.inspect_err(|_| metrics.publish(None))?;
    let with_readiness = counts.into_iter().map(|counts| async {
        let is_ready = workers.readiness(&counts.provider).await.is_ok();
        (counts, is_ready)
    });
    metrics.publish(Some(Counts {
        providers: futures::future::join_all(with_readiness).await,
        budgets,
    }));
    Ok(())
}
