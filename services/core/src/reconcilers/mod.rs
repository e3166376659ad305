//! The work that nobody asks for. Every replica runs all of it, and none is a leader.
//!
//! A *task* looks for rows that are due, and is run on a timer. It is idempotent and never retries:
//! what fails is still due next time. A *step* is one provider call on one claimed row, and ends by
//! writing down the outcome or a new due time. Recovery from a crash is no more than these two.

mod capture;
mod census;
pub(crate) mod claims;
mod create;
mod expiry;
mod housekeeping;
mod keep_alive;
pub(crate) mod lanes;
mod park;
mod pools;
mod resume;
mod rounds;
mod teardown;

use std::sync::Arc;
use std::time::Duration;

use leasehold_telemetry::TraceParent;
use tracing::Span;

use crate::Core;
use crate::error::Result;
use crate::states::{LeaseState, ResourceKind, ResourceState};
use crate::store::work::Work;

/// A task that takes longer is stuck on a dead connection.
const TASK_TIMEOUT: Duration = Duration::from_secs(120);
/// But to index a large table takes long.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// Starts every task. They run until `core.stopped`.
pub(crate) fn start(core: &Arc<Core>) {
    let poll = core.settings.poll_interval;
    every(core, "claims", core.settings.claim_ttl / 3, claims::renew);
    every(core, "watcher", poll / 2, |core| async move { core.watcher.poll(&core.store).await });
    every(core, "lanes", poll, lanes::open_where_due);
    every(core, "expiry", poll.min(core.settings.outage_threshold / 3), expiry::expire);
    every(core, "pools", poll, pools::refill);
    every(core, "housekeeping", poll * 2, housekeeping::tidy);
    every(core, "pruning", poll * 20, housekeeping::prune);
    every(core, "statistics", poll * 10, housekeeping::analyze);
    every_within(core, "migration", poll * 60, MIGRATION_TIMEOUT, housekeeping::finish_migration);
    every(core, "inventory", poll * 4, rounds::take_due_inventories);
    if leasehold_telemetry::has_metrics() {
        every(core, "census", core.settings.gauge_interval, census::take);
    }
}

fn every<F>(core: &Arc<Core>, name: &'static str, period: Duration, task: fn(Arc<Core>) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    every_within(core, name, period, TASK_TIMEOUT, task);
}

fn every_within<F>(
    core: &Arc<Core>,
    name: &'static str,
    period: Duration,
    timeout: Duration,
    task: fn(Arc<Core>) -> F,
) where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (core, stopped) = (core.clone(), core.stopped.clone());
    tokio::spawn(stopped.run_until_cancelled_owned(async move {
        let mut was_failing = false;
        loop {
            let failure = match tokio::time::timeout(timeout, task(core.clone())).await {
                Ok(outcome) => outcome.err().map(|error| error.message),
                Err(_) => Some("it took too long".into()),
            };
            // An outage is two lines in the log, not two a second.
            match &failure {
                Some(error) if !was_failing => tracing::warn!(task = name, error, "task failed"),
                None if was_failing => tracing::info!(task = name, "task works again"),
                _ => {}
            }
            was_failing = failure.is_some();
            tokio::time::sleep(period).await;
        }
    }));
}

/// What is to be done with a claimed row.
#[derive(Clone, Copy)]
enum Step {
    Create,
    Capture,
    Resume,
    KeepAlive,
    Park,
    Teardown,
    Confirm,
}

impl Step {
    /// `None` for the states that the schema gives no due time, which cannot be claimed.
    fn of(work: &Work) -> Option<Self> {
        use ResourceState::*;
        Some(match work.state {
            Creating if work.address.kind == ResourceKind::Template => Self::Capture,
            Creating => Self::Create,
            Leased if work.lease_state == Some(LeaseState::Acquiring) => Self::Resume,
            Leased | Idle => Self::KeepAlive,
            Parking => Self::Park,
            PendingCleanup => Self::Teardown,
            Unconfirmed => Self::Confirm,
            Ready | Destroyed | Abandoned => return None,
        })
    }

    async fn take(self, core: &Arc<Core>, work: &Work, call_permits: impl Send) -> Result<()> {
        match self {
            Self::Create => create::step(core, work).await,
            Self::Capture => capture::step(core, work).await,
            Self::Resume => resume::step(core, work).await,
            Self::KeepAlive => keep_alive::step(core, work).await,
            Self::Park => park::step(core, work).await,
            Self::Teardown => teardown::attempt(core, work, call_permits).await,
            Self::Confirm => teardown::check(core, work).await,
        }
    }

    /// A step that a caller waits for joins the caller's trace. Any other may come days later, so
    /// it begins a trace of its own and links back.
    fn span(self, work: &Work) -> Span {
        let (step, is_awaited) = match self {
            Self::Create => ("create", true),
            Self::Capture => ("capture", true),
            Self::Resume => ("resume", true),
            Self::KeepAlive => ("keep_alive", false),
            Self::Park => ("park", false),
            Self::Teardown => ("teardown", false),
            Self::Confirm => ("confirm", false),
        };
        let (id, provider) = (work.claim.id, &work.address.provider);
        let span = tracing::info_span!(parent: None, "step", otel.name = step, step, %id, provider);
        match work.trace_parent.as_deref().and_then(TraceParent::parse) {
            Some(parent) if is_awaited => parent.adopt(&span),
            Some(parent) => parent.link(&span),
            None => {}
        }
        span
    }
}
