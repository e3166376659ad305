//! The worker's entry point: its flags, and how it finds its cluster.

use std::error::Error;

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
    let mut cluster = kube::Config::infer().await.map_err(|e| StartError::NoCluster(e.into()))?;
    // A request that the client sent again by itself could land after its `not_after`.
    cluster.default_retry = false;
    if policy.namespaces.is_empty() {
        policy.namespaces.push(cluster.default_namespace.clone());
    }
    tracing::info!(cluster = %cluster.cluster_url, namespaces = ?policy.namespaces, "starting");
    let client = cluster.try_into().map_err(|e: kube::Error| StartError::NoCluster(e.into()))?;
    leasehold_sdk::serve(Kubernetes { client, policy }, &serve).await.map_err(StartError::Serve)
}
