//! `ProviderService`.

use leasehold_proto::v1::provider_service_server::ProviderService;
use leasehold_proto::v1::{self, *};
use leasehold_transport::Address;
use tonic::Request;

use super::access::Call;
use super::{Api, Reply, or_empty, parse, reply};
use crate::error::{Error, Result};
use crate::store::providers::{Provider, Reach};
use crate::store::secrets::{client_key_owner, token_owner};
use crate::timestamps::encode;

const MAX_ENDPOINTS: usize = 16;
const MAX_TOKEN_LEN: usize = 4096;
const MAX_PEM_LEN: usize = 64 * 1024;
const FIELDS: [&str; 6] =
    ["endpoints", "token", "ca_cert", "client_cert", "client_key", "allow_plaintext"];

#[tonic::async_trait]
impl ProviderService for Api {
    async fn create_provider(
        &self,
        request: Request<CreateProviderRequest>,
    ) -> Reply<CreateProviderResponse> {
        let (call, request) = Call::split(request)?;
        let name = parse::name("name", &request.name)?;
        let reach = self.reach(&request, &FIELDS, Reach::default())?;
        let provider = self.core.store.insert_provider(&call.caller.actor(), &name, &reach).await?;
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
        let UpdateProviderRequest {
            name,
            endpoints,
            token,
            ca_cert,
            client_cert,
            client_key,
            allow_plaintext,
            update_mask,
        } = request;
        let name = parse::name("name", &name)?;
        let set = [
            ("endpoints", !endpoints.is_empty()),
            ("token", !token.is_empty()),
            ("ca_cert", !ca_cert.is_empty()),
            ("client_cert", !client_cert.is_empty()),
            ("client_key", !client_key.is_empty()),
            ("allow_plaintext", allow_plaintext),
        ];
        let fields = parse::update_mask(update_mask, &set)?;
        let new = CreateProviderRequest {
            name: name.clone(),
            endpoints,
            token,
            ca_cert,
            client_cert,
            client_key,
            allow_plaintext,
        };
        let edit = |reach| self.reach(&new, &fields, reach);
        let provider = self.core.store.update_provider(&call.caller.actor(), &name, edit).await?;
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
    /// Replaces the chosen fields of `reach`, and checks that its workers could then be dialled.
    fn reach(
        &self,
        new: &CreateProviderRequest,
        fields: &[&str],
        mut reach: Reach,
    ) -> Result<Reach> {
        let keyring = &self.core.keyring;
        let seal = |owner: fn(&str) -> String, text: Option<String>| {
            text.map(|text| keyring.seal(&owner(&new.name), &text)).transpose()
        };
        for &field in fields {
            match field {
                "endpoints" => reach.endpoints = endpoints(&new.endpoints)?,
                "token" => reach.sealed_token = seal(token_owner, token(&new.token)?)?,
                "ca_cert" => reach.ca_cert = pem(field, &new.ca_cert)?,
                "client_cert" => reach.client_cert = pem(field, &new.client_cert)?,
                "client_key" => {
                    reach.sealed_client_key = seal(client_key_owner, pem(field, &new.client_key)?)?;
                }
                _ => reach.allow_plaintext = new.allow_plaintext,
            }
        }
        if reach.client_cert.is_some() != reach.sealed_client_key.is_some() {
            return Err(Error::invalid("client_cert", "and client_key go together; give both"));
        }
        self.core.workers.check_reach(&new.name, &reach)?;
        Ok(reach)
    }

    async fn provider(&self, call: &Call, record: Provider) -> v1::Provider {
        let description = self.core.workers.describe(&record.name).await;
        let reach = if call.caller.is_operator() { record.reach } else { Reach::default() };
        let provider = v1::Provider {
            name: record.name,
            endpoints: reach.endpoints,
            ca_cert: or_empty(reach.ca_cert),
            client_cert: or_empty(reach.client_cert),
            allow_plaintext: reach.allow_plaintext,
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

fn token(text: &str) -> Result<Option<String>> {
    if text.len() > MAX_TOKEN_LEN || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        let problem = format!("must be up to {MAX_TOKEN_LEN} visible ASCII characters");
        return Err(Error::invalid("token", problem));
    }
    Ok(Some(text.to_owned()).filter(|it| !it.is_empty()))
}

fn pem(field: &str, text: &str) -> Result<Option<String>> {
    parse::bounded(field, text, MAX_PEM_LEN)?;
    if field != "client_key" && text.contains("PRIVATE KEY") {
        return Err(Error::invalid(field, "is stored in clear, so take the private key out of it"));
    }
    Ok(Some(text.to_owned()).filter(|it| !it.is_empty()))
}
