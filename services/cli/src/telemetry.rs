//! Sets up logs, traces and metrics for a command, and flushes them when it ends.

use anyhow::Result;
use leasehold_telemetry::{Telemetry, TelemetryArgs, TraceParent};
use tracing::Instrument;

/// A long-running command, with the telemetry flags that all of them take.
#[derive(clap::Args)]
pub(crate) struct Server<C: clap::Args> {
    #[command(flatten)]
    pub(crate) command: C,
    #[command(flatten)]
    pub(crate) telemetry: TelemetryArgs,
}

pub(crate) async fn as_server<T>(
    service: &str,
    args: &TelemetryArgs,
    command: impl Future<Output = Result<T>>,
) -> Result<T> {
    let telemetry = Telemetry::start(service, args).await?;
    let outcome = Box::pin(command).await;
    telemetry.flush().await;
    outcome
}

/// Runs a client command as one trace, under `TRACEPARENT` if that is set.
pub(crate) async fn as_client<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let mut args = TelemetryArgs::default();
    args.log =
        Some(std::env::var("LEASEHOLD_LOG").unwrap_or_else(|_| "error,opentelemetry=off".into()));
    let traced = async {
        // Only the first word, which clap has checked: later ones may be secrets.
        let name = std::env::args_os().nth(1).unwrap_or_default();
        let span =
            tracing::info_span!("command", otel.name = format!("leasehold {}", name.display()));
        if let Some(parent) =
            std::env::var("TRACEPARENT").ok().and_then(|it| TraceParent::parse(&it))
        {
            parent.adopt(&span);
        }
        command.instrument(span).await
    };
    as_server("leasehold-cli", &args, traced).await
}
