//! `KeyService`.

use leasehold_proto::v1::key_service_server::KeyService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, or_empty, paging, parse, reply};
use crate::error::Result;
use crate::operations::keys::create_key;
use crate::store::Store;
use crate::store::keys::{Key, NewKey};
use crate::timestamps::encode;

pub(crate) async fn create(
    store: &Store,
    actor: &str,
    request: CreateKeyRequest,
) -> Result<CreateKeyResponse> {
    let new = NewKey {
        tenant: parse::optional_name("tenant", &request.tenant)?,
        role: parse::required("role", parse::choice("role", request.role)?)?,
        description: parse::note("description", &request.description)?.unwrap_or_default(),
    };
    let (key, token) = create_key(store, actor, new).await?;
    Ok(CreateKeyResponse { key: Some(key.into()), token })
}

#[tonic::async_trait]
impl KeyService for Api {
    async fn create_key(&self, request: Request<CreateKeyRequest>) -> Reply<CreateKeyResponse> {
        let (call, request) = Call::split(request)?;
        reply(create(&self.store, &call.caller.actor(), request).await?)
    }

    async fn list_keys(&self, request: Request<ListKeysRequest>) -> Reply<ListKeysResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, page) = (
            call.tenant_filter(&request.tenant)?,
            paging::request(request.page_size, &request.page_token)?,
        );
        let listing = self.store.list_keys(tenant, page).await?;
        let (keys, next_page_token) = paging::respond(listing, |it| it.id);
        reply(ListKeysResponse { keys, next_page_token })
    }

    async fn revoke_key(&self, request: Request<RevokeKeyRequest>) -> Reply<RevokeKeyResponse> {
        let (call, request) = Call::split(request)?;
        let key = self.keys.revoke(&call.caller, parse::id("key_id", &request.key_id)?).await?;
        reply(RevokeKeyResponse { key: Some(key.into()) })
    }
}

impl From<Key> for v1::Key {
    fn from(key: Key) -> Self {
        Self {
            id: key.id.to_string(),
            tenant: or_empty(key.tenant),
            role: key.role.into(),
            description: key.description,
            create_time: Some(encode(key.created_at)),
            revoke_time: key.revoked_at.map(encode),
        }
    }
}
