//! The calls that E2B's daemon would serve inside a sandbox. Their credential is the sandbox's token.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use leasehold_client::Client;
use leasehold_client::v1::OpenShareRequest;
use leasehold_transport::SHARE_PREFIX;

use super::connect::{self, message, only_message, unary};
use super::failure::{Failure, Kind, Result};
use super::json;
use super::{E2b, call, header, transfers};
use crate::body::Response;

/// No cookie counts here, so a page of any origin may call, as with a signed URL. The last two keep a
/// download from running as a page.
const ON_EVERY_RESPONSE: [(&str, &str); 5] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-methods", "GET, POST"),
    ("access-control-allow-headers", "authorization, *"),
    ("content-security-policy", "sandbox"),
    ("x-content-type-options", "nosniff"),
];

/// A running sandbox, for one request.
#[derive(Clone)]
pub(super) struct Sandbox {
    pub(super) client: Client,
    pub(super) lease_id: String,
    /// Empty for the sandbox's own.
    pub(super) user: String,
    /// The user's, which for the sandbox's own is the work directory.
    pub(super) home: String,
}

impl E2b {
    pub(crate) async fn envd(&self, id: Option<&str>, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let served = match (&head.method, head.uri.path(), id) {
            (&Method::OPTIONS, ..) => Ok(json::empty(StatusCode::NO_CONTENT)),
            (_, _, None) => Err(Failure::invalid(
                "the request names no sandbox. A signed URL does so by its host name, so set E2B_DOMAIN in place of E2B_SANDBOX_URL",
            )),
            (&Method::GET, "/health", Some(id)) => self.health(id, &head.headers).await,
            (&Method::GET | &Method::POST, "/files", Some(id)) => {
                transfers::serve(self, id, head, body).await
            }
            (&Method::POST, _, Some(id)) => Ok(self.rpc(id, head, body).await),
            _ => Err(not_served()),
        };
        let mut response = served.unwrap_or_else(Failure::for_http);
        for (name, value) in ON_EVERY_RESPONSE {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    /// To ask whether a sandbox runs does not resume it.
    async fn health(&self, id: &str, headers: &HeaderMap) -> Result<Response> {
        self.open(id, access_token(headers)?, false).await?;
        Ok(json::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn open(&self, id: &str, token: &str, resume: bool) -> Result<Sandbox> {
        let client = self.client.with_key(token)?;
        let opened =
            call!(client, shares.open_share(OpenShareRequest { name: id.into(), resume }))?;
        Ok(Sandbox {
            client,
            lease_id: opened.lease_id,
            user: String::new(),
            home: opened.work_dir,
        })
    }

    async fn rpc(&self, id: &str, head: Parts, body: Incoming) -> Response {
        let serve = async {
            let sandbox = self.open(id, access_token(&head.headers)?, true).await?;
            sandbox.for_user(user(&head.headers)?).await?.serve(&head, body).await
        };
        serve.await.unwrap_or_else(|failure| match header(&head.headers, "content-type") {
            Some(connect::STREAM_TYPE) => connect::stream_of_one(Err(failure)),
            _ => unary(Err(failure)),
        })
    }
}

impl Sandbox {
    async fn serve(self, head: &Parts, body: Incoming) -> Result<Response> {
        let timeout = header(&head.headers, "connect-timeout-ms").and_then(|it| it.parse().ok());
        let timeout = timeout.filter(|it| *it > 0).map(Duration::from_millis);
        Ok(unary(match head.uri.path() {
            "/process.Process/Start" => {
                return self.start(only_message(body).await?, timeout).await;
            }
            "/process.Process/Connect" => {
                return self.connect(only_message(body).await?, timeout).await;
            }
            "/process.Process/StreamInput" => {
                let input = self.stream_input(connect::messages(body));
                let sent = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), input).await;
                return Ok(connect::stream_of_one(sent.map_err(|_| Failure::late())?));
            }
            "/process.Process/List" => self.list_processes().await,
            "/process.Process/SendInput" => self.send_input(message(body).await?).await,
            "/process.Process/CloseStdin" => self.close_stdin(message(body).await?).await,
            "/process.Process/SendSignal" => self.send_signal(message(body).await?).await,
            "/process.Process/Update" => self.resize(message(body).await?).await,
            "/filesystem.Filesystem/Stat" => self.stat(message(body).await?).await,
            "/filesystem.Filesystem/MakeDir" => self.make_dir(message(body).await?).await,
            "/filesystem.Filesystem/Move" => self.rename(message(body).await?).await,
            "/filesystem.Filesystem/ListDir" => self.list_dir(message(body).await?).await,
            "/filesystem.Filesystem/Remove" => self.remove(message(body).await?).await,
            "/filesystem.Filesystem/WatchDir" => {
                return self.watch(only_message(body).await?, timeout).await;
            }
            "/filesystem.Filesystem/CreateWatcher" => {
                self.create_watcher(message(body).await?).await
            }
            "/filesystem.Filesystem/GetWatcherEvents" => {
                self.read_watcher(message(body).await?).await
            }
            "/filesystem.Filesystem/RemoveWatcher" => {
                self.remove_watcher(message(body).await?).await
            }
            _ => return Err(not_served()),
        }))
    }

    pub(super) async fn for_user(self, user: String) -> Result<Self> {
        if user.is_empty() {
            return Ok(self);
        }
        let unknown = || {
            Failure::new(
                Kind::Unauthenticated,
                format!("invalid username: the sandbox has no user {user:?}"),
            )
        };
        let home = self.users().await?.home_of(&user).ok_or_else(unknown)?;
        Ok(Self { user, home, ..self })
    }

    /// A path as E2B reads it: `~`, and any that is relative, start at the user's home.
    pub(super) fn resolve(&self, path: &str) -> String {
        let path = if path == "~" {
            ""
        } else {
            path.strip_prefix("~/").map_or(path, |it| it.trim_start_matches('/'))
        };
        join(&self.home, path)
    }
}

/// Joins two paths, and takes `.` and `..` out as E2B does, without a look at links.
pub(super) fn join(dir: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in if path.starts_with('/') { "" } else { dir }.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

/// Only a share's, since a key would open any sandbox of its tenant.
pub(super) fn access_token(headers: &HeaderMap) -> Result<&str> {
    let token = header(headers, "x-access-token").filter(|it| it.starts_with(SHARE_PREFIX));
    token.ok_or_else(|| {
        Failure::new(
            Kind::Unauthenticated,
            "X-Access-Token must have the sandbox's envdAccessToken",
        )
    })
}

/// The SDKs name it as one who signs in.
fn user(headers: &HeaderMap) -> Result<String> {
    let Some(encoded) = header(headers, "authorization").and_then(|it| it.strip_prefix("Basic "))
    else {
        return Ok(String::new());
    };
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|it| String::from_utf8(it).ok());
    let name = text.and_then(|it| Some(it.split_once(':')?.0.to_owned()));
    name.ok_or_else(|| {
        Failure::new(Kind::Unauthenticated, "Authorization must be Basic, with a user's name")
    })
}

fn not_served() -> Failure {
    Failure::not_served("this call in a sandbox", "docs/e2b.md lists those that it serves")
}
