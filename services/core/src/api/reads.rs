//! Makes lists and reports take turns. They can read many rows, and would otherwise hold the
//! connections to Postgres that another tenant's acquires need.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::Status;
use tracing::Instrument;

use super::access::Call;
use crate::Settings;
use crate::error::Error;

/// gRPC's own limit, and the five bytes before a message.
const MAX_REQUEST_BYTES: usize = (4 << 20) + 5;

pub(super) struct Turns {
    /// Half of the connections that are not reserved.
    of_replica: Arc<Semaphore>,
    /// Half of those for each.
    of_tenants: Mutex<HashMap<String, Arc<Semaphore>>>,
    share: usize,
}

impl Turns {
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

/// Those that wait for workers are left out.
fn reads_many_rows(path: &str) -> bool {
    let method = path.rsplit('/').next().unwrap_or_default();
    method == "GetDeleteImpact"
        || (method.starts_with("List") && !matches!(method, "ListExecs" | "ListProviders"))
}

/// The layer. It goes inside that of `load`, which bounds how many calls wait here and for how long.
pub(super) async fn take_turn(
    State(turns): State<Arc<Turns>>,
    request: Request,
    next: Next,
) -> Response {
    if !reads_many_rows(request.uri().path()) {
        return next.run(request).await;
    }
    // First, or a caller who never finishes its request would keep its turn.
    let (head, body) = request.into_parts();
    let request = match axum::body::to_bytes(body, MAX_REQUEST_BYTES).await {
        Ok(bytes) => Request::from_parts(head, bytes.into()),
        Err(cause) => {
            return Status::out_of_range(format!("the request cannot be read: {cause}"))
                .into_http();
        }
    };
    let tenant = request.extensions().get::<Call>().map_or("", |call| call.caller.own_tenant());
    let of_tenant = turns.of_tenant(tenant).acquire_owned().await;
    let permits = (of_tenant, turns.of_replica.clone().acquire_owned().await);
    // Spawned, since a query holds its connection even after its caller has left.
    let read = async move {
        let _permits = permits;
        next.run(request).await
    };
    let answered = tokio::spawn(read.in_current_span()).await;
    answered.unwrap_or_else(|panic| Status::from(Error::internal(panic)).into_http())
}
