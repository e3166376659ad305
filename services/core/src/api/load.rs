//! Bounds how many calls are open and for how long. What does not fit is refused, never queued.
//!
//! Each class of call has budgets of its own, so no flood of new work can crowd out the calls that
//! keep a lease or end one.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tonic::Status;

use super::access::Call;
use super::cutoff::cut_off;
use crate::Core;
use crate::budget::{Budget, Slot};
use crate::error::{Error, Reason, Result};

/// Renewals and cleanup cost little each, so their budgets only keep memory bounded.
const RESERVED: u32 = 16_384;
const RESERVED_FOR_A_TENANT: u32 = 4096;

#[derive(Clone, Copy)]
enum Class {
    /// It needs Postgres, and at most a worker's description.
    Quick,
    /// It streams, or waits for a provider. What it waits for bounds it.
    Stream,
    /// A stream whose buffers fill when its reader stalls. It counts as a `Stream` too.
    Data,
    Renewal,
    /// It ends something, or is what an operator needs in an incident.
    Cleanup,
}

impl Class {
    fn of(path: &str) -> Self {
        let (service, method) = path.rsplit_once('/').unwrap_or_default();
        match method {
            "RenewLease" => Self::Renewal,
            "ReleaseLease"
            | "ReleaseHolderLeases"
            | "DestroySandbox"
            | "DeleteTemplate"
            | "DeleteEnvironment"
            | "ListCleanups"
            | "GetCleanup"
            | "RetryCleanup"
            | "AbandonCleanup"
            | "SignalExec"
            | "RevokeKey"
            | "GetStatus" => Self::Cleanup,
            "AcquireLease" | "WaitLease" | "GetAccess" | "CreateEnvironment"
            | "UpdateEnvironment" | "ProbeEnvironment" | "CaptureTemplate" | "RunInventory"
            | "AbandonAccount" | "ReencryptSecrets" => Self::Stream,
            "FollowEvents" => Self::Data,
            _ if service.ends_with(".ExecService") || service.ends_with(".FileService") => {
                Self::Data
            }
            _ => Self::Quick,
        }
    }
}

pub(super) struct Load {
    core: Arc<Core>,
    /// For each class, a tenant's budget and the replica's.
    budgets: [[Budget; 2]; 5],
}

impl Load {
    pub(super) fn new(core: Arc<Core>) -> Self {
        let it = &core.settings;
        let budgets = [
            [
                Budget::new(
                    "--max-tenant-requests",
                    "calls open for this tenant",
                    it.max_tenant_requests,
                ),
                Budget::new("--max-requests", "calls open", it.max_requests),
            ],
            [
                Budget::new(
                    "--max-tenant-streams",
                    "streams and waiting calls open for this tenant",
                    it.max_tenant_streams,
                ),
                Budget::new("--max-streams", "streams and waiting calls open", it.max_streams),
            ],
            [
                Budget::new(
                    "tenant-data-streams",
                    "commands, transfers and followers of events open for this tenant",
                    it.max_data_streams - it.max_data_streams / 4,
                ),
                Budget::new(
                    "--max-data-streams",
                    "commands, transfers and followers of events open",
                    it.max_data_streams,
                ),
            ],
            [
                Budget::new(
                    "tenant-renewals",
                    "renewals open for this tenant",
                    RESERVED_FOR_A_TENANT,
                ),
                Budget::new("renewals", "renewals open", RESERVED),
            ],
            [
                Budget::new(
                    "tenant-cleanups",
                    "cleanup calls open for this tenant",
                    RESERVED_FOR_A_TENANT,
                ),
                Budget::new("cleanups", "cleanup calls open", RESERVED),
            ],
        ];
        Self { core, budgets }
    }

    fn admit(&self, class: Class, request: &Request) -> Result<Vec<Slot>> {
        let tenant = request.extensions().get::<Call>().map_or("", |call| call.caller.own_tenant());
        let classes =
            matches!(class, Class::Data).then_some(Class::Stream).into_iter().chain([class]);
        let budgets =
            classes.flat_map(|class| self.budgets[class as usize].iter().zip([tenant, ""]));
        budgets.map(|(budget, owner)| budget.take(owner, &self.core.metrics)).collect()
    }
}

/// The layer. It goes inside that of `access`, which finds the tenant.
pub(super) async fn bound(State(load): State<Arc<Load>>, request: Request, next: Next) -> Response {
    let class = Class::of(request.uri().path());
    let slots = match load.admit(class, &request) {
        Ok(slots) => slots,
        Err(refusal) => return Status::from(refusal).into_http(),
    };
    let end = async move {
        let (_slots, limit) = (slots, load.core.settings.request_timeout);
        tokio::select! {
            () = load.core.drained.cancelled() => {
                Error::new(Reason::ShuttingDown, "this replica is shutting down; call again to reach another")
            }
            () = tokio::time::sleep(limit), if matches!(class, Class::Quick | Class::Renewal) => {
                let limit = humantime::format_duration(limit);
                let message = format!("the call took longer than --request-timeout ({limit}); try again");
                Error::new(Reason::DeadlineExceeded, message)
            }
        }
    };
    cut_off(next.run(request), end).await
}
