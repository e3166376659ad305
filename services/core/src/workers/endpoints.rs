//! Finds a worker of a provider that is ready, and keeps the connection to it.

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
use super::{Fault, Workers, fault};
use crate::cache::{Cache, if_ok};
use crate::error::{Error, Result};
use crate::keyring::Keyring;
use crate::store::providers::{Provider, Reach};
use crate::store::secrets::{client_key_owner, token_owner};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const READY_FOR: Duration = Duration::from_millis(500);
const UNREADY_FOR: Duration = Duration::from_millis(100);

pub(crate) type Client = WorkerServiceClient<InterceptedService<Connection, Headers>>;

/// What a replica remembers of the ways to its workers.
pub(super) struct Endpoints {
    providers: Cache<String, Result<Option<Arc<Provider>>>>,
    /// Kept apart from `connected`, since setting up TLS costs more than a connection does.
    dialers: Cache<Route, Result<Arc<Dialer>>>,
    connected: Cache<Route, Result<Endpoint>>,
    probes: Cache<Route, Result<(), String>>,
}

impl Default for Endpoints {
    fn default() -> Self {
        Self {
            providers: Cache::new(if_ok::<_, _, 1_000>),
            dialers: Cache::new(if_ok::<_, _, 3_600_000>),
            connected: Cache::new(if_ok::<_, _, 3_600_000>),
            probes: Cache::new(|probe| if probe.is_ok() { READY_FOR } else { UNREADY_FOR }),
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
        self.providers.forget(&name.to_owned());
    }

    pub(super) fn doubt(&self, endpoint: &Endpoint) {
        self.probes.forget(&endpoint.route);
    }
}

impl Workers {
    /// Refuses a registration under which some worker could never be dialled.
    pub(crate) fn check_reach(&self, provider: &str, reach: &Reach) -> Result<()> {
        reach
            .endpoints
            .iter()
            .try_for_each(|it| dialer(&self.keyring, provider, reach, it).map(drop))
    }

    /// Any of the provider's endpoints that is ready.
    pub(super) async fn endpoint(&self, name: &str) -> Result<Endpoint, Fault> {
        self.store.identity().ensure_confirmed()?;
        let look_up = || {
            let (store, name) = (self.store.clone(), name.to_owned());
            async move { Ok(store.provider(&name).await?.map(Arc::new)) }
        };
        let Some(provider) = self.endpoints.providers.get(name.to_owned(), look_up).await? else {
            let message = "it has no worker registered; `leasehold provider add` registers one";
            return Err(Fault::new(ErrorReason::NotRunning, name, message));
        };
        // The schema sees to it that there is one.
        let addresses = &provider.reach.endpoints;
        let (before, after) = addresses.split_at(rand::random_range(0..addresses.len()));
        let probes =
            after.iter().chain(before).map(|address| self.probe(&provider, address).boxed());
        futures::future::select_ok(probes).await.map(|(endpoint, _)| endpoint)
    }

    async fn probe(&self, provider: &Provider, address: &str) -> Result<Endpoint, Fault> {
        let (Provider { name, reach, updated_at, .. }, known) = (provider, &self.endpoints);
        let route = Route { provider: name.clone(), version: *updated_at, address: address.into() };
        // Waiting does not mend credentials, so the attempt must run and be seen to fail.
        let unusable = |error: Error| Fault::new(ErrorReason::Credentials, name, error.message);

        let set_up =
            || std::future::ready(dialer(&self.keyring, name, reach, address).map(Arc::new));
        let dialer = known.dialers.get(route.clone(), set_up).await.map_err(unusable)?;
        let connect = || {
            std::future::ready(token(&self.keyring, provider).map(|token| Endpoint {
                provider: name.clone(),
                route: Arc::new(route.clone()),
                channel: dialer.channel(),
                pool: ExclusivePool::new(Dialer::clone(&dialer)),
                token,
            }))
        };
        let endpoint = known.connected.get(route.clone(), connect).await.map_err(unusable)?;
        match known.probes.get(route, || check_health(endpoint.channel.clone())).await {
            Ok(()) => Ok(endpoint),
            Err(cause) => {
                // The connection may be to a peer that vanished without closing it.
                known.connected.forget(&endpoint.route);
                Err(Fault::not_ready(name, &cause))
            }
        }
    }
}

fn dialer(keyring: &Keyring, provider: &str, reach: &Reach, address: &str) -> Result<Dialer> {
    let mut security = ClientSecurity::default();
    (security.ca_cert, security.allow_plaintext) = (reach.ca_cert.clone(), reach.allow_plaintext);
    if let (Some(cert), Some(sealed)) = (&reach.client_cert, &reach.sealed_client_key) {
        let key = keyring.open(&client_key_owner(provider), sealed)?;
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
    let Some(sealed) = &provider.reach.sealed_token else { return Ok(None) };
    let token = keyring.open(&token_owner(&provider.name), sealed)?;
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
            _ => Err(fault::scrub(&fault::root_cause(&status), &[])),
        },
        Err(_) => Err("it does not answer".into()),
    }
}
