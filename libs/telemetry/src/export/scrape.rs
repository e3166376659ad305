//! The HTTP port for Prometheus, and for a liveness probe that cannot speak TLS.

use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::get;
use http::{StatusCode, header};
use opentelemetry_prometheus::PrometheusExporter;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;

/// Starts the server in the background, and returns the reader to add to the meter provider.
pub(super) async fn serve(address: SocketAddr) -> io::Result<PrometheusExporter> {
    let registry = Registry::new();
    let reader = opentelemetry_prometheus::exporter().with_registry(registry.clone());
    let reader = reader.scope_info_enabled(false).build().map_err(io::Error::other)?;
    let metrics = async move || match TextEncoder.encode_to_string(&registry.gather()) {
        Ok(text) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    };
    let routes = Router::new().route("/metrics", get(metrics)).route("/livez", get("alive\n"));

    let listener = TcpListener::bind(address).await?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(reader)
}
