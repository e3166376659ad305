//! `ProviderService`.

use leasehold_proto::transport::Address;
use leasehold_proto::v1::provider_service_server::ProviderService;
use leasehold_proto::v1::{self, *};
use tonic::Request;

use super::access::Call;
use super::{Api, Reply, parse, reply};
use crate::error::{Error, Result};
use crate::store::providers::Provider;
use crate::store::secrets::token_owner;
use crate::timestamps::encode;

const MAX_ENDPOINTS: usize = 16;
const MAX_TOKEN_LEN: usize = 4096;

#[tonic::async_trait]
impl ProviderService for Api {
    async fn create_provider(
        &self,
        request: Request<CreateProviderRequest>,
    ) -> Reply<CreateProviderResponse> {
        let (call, request) = Call::split(request)?;
        let name = parse::name("name", &request.name)?;
        let (endpoints, token) =
            (endpoints(&request.endpoints)?, self.seal_token(&name, &request.token)?);
        let provider =
            self.core.store.insert_provider(&call.caller.actor(), &name, &endpoints, token).await?;
        self.core.workers.forget(&name);
        reply(CreateProviderResponse { provider: Some(self.provider(&call, provider).await) })
    }

    async fn list_providers(
        &self,
        request: Request<ListProvidersRequest>,
    ) -> Reply<ListProvidersResponse> {
        let (call, request) = Call::split(request)?;
        let listing = self
            .core
            .store
            .list_providers(parse::page(request.page_size, &request.page_token)?)
            .await?;
        let providers = listing.items.into_iter().map(|provider| self.provider(&call, provider));
        let providers = futures::future::join_all(providers).await;
        reply(ListProvidersResponse { providers, next_page_token: listing.next_page_token })
    }

    async fn update_provider(
        &self,
        request: Request<UpdateProviderRequest>,
    ) -> Reply<UpdateProviderResponse> {
        let (call, request) = Call::split(request)?;
        let name = parse::name("name", &request.name)?;
        let set =
            [("endpoints", !request.endpoints.is_empty()), ("token", !request.token.is_empty())];
        let fields = parse::update_mask(request.update_mask, &set)?;
        let endpoints =
            fields.contains(&"endpoints").then(|| endpoints(&request.endpoints)).transpose()?;
        let token = fields
            .contains(&"token")
            .then(|| self.seal_token(&name, &request.token))
            .transpose()?;
        let provider =
            self.core.store.update_provider(&call.caller.actor(), &name, endpoints, token).await?;
        self.core.workers.forget(&name);
        reply(UpdateProviderResponse { provider: Some(self.provider(&call, provider).await) })
    }

    async fn delete_provider(
        &self,
        request: Request<DeleteProviderRequest>,
    ) -> Reply<DeleteProviderResponse> {
        let (call, request) = Call::split(request)?;
        let name = parse::name("name", &request.name)?;
        self.core.store.delete_provider(&call.caller.actor(), &name).await?;
        self.core.workers.forget(&name);
        reply(DeleteProviderResponse {})
    }
}

impl Api {
    fn seal_token(&self, provider: &str, token: &str) -> Result<Option<Vec<u8>>> {
        if token.len() > MAX_TOKEN_LEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid(
                "token",
                format!("must be up to {MAX_TOKEN_LEN} visible ASCII characters"),
            ));
        }
        (!token.is_empty())
            .then(|| self.core.keyring.seal(&token_owner(provider), token))
            .transpose()
    }

    async fn provider(&self, call: &Call, record: Provider) -> v1::Provider {
        let description = self.core.workers.describe(&record.name).await;
        let provider = v1::Provider {
            name: record.name,
            endpoints: if call.caller.is_operator() { record.endpoints } else { Vec::new() },
            create_time: Some(encode(record.created_at)),
            ..Default::default()
        };
        match description {
            Ok(description) => v1::Provider {
                ready: true,
                worker: description.worker.clone(),
                capabilities: description.capability_names(),
                config_schema: description.config_schema.clone(),
                ..provider
            },
            Err(fault) => v1::Provider { problem: Error::from(fault).message, ..provider },
        }
    }
}

fn endpoints(texts: &[String]) -> Result<Vec<String>> {
    if !(1..=MAX_ENDPOINTS).contains(&texts.len()) {
        return Err(Error::invalid(
            "endpoints",
            format!("must have from 1 to {MAX_ENDPOINTS} addresses"),
        ));
    }
    let normalize = |text: &String| {
        parse::text("endpoints", text)?;
        let address = text
            .parse::<Address>()
            .map_err(|error| Error::invalid("endpoints", format!("has a fault: {error}")))?;
        Ok(address.to_string())
    };
    texts.iter().map(normalize).collect()
}
