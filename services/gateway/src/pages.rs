//! What the gateway says itself. All of it is fixed text: a visitor learns nothing of the deployment.

use std::time::Duration;

use http::{HeaderValue, Request, Response, StatusCode, header};
use leasehold_client::v1::ErrorReason;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::body::{self, Body};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a request has no response from a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    NoSuchPage,
    NoSuchPreview,
    NoSuchSandbox,
    NeedsToken,
    BadRequest,
    PortClosed,
    NoAgent,
    BadResponse,
    Slow,
    Busy,
    Unavailable,
}

impl From<leasehold_client::Error> for Refusal {
    fn from(error: leasehold_client::Error) -> Self {
        use ErrorReason::*;
        match error.reason() {
            Some(Unauthenticated | NotFound | LeaseEnded | SandboxUnrecoverable) => {
                Self::NoSuchPreview
            }
            Some(PortClosed) => Self::PortClosed,
            Some(CapabilityUnsupported) => Self::NoAgent,
            Some(Overloaded) => Self::Busy,
            _ => {
                tracing::warn!(%error, "cannot reach a preview's port");
                Self::Unavailable
            }
        }
    }
}

impl Refusal {
    pub(crate) fn of_share(error: leasehold_client::Error) -> Self {
        let is_unauthenticated = error.reason() == Some(ErrorReason::Unauthenticated);
        match error.into() {
            Self::NoSuchPreview if is_unauthenticated => Self::NeedsToken,
            Self::NoSuchPreview => Self::NoSuchSandbox,
            other => other,
        }
    }

    pub(crate) fn into_response(self) -> Response<Body> {
        let (status, message) = match self {
            Self::NoSuchPage => (
                404,
                "This is Leasehold's gateway. `leasehold url` prints a preview's address, and `leasehold console` the console's.",
            ),
            Self::NoSuchPreview => {
                (404, "This preview does not exist, or has ended. `leasehold url` makes a new one.")
            }
            // These two have E2B's statuses.
            Self::NoSuchSandbox => (502, "The sandbox was not found. It has ended, or is paused."),
            Self::NeedsToken => {
                (403, "This sandbox's ports need its token in the header e2b-traffic-access-token.")
            }
            Self::BadRequest => (400, "A preview cannot carry this request."),
            Self::PortClosed => (
                502,
                "Nothing listens on this preview's port. Start the server in the sandbox, and reload.",
            ),
            Self::NoAgent => {
                (502, "This sandbox cannot have previews. `leasehold ports` says why.")
            }
            Self::BadResponse => {
                (502, "The server in the sandbox hung up, or does not speak HTTP.")
            }
            Self::Slow => (504, "The server in the sandbox did not answer in time."),
            Self::Busy => (503, "Too many requests are open. Try again shortly."),
            Self::Unavailable => (
                503,
                "Leasehold cannot be reached, or cannot reach the sandbox. Try again shortly.",
            ),
        };
        text(StatusCode::from_u16(status).unwrap_or_default(), message)
    }
}

/// A request for any host that is no preview's.
pub(crate) async fn own<B>(
    core: &Channel,
    request: &Request<B>,
) -> Result<Response<Body>, Refusal> {
    if request.uri().path() != "/healthz" {
        return Err(Refusal::NoSuchPage);
    }
    let mut health = HealthClient::new(core.clone());
    match tokio::time::timeout(HEALTH_TIMEOUT, health.check(HealthCheckRequest::default())).await {
        Ok(Ok(it)) if it.get_ref().status() == ServingStatus::Serving => {
            Ok(text(StatusCode::OK, "ok"))
        }
        _ => Err(Refusal::Unavailable),
    }
}

fn text(status: StatusCode, message: &str) -> Response<Body> {
    let mut response = Response::new(body::fixed(format!("{message}\n")));
    *response.status_mut() = status;
    let headers =
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::CACHE_CONTROL, "no-store")];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
