//! Signing in and out, and telling the console's own requests from forged ones.
//!
//! A session's token is split in two. One half is a cookie, which no script can read. The other, the *proof*,
//! is in the origin's local storage, and is sent as a header. So a forged request lacks the proof, and so does
//! a server on another port of the same host, to which browsers also send the cookie.

use http::{HeaderMap, HeaderValue, Request, header};
use leasehold_client::Client;
use leasehold_client::v1::{EndSessionRequest, ErrorReason, SignInRequest};
use leasehold_transport::ConsoleUrl;
use serde::Deserialize;
use serde_json::json;

use super::failure::{Failure, Result};
use super::{JSON, respond};
use crate::body::Response;
use crate::preview::host_of;

const PROOF_HEADER: &str = "leasehold-proof";
const PROOF_LEN: usize = 32;
/// Longer than a session lasts.
const COOKIE_SECONDS: u32 = 24 * 60 * 60;

/// The console, as a request that came from it names it.
pub(super) struct Site {
    cookie: String,
    attributes: &'static str,
}

#[derive(Deserialize)]
struct SignIn {
    token: String,
}

impl Site {
    pub(super) fn of<B>(url: &ConsoleUrl, request: &Request<B>) -> Result<Self> {
        let origin = request.headers().get(header::ORIGIN);
        let host = host_of(request)
            .filter(|host| origin.is_some_and(|it| *it == format!("{}://{host}", url.scheme())));
        let host = host.ok_or_else(|| {
            let message =
                "the request is not from the console; open that at the gateway's --console-url";
            Failure::new(ErrorReason::PermissionDenied, message)
        })?;
        // No other host can set a cookie that has this prefix.
        let (prefix, attributes) = match url.scheme() {
            "https" => ("__Host-", "Secure; Path=/"),
            _ => ("", "Path=/console/api/"),
        };
        Ok(Self {
            cookie: format!("{prefix}leasehold-{}", host.port_u16().unwrap_or_default()),
            attributes,
        })
    }

    pub(super) fn token(&self, headers: &HeaderMap) -> Result<String> {
        let lines = headers
            .get_all(header::COOKIE)
            .iter()
            .filter_map(|it| std::str::from_utf8(it.as_bytes()).ok());
        let mut cookies =
            lines.flat_map(|it| it.split(';')).filter_map(|it| it.trim().split_once('='));
        let half = cookies.find(|(name, value)| {
            *name == self.cookie && value.starts_with(ConsoleUrl::SESSION_PREFIX)
        });
        let proof = headers
            .get(PROOF_HEADER)
            .and_then(|it| it.to_str().ok())
            .filter(|it| it.len() == PROOF_LEN);
        let signed_out = || Failure::new(ErrorReason::Unauthenticated, "you are not signed in");
        half.zip(proof).map(|((_, half), proof)| format!("{half}{proof}")).ok_or_else(signed_out)
    }

    pub(super) async fn sign_in(&self, client: &Client, body: &[u8]) -> Result<Response> {
        let link = serde_json::from_slice(body)
            .ok()
            .filter(|it: &SignIn| it.token.starts_with(ConsoleUrl::SIGN_IN_PREFIX));
        let link =
            link.ok_or_else(|| Failure::invalid("this is no link of `leasehold console`"))?;
        let token = client
            .with_key(&link.token)?
            .sessions()
            .sign_in(SignInRequest {})
            .await?
            .into_inner()
            .token;
        let (half, proof) =
            token.split_at_checked(token.len().saturating_sub(PROOF_LEN)).unwrap_or_default();
        self.with_cookie(half, COOKIE_SECONDS, respond(JSON, json!({"proof": proof}).to_string()))
    }

    pub(super) async fn sign_out(&self, client: &Client) -> Result<Response> {
        client.sessions().end_session(EndSessionRequest {}).await?;
        self.with_cookie("", 0, respond(JSON, "{}"))
    }

    fn with_cookie(&self, value: &str, seconds: u32, mut response: Response) -> Result<Response> {
        let Self { cookie, attributes } = self;
        let cookie =
            format!("{cookie}={value}; HttpOnly; SameSite=Strict; Max-Age={seconds}; {attributes}");
        response
            .headers_mut()
            .insert(header::SET_COOKIE, HeaderValue::try_from(cookie).map_err(Failure::invalid)?);
        Ok(response)
    }
}
