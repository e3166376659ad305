//! Finds a worker of a provider that is ready, and keeps the connection to it.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use leasehold_proto::provider::v1::ErrorReason;
use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_transport::{
    Address, ClientIdentity, ClientSecurity, Dialer, Exclusive, ExclusivePool, SecurityError,
};
use secrecy::ExposeSecret;
use time::OffsetDateTime;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::connection::{self, Connection};
use super::{CallError, Workers, error};
use crate::cache::{CAPACITY, Loads};
use crate::error::{Error, Result};
use crate::keyring::{Keyring, Owner};
use crate::refusals::ensure_confirmed;
use crate::store;
use crate::store::providers::Provider;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const READY_FOR: Duration = Duration::from_millis(500);
const UNREADY_FOR: Duration = Duration::from_millis(100);

pub(crate) type Client = WorkerServiceClient<InterceptedService<Connection, Headers>>;

/// What a replica remembers of its workers.
pub(super) struct Endpoints {
    providers: Loads<String, Option<Arc<Provider>>, store::Error>,
    /// Kept apart from `connected`, since setting up TLS costs more than a connection does.
    dialers: Loads<Route, Arc<Dialer>, Error>,
    connected: Loads<Route, Endpoint, Error>,
    ready: Loads<Route, (), String>,
    /// Why an endpoint's last health check failed, so that it is not asked on every call.
    unready: moka::sync::Cache<Route, String>,
}

impl Default for Endpoints {
    fn default() -> Self {
        let unready = moka::sync::Cache::builder().max_capacity(CAPACITY).time_to_live(UNREADY_FOR);
        Self {
            providers: Loads::new(Duration::from_secs(1)),
            dialers: Loads::new(Duration::from_hours(1)),
            connected: Loads::new(Duration::from_hours(1)),
            ready: Loads::new(READY_FOR),
            unready: unready.build(),
        }
    }
}

/// One address of a provider, under one version of its credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Route {
    provider: String,
    version: OffsetDateTime,
    address: String,
}

/// A worker that was ready a moment ago.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(super) provider: String,
    route: Arc<Route>,
    pool: ExclusivePool,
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
        leasehold_telemetry::propagate(request.metadata_mut());
        Ok(request)
    }
}

impl Endpoint {
    pub(super) fn client(&self, timeout: Duration) -> Client {
        let headers = Headers { token: self.token.clone(), timeout: Some(timeout) };
        WorkerServiceClient::with_interceptor(connection::for_calls(self.channel.clone()), headers)
    }

    /// A client for a stream, and the connection that it has to itself. So the stream can always be
    /// cut, and its bulk delays no other call.
    pub(super) fn stream_client(&self) -> (Client, Exclusive) {
        let (headers, own) =
            (Headers { token: self.token.clone(), timeout: None }, self.pool.take());
        (WorkerServiceClient::with_interceptor(connection::for_stream(own.channel()), headers), own)
    }
}

impl Endpoints {
    pub(super) fn forget_provider(&self, name: &str) {
        self.providers.entries.invalidate(name);
    }

    /// Makes the next call check the endpoint's health first.
    pub(super) fn recheck(&self, endpoint: &Endpoint) {
        self.ready.entries.invalidate(&*endpoint.route);
    }
}

impl Workers {
    /// Refuses a registration under which some worker could never be dialled.
    pub(crate) fn check_dialable(&self, provider: &Provider) -> Result<()> {
        provider.endpoints.iter().try_for_each(|it| dialer(&self.keyring, provider, it).map(drop))
    }

    /// Any of the provider's endpoints that is ready.
    pub(super) async fn endpoint(&self, name: &str) -> Result<Endpoint, CallError> {
        ensure_confirmed(&self.store)?;
        let load = || {
            let (store, name) = (self.store.clone(), name.to_owned());
            async move { store.provider(&name).await.map(|found| found.map(Arc::new)) }
        };
        let Some(provider) = self.endpoints.providers.get(name.to_owned(), load).await? else {
            let message = "it has no worker registered; `leasehold provider add` registers one";
            return Err(CallError::new(ErrorReason::NotRunning, name, message));
        };
        // A constraint in the schema ensures that there is at least one.
        let addresses = &provider.endpoints;
        let (before, after) = addresses.split_at(rand::random_range(0..addresses.len()));
        let probes =
            after.iter().chain(before).map(|address| self.probe(&provider, address).boxed());
        futures::future::select_ok(probes).await.map(|(endpoint, _)| endpoint)
    }

