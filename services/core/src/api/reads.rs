//! The layer that queues lists and reports. They can read many rows, and would otherwise hold the
//! connections to Postgres that another tenant's acquires need.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::Status;
use tracing::Instrument;

use super::call::Call;
use super::rpcs::Reads;
use crate::error::Error;
use crate::settings::Settings;

/// gRPC's own limit, and the five bytes before a message.
const MAX_REQUEST_BYTES: usize = (4 << 20) + 5;

pub(super) struct ReadQueues {
    /// Half of the connections that are not reserved.
    of_replica: Arc<Semaphore>,
    /// Each tenant may use half of those.
    of_tenants: Mutex<HashMap<String, Arc<Semaphore>>>,
    share: usize,
}

impl ReadQueues {
    pub(super) fn new(settings: &Settings) -> Self {
        let all = (settings.database_connections as usize / 4).max(1);
        Self {
            of_replica: Arc::new(Semaphore::new(all)),
            of_tenants: Mutex::default(),
            share: all.div_ceil(2),
        }
    }

    fn of_tenant(&self, tenant: &str) -> Arc<Semaphore> {
        let new = || Arc::new(Semaphore::new(self.share));
        self.of_tenants.lock().entry(tenant.into()).or_insert_with(new).clone()
    }
}

/// It goes inside `load`, which bounds how many calls wait here and for how long.
pub(super) async fn queue(
    State(queues): State<Arc<ReadQueues>>,
    Extension(call): Extension<Call>,
    request: Request,
    next: Next,
) -> Response {
    if call.policy.reads == Reads::Few {
        return next.run(request).await;
    }
    // Read first, or a caller who never finishes its request would hold a permit.
    let (head, body) = request.into_parts();
    let request = match axum::body::to_bytes(body, MAX_REQUEST_BYTES).await {
        Ok(bytes) => Request::from_parts(head, bytes.into()),
        Err(cause) => {
            return Status::out_of_range(format!("the request cannot be read: {cause}"))
                .into_http();
        }
    };
    let of_tenant = queues.of_tenant(call.caller.own_tenant()).acquire_owned().await;
    let permits = (of_tenant, queues.of_replica.clone().acquire_owned().await);
    // Spawned, since a query holds its connection even after its caller has left.
    let read = async move {
        let _permits = permits;
        next.run(request).await
    };
    let answered = tokio::spawn(read.in_current_span()).await;
    answered.unwrap_or_else(|panic| Status::from(Error::internal(panic)).into_http())
}
