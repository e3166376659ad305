//! `StatusService`.

use leasehold_proto::v1::status_service_server::StatusService;
use leasehold_proto::v1::{GetStatusRequest, GetStatusResponse, ProviderStatus};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, or_empty, reply};
use crate::error::Error;
use crate::store::status::ProviderCounts;
use crate::timestamps::encode;

#[tonic::async_trait]
impl StatusService for Api {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        let (call, request) = Call::split(request)?;
        let counts =
            self.store.counts_by_provider(call.tenant_filter(&request.tenant)?.as_deref()).await?;
        reply(GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            deployment_id: self.store.identity().deployment_id.to_string(),
            database_unconfirmed: self.store.identity().is_unconfirmed,
            providers: futures::future::join_all(
                counts.into_iter().map(|it| self.provider_status(it)),
            )
            .await,
        })
    }
}

impl Api {
    async fn provider_status(&self, counts: ProviderCounts) -> ProviderStatus {
        let problem = self.workers.describe(&counts.provider).await.err().map(Error::from);
        ProviderStatus {
            provider: counts.provider,
            ready: problem.is_none(),
            problem: or_empty(problem),
            creating: counts.creating,
            leased: counts.leased,
            idle: counts.idle,
            pending_cleanup: counts.pending_cleanup,
            stuck: counts.stuck,
            unconfirmed: counts.unconfirmed,
            abandoned: counts.abandoned,
            orphans: counts.orphans,
            oldest_owed_time: counts.oldest_pending_at.map(encode),
            cleanup_error: or_empty(counts.cleanup_error),
            inventory_error: or_empty(counts.inventory_error),
        }
    }
}
