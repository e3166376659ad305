//! `grpc.health.v1`, answered by asking the provider each time.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use leasehold_proto::provider::v1::worker_service_server::SERVICE_NAME;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::Provider;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct ProviderHealth<P>(pub(crate) Arc<P>);

#[tonic::async_trait]
impl<P: Provider> Health for ProviderHealth<P> {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status(&*self.0, &request.get_ref().service).await {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (provider, service) = (self.0.clone(), request.into_inner().service);
        Ok(Response::new(Box::pin(async_stream::stream! {
            let mut last = None;
            loop {
                let status = status(&*provider, &service).await;
                if last.replace(status) != Some(status) {
                    yield Ok(HealthCheckResponse { status: status.into() });
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        })))
    }
}

async fn status(provider: &impl Provider, service: &str) -> ServingStatus {
    match service {
        "" | SERVICE_NAME if provider.is_serving().await => ServingStatus::Serving,
        "" | SERVICE_NAME => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}
