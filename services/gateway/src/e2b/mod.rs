//! E2B's API, translated into Leasehold's. docs/e2b.md has each call.
//!
//! | E2B's | Leasehold's |
//! |---|---|
//! | A sandbox | A lease with a reuse key, and its share |
//! | Its id, and its two tokens | The share's name and tokens |
//! | Pause and resume | A release that keeps the sandbox, and `ResumeLease` |
//! | A process | A detached command |

mod accounts;
mod connect;
mod envd;
mod failure;
mod filesystem;
mod json;
mod keys;
mod metrics;
mod options;
mod processes;
mod sandboxes;
mod snapshots;
mod transfers;
mod views;
mod watches;

use http::{HeaderMap, Method, Request};
use hyper::body::Incoming;
use leasehold_client::Client;
use leasehold_transport::{PreviewUrl, SHARE_PREFIX};
use percent_encoding::percent_decode_str;
use tracing::Instrument;
use uuid::Uuid;

pub(crate) use self::failure::Failure;
use self::failure::{Kind, Result, unless};
pub use self::keys::e2b_key;
use crate::body::Response;
use crate::preview::host_of;
use crate::upstream::Target;

/// Where E2B has its daemon, envd.
const ENVD_PORT: u16 = 49983;
/// The version whose features we serve. The SDKs refuse what a later one brings.
const ENVD_VERSION: &str = "0.5.7";
/// The first parts of the control API's paths.
const RESOURCES: [&str; 9] = [
    "sandboxes",
    "snapshots",
    "templates",
    "volumes",
    "volumecontent",
    "secrets",
    "v2",
    "v3",
    "unstable",
];

/// Makes a call that is safe to repeat, and repeats it through a restart of the core.
macro_rules! call {
    ($client:expr, $service:ident.$method:ident($request:expr)) => {{
        let (client, request) = (&$client, $request);
        client.retry(|| async { client.$service().$method(request.clone()).await }).await
    }};
}
use call;

/// Which part of E2B's API a request is for.
pub(crate) enum Route {
    Control,
    /// With the sandbox's id, if the request has one.
    Envd(Option<String>),
    Port(Target),
}

pub(crate) fn route<B>(request: &Request<B>, url: &PreviewUrl) -> Option<Route> {
    let by_host = || {
        let label = url.label_of(&host_of(request)?)?;
        let (port, id) = label.split_once('-')?;
        Some((id.to_owned(), port.parse().ok()?))
    };
    let by_header = || {
        let port = header(request.headers(), "e2b-sandbox-port").map_or(Ok(ENVD_PORT), str::parse);
        Some((header(request.headers(), "e2b-sandbox-id")?.to_owned(), port.ok()?))
    };
    let first = request.uri().path().split('/').nth(1).unwrap_or_default();
    match by_host().or_else(by_header) {
        Some((id, ENVD_PORT)) => Some(Route::Envd(Some(id))),
        Some((name, port)) => {
            let token = header(request.headers(), "e2b-traffic-access-token");
            let token = token.map_or_else(|| format!("{SHARE_PREFIX}{name}"), Into::into);
            Some(Route::Port(Target::Share { name, token, port }))
        }
        None if first == "files" => Some(Route::Envd(None)),
        None => RESOURCES.contains(&first).then_some(Route::Control),
    }
}

