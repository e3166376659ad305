//! The gRPC edge. A handler parses its request, calls an operation or the store, and converts the
//! answer. The rules are elsewhere.

mod access;
mod cutoff;
mod environments;
mod events;
mod exec;
mod files;
pub(crate) mod keys;
mod leases;
mod load;
mod parse;
mod providers;
mod reads;
mod sandboxes;
mod secrets;
mod status;
mod templates;
mod tenants;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use futures::stream::BoxStream;
use leasehold_proto::v1;
use leasehold_telemetry::ObserveCalls;
use tonic::service::Routes;
use tonic::{Response, Status};
use tonic_health::ServingStatus;

use crate::Core;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// Implements every service.
#[derive(Clone)]
struct Api {
    core: Arc<Core>,
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

/// An id or a name as proto3 has it: empty if there is none.
fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub(crate) fn routes(core: &Arc<Core>) -> Routes {
    let api = Api { core: core.clone() };
    let guarded = Routes::new(v1::lease_service_server::LeaseServiceServer::new(api.clone()))
        .add_service(v1::environment_service_server::EnvironmentServiceServer::new(api.clone()))
        .add_service(v1::event_service_server::EventServiceServer::new(api.clone()))
        .add_service(v1::exec_service_server::ExecServiceServer::new(api.clone()))
        .add_service(v1::file_service_server::FileServiceServer::new(api.clone()))
        .add_service(v1::key_service_server::KeyServiceServer::new(api.clone()))
        .add_service(v1::provider_service_server::ProviderServiceServer::new(api.clone()))
        .add_service(v1::sandbox_service_server::SandboxServiceServer::new(api.clone()))
        .add_service(v1::secret_service_server::SecretServiceServer::new(api.clone()))
        .add_service(v1::status_service_server::StatusServiceServer::new(api.clone()))
        .add_service(v1::template_service_server::TemplateServiceServer::new(api.clone()))
        .add_service(v1::tenant_service_server::TenantServiceServer::new(api))
        .into_axum_router()
        .layer(from_fn_with_state(Arc::new(reads::Turns::new(&core.settings)), reads::take_turn))
        .layer(from_fn_with_state(Arc::new(load::Load::new(core.clone())), load::bound))
        .layer(from_fn_with_state(core.clone(), access::guard))
        .layer(
            ObserveCalls::new(v1::FILE_DESCRIPTOR_SET).expect("the descriptors are compiled in"),
        );

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(report_health(core.clone(), reporter));
    Routes::from(guarded)
        .add_service(health)
        .add_service(reflection().build_v1().expect("the descriptors are compiled in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are compiled in"))
}

/// A replica serves while it reaches Postgres and is not shutting down.
async fn report_health(core: Arc<Core>, reporter: tonic_health::server::HealthReporter) {
    let mut reaches_database = core.reaches_database.subscribe();
    while core.draining.run_until_cancelled(reaches_database.changed()).await.is_some() {
        let is_serving = *reaches_database.borrow_and_update();
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        reporter.set_service_status("", status).await;
    }
    reporter.set_service_status("", ServingStatus::NotServing).await;
}
