//! Sends one request: adds the key, obeys the rate limit, retries, and bounds the response.

use std::sync::Arc;
use std::time::Duration;

use leasehold_sdk::NotAfter;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::rate_limit::{LONGEST_WAIT, TokenBucket};
use super::{Failure, Kind, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Daytona holds the answer to a create, a start or a recover for up to 30 s.
const TIMEOUT: Duration = Duration::from_secs(50);
const MAX_BODY_BYTES: usize = 8 << 20;
const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(15 * 60);

/// A client that follows no redirect and repeats nothing by itself.
pub(crate) fn client(use_proxies: bool) -> reqwest::Result<Client> {
    // This fails only if a provider is installed already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder()
        .user_agent(concat!("leasehold/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_TIMEOUT)
        // WebSockets need it.
        .http1_only();
    if use_proxies { builder } else { builder.no_proxy() }.build()
}

/// An API key that fits in a header.
#[derive(Clone)]
pub(crate) struct Key(Arc<SecretString>);

impl Key {
    /// Trims a byte order mark and whitespace. None unless it is one word of printable ASCII.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let word = text.trim_start_matches('\u{feff}').trim();
        let fits = !word.is_empty() && word.bytes().all(|it| it.is_ascii_graphic());
        fits.then(|| Self(Arc::new(word.into())))
    }

    pub(crate) fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

/// An address that may be sent a key.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) client: Client,
    pub(super) base: Url,
    pub(super) key: Key,
}

impl Endpoint {
    /// `action` completes "cannot ...". Each part of `path` is encoded as one segment.
    pub(super) fn request(
        &self,
        action: &'static str,
        method: Method,
        path: &[&str],
    ) -> Request<'_> {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        Request {
            is_idempotent: method == Method::GET,
            builder: self.client.request(method, url).bearer_auth(self.key.expose()),
            key: &self.key,
            action,
            bucket: None,
            not_after: NotAfter::NEVER,
            limit: TIMEOUT,
        }
    }
}

pub(super) struct Request<'a> {
    builder: RequestBuilder,
    key: &'a Key,
    action: &'static str,
    bucket: Option<&'a TokenBucket>,
    not_after: NotAfter,
    limit: Duration,
    is_idempotent: bool,
}

impl<'a> Request<'a> {
    pub(super) fn with(self, edit: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { builder: edit(self.builder), ..self }
    }

    pub(super) fn query(self, name: &str, value: impl Serialize) -> Self {
        self.with(|it| it.query(&[(name, value)]))
    }

    pub(super) fn body(self, body: &impl Serialize) -> Self {
        self.with(|it| it.json(body))
    }

    pub(super) fn limited_by(self, bucket: &'a TokenBucket) -> Self {
        Self { bucket: Some(bucket), ..self }
    }

    /// Checked after every wait, just before the request goes.
    pub(super) fn not_after(self, not_after: NotAfter) -> Self {
        Self { not_after, ..self }
    }

    /// How long the answer may take to begin.
    pub(super) fn timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// It may be sent again if its answer is lost.
    pub(super) fn idempotent(self) -> Self {
        Self { is_idempotent: true, ..self }
    }

    pub(super) async fn json<T: DeserializeOwned>(self) -> Result<T> {
        let action = self.action;
        // serde's own message would quote the body.
        serde_json::from_slice(&self.bytes().await?).map_err(|_| {
            Failure::new(Kind::Unknown, action, "the answer is not what Daytona's v0 API gives")
        })
    }

    pub(super) async fn bytes(self) -> Result<Vec<u8>> {
        let action = self.action;
        read(action, self.send().await?).await
    }

    pub(super) async fn done(self) -> Result<()> {
        self.bytes().await.map(drop)
    }

