//! The requests, replies and injected faults that all of the fake's routes share.

use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::header::SEC_WEBSOCKET_KEY;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

#[derive(Clone)]
pub(in crate::daytona) enum Effect {
    /// The request is not acted on.
    Refuse(u16, &'static str),
    /// It is acted on, and the connection breaks.
    LoseReply,
    /// A 429, with this header set to this many seconds.
    Limit(&'static str, u32),
    Redirect(String),
    /// A 200 whose body never ends.
    Flood,
}

pub(super) struct Fault {
    pub(super) route: &'static str,
    pub(super) times: usize,
    pub(super) effect: Effect,
}

#[derive(Serialize)]
pub(in crate::daytona) struct Call {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) query: Vec<(String, String)>,
    /// Null unless it is JSON.
    pub(super) body: Value,
    #[serde(skip)]
    pub(super) headers: HeaderMap,
}

#[derive(Serialize)]
pub(in crate::daytona) struct Exchange {
    #[serde(flatten)]
    pub(in crate::daytona) call: Call,
    pub(super) status: u16,
    pub(super) reply: Value,
    #[serde(skip)]
    pub(in crate::daytona) at: Instant,
}

impl Call {
    pub(in crate::daytona) fn matches(&self, route: &str) -> bool {
        let (method, pattern) = route.split_once(' ').unwrap();
        let (wanted, actual) = (pattern.split('/'), self.path.split('/'));
        method == self.method
            && wanted.clone().count() == actual.clone().count()
            && wanted.zip(actual).all(|(wanted, actual)| wanted == "*" || wanted == actual)
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn number(&self, name: &str, default: usize) -> usize {
        self.parameter(name).map_or(default, |it| it.parse::<f64>().unwrap() as usize)
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn text(&self, field: &str) -> &str {
        self.body[field].as_str().unwrap_or_default()
    }

    pub(super) fn no_route(&self) -> Refusal {
        Refusal(404, format!("Cannot {} {}", self.method, self.path))
    }
}

pub(super) enum Reply {
    Json(u16, Value),
    Empty(u16),
    Raw(Response),
}

pub(super) struct Refusal(pub(super) u16, pub(super) String);

pub(super) type Answer = Result<Reply, Refusal>;

pub(super) fn ok(body: Value) -> Answer {
    Ok(Reply::Json(200, body))
}

pub(super) fn refuse<T>(status: u16, message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal(status, message.into()))
}

pub(super) type Socket = WebSocketStream<TokioIo<hyper::upgrade::Upgraded>>;

/// Accepts a WebSocket, and serves it in a task of its own.
pub(super) fn upgrade<F: Future<Output: Send> + Send>(
    request: Request,
    serve: impl FnOnce(Socket) -> F + Send + 'static,
) -> Answer {
    let accept = derive_accept_key(request.headers()[SEC_WEBSOCKET_KEY].as_bytes());
    tokio::spawn(async move {
        let upgraded = tokio::time::timeout(Duration::from_secs(60), hyper::upgrade::on(request));
        if let Ok(Ok(io)) = upgraded.await {
            serve(WebSocketStream::from_raw_socket(TokioIo::new(io), Role::Server, None).await)
                .await;
        }
    });
    let headers =
        [("connection", "Upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)];
    Ok(Reply::Raw((StatusCode::SWITCHING_PROTOCOLS, headers).into_response()))
}
