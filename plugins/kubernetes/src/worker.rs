//! The worker's entry point: its flags, and how it finds its cluster.

use std::error::Error;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use leasehold_sdk::{ServeArgs, ServeError};

use crate::policy::Policy;
use crate::provider::Kubernetes;

/// The flags of the Kubernetes worker.
#[derive(Debug, clap::Args)]
#[group(id = "kubernetes")]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,

    #[command(flatten)]
    policy: Policy,
}

/// Why the Kubernetes worker could not run.
#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error("cannot find a cluster; set KUBECONFIG, or run in a pod with a service account")]
    NoCluster(#[source] Box<dyn Error + Send + Sync>),
    #[error(transparent)]
    Serve(ServeError),
}

/// Runs the worker until SIGTERM or SIGINT. Its sandboxes go on without it.
///
/// The cluster is that of `KUBECONFIG` or `~/.kube/config`, or else the one that it runs in.
pub async fn run(
    Args { serve, mut policy }: Args,
) -> Result<(), impl Error + Send + Sync + 'static> {
    let cluster = kube::Config::infer().await.map_err(|e| StartError::NoCluster(e.into()))?;
    if policy.namespaces.is_empty() {
        policy.namespaces.push(cluster.default_namespace.clone());
    }
    tracing::info!(cluster = %cluster.cluster_url, namespaces = ?policy.namespaces, "starting");
    let client = client(&cluster).map_err(StartError::NoCluster)?;
    leasehold_sdk::serve(Kubernetes { client, policy }, &serve).await.map_err(StartError::Serve)
}

/// Unlike kube's own client, it never sends a request again, which could land after its `not_after`.
/// And it has Nagle's algorithm off, which would hold a command up for 40 ms.
fn client(cluster: &kube::Config) -> Result<kube::Client, Box<dyn Error + Send + Sync>> {
    if cluster.proxy_url.is_some() {
        return Err("a proxy cannot be used; unset HTTPS_PROXY, or the cluster's proxy-url".into());
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(cluster.connect_timeout);
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(cluster.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(cluster.base_uri_layer())
        .option_layer(cluster.auth_layer()?)
        .layer(cluster.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, &cluster.default_namespace))
}