    /// A successful answer, whose body is yet to be read.
    pub(super) async fn send(self) -> Result<Response> {
        for _ in 1..TRIES {
            // A body that streams can go only once.
            let Some(builder) = self.builder.try_clone() else { break };
            let answer = Self { builder, ..self }.send_once().await;
            match answer.as_ref().map_err(|failure| failure.kind) {
                Err(Kind::RateLimited(wait)) if wait <= LONGEST_WAIT => sleep(wait).await,
                Err(Kind::Unknown) if self.is_idempotent => sleep(RETRY_PAUSE).await,
                _ => return answer,
            }
        }
        self.send_once().await
    }

    async fn send_once(self) -> Result<Response> {
        let Self { builder, key, action, bucket, not_after, limit, .. } = self;
        let limited =
            |wait| Failure::new(Kind::RateLimited(wait), action, "the rate limit is reached");
        if let Some(bucket) = bucket {
            bucket.acquire().await.map_err(limited)?;
        }
        not_after.check().map_err(|late| Failure::new(Kind::TooLate, action, late))?;
        let response = bounded(action, limit, builder.send()).await?;
        let status = response.status();
        tracing::debug!(action, status = status.as_u16(), "Daytona answered");
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        if status == StatusCode::TOO_MANY_REQUESTS {
            let wait = retry_after(response.headers());
            bucket.inspect(|bucket| bucket.pause_for(wait));
            return Err(limited(wait));
        }
        let body = read(action, response).await.unwrap_or_default();
        let message = message(&body).map(|text| text.replace(key.expose(), "[the key]"));
        Err(Failure::from_status(action, status, message.as_deref()))
    }
}

/// The next bytes of a body. One that ends early is a failure.
pub(super) async fn chunk(
    action: &'static str,
    response: &mut Response,
) -> Result<Option<bytes::Bytes>> {
    bounded(action, TIMEOUT, response.chunk()).await
}

async fn bounded<T>(
    action: &'static str,
    limit: Duration,
    step: impl Future<Output = reqwest::Result<T>>,
) -> Result<T> {
    let silent =
        |_| Failure::new(Kind::Unknown, action, format!("Daytona was silent for {limit:?}"));
    timeout(limit, step).await.map_err(silent)?.map_err(|error| Failure::no_response(action, error))
}

async fn read(action: &'static str, mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(bytes) = chunk(action, &mut response).await? {
        if body.len() + bytes.len() > MAX_BODY_BYTES {
            return Err(Failure::new(Kind::Unknown, action, "the answer is larger than 8 MiB"));
        }
        body.extend_from_slice(&bytes);
    }
    Ok(body)
}

/// An error's text. It is in `message`, except on the terminal's and the upload's routes.
fn message(body: &[u8]) -> Option<String> {
    let body: Value = serde_json::from_slice(body).ok()?;
    [&body["message"], &body["errors"][0], &body["error"]]
        .into_iter()
        .find_map(|it| Some(it.as_str()?.to_owned()))
}

/// The header's name may have a suffix, as in `retry-after-sandbox-create`.
fn retry_after(headers: &HeaderMap) -> Duration {
    let asked = headers.iter().filter(|(name, _)| name.as_str().starts_with("retry-after"));
    let seconds = asked.filter_map(|(_, value)| value.to_str().ok()?.trim().parse().ok());
    let longest = seconds.filter_map(|it| Duration::try_from_secs_f64(it).ok()).max();
    longest.unwrap_or(DEFAULT_RETRY_AFTER).clamp(RETRY_PAUSE, MAX_RETRY_AFTER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_retry_after_gives_a_sane_wait() {
        for (name, value, wait) in [
            ("retry-after", "7", Duration::from_secs(7)),
            ("retry-after-sandbox-create", "1.5", Duration::from_millis(1500)),
            ("retry-after", "0", RETRY_PAUSE),
            ("retry-after", "99999999999", MAX_RETRY_AFTER),
            ("retry-after", "-1", DEFAULT_RETRY_AFTER),
            ("retry-after", "Fri, 31 Dec 1999 23:59:59 GMT", DEFAULT_RETRY_AFTER),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(retry_after(&headers), wait, "{name}: {value}");
        }
    }
}
