//! `ShareService`.

use futures::future::try_join_all;
use leasehold_proto::v1::share_service_server::ShareService;
use leasehold_proto::v1::{self, *};
use tonic::Request;
use uuid::Uuid;

use super::call::Call;
use super::{Api, Reply, paging, parse, reply};
use crate::error::Result;
use crate::operations::shares::not_found;
use crate::store::paging::Listing;
use crate::store::shares::{Share, ShareOptions};
use crate::timestamps::encode;

#[tonic::async_trait]
impl ShareService for Api {
    async fn create_share(
        &self,
        request: Request<CreateShareRequest>,
    ) -> Reply<CreateShareResponse> {
        let (call, CreateShareRequest { lease_id, public_ports, resume_on_use }) =
            Call::split(request)?;
        let (lease, options) = (
            parse::id("lease_id", &lease_id)?,
            ShareOptions { public_ports, resume_on_use, key: call.caller.key },
        );
        let share = self.shares.create(&call.caller, lease, options).await?;
        let tokens = Some(self.shares.tokens(&call.caller, &share).await?);
        reply(CreateShareResponse { share: Some(self.share(share).await?), tokens })
    }

    async fn get_share(&self, request: Request<GetShareRequest>) -> Reply<GetShareResponse> {
        let (call, request) = Call::split(request)?;
        let share = self.shares.get(&call.caller, name(&request.name)?).await?;
        let tokens = match request.with_tokens {
            true => Some(self.shares.tokens(&call.caller, &share).await?),
            false => None,
        };
        reply(GetShareResponse { share: Some(self.share(share).await?), tokens })
    }

    async fn list_shares(&self, request: Request<ListSharesRequest>) -> Reply<ListSharesResponse> {
        let (call, request) = Call::split(request)?;
        let page = paging::request(request.page_size, &request.page_token)?;
        let tenant = call.tenant_filter(&request.tenant)?;
        let Listing { items, has_more } = self.store.list_shares(tenant.as_deref(), page).await?;
        let items = try_join_all(items.into_iter().map(|it| self.share(it))).await?;
        let (shares, next_page_token) =
            paging::respond(Listing { items, has_more }, |it| it.name.clone());
        reply(ListSharesResponse { shares, next_page_token })
    }

    async fn delete_share(
        &self,
        request: Request<DeleteShareRequest>,
    ) -> Reply<DeleteShareResponse> {
        let (call, request) = Call::split(request)?;
        let share = self.shares.get(&call.caller, name(&request.name)?).await?;
        self.keys.delete_share(&call.caller, share.name).await?;
        reply(DeleteShareResponse {})
    }

    async fn open_share(&self, request: Request<OpenShareRequest>) -> Reply<OpenShareResponse> {
        let (call, request) = Call::split(request)?;
        let lease = self.shares.open(&call.caller, name(&request.name)?, request.resume).await?;
        reply(OpenShareResponse { lease_id: lease.id.to_string(), work_dir: lease.work_dir })
    }
}

impl Api {
    /// For a lease that is yet to be made. It is refused now if no tokens could be derived later.
    pub(super) fn share_options(
        &self,
        call: &Call,
        asked: Option<v1::ShareOptions>,
    ) -> Result<Option<ShareOptions>> {
        let Some(v1::ShareOptions { public_ports, resume_on_use }) = asked else { return Ok(None) };
        self.keyring.first()?;
        Ok(Some(ShareOptions { public_ports, resume_on_use, key: call.caller.key }))
    }

    async fn share(&self, share: Share) -> Result<v1::Share> {
        Ok(v1::Share {
            name: share.name.simple().to_string(),
            lease: self.store.lease(share.lease_id).await?.map(Into::into),
            public_ports: share.public_ports,
            resume_on_use: share.resume_on_use,
            keep_expire_time: share.kept_until.map(encode),
        })
    }
}

fn name(text: &str) -> Result<Uuid> {
    text.parse().map_err(|_| not_found())
}