/// Whether it is a stream of a process's output or of changes.
pub(crate) fn is_stream(response: &Response) -> bool {
    header(response.headers(), "content-type") == Some(connect::STREAM_TYPE)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[derive(Clone)]
pub(crate) struct E2b {
    /// It has no key.
    pub(crate) client: Client,
    /// Below which sandboxes have their host names.
    pub(crate) domain: String,
}

/// The control API, for one caller.
struct Control {
    client: Client,
    domain: String,
    /// The same for two requests only if they have one idempotency key.
    request_id: String,
    may_be_repeat: bool,
}

impl E2b {
    pub(crate) async fn control(&self, request: Request<Incoming>) -> Response {
        let Self { client, domain } = self.clone();
        let serve = async move {
            let headers = request.headers();
            let (client, given) =
                (client.with_key(&keys::of(headers)?)?, keys::idempotency(headers));
            let control = Control {
                client,
                domain,
                may_be_repeat: given.is_some(),
                request_id: format!(
                    "e2b-{}",
                    given.unwrap_or_else(|| Uuid::new_v4().simple().to_string())
                ),
            };
            control.serve(request).await
        };
        // On a task of its own, so that a caller who leaves cannot cut a call of several steps short.
        let served = tokio::spawn(serve.in_current_span()).await;
        served
            .unwrap_or_else(|panic| Err(Failure::new(Kind::Internal, panic)))
            .unwrap_or_else(Failure::for_control)
    }
}

impl Control {
    async fn serve(&self, request: Request<Incoming>) -> Result<Response> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().strip_prefix("/v2").unwrap_or(head.uri.path());
        let path = Vec::from_iter(
            path.split('/').skip(1).map(|it| percent_decode_str(it).decode_utf8_lossy()),
        );
        match (&head.method, &Vec::from_iter(path.iter().map(|it| &**it))[..]) {
            (&Method::POST, ["sandboxes"]) => self.create(json::body(body).await?).await,
            (&Method::GET, ["sandboxes"]) => self.list(json::query(&head.uri)?).await,
            (&Method::GET, ["sandboxes", id]) => self.info(id).await,
            (&Method::DELETE, ["sandboxes", id]) => self.kill(id).await,
            (&Method::POST, ["sandboxes", id, "connect" | "resume"]) => {
                self.connect(id, json::body(body).await?).await
            }
            (&Method::POST, ["sandboxes", id, "timeout"]) => {
                self.set_timeout(id, json::body(body).await?).await
            }
            (&Method::POST, ["sandboxes", id, "pause"]) => {
                self.pause(id, json::body(body).await?).await
            }
            (&Method::POST, ["sandboxes", id, "fork"]) => {
                self.fork(id, json::body(body).await?).await
            }
            (&Method::GET, ["sandboxes", id, "metrics"]) => {
                self.metrics(id, json::query(&head.uri)?).await
            }
            (&Method::POST, ["sandboxes", id, "snapshots"]) => {
                self.create_snapshot(id, json::body(body).await?).await
            }
            (&Method::GET, ["snapshots"]) => self.list_snapshots(json::query(&head.uri)?).await,
            (&Method::DELETE, ["templates", name]) if *name != "tags" => {
                self.delete_snapshot(name).await
            }
            (_, path) => Err(not_served(path)),
        }
    }
}

/// Runs a list in one tenant. To an operator's key none would mean all, where a create means the default.
async fn in_own_tenant<T, F>(list: impl Fn(&'static str) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    match unless(Kind::Denied, list("default").await)? {
        Some(listed) => Ok(listed),
        None => list("").await,
    }
}

fn not_served(path: &[&str]) -> Failure {
    let (what, remedy) = match path {
        ["templates", ..] | ["v3", "templates", ..] => (
            "template builds",
            "make an environment with `leasehold env create NAME --image REF`, or a snapshot",
        ),
        ["volumes" | "volumecontent", ..] => {
            ("volumes", "keep the files in a paused sandbox or a snapshot")
        }
        ["secrets", ..] => {
            ("E2B's secrets", "use `leasehold secret set` and `leasehold env update --secret-env`")
        }
        ["sandboxes", _, "network"] => {
            ("a change of a sandbox's network", "give the rules when you create it")
        }
        ["sandboxes", _, retention] if retention.contains("retention") => {
            ("a retention for one sandbox", "use `leasehold env update --keep-duration`")
        }
        _ => ("this call of E2B's", "docs/e2b.md lists those that it serves"),
    };
    Failure::not_served(what, remedy)
}
