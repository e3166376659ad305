//! Every call to a provider's worker. This module finds a ready endpoint and the right credentials,
//! puts a deadline on the call, and types and scrubs what comes back. It never retries.

mod calls;
mod credentials;
mod description;
pub(crate) mod exec;
mod fault;
pub(crate) mod sync;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use leasehold_proto::json;
use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::{ErrorReason, Scope};
use leasehold_proto::transport;
use secrecy::ExposeSecret;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

pub(crate) use self::calls::{Condition, Destroyed, Seen};
use self::credentials::Purpose;
pub(crate) use self::description::Description;
pub(crate) use self::fault::Fault;
use crate::cache::{Cache, if_ok};
use crate::error::{Error, Result};
use crate::ids::RevisionId;
use crate::keyring::Keyring;
use crate::settings::Settings;
use crate::store::Store;
use crate::store::environments::Revision;
use crate::store::ledger::Address;
use crate::store::providers::Provider;
use crate::store::secrets::token_owner;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const READY_FOR: Duration = Duration::from_millis(500);
const UNREADY_FOR: Duration = Duration::from_millis(100);

pub(crate) type Client = WorkerServiceClient<InterceptedService<Channel, Headers>>;

pub(crate) struct Workers {
    store: Store,
    keyring: Keyring,
    settings: Settings,
    providers: Cache<String, Result<Option<Provider>>>,
    channels: Cache<transport::Address, Channel>,
    probes: Cache<transport::Address, Result<(), String>>,
    descriptions: Cache<String, Result<Arc<Description>, Fault>>,
    revisions: Cache<RevisionId, Result<Arc<Revision>>>,
}

/// A worker that was ready a moment ago.
#[derive(Clone)]
pub(crate) struct Endpoint {
    provider: String,
    address: transport::Address,
    channel: Channel,
    token: Option<AsciiMetadataValue>,
}

#[derive(Clone)]
pub(crate) struct Headers {
    token: Option<AsciiMetadataValue>,
    timeout: Option<Duration>,
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.token {
            request.metadata_mut().insert("authorization", token.clone());
        }
        if let Some(timeout) = self.timeout {
            request.set_timeout(timeout);
        }
        Ok(request)
    }
}

impl Endpoint {
    fn client(&self, timeout: Duration) -> Client {
        let headers = Headers { token: self.token.clone(), timeout: Some(timeout) };
        WorkerServiceClient::with_interceptor(self.channel.clone(), headers)
    }

    /// A client for a stream, on a connection of its own that closes when `hang_up` is cancelled.
    /// So the stream can always be cut, and its bulk delays no other call.
    pub(crate) fn stream_client(&self, hang_up: tokio_util::sync::CancellationToken) -> Client {
        let headers = Headers { token: self.token.clone(), timeout: None };
        WorkerServiceClient::with_interceptor(self.address.channel_until(hang_up), headers)
    }
}

impl Workers {
    pub(crate) fn new(store: Store, keyring: Keyring, settings: Settings) -> Self {
        Self {
            store,
            keyring,
            settings,
            providers: Cache::new(if_ok::<_, _, 1_000>),
            channels: Cache::new(|_| Duration::from_secs(60 * 60)),
            probes: Cache::new(|probe| if probe.is_ok() { READY_FOR } else { UNREADY_FOR }),
            descriptions: Cache::new(if_ok::<_, _, 5_000>),
            revisions: Cache::new(if_ok::<_, _, 600_000>),
        }
    }

    /// Drops what is remembered of a provider that has just been changed.
    pub(crate) fn forget(&self, provider: &str) {
        self.providers.forget(&provider.to_owned());
        self.descriptions.forget(&provider.to_owned());
    }

    pub(crate) async fn revision(&self, id: RevisionId) -> Result<Arc<Revision>> {
        let store = self.store.clone();
        self.revisions.get(id, || async move { store.revision(id).await.map(Arc::new) }).await
    }

    /// Fails only if waiting may help. A permanent fault counts as ready, so that the attempt runs
    /// and its failure is seen.
    pub(crate) async fn readiness(&self, provider: &str) -> Result<()> {
        match self.endpoint(provider).await {
            Err(Fault::NotSent(error)) => Err(error),
            Ok(_) | Err(Fault::Failed(_)) => Ok(()),
        }
    }