    async fn probe(&self, provider: &Provider, address: &str) -> Result<Endpoint, CallError> {
        let (Provider { name, updated_at, .. }, known) = (provider, &self.endpoints);
        let route = Route { provider: name.clone(), version: *updated_at, address: address.into() };
        if let Some(cause) = known.unready.get(&route) {
            return Err(CallError::not_ready(name, &cause));
        }
        // Waiting does not fix credentials, so the attempt must run and be seen to fail.
        let unusable = |error: Error| CallError::new(ErrorReason::Credentials, name, error.message);

        let set_up = || ready(dialer(&self.keyring, provider, address).map(Arc::new));
        let dialer = known.dialers.get(route.clone(), set_up).await.map_err(unusable)?;
        let connect = || {
            ready(token(&self.keyring, provider).map(|token| Endpoint {
                provider: name.clone(),
                route: Arc::new(route.clone()),
                channel: dialer.channel(),
                pool: ExclusivePool::new(Dialer::clone(&dialer)),
                token,
            }))
        };
        let endpoint = known.connected.get(route.clone(), connect).await.map_err(unusable)?;
        if let Err(cause) =
            known.ready.get(route.clone(), || check_health(endpoint.channel.clone())).await
        {
            // The connection may be to a peer that vanished without closing it.
            known.connected.entries.invalidate(&route);
            let error = CallError::not_ready(name, &cause);
            known.unready.insert(route, cause);
            return Err(error);
        }
        Ok(endpoint)
    }
}

fn dialer(keyring: &Keyring, provider: &Provider, address: &str) -> Result<Dialer> {
    let mut security = ClientSecurity::default();
    (security.ca_cert, security.allow_plaintext) =
        (provider.ca_cert.clone(), provider.allow_plaintext);
    if let (Some(cert), Some(sealed)) = (&provider.client_cert, &provider.sealed_client_key) {
        let key = keyring.open(Owner::ClientKey(&provider.name), sealed)?;
        security.identity = Some(ClientIdentity::from_pem(cert, key.expose_secret()));
    }
    let address: Address = address.parse().map_err(Error::internal)?;
    address.dialer(&security).map_err(|error| match error {
        SecurityError::Plaintext(_) => Error::invalid(
            "endpoints",
            format!("has a fault: {error}, or set allow_plaintext (--worker-allow-plaintext)"),
        ),
        _ => Error::invalid("endpoints", format!("cannot be reached with TLS: {error}")),
    })
}

fn token(keyring: &Keyring, provider: &Provider) -> Result<Option<AsciiMetadataValue>> {
    let Some(sealed) = &provider.sealed_token else { return Ok(None) };
    let token = keyring.open(Owner::Token(&provider.name), sealed)?;
    let mut value: AsciiMetadataValue =
        format!("Bearer {}", token.expose_secret()).parse().map_err(Error::internal)?;
    value.set_sensitive(true);
    Ok(Some(value))
}

async fn check_health(channel: Channel) -> Result<(), String> {
    let mut client = HealthClient::new(connection::for_calls(channel));
    match tokio::time::timeout(PROBE_TIMEOUT, client.check(HealthCheckRequest::default())).await {
        Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => Ok(()),
        Ok(Ok(_)) => Err("it says that it is not serving".into()),
        Ok(Err(status)) => match status.code() {
            // It is there, but has no health service that we may ask.
            Code::Unimplemented
            | Code::NotFound
            | Code::Unauthenticated
            | Code::PermissionDenied => Ok(()),
            _ => Err(error::scrub(&error::root_cause(&status), &[])),
        },
        Err(_) => Err("it does not answer".into()),
    }
}
