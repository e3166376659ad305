//! A *step* is one provider call on one claimed row. It ends by writing down the outcome or a new due
//! time, and never retries: if it fails or its replica dies, the claim lapses and the row is due again.
//!
//! When a step runs is the scheduler's job.

mod capture;
mod cleanup;
mod context;
mod create;
mod keep_alive;
mod park;
mod resume;

use leasehold_telemetry::TraceParent;
use tracing::Span;

pub(crate) use self::context::{Context, Next};
use crate::error::Result;
use crate::states::{LeaseState, ResourceKind, ResourceState};
use crate::store::claims::Claimed;

/// What is to be done with a claimed row.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Create,
    Capture,
    Resume,
    KeepAlive,
    Park,
    Destroy,
    Confirm,
}

impl Step {
    /// `None` for the states that the schema gives no due time, which cannot be claimed.
    pub(crate) fn of(row: &Claimed) -> Option<Self> {
        use ResourceState::*;
        Some(match row.state {
            Creating if row.kind == ResourceKind::Template => Self::Capture,
            Creating => Self::Create,
            Leased if row.lease_state == Some(LeaseState::Acquiring) => Self::Resume,
            Leased | Idle => Self::KeepAlive,
            Parking => Self::Park,
            PendingCleanup => Self::Destroy,
            Unconfirmed => Self::Confirm,
            Ready | Destroyed | Abandoned => return None,
        })
    }

    /// `call_permits` are held at least until the provider has answered.
    pub(crate) async fn run(
        self,
        context: &Context,
        row: &Claimed,
        call_permits: impl Send,
    ) -> Result<Next> {
        match self {
            Self::Create => create::step(context, row).await,
            Self::Capture => capture::step(context, row).await,
            Self::Resume => resume::step(context, row).await,
            Self::KeepAlive => keep_alive::step(context, row).await,
            Self::Park => park::step(context, row).await,
            Self::Destroy => cleanup::destroy(context, row, call_permits).await,
            Self::Confirm => cleanup::confirm(context, row).await,
        }
    }

    /// A step that a caller waits for joins the caller's trace. Any other may come days later, so
    /// it begins a trace of its own and links back.
    pub(crate) fn span(self, row: &Claimed) -> Span {
        let (step, is_awaited) = match self {
            Self::Create => ("create", true),
            Self::Capture => ("capture", true),
            Self::Resume => ("resume", true),
            Self::KeepAlive => ("keep_alive", false),
            Self::Park => ("park", false),
            // The docs show this name, and dashboards go by it.
            Self::Destroy => ("teardown", false),
            Self::Confirm => ("confirm", false),
        };
        let (id, provider) = (row.id, &row.provider);
        let span = tracing::info_span!(parent: None, "step", otel.name = step, step, %id, provider);
        match row.trace_parent.as_deref().and_then(TraceParent::parse) {
            Some(parent) if is_awaited => parent.adopt(&span),
            Some(parent) => parent.link(&span),
            None => {}
        }
        span
    }
}
