//! Requests and responses in JSON.

use bytes::Bytes;
use http::{HeaderValue, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::failure::{Failure, Result};
use crate::body::{Error, Response};

/// For the control API, which reads a request before the core has seen its key.
const MAX_BODY_BYTES: usize = 1 << 20;

pub(super) async fn body<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    parse(&read(body, MAX_BODY_BYTES).await?)
}

pub(super) async fn read(body: Incoming, limit: usize) -> Result<Bytes> {
    let cut = |error| {
        Failure::invalid(format!(
            "the request must arrive whole, and have at most {} MiB: {error}",
            limit >> 20
        ))
    };
    Ok(Limited::new(body, limit).collect().await.map_err(cut)?.to_bytes())
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = if bytes.is_empty() { b"{}" } else { bytes };
    serde_json::from_slice(text)
        .map_err(|error| Failure::invalid(format!("the request's JSON is not valid: {error}")))
}

pub(super) fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|error| Failure::invalid(format!("the request's query is not valid: {error}")))
}

pub(super) fn respond(status: StatusCode, value: &Value) -> Response {
    let mut response =
        empty(status).map(|_| Full::from(value.to_string()).map_err(Error::from).boxed_unsync());
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub(super) fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// One page of a list that is sorted by its keys. A page's token is the last key of the one before.
pub(super) fn page(
    items: Vec<(String, Value)>,
    limit: Option<usize>,
    token: Option<String>,
    is_ascending: bool,
) -> Response {
    let (mut items, limit) = (items, limit.unwrap_or(100).clamp(1, 1000));
    items.retain(|(key, _)| {
        token.as_ref().is_none_or(|last| key != last && (key > last) == is_ascending)
    });
    items.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
    let next = items.get(limit).and_then(|_| HeaderValue::try_from(&items[limit - 1].0).ok());
    let mut response =
        respond(StatusCode::OK, &items.into_iter().take(limit).map(|(_, it)| it).collect());
    response
        .headers_mut()
        .extend(next.map(|it| (header::HeaderName::from_static("x-next-token"), it)));
    response
}
