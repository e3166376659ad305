//! `SecretService`.

use leasehold_proto::v1::secret_service_server::SecretService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, paging, parse, reply};
use crate::error::Result;
use crate::keyring::Owner;
use crate::refusals::old_replicas_would;
use crate::store::secrets::Secret;
use crate::timestamps::encode;

const MAX_VALUE_LEN: usize = 64 * 1024;

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<SetSecretResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        let value =
            parse::required("value", Some(request.value).filter(|value| !value.is_empty()))?;
        parse::bounded("value", &value, MAX_VALUE_LEN)?;
        let sealed = self.keyring.seal(Owner::Secret { tenant: &tenant, name: &name }, &value)?;
        let (store, actor, closes) = (&self.store, call.caller.actor(), request.close_to_callers);
        self.ensure_closable(closes).await?;
        let secret = store.insert_secret_version(&actor, &tenant, &name, &sealed, closes).await?;
        reply(SetSecretResponse { secret: Some(secret.into()) })
    }

    async fn update_secret(
        &self,
        request: Request<UpdateSecretRequest>,
    ) -> Reply<UpdateSecretResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        let (actor, closes) = (call.caller.actor(), request.closed_to_callers);
        self.ensure_closable(closes).await?;
        let secret = self.store.set_secret_closed(&actor, &tenant, &name, closes).await?;
        reply(UpdateSecretResponse { secret: Some(secret.into()) })
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> Reply<ListSecretsResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, page) = (
            call.tenant_filter(&request.tenant)?,
            paging::request(request.page_size, &request.page_token)?,
        );
        let listing = self.store.list_secrets(tenant, page).await?;
        let (secrets, next_page_token) = paging::respond(listing, |it| it.id);
        reply(ListSecretsResponse { secrets, next_page_token })
    }

    async fn delete_secret(
        &self,
        request: Request<DeleteSecretRequest>,
    ) -> Reply<DeleteSecretResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        self.store.delete_secret(&call.caller.actor(), &tenant, &name).await?;
        reply(DeleteSecretResponse {})
    }

    async fn reencrypt_secrets(
        &self,
        request: Request<ReencryptSecretsRequest>,
    ) -> Reply<ReencryptSecretsResponse> {
        let (call, _) = Call::split(request)?;
        let mut reencrypted = 0;
        while let batch @ 1.. = self.store.reseal_batch(&call.caller.actor(), &self.keyring).await?
        {
            reencrypted += batch;
        }
        reply(ReencryptSecretsResponse { reencrypted })
    }
}

impl Api {
    async fn ensure_closable(&self, closes: bool) -> Result<()> {
        if closes && self.store.has_old_replicas().await? {
            return Err(old_replicas_would("give a closed secret to callers"));
        }
        Ok(())
    }
}

impl From<Secret> for v1::Secret {
    fn from(secret: Secret) -> Self {
        Self {
            name: secret.name,
            tenant: secret.tenant,
            version: secret.version,
            update_time: Some(encode(secret.updated_at)),
            closed_to_callers: secret.closed_to_callers,
            provider_credential: secret.is_credential,
        }
    }
}
