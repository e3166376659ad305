//! The step for a kept sandbox whose new lease is still acquiring.
//!
//! Only evidence that the sandbox is dead replaces it. On any other failure it goes back to being kept.

use std::sync::Arc;

use super::create::{activate, give_up, retry_or_give_up};
use crate::Core;
use crate::error::{Error, Reason, Result};
use crate::ids::LeaseId;
use crate::store::endings::Ending;
use crate::store::work::Work;
use crate::workers::Fault;

pub(super) async fn step(core: &Arc<Core>, work: &Work) -> Result<()> {
    let Some(lease) = work.lease_id else { return Ok(()) };
    match core.workers.ensure_running(&work.address).await {
        Ok(was_recovered) => {
            if was_recovered {
                core.store.note_recovery(lease).await?;
            }
            activate(core, work, None).await.map(drop)
        }
        Err(fault) => match fault.cause_of_death() {
            Some(cause) => replace(core, work, lease, cause).await,
            None => retry_or_give_up(core, work, fault, work.tries + 1).await,
        },
    }
}

async fn replace(core: &Arc<Core>, work: &Work, lease: LeaseId, cause: &str) -> Result<()> {
    let replacement = async {
        let id = work.environment_id.ok_or_else(|| Error::conflict("the environment"))?;
        let environment = core.store.environment_by_id(id).await?;
        let environment = environment.ok_or_else(|| Error::conflict("the environment"))?;
        let (_, blueprint) = core.blueprint(environment.into(), true).await?;
        core.store.replace_sandbox(&blueprint, lease, work.claim, cause).await
    };
    match replacement.await {
        Ok(replacement) => {
            core.teardown_is_owed(&work.address);
            if let Some(replacement) = replacement {
                core.start_step(replacement, (), ());
            }
            Ok(())
        }
        Err(error) if error.reason == Reason::QuotaExceeded => {
            let message = format!("the kept sandbox is dead ({cause}), and {error}");
            let error = Error::new(error.reason, message);
            core.store
                .end_claimed_lease(&Ending::failure(&error).of_dead_sandbox(), work.claim)
                .await?;
            core.teardown_is_owed(&work.address);
            Ok(())
        }
        Err(error) if error.reason == Reason::Internal => give_up(core, work, &error).await,
        Err(error) => retry_or_give_up(core, work, Fault::NotSent(error), work.tries).await,
    }
}
