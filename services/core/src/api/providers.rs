//! `ProviderService`.

use leasehold_proto::v1::provider_service_server::ProviderService;
use leasehold_proto::v1::{self, *};
use leasehold_transport::Address;
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, or_empty, paging, parse, reply};
use crate::error::{Error, Result};
use crate::keyring::Owner;
use crate::store::providers::Provider;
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
        let new = self.with_fields(Provider::named(name.clone()), &request, &FIELDS)?;
        let provider = self.store.insert_provider(&call.caller.actor(), new).await?;
        self.workers.forget(&name);
        reply(CreateProviderResponse { provider: Some(self.provider(&call, provider).await) })
    }

    async fn list_providers(
        &self,
        request: Request<ListProvidersRequest>,
    ) -> Reply<ListProvidersResponse> {
        let (call, request) = Call::split(request)?;
        let page = paging::request(request.page_size, &request.page_token)?;
        let listing = self.store.list_providers(page).await?;
        let next_page_token = paging::next_token(&listing, |it| it.name.clone());
        let providers = listing.items.into_iter().map(|provider| self.provider(&call, provider));
        let providers = futures::future::join_all(providers).await;
        reply(ListProvidersResponse { providers, next_page_token })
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
        let edit = |old| self.with_fields(old, &new, &fields);
        let provider = self.store.update_provider(&call.caller.actor(), &name, edit).await??;
        self.workers.forget(&name);
        reply(UpdateProviderResponse { provider: Some(self.provider(&call, provider).await) })
    }

    async fn delete_provider(
        &self,
        request: Request<DeleteProviderRequest>,
    ) -> Reply<DeleteProviderResponse> {
        let (call, request) = Call::split(request)?;
        let name = parse::name("name", &request.name)?;
        self.store.delete_provider(&call.caller.actor(), &name).await?;
        self.workers.forget(&name);
        reply(DeleteProviderResponse {})
    }
}

impl Api {
    /// Replaces the chosen fields of `provider`, and checks that its workers could then be dialled.
    fn with_fields(
        &self,
        mut provider: Provider,
        new: &CreateProviderRequest,
        fields: &[&str],
    ) -> Result<Provider> {
        let seal = |owner, text: Option<String>| {
            text.map(|text| self.keyring.seal(owner, &text)).transpose()
        };
        for &field in fields {
            match field {
                "endpoints" => provider.endpoints = endpoints(&new.endpoints)?,
                "token" => {
                    provider.sealed_token = seal(Owner::Token(&new.name), token(&new.token)?)?
                }
                "ca_cert" => provider.ca_cert = pem(field, &new.ca_cert)?,
                "client_cert" => provider.client_cert = pem(field, &new.client_cert)?,
                "client_key" => {
                    provider.sealed_client_key =
                        seal(Owner::ClientKey(&new.name), pem(field, &new.client_key)?)?;
                }
                _ => provider.allow_plaintext = new.allow_plaintext,
            }
        }
        if provider.client_cert.is_some() != provider.sealed_client_key.is_some() {
            return Err(Error::invalid("client_cert", "and client_key go together; give both"));
        }
        self.workers.check_dialable(&provider)?;
        Ok(provider)
    }

    async fn provider(&self, call: &Call, record: Provider) -> v1::Provider {
        let description = self.workers.describe(&record.name).await;
        let (name, create_time) = (record.name.clone(), Some(encode(record.created_at)));
        let shown = if call.caller.is_operator() { record } else { Provider::named(record.name) };
        let provider = v1::Provider {
            name,
            create_time,
            endpoints: shown.endpoints,
            ca_cert: or_empty(shown.ca_cert),
            client_cert: or_empty(shown.client_cert),
            allow_plaintext: shown.allow_plaintext,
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
            Err(error) => v1::Provider { problem: Error::from(error).message, ..provider },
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
