//! `SecretService`.

use leasehold_proto::v1::secret_service_server::SecretService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::access::Call;
use super::{Api, Reply, parse, reply};
use crate::store::secrets::{Secret, secret_owner};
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
        let sealed = self.core.keyring.seal(&secret_owner(&tenant, &name), &value)?;
        let secret = self
            .core
            .store
            .insert_secret_version(
                &call.caller.actor(),
                &tenant,
                &name,
                sealed,
                request.close_to_callers,
            )
            .await?;
        reply(SetSecretResponse { secret: Some(secret.into()) })
    }

    async fn update_secret(
        &self,
        request: Request<UpdateSecretRequest>,
    ) -> Reply<UpdateSecretResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        let (store, actor) = (&self.core.store, call.caller.actor());
        let secret = store.close_secret(&actor, &tenant, &name, request.closed_to_callers).await?;
        reply(UpdateSecretResponse { secret: Some(secret.into()) })
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> Reply<ListSecretsResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, page) = (
            call.tenant_filter(&request.tenant)?,
            parse::page(request.page_size, &request.page_token)?,
        );
        let (secrets, next_page_token) =
            self.core.store.list_secrets(tenant, page).await?.convert();
        reply(ListSecretsResponse { secrets, next_page_token })
    }

    async fn delete_secret(
        &self,
        request: Request<DeleteSecretRequest>,
    ) -> Reply<DeleteSecretResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        self.core.store.delete_secret(&call.caller.actor(), &tenant, &name).await?;
        reply(DeleteSecretResponse {})
    }

    async fn reencrypt_secrets(
        &self,
        request: Request<ReencryptSecretsRequest>,
    ) -> Reply<ReencryptSecretsResponse> {
        let (call, _) = Call::split(request)?;
        let mut reencrypted = 0;
        while let batch @ 1.. =
            self.core.store.reseal_batch(&call.caller.actor(), &self.core.keyring).await?
        {
            reencrypted += batch;
        }
        reply(ReencryptSecretsResponse { reencrypted })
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
