//! `TenantService`.

use leasehold_proto::v1::tenant_service_server::TenantService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, paging, parse, reply};
use crate::store::tenants::Tenant;

#[tonic::async_trait]
impl TenantService for Api {
    async fn list_tenants(
        &self,
        request: Request<ListTenantsRequest>,
    ) -> Reply<ListTenantsResponse> {
        let request = request.into_inner();
        let page = paging::request(request.page_size, &request.page_token)?;
        let listing = self.store.list_tenants(page).await?;
        let (tenants, next_page_token) = paging::respond(listing, |it| it.name.clone());
        reply(ListTenantsResponse { tenants, next_page_token })
    }

    async fn set_tenant_quota(
        &self,
        request: Request<SetTenantQuotaRequest>,
    ) -> Reply<SetTenantQuotaResponse> {
        let (call, request) = Call::split(request)?;
        let (name, quota) = (
            parse::name("name", &request.name)?,
            parse::quota("max_sandboxes", request.max_sandboxes)?,
        );
        let tenant = self.store.set_tenant_quota(&call.caller.actor(), &name, quota).await?;
        reply(SetTenantQuotaResponse { tenant: Some(tenant.into()) })
    }
}

impl From<Tenant> for v1::Tenant {
    fn from(Tenant { name, max_sandboxes, sandboxes }: Tenant) -> Self {
        Self { name, max_sandboxes: max_sandboxes.unwrap_or(0), sandboxes }
    }
}
