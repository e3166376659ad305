//! Sets up a process's telemetry: logs to standard error, OTLP as the `OTEL_*` variables say, and a
//! Prometheus endpoint.

mod logs;
mod otlp;
mod scrape;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::logs::LogFormat;

/// How long a process that is ending waits for a collector.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// The flags of a server's telemetry. Add them to yours with `#[command(flatten)]`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct TelemetryArgs {
    /// What to log: a level, then levels for modules, like `info,leasehold_core=debug` [default: info]
    #[arg(long, global = true, env = "LEASEHOLD_LOG", value_name = "FILTER", value_parser = logs::check_filter, help_heading = "Telemetry")]
    pub log: Option<String>,
    /// How to write the log, which goes to standard error
    #[arg(
        long,
        global = true,
        env = "LEASEHOLD_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "Telemetry"
    )]
    pub log_format: LogFormat,
    /// Serve Prometheus metrics at /metrics, and a liveness probe at /livez, in plain HTTP on this IP:PORT
    #[arg(
        long,
        global = true,
        env = "LEASEHOLD_METRICS_LISTEN",
        value_name = "ADDR",
        help_heading = "Telemetry"
    )]
    pub metrics_listen: Option<SocketAddr>,
}

/// Why telemetry could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The Prometheus endpoint could not be served.
    #[error("cannot serve metrics on {0}: {1}; choose another address with --metrics-listen")]
    Metrics(SocketAddr, io::Error),
    /// The process has a `tracing` subscriber already.
    #[error("telemetry has been set up already")]
    AlreadyStarted,
}

/// A process's telemetry. Spans get trace ids, for the log, even if nothing exports them.
#[derive(Debug)]
pub struct Telemetry {
    traces: SdkTracerProvider,
    metrics: SdkMeterProvider,
}

impl Telemetry {
    /// Call it once, in a multi-threaded Tokio runtime, before serving. `OTEL_SERVICE_NAME`
    /// overrides `service`. A mistake in the `OTEL_*` variables is logged, and is not fatal.
    pub async fn start(service: &str, args: &TelemetryArgs) -> Result<Self, StartError> {
        let resource = otlp::resource(service);
        let (spans, points) = (otlp::span_exporter(), otlp::metric_exporter());
        let errors = [spans.as_ref().err().cloned(), points.as_ref().err().cloned()];

        let mut traces = SdkTracerProvider::builder().with_resource(resource.clone());
        if let Ok(Some(exporter)) = spans {
            traces = traces.with_batch_exporter(exporter);
        }
        let traces = traces.build();
        let tracing = tracing_opentelemetry::layer()
            .with_tracer(traces.tracer("leasehold"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        let traced = Targets::new()
            .with_default(LevelFilter::INFO)
            .with_target("opentelemetry", LevelFilter::OFF);
        (tracing_subscriber::registry().with(tracing.with_filter(traced)))
            .with(logs::layer(args.log.as_deref(), args.log_format))
            .try_init()
            .or(Err(StartError::AlreadyStarted))?;
        errors.iter().flatten().for_each(|error| tracing::error!("{error}"));

        let mut metrics = SdkMeterProvider::builder().with_resource(resource);
        let is_read = args.metrics_listen.is_some() || matches!(points, Ok(Some(_)));
        if let Ok(Some(exporter)) = points {
            metrics = metrics.with_periodic_exporter(exporter);
        }
        if let Some(address) = args.metrics_listen {
            let reader = scrape::serve(address).await;
            metrics = metrics.with_reader(reader.map_err(|it| StartError::Metrics(address, it))?);
        }
        let metrics = metrics.build();
        if is_read {
            opentelemetry::global::set_meter_provider(metrics.clone());
            crate::HAS_METRICS.store(true, Ordering::Relaxed);
        }
        Ok(Self { traces, metrics })
    }

    /// Sends what has not been sent yet. It gives up on a collector after a few seconds.
    pub async fn flush(self) {
        let Self { traces, metrics } = self;
        let traces = tokio::task::spawn_blocking(move || traces.shutdown().ok());
        let metrics = tokio::task::spawn_blocking(move || metrics.shutdown().ok());
        tokio::time::timeout(FLUSH_TIMEOUT, futures::future::join(traces, metrics)).await.ok();
    }
}
