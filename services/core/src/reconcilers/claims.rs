//! Runs steps, and keeps their claims alive for as long as they run.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::Step;
use crate::Core;
use crate::error::Result;
use crate::settings::MAX_CAPTURE_TIMEOUT;
use crate::states::ResourceKind;
use crate::store::work::{Claim, Work};

const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Claims {
    held: Mutex<HashSet<Claim>>,
    steps: TaskTracker,
}

/// Stops renewing a claim when its step ends, however that is. If the step wrote nothing, the
/// claim lapses and the row is due again.
struct Held(Arc<Core>, Claim);

impl Drop for Held {
    fn drop(&mut self) {
        let Self(core, claim) = self;
        core.claims.held.lock().remove(claim);
        core.watcher.announce(claim.id);
    }
}

impl Core {
    /// Takes the step in the background. `permits` are held until it ends, and `call_permits` at
    /// least until the provider has answered.
    pub(crate) fn start_step(
        self: &Arc<Self>,
        work: Work,
        permits: impl Send + 'static,
        call_permits: impl Send + 'static,
    ) {
        let Some(step) = Step::of(&work) else { return };
        self.claims.held.lock().insert(work.claim);
        let held = Held(self.clone(), work.claim);
        let longest_call = match work.address.kind {
            ResourceKind::Sandbox => self.settings.acquire_timeout,
            ResourceKind::Template => MAX_CAPTURE_TIMEOUT,
        };
        // Its calls have deadlines; this bounds a wait for a database that went silent.
        let limit = longest_call + self.settings.call_timeout * 4;
        let span = step.span(&work);
        let step = async move {
            let _permits = permits;
            match tokio::time::timeout(limit, Box::pin(step.take(&held.0, &work, call_permits)))
                .await
            {
                Ok(Ok(())) => {}
                Ok(Err(error)) => {
                    tracing::warn!(%error, "step failed, and is due again when its claim lapses")
                }
                Err(_) => tracing::warn!("step took too long"),
            }
        };
        self.claims
            .steps
            .spawn(self.stopped.clone().run_until_cancelled_owned(step.instrument(span)));
    }

    /// Lets the running steps go on until the drain is over, ends them, and hands back their claims.
    pub(crate) async fn finish_steps(&self) {
        self.claims.steps.close();
        self.drained.run_until_cancelled(self.claims.steps.wait()).await;
        let unfinished = self.claims.snapshot();
        self.stopped.cancel();
        if !unfinished.is_empty() {
            let hand_back = self.store.extend_claims(&unfinished, Duration::ZERO);
            // If this fails they lapse by themselves.
            tokio::time::timeout(HAND_BACK_TIMEOUT, hand_back).await.ok();
        }
    }
}

impl Claims {
    fn snapshot(&self) -> Vec<Claim> {
        self.held.lock().iter().copied().collect()
    }
}

pub(super) async fn renew(core: Arc<Core>) -> Result<()> {
    match core.claims.snapshot().as_slice() {
        [] => Ok(()),
        claims => core.store.extend_claims(claims, core.settings.claim_ttl).await,
    }
}