    /// Any of the provider's endpoints that is ready.
    async fn endpoint(&self, provider: &str) -> Result<Endpoint, Fault> {
        let (store, name) = (self.store.clone(), provider.to_owned());
        let record =
            self.providers.get(name.clone(), || async move { store.provider(&name).await });
        let record = record.await?;
        let mut addresses: Vec<transport::Address> =
            record.iter().flat_map(|it| &it.endpoints).filter_map(|it| it.parse().ok()).collect();
        let (Some(record), false) = (record, addresses.is_empty()) else {
            let message = "it has no worker registered; `leasehold provider add` registers one";
            return Err(Fault::new(ErrorReason::NotRunning, provider, message));
        };
        let token = self.token(&record)?;

        let first = rand::random_range(0..addresses.len());
        addresses.rotate_left(first);
        let probes = addresses.into_iter().map(|address| self.probe(address).boxed());
        match futures::future::select_ok(probes).await {
            Ok(((address, channel), _)) => {
                Ok(Endpoint { provider: record.name, address, channel, token })
            }
            Err(cause) => Err(Fault::not_ready(provider, &cause)),
        }
    }

    fn token(&self, provider: &Provider) -> Result<Option<AsciiMetadataValue>, Fault> {
        let Some(sealed) = &provider.sealed_token else { return Ok(None) };
        let refuse =
            |error: Error| Fault::new(ErrorReason::Credentials, &provider.name, error.message);
        let token = self.keyring.open(&token_owner(&provider.name), sealed).map_err(refuse)?;
        let mut value: AsciiMetadataValue =
            format!("Bearer {}", token.expose_secret()).parse().map_err(Error::internal)?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    async fn probe(
        &self,
        address: transport::Address,
    ) -> Result<(transport::Address, Channel), String> {
        let connect = || futures::future::ready(address.channel());
        let channel = self.channels.get(address.clone(), connect).await;
        let health = self.probes.get(address.clone(), || check_health(channel.clone())).await;
        if health.is_err() {
            // The connection may be to a peer that vanished without closing it.
            self.channels.forget(&address);
        }
        health.map(|()| (address, channel))
    }

    /// Awaits one call, for at most `timeout`.
    async fn answer<T>(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
        secrets: &[String],
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Fault> {
        let fault = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(status)) => Fault::from_status(&endpoint.provider, &status, secrets),
            Err(_) => {
                let message = format!("no answer in {}", humantime::format_duration(timeout));
                Fault::new(ErrorReason::Transient, &endpoint.provider, message)
            }
        };
        if let Fault::NotSent(_) = fault {
            self.probes.forget(&endpoint.address);
        }
        Err(fault)
    }

    /// Makes a call about a resource, with each of its credentials in turn until one is accepted.
    async fn scoped<T, F>(
        &self,
        address: &Address,
        purpose: Purpose,
        timeout: Duration,
        send: impl Fn(Endpoint, Scope) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let endpoint = self.endpoint(&address.provider).await?;
        let revision = self.revision(address.revision_id).await?;
        let candidates = self.credentials(&revision, &address.pinned_secrets, purpose).await?;
        let values: Vec<_> =
            candidates.iter().flat_map(|it| it.secrets.values().cloned()).collect();

        let mut outcome = Err(Fault::new(
            ErrorReason::Credentials,
            &address.provider,
            "a secret that it needs has been deleted; set it again",
        ));
        for candidate in candidates {
            let scope = Scope {
                deployment_id: self.store.deployment_id.to_string(),
                config: Some(json::to_struct(revision.spec.config.clone())),
                secrets: candidate.secrets,
                account: revision.findings.account.clone().unwrap_or_default(),
            };
            outcome = self.answer(&endpoint, timeout, &values, send(endpoint.clone(), scope)).await;
            match outcome.as_ref().err().and_then(Fault::reason) {
                Some(ErrorReason::Credentials | ErrorReason::AccountMismatch) => {}
                Some(ErrorReason::NotFound) if !candidate.proves_absence => {
                    let message = "it was not found, but not with the credential that made it";
                    outcome = Err(Fault::new(ErrorReason::Credentials, &address.provider, message));
                }
                _ => break,
            }
        }
        outcome
    }
}

async fn check_health(channel: Channel) -> Result<(), String> {
    let mut client = HealthClient::new(channel);
    match tokio::time::timeout(PROBE_TIMEOUT, client.check(HealthCheckRequest::default())).await {
        Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => Ok(()),
        Ok(Ok(_)) => Err("it says that it is not serving".into()),
        Ok(Err(status)) => match status.code() {
            // It is there, but has no health service that we may ask.
            Code::Unimplemented
            | Code::NotFound
            | Code::Unauthenticated
            | Code::PermissionDenied => Ok(()),
            _ => Err(fault::scrub(&fault::root_cause(&status), &[])),
        },
        Err(_) => Err("it does not answer".into()),
    }
}
