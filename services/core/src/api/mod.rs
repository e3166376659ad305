//! The gRPC edge. A handler parses its request, calls an operation or the store, and converts the
//! answer. The rules are elsewhere.

mod access;
mod call;
mod cutoff;
mod environments;
mod events;
mod exec;
mod files;
pub(crate) mod keys;
mod leases;
mod load;
mod paging;
mod parse;
mod ports;
mod providers;
mod reads;
mod rpcs;
mod sandboxes;
mod secrets;
mod sessions;
mod settings;
mod shares;
mod status;
mod templates;
mod tenants;
mod usage;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use futures::stream::BoxStream;
use leasehold_proto::v1;
use leasehold_telemetry::ObserveCalls;
use tokio::sync::watch;
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use crate::keyring::Keyring;
use crate::operations::acquire::Acquires;
use crate::operations::agents::Agents;
use crate::operations::audit::Audit;
use crate::operations::budgets::Budgets;
use crate::operations::cleanups::Cleanups;
use crate::operations::deletion::Deletions;
use crate::operations::detached::DetachedCommands;
use crate::operations::environments::Environments;
use crate::operations::exec::Commands;
use crate::operations::files::Files;
use crate::operations::forks::Forks;
use crate::operations::inventory::Inventory;
use crate::operations::keys::Keys;
use crate::operations::leases::Leases;
use crate::operations::ports::Ports;
use crate::operations::resources::Resources;
use crate::operations::sandbox_calls::SandboxCalls;
use crate::operations::shares::Shares;
use crate::operations::templates::Templates;
use crate::settings::Settings;
use crate::shutdown::Shutdown;
use crate::store::Store;
use crate::workers::Workers;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// Implements every service.
pub(crate) struct Api {
    pub(crate) settings: Arc<Settings>,
    pub(crate) shutdown: Shutdown,
    pub(crate) store: Store,
    pub(crate) keyring: Keyring,
    pub(crate) workers: Arc<Workers>,
    pub(crate) acquires: Arc<Acquires>,
    pub(crate) agents: Arc<Agents>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) cleanups: Arc<Cleanups>,
    pub(crate) commands: Arc<Commands>,
    pub(crate) deletions: Arc<Deletions>,
    pub(crate) detached: Arc<DetachedCommands>,
    pub(crate) environments: Arc<Environments>,
    pub(crate) files: Arc<Files>,
    pub(crate) forks: Arc<Forks>,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) ports: Arc<Ports>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) sandbox_calls: Arc<SandboxCalls>,
    pub(crate) shares: Arc<Shares>,
    pub(crate) templates: Arc<Templates>,
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

/// An id or a name as proto3 has it: empty if there is none.
fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub(crate) fn routes(api: Api, database_is_up: watch::Receiver<bool>) -> Routes {
    let api = Arc::new(api);
    let load = load::Load::new(&api.settings, api.shutdown.drained.clone());
    // Only for a caller who asks for it.
    let files = v1::file_service_server::FileServiceServer::from_arc(api.clone())
        .accept_compressed(CompressionEncoding::Zstd)
        .send_compressed(CompressionEncoding::Zstd);
    let guarded = Routes::new(v1::lease_service_server::LeaseServiceServer::from_arc(api.clone()))
        .add_service(v1::environment_service_server::EnvironmentServiceServer::from_arc(
            api.clone(),
        ))
        .add_service(v1::event_service_server::EventServiceServer::from_arc(api.clone()))
        .add_service(v1::exec_service_server::ExecServiceServer::from_arc(api.clone()))
        .add_service(files)
        .add_service(v1::key_service_server::KeyServiceServer::from_arc(api.clone()))
        .add_service(v1::port_service_server::PortServiceServer::from_arc(api.clone()))
        .add_service(v1::provider_service_server::ProviderServiceServer::from_arc(api.clone()))
        .add_service(v1::sandbox_service_server::SandboxServiceServer::from_arc(api.clone()))
        .add_service(v1::secret_service_server::SecretServiceServer::from_arc(api.clone()))
        .add_service(v1::session_service_server::SessionServiceServer::from_arc(api.clone()))
        .add_service(v1::share_service_server::ShareServiceServer::from_arc(api.clone()))
        .add_service(v1::status_service_server::StatusServiceServer::from_arc(api.clone()))
        .add_service(v1::template_service_server::TemplateServiceServer::from_arc(api.clone()))
        .add_service(v1::tenant_service_server::TenantServiceServer::from_arc(api.clone()))
        .add_service(v1::usage_service_server::UsageServiceServer::from_arc(api.clone()))
        .into_axum_router()
        // A call passes these from the last to the first.
        .layer(from_fn_with_state(Arc::new(reads::ReadQueues::new(&api.settings)), reads::queue))
        .layer(from_fn_with_state(Arc::new(load), load::bound))
        .layer(from_fn_with_state(api.keys.clone(), access::guard))
        .layer(
            ObserveCalls::new(v1::FILE_DESCRIPTOR_SET).expect("the descriptors are compiled in"),
        );

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = health_reporter();
    tokio::spawn(report_health(database_is_up, api.shutdown.clone(), reporter));
    Routes::from(guarded)
        .add_service(health)
        .add_service(reflection().build_v1().expect("the descriptors are compiled in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are compiled in"))
}

/// A replica serves while it reaches Postgres and is not shutting down.
async fn report_health(
    mut database_is_up: watch::Receiver<bool>,
    shutdown: Shutdown,
    reporter: HealthReporter,
) {
    while shutdown.draining.run_until_cancelled(database_is_up.changed()).await.is_some() {
        let is_serving = *database_is_up.borrow_and_update();
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        reporter.set_service_status("", status).await;
    }
    reporter.set_service_status("", ServingStatus::NotServing).await;
}
