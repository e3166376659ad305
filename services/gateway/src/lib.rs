//! The gateway: Leasehold's HTTP front. It is a client of the public API, with no state and no key.
//!
//! ```text
//! browser ──HTTP──▶ gateway ──ConnectPort──▶ core ──▶ worker ──▶ agent ──TCP──▶ the server in the sandbox
//! ```
//!
//! A request for `TOKEN.DOMAIN` is a preview's, and its token is the only credential. So no host name
//! reaches a log, a span or a metric, and neither does a path. `console` and `e2b` have the other requests.

mod body;
mod connections;
mod console;
mod e2b;
mod headers;
mod pages;
mod preview;
mod upstream;
mod usage_csv;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use leasehold_client::Client;
use leasehold_telemetry::TraceParent;
use leasehold_transport::{ConsoleUrl, Dialer, Listener, PreviewUrl};
use opentelemetry::KeyValue;
use opentelemetry::metrics::Histogram;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::transport::Channel;
use tracing::{Instrument, field};

use crate::body::Body;
use crate::connections::InUse;
use crate::console::Console;
pub use crate::e2b::e2b_key;
use crate::e2b::{E2b, Failure, Route};
use crate::pages::Refusal;
use crate::preview::{Previews, host_of};
use crate::upstream::Target;
pub use crate::usage_csv::{usage_amounts, usage_csv, usage_name};

/// How long a call of E2B's waits for a core that is restarting.
const PATIENCE: Duration = Duration::from_secs(15);

/// How long an SDK of E2B's may read nothing. Python's reads a background command only in `wait()`.
const MAX_UNREAD: Duration = Duration::from_hours(24);

/// The gateway's limits. Flatten it into a `clap` command.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The most connections from browsers. Others wait to be accepted
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_connections, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// The most requests under way, counting WebSockets and streams of events. Others get 503
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_requests, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_requests: u32,
    /// How long it may take to send a request, and for the sandbox to begin its response
    #[arg(long, value_name = "DURATION", default_value_t = Self::DEFAULT.response_timeout)]
    response_timeout: humantime::Duration,
    /// How long a browser may leave a response unread
    #[arg(long, value_name = "DURATION", default_value_t = Self::DEFAULT.send_timeout)]
    send_timeout: humantime::Duration,
    /// On SIGTERM, how long requests may go on
    #[arg(long, value_name = "DURATION", default_value_t = Self::DEFAULT.drain_timeout)]
    drain_timeout: humantime::Duration,
}

impl Limits {
    /// What holds without flags.
    pub const DEFAULT: Self = Self {
        max_connections: 4096,
        max_requests: 2048,
        response_timeout: humantime::Duration::new(Duration::from_mins(5)),
        send_timeout: humantime::Duration::new(Duration::from_mins(1)),
        drain_timeout: humantime::Duration::new(Duration::from_secs(10)),
    };
}

/// One replica of the gateway.
pub struct Gateway {
    limits: Limits,
    url: PreviewUrl,
    previews: Previews,
    console: Option<Console>,
    e2b: E2b,
    /// Those under way.
    requests: Arc<Semaphore>,
    /// For health checks.
    core: Channel,
    durations: Histogram<f64>,
}

impl Gateway {
    /// It connects to the `core` on first use.
    pub fn new(
        core: Dialer,
        preview_url: PreviewUrl,
        console_url: Option<ConsoleUrl>,
        limits: Limits,
    ) -> leasehold_client::Result<Self> {
        let description =
            "How long HTTP requests took until their response began, by route and status.";
        let (client, requests) = (
            Client::with_dialer(core.clone(), "")?,
            Arc::new(Semaphore::new(limits.max_requests as usize)),
        );
        Ok(Self {
            core: core.channel(),
            previews: Previews::new(
                client.clone(),
                preview_url.clone(),
                requests.clone(),
                *limits.send_timeout,
            ),
            console: console_url.map(|url| Console::new(client.clone(), url)),
            e2b: E2b {
                client: client.with_patience(PATIENCE),
                domain: preview_url.domain().into(),
            },
            url: preview_url,
            requests,
            durations: leasehold_telemetry::durations(
                "leasehold.gateway.request.duration",
                description,
            ),
            limits,
        })
    }

    /// Serves until `shutdown` completes, and then gives open requests their drain timeout.
    pub async fn serve(self, listener: Listener, shutdown: impl Future<Output = ()>) {
        connections::serve(Arc::new(self), listener, shutdown).await;
    }

    async fn handle(&self, request: Request<Incoming>, in_use: InUse) -> Response<Body> {
        let (began, token) =
            (Instant::now(), host_of(&request).and_then(|it| self.url.token_of(&it)));
        let target = token
            .map(|it| Route::Port(Target::Preview(it)))
            .or_else(|| e2b::route(&request, &self.url));
        let console = self.console.as_ref().filter(|it| it.serves(&request));
        let route = match target {
            _ if console.is_some() => "console",
            Some(Route::Port(_)) => "preview",
            Some(Route::Control | Route::Envd(_)) => "e2b",
            None => "own",
        };
        let span = tracing::info_span!(parent: None, "request", otel.name = route, otel.kind = "server", status = field::Empty);
        // A visitor's trace is only linked, since anyone could name any.
        let parent = request
            .headers()
            .get("traceparent")
            .and_then(|it| TraceParent::parse(it.to_str().ok()?));
        parent.into_iter().for_each(|parent| parent.link(&span));

        let respond = async {
            match target {
                _ if let Some(console) = console => {
                    Ok(self.within_limits(Box::pin(console.serve(request)), in_use).await)
                }
                Some(Route::Port(target)) => self.preview(&target, request, in_use).await,
                Some(Route::Control) => {
                    Ok(self.within_limits(self.e2b.control(request), in_use).await)
                }
                Some(Route::Envd(id)) => Ok(self
                    .within_limits(Box::pin(self.e2b.envd(id.as_deref(), request)), in_use)
                    .await),
                None => pages::own(&self.core, &request).await,
            }
        };
        let response =
            respond.instrument(span.clone()).await.unwrap_or_else(Refusal::into_response);
        let (status, seconds) = (response.status().as_u16(), began.elapsed().as_secs_f64());
        self.durations.record(
            seconds,
            &[KeyValue::new("route", route), KeyValue::new("status", i64::from(status))],
        );
        span.record("status", status).in_scope(|| tracing::debug!(seconds, "the response began"));
        response
    }

    async fn within_limits(
        &self,
        respond: impl Future<Output = body::Response>,
        in_use: InUse,
    ) -> Response<Body> {
        let permit = self.requests.clone().try_acquire_owned().ok();
        let response = match permit {
            Some(_) => {
                timeout(*self.limits.response_timeout, respond).await.map_err(|_| Failure::slow())
            }
            None => Err(Failure::busy()),
        };
        let response = response.unwrap_or_else(Failure::for_http);
        let patience =
            if e2b::is_stream(&response) { MAX_UNREAD } else { *self.limits.send_timeout };
        response.map(|it| body::watched(it, patience, (permit, in_use)))
    }

    async fn preview(
        &self,
        target: &Target,
        request: Request<Incoming>,
        in_use: InUse,
    ) -> Result<Response<Body>, Refusal> {
        let forwarding = self.previews.forward(target, request);
        let forwarded = timeout(*self.limits.response_timeout, forwarding).await;
        let (response, permit) = forwarded.or(Err(Refusal::Slow))??;
        Ok(response.map(|it| body::watched(it, *self.limits.send_timeout, (permit, in_use))))
    }
}
