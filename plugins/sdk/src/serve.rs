//! Runs a provider as a worker process: its flags, its services and its shutdown.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use leasehold_proto::provider::v1::FILE_DESCRIPTOR_SET;
use leasehold_proto::provider::v1::worker_service_server::WorkerServiceServer;
use leasehold_telemetry::ObserveCalls;
use leasehold_transport::{Address, BindError, ServerSecurity};
use secrecy::SecretString;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

use crate::Provider;
use crate::auth::RequireToken;
use crate::health::ProviderHealth;
use crate::service::Service;

const TOKEN_VARIABLE: &str = "LEASEHOLD_WORKER_TOKEN";
/// How long open calls may go on after a signal to stop.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// The flags that every worker takes. Add them to yours with `#[command(flatten)]`.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct ServeArgs {
    /// Where to listen: unix:///PATH, or HOST:PORT, which needs a token
    #[arg(long, env = "LEASEHOLD_WORKER_LISTEN", value_name = "ADDR")]
    pub listen: Address,

    /// A file with the token that callers must show [default: the value of LEASEHOLD_WORKER_TOKEN]
    #[arg(long, env = "LEASEHOLD_WORKER_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// TLS.
    #[command(flatten)]
    pub security: ServerSecurity,
}

impl ServeArgs {
    /// Flags that say only where to listen.
    pub fn new(listen: Address) -> Self {
        Self { listen, token_file: None, security: ServerSecurity::default() }
    }

    fn token(&self) -> Result<Option<SecretString>, ServeError> {
        let text = match &self.token_file {
            Some(path) => fs::read_to_string(path)
                .map(Some)
                .map_err(|cause| ServeError::TokenFile(path.clone(), cause))?,
            None => env::var_os(TOKEN_VARIABLE).map(|text| text.to_string_lossy().into_owned()),
        };
        match text.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim()) {
            Some(token) if token.is_empty() || !token.bytes().all(|b| b.is_ascii_graphic()) => {
                Err(ServeError::MalformedToken)
            }
            None if !matches!(self.listen, Address::Unix(_)) => Err(ServeError::TokenRequired),
            token => Ok(token.map(SecretString::from)),
        }
    }
}

/// Why a worker could not serve.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServeError {
    /// It would listen on TCP without a token.
    #[error("a worker on TCP needs a token; set {TOKEN_VARIABLE}, or pass --token-file")]
    TokenRequired,
    /// The token could not be sent in a header.
    #[error("the worker's token must be one word of printable ASCII, and not empty")]
    MalformedToken,
    /// The token's file could not be read.
    #[error("cannot read the token file {0}: {1}")]
    TokenFile(PathBuf, io::Error),
    /// The address could not be listened on.
    #[error(transparent)]
    Bind(#[from] BindError),
    /// The server could not be set up, or failed.
    #[error("the worker's server failed")]
    Server(#[source] Box<dyn std::error::Error + Send + Sync>),
}

fn server_error(cause: impl std::error::Error + Send + Sync + 'static) -> ServeError {
    ServeError::Server(Box::new(cause))
}

/// Serves `provider`, with health and reflection, until SIGTERM or SIGINT.
pub async fn serve<P: Provider>(provider: P, args: &ServeArgs) -> Result<(), ServeError> {
    let token = RequireToken(args.token()?.map(Arc::new));
    let mut terminate = signal(SignalKind::terminate()).map_err(server_error)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(server_error)?;

    let (provider, draining) = (Arc::new(provider), CancellationToken::new());
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(HealthServer::new(ProviderHealth(provider.clone())))
        .add_service(WorkerServiceServer::with_interceptor(
            Service(provider.clone(), draining.clone()),
            token,
        ))
        .add_service(reflection().build_v1().map_err(server_error)?)
        .add_service(reflection().build_v1alpha().map_err(server_error)?)
        .into_axum_router()
        .layer(ObserveCalls::new(FILE_DESCRIPTOR_SET).map_err(server_error)?);

    let listener = args.listen.bind_with(&args.security).await?;
    let name = provider.describe().name;
    tracing::info!("the {name} worker listens on {}", listener.address());
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        draining.cancel();
    };
    listener.serve(routes.into(), stop, SHUTDOWN_GRACE).await.map_err(server_error)
}
