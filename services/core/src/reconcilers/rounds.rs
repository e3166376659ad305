//! Starts the inventory of each account whose turn has come. The inventory itself is an operation.

use std::sync::Arc;

use crate::Core;
use crate::error::Result;
use crate::store::Written;
use crate::store::inventory::Account;

pub(super) async fn take_due_inventories(core: Arc<Core>) -> Result<()> {
    if core.settings.inventory_interval.is_zero() {
        return Ok(());
    }
    let due = core.store.accounts_on_round(None, true).await?;
    // Without its index, each page of an inventory would read the whole ledger.
    if due.is_empty() || core.store.has_migration_step("resources_of_account").await? {
        return Ok(());
    }
    for account in due {
        // Each goes its own way, so that a slow account delays no other.
        tokio::spawn(
            core.draining.clone().run_until_cancelled_owned(take_turn(core.clone(), account)),
        );
    }
    Ok(())
}

/// An account whose worker is away keeps its turn until that is back.
async fn take_turn(core: Arc<Core>, account: Account) -> Result<()> {
    core.workers.readiness(&account.provider).await?;
    if core.store.take_inventory_turn(account.id, core.settings.inventory_interval).await?
        == Written::Applied
    {
        core.take_inventory(account).await;
    }
    Ok(())
}
