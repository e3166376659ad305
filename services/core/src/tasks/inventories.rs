//! Starts the inventory of each account for which one is due. The inventory itself is an operation.

use std::sync::Arc;

use crate::error::Result;
use crate::operations::inventory::Inventory;
use crate::settings::Settings;
use crate::shutdown::Shutdown;
use crate::store::Store;

pub(super) async fn start_due(
    settings: &Settings,
    store: &Store,
    inventory: &Arc<Inventory>,
    shutdown: &Shutdown,
) -> Result<()> {
    let interval = settings.inventory_interval;
    if interval.is_zero() {
        return Ok(());
    }
    let due = store.inventoried_accounts(None, true).await?;
    // Without its index, each page of an inventory would read the whole ledger.
    if due.is_empty() || store.has_migration_step("resources_of_account").await? {
        return Ok(());
    }
    for account in due {
        // Spawned, so that a slow account delays no other.
        let inventory = inventory.clone();
        let run = async move { inventory.run_if_due(account, interval).await };
        tokio::spawn(shutdown.draining.clone().run_until_cancelled_owned(run));
    }
    Ok(())
}
