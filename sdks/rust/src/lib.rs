//! The Rust client of Leasehold.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! use leasehold_client::{Client, v1};
//!
//! let client = Client::new("127.0.0.1:7420".parse()?, &std::env::var("LEASEHOLD_TOKEN")?)?;
//! let request = v1::AcquireLeaseRequest { environment: "local".into(), ..Default::default() };
//! // Renewed in the background, and released when dropped.
//! let lease = client.acquire(request).await?;
//! let output = client.run(&lease.id, leasehold_client::command(["uname", "-a"])).await?;
//! print!("{}", output.stdout);
//! lease.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! Every other RPC is on the generated clients, such as [`Client::environments`].

mod attach;
mod error;
mod events;
mod exec;
mod lease;
mod port;
mod reconnect;
mod rescue;
mod retry;
pub mod workspace;

use std::time::Duration;

pub use leasehold_proto::v1;
pub use leasehold_transport as transport;
use leasehold_transport::{Address, ClientSecurity, Dialer, Exclusive, ExclusivePool};
use tokio_util::task::TaskTracker;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};

pub use crate::attach::{Attachment, DetachedInput};
pub use crate::error::{Error, Result};
pub use crate::events::EventFollower;
pub use crate::exec::{ExecInput, ExecOutput, Output, command};
pub use crate::lease::{LeaseGuard, Renewal, check_settings};
pub use crate::port::PortStream;
pub use crate::rescue::Rescue;

/// A connection that sends the key with every call.
pub type Connection = InterceptedService<Channel, Bearer>;

/// Adds the key to a call, and makes it part of the current `tracing` span's OpenTelemetry trace.
#[derive(Clone, Debug)]
pub struct Bearer {
    key: AsciiMetadataValue,
    /// The headers of a trace that began in another process.
    trace: Vec<(&'static str, AsciiMetadataValue)>,
}

impl Bearer {
    fn new(key: &str) -> Result<Self> {
        let malformed =
            |_| Status::unauthenticated("the key has characters that no key has; copy it again");
        let mut header: AsciiMetadataValue =
            format!("Bearer {}", key.trim()).parse().map_err(malformed)?;
        header.set_sensitive(true);
        Ok(Self { key: header, trace: Vec::new() })
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.key.clone());
        leasehold_telemetry::propagate(request.metadata_mut());
        for (name, value) in &self.trace {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

/// A client of one Leasehold deployment. Clones share its connection.
#[derive(Clone, Debug)]
pub struct Client {
    pool: ExclusivePool,
    channel: Channel,
    bearer: Bearer,
    patience: Duration,
    releases: TaskTracker,
}

macro_rules! services {
    ($($method:ident: $module:ident::$client:ident,)*) => {$(
        #[doc = concat!("The generated `", stringify!($client), "`.")]
        pub fn $method(&self) -> v1::$module::$client<Connection> {
            v1::$module::$client::new(self.connection())
        }
    )*};
}

impl Client {
    /// Makes a client, which connects on first use. It needs a Tokio runtime.
    ///
    /// An address beyond this machine must be `https://`, with a certificate that the system trusts.
    /// For anything else, see [`with_dialer`](Self::with_dialer).
    pub fn new(address: Address, key: &str) -> Result<Self> {
        let dialer = address.dialer(&ClientSecurity::default());
        Self::with_dialer(dialer.map_err(|error| Status::invalid_argument(error.to_string()))?, key)
    }

    /// Makes a client with the security that [`Address::dialer`] was given.
    pub fn with_dialer(dialer: Dialer, key: &str) -> Result<Self> {
        let (bearer, dialer) = (Bearer::new(key)?, dialer.with_pings());
        let (patience, releases) = Default::default();
        Ok(Self {
            channel: dialer.channel(),
            pool: ExclusivePool::new(dialer),
            bearer,
            patience,
            releases,
        })
    }

    /// A client on the same connection, with another key or with a token that stands in for one.
    pub fn with_key(&self, key: &str) -> Result<Self> {
        Ok(Self { bearer: Bearer::new(key)?, ..self.clone() })
    }

    /// The same client, whose calls are in the trace of a call that this process is serving.
    pub fn in_trace_of(mut self, headers: &MetadataMap) -> Self {
        let header = |name| Some((name, headers.get(name)?.clone()));
        self.bearer.trace = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        self
    }

    /// What the generated clients are made from.
    pub fn connection(&self) -> Connection {
        InterceptedService::new(self.channel.clone(), self.bearer.clone())
    }

    /// Where it connects to.
    pub fn address(&self) -> &Address {
        self.pool.dialer().address()
    }

    services! {
        environments: environment_service_client::EnvironmentServiceClient,
        events: event_service_client::EventServiceClient,
        execs: exec_service_client::ExecServiceClient,
        files: file_service_client::FileServiceClient,
        keys: key_service_client::KeyServiceClient,
        leases: lease_service_client::LeaseServiceClient,
        ports: port_service_client::PortServiceClient,
        providers: provider_service_client::ProviderServiceClient,
        sandboxes: sandbox_service_client::SandboxServiceClient,
        secrets: secret_service_client::SecretServiceClient,
        sessions: session_service_client::SessionServiceClient,
        shares: share_service_client::ShareServiceClient,
        status: status_service_client::StatusServiceClient,
        templates: template_service_client::TemplateServiceClient,
        tenants: tenant_service_client::TenantServiceClient,
        usage: usage_service_client::UsageServiceClient,
    }

    /// Replaces the connection after a failure, since its peer may have vanished without closing it.
    fn reconnect(&mut self) {
        self.channel = self.pool.dialer().channel();
    }

    /// The same client on a connection of its own, which closes when the guard is dropped. Closing is
    /// the only sure way to cancel a call whose request stream is blocked.
    fn exclusive(&self) -> (Self, Exclusive) {
        let connection = self.pool.take();
        (Self { channel: connection.channel(), ..self.clone() }, connection)
    }
}
