//! The standard `OTEL_*` variables that the OpenTelemetry crates leave to us.

use opentelemetry::KeyValue;
use opentelemetry_otlp::{
    ExporterBuildError, MetricExporter, Protocol, SpanExporter, WithExportConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use tonic::transport::ClientTlsConfig;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn resource(service: &str) -> Resource {
    let defaults = [
        KeyValue::new("service.name", service.to_owned()),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        // Without it, two replicas would write to the same series.
        KeyValue::new("service.instance.id", uuid::Uuid::new_v4().to_string()),
    ];
    let name = variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name));
    (Resource::builder_empty().with_attributes(defaults))
        .with_detectors(&[
            Box::new(TelemetryResourceDetector),
            Box::new(EnvResourceDetector::new()),
        ])
        .with_attributes(name)
        .build()
}

enum Transport {
    Http,
    Grpc,
    GrpcWithTls,
}

/// `$signal` is as in the variables' names.
macro_rules! exporter {
    ($exporter:ty, $signal:literal) => {
        exporter($signal, |transport| {
            let builder = <$exporter>::builder();
            match transport {
                Transport::Http => builder.with_http().with_protocol(Protocol::HttpBinary).build(),
                Transport::Grpc => builder.with_tonic().with_protocol(Protocol::Grpc).build(),
                Transport::GrpcWithTls => {
                    // By default the exporter would trust no certificate authority at all.
                    let tls = ClientTlsConfig::new().with_native_roots();
                    builder.with_tonic().with_protocol(Protocol::Grpc).with_tls_config(tls).build()
                }
            }
        })
    };
}

pub(super) fn span_exporter() -> Result<Option<SpanExporter>, String> {
    exporter!(SpanExporter, "TRACES")
}

pub(super) fn metric_exporter() -> Result<Option<MetricExporter>, String> {
    exporter!(MetricExporter, "METRICS")
}

/// Nothing is sent anywhere unless a variable asks for it.
fn exporter<T>(
    signal: &str,
    build: impl FnOnce(Transport) -> Result<T, ExporterBuildError>,
) -> Result<Option<T>, String> {
    let option = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let invalid = |cause: &str| Err(format!("{} are not exported: {cause}", signal.to_lowercase()));
    if variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    // The specification makes these values case-insensitive.
    let name = |value: String| value.trim().to_ascii_lowercase();
    match variable(&format!("OTEL_{signal}_EXPORTER")).map(name).as_deref() {
        None if option("ENDPOINT").is_some() => {}
        Some("otlp") => {}
        None | Some("none") => return Ok(None),
        Some(_) => {
            return invalid(&format!("OTEL_{signal}_EXPORTER must be `otlp` or `none`"));
        }
    }
    let protocol = option("PROTOCOL").map(name);
    if !matches!(protocol.as_deref(), None | Some("grpc" | "http/protobuf")) {
        return invalid("OTEL_EXPORTER_OTLP_PROTOCOL must be `grpc` or `http/protobuf`");
    }
    // The HTTP client panics without a crypto provider. This fails only if one is installed.
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let is_grpc = protocol.is_some_and(|it| it == "grpc");
    let has_tls = option("ENDPOINT").is_some_and(|it| !it.starts_with("http://"))
        && !option("INSECURE").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let transport = match (is_grpc, has_tls) {
        (false, _) => Transport::Http,
        (true, false) => Transport::Grpc,
        (true, true) => Transport::GrpcWithTls,
    };
    build(transport)
        .map(Some)
        .or_else(|error| invalid(&format!("{error}; check the OTEL_* variables")))
}
