//! An OTLP receiver, for both gRPC and HTTP, that keeps what it is sent.

use std::sync::Arc;
use std::time::Duration;

use axum::routing::post;
use bytes::Bytes;
use leasehold_transport::Address;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::{
    MetricsService, MetricsServiceServer,
};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::harness::until;

/// Each thing comes with the name of the service that sent it.
#[derive(Clone, Default)]
pub(super) struct Receiver {
    pub(super) spans: Arc<Mutex<Vec<(String, Span)>>>,
    pub(super) metrics: Arc<Mutex<Vec<(String, Metric)>>>,
}

pub(super) fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    match attributes.iter().find(|it| it.key == key)?.value.clone()?.value? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

fn service(resource: Option<Resource>) -> String {
    attribute(&resource.unwrap().attributes, "service.name").unwrap()
}

fn variables(protocol: &str, address: String) -> Vec<(&'static str, String)> {
    vec![
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}")),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.to_uppercase()),
        // In capitals, as the specification allows.
        ("OTEL_TRACES_EXPORTER", "OTLP".into()),
        ("OTEL_BSP_SCHEDULE_DELAY", "50".into()),
        ("OTEL_METRIC_EXPORT_INTERVAL", "200".into()),
    ]
}

impl Receiver {
    /// Starts to listen, and returns the variables that make a process send here.
    pub(super) async fn by_grpc(&self) -> Vec<(&'static str, String)> {
        let listener = "127.0.0.1:0".parse::<Address>().unwrap().bind().await.unwrap();
        let variables = variables("grpc", listener.address().to_string());
        let routes = Routes::new(TraceServiceServer::new(self.clone()))
            .add_service(MetricsServiceServer::new(self.clone()));
        tokio::spawn(listener.serve(routes, std::future::pending(), Duration::ZERO));
        variables
    }

    pub(super) async fn by_http(&self) -> Vec<(&'static str, String)> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let variables = variables("http/protobuf", listener.local_addr().unwrap().to_string());
        let (one, other) = (self.clone(), self.clone());
        let routes = axum::Router::new()
            .route(
                "/v1/traces",
                post(async move |body: Bytes| one.keep_spans(Message::decode(body).unwrap())),
            )
            .route(
                "/v1/metrics",
                post(async move |body: Bytes| other.keep_metrics(Message::decode(body).unwrap())),
            );
        tokio::spawn(axum::serve(listener, routes).into_future());
        variables
    }

    /// Waits for a span whose name ends in `name`, and that `matches`.
    pub(super) async fn span(
        &self,
        service: &str,
        name: &str,
        matches: impl Fn(&Span) -> bool,
    ) -> Span {
        let find = || {
            let spans = self.spans.lock();
            let found = spans
                .iter()
                .find(|(from, it)| from == service && it.name.ends_with(name) && matches(it));
            found.map(|(_, span)| span.clone())
        };
        until(&format!("{service} has sent the span {name}"), async || find().is_some()).await;
        find().unwrap()
    }

    pub(super) async fn child(&self, parent: &Span, service: &str, name: &str) -> Span {
        self.span(service, name, |it| {
            (&it.trace_id, &it.parent_span_id) == (&parent.trace_id, &parent.span_id)
        })
        .await
    }

    fn keep_spans(&self, request: ExportTraceServiceRequest) {
        for batch in request.resource_spans {
            let (service, spans) =
                (service(batch.resource), batch.scope_spans.into_iter().flat_map(|it| it.spans));
            self.spans.lock().extend(spans.map(|span| (service.clone(), span)));
        }
    }

    fn keep_metrics(&self, request: ExportMetricsServiceRequest) {
        for batch in request.resource_metrics {
            let (service, metrics) = (
                service(batch.resource),
                batch.scope_metrics.into_iter().flat_map(|it| it.metrics),
            );
            self.metrics.lock().extend(metrics.map(|metric| (service.clone(), metric)));
        }
    }
}

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep_spans(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Receiver {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        self.keep_metrics(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}
