//! The Connect protocol, in JSON. In a stream, each message follows a byte of flags and its length.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use http::{HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};
use tokio_util::io::StreamReader;

use super::failure::{Failure, Result};
use super::json;
use crate::body::Response;

pub(super) const STREAM_TYPE: &str = "application/connect+json";
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const END_OF_STREAM: u8 = 2;
/// Sooner than the SDKs ask for, and than proxies give up.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);

/// The request of a unary call.
pub(super) async fn message<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    json::parse(&json::read(body, MAX_MESSAGE_BYTES).await?)
}

/// The requests of a call that streams either way.
pub(super) fn messages<T: DeserializeOwned>(body: Incoming) -> impl Stream<Item = Result<T>> {
    let mut reader = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    let cut = |error| Failure::invalid(format!("the request was cut: {error}"));
    async_stream::try_stream! {
        let mut flags = [0];
        while reader.read(&mut flags).await.map_err(cut)? > 0 {
            let length = reader.read_u32().await.map_err(cut)?;
            if flags != [0] || length as usize > MAX_MESSAGE_BYTES {
                Err(Failure::invalid("a message must be JSON of at most 16 MiB, and not compressed"))?;
            }
            let mut message = vec![0; length as usize];
            reader.read_exact(&mut message).await.map_err(cut)?;
            yield json::parse(&message)?;
        }
    }
}

/// The request of a call whose responses stream.
pub(super) async fn only_message<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    pin!(messages(body))
        .try_next()
        .await?
        .ok_or_else(|| Failure::invalid("the request has no message"))
}

pub(super) fn unary(outcome: Result<Value>) -> Response {
    match outcome {
        Ok(response) => json::respond(StatusCode::OK, &response),
        Err(failure) => json::respond(failure.status(), &failure.for_connect()),
    }
}

/// `keepalive` is sent while `responses` is quiet.
pub(super) fn stream(
    responses: impl Stream<Item = Result<Value>> + Send + 'static,
    keepalive: Value,
    timeout: Option<Duration>,
) -> Response {
    let deadline = timeout.and_then(|it| Instant::now().checked_add(it));
    let frames = async_stream::stream! {
        let mut responses = pin!(responses);
        let end = loop {
            let now = Instant::now();
            let wake = deadline.into_iter().fold(now + KEEPALIVE_INTERVAL, Instant::min);
            if wake <= now {
                break json!({"error": Failure::late().for_connect()});
            }
            match timeout_at(wake, responses.next()).await {
                Err(_quiet) => yield frame(0, &keepalive),
                Ok(Some(Ok(response))) => yield frame(0, &response),
                Ok(Some(Err(failure))) => break json!({"error": failure.for_connect()}),
                Ok(None) => break json!({}),
            }
        };
        yield frame(END_OF_STREAM, &end);
    };
    let mut response = Response::new(StreamBody::new(frames.map(Ok)).boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(STREAM_TYPE));
    response
}

/// For a call that streams, and has one response or none.
pub(super) fn stream_of_one(outcome: Result<Value>) -> Response {
    stream(futures::stream::iter([outcome]), Value::Null, None)
}

fn frame(flags: u8, message: &Value) -> Frame<Bytes> {
    let text = message.to_string();
    Frame::data([&[flags][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into())
}
