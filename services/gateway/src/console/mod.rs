//! The console: static pages, and the public API in JSON for their scripts.
//!
//! The pages are the files in `console/`, beside this crate's `src`. Every call goes to the core with the
//! session's token, so the core alone decides what is allowed.

mod assets;
mod calls;
mod failure;
mod session;
mod shared_reads;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use leasehold_client::Client;
use leasehold_client::v1::{GetSessionRequest, GetUsageRequest};
use leasehold_transport::ConsoleUrl;

use self::calls::{Call, Kind};
use self::failure::{Failure, Result};
use self::session::Site;
use self::shared_reads::SharedReads;
use crate::body::{Error, Response};
use crate::preview::host_of;

const ROOT: &str = "/console/";
const MAX_REQUEST_BYTES: usize = 1 << 20;
const JSON: &str = "application/json";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";
const ON_EVERY_RESPONSE: [(&str, &str); 7] = [
    ("cache-control", "no-store"),
    ("content-security-policy", POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

pub(crate) struct Console {
    /// It has no key.
    client: Client,
    url: ConsoleUrl,
    reads: SharedReads,
}

impl Console {
    pub(crate) fn new(client: Client, url: ConsoleUrl) -> Self {
        Self { client, url, reads: SharedReads::default() }
    }

    pub(crate) fn serves<B>(&self, request: &Request<B>) -> bool {
        let path = request.uri().path();
        (matches!(path, "/" | "/console") || path.starts_with(ROOT))
            && host_of(request).is_some_and(|host| self.url.is_at(&host))
    }

    pub(crate) async fn serve(&self, request: Request<Incoming>) -> Response {
        let path = request.uri().path().strip_prefix(ROOT).map(String::from);
        let mut response = match path {
            Some(path) if request.method() == Method::POST => {
                self.post(&path, request).await.unwrap_or_else(Failure::into_response)
            }
            Some(path) => assets::get(&path),
            None => {
                let mut redirect = with_status(StatusCode::TEMPORARY_REDIRECT, Response::default());
                redirect.headers_mut().insert(header::LOCATION, HeaderValue::from_static(ROOT));
                redirect
            }
        };
        for (name, value) in ON_EVERY_RESPONSE {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn post(&self, path: &str, request: Request<Incoming>) -> Result<Response> {
        let site = Site::of(&self.url, &request)?;
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
        let body =
            body.map_err(|_| Failure::invalid("the request is cut, or is over 1 MiB"))?.to_bytes();
        if path == "api/sign-in" {
            return site.sign_in(&self.client, &body).await;
        }
        let client = self.client.with_key(&site.token(&head.headers)?)?;
        if path == "api/sign-out" {
            return site.sign_out(&client).await;
        } else if path == "api/usage.csv" {
            return usage_csv(&client, &body).await;
        }
        let call = Call::parse(path.strip_prefix("api/").unwrap_or_default(), &body)?;
        let json = match call.kind {
            Kind::Stream => return call.stream(&client).await,
            Kind::Own => call.json(&client).await?,
            Kind::Shared => {
                // This also refuses a session that has ended.
                let caller =
                    client.sessions().get_session(GetSessionRequest {}).await?.into_inner();
                let wants_fresh =
                    head.headers.get(header::CACHE_CONTROL).is_some_and(|it| it == "no-cache");
                self.reads.get(&caller, call.identity(), wants_fresh, call.json(&client)).await?
            }
        };
        Ok(respond(JSON, json))
    }
}

async fn usage_csv(client: &Client, body: &[u8]) -> Result<Response> {
    let request = Call::parse("UsageService/GetUsage", body)?.request;
    let request: GetUsageRequest = request.transcode_to().map_err(Failure::invalid)?;
    let report = client.usage().get_usage(request.clone()).await?.into_inner();
    let csv = crate::usage_csv(&request.group_by, &report).map_err(Failure::invalid)?;
    Ok(respond("text/csv; charset=utf-8", csv))
}

fn respond(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).map_err(Error::from).boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn with_status(status: StatusCode, mut response: Response) -> Response {
    *response.status_mut() = status;
    response
}
