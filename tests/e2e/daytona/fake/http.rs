//! What every request goes through: its key, the faults on order, and the record.

use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, SEC_WEBSOCKET_KEY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::{Shared, toolbox};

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
    status: u16,
    reply: Value,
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

pub(super) async fn handle(State(world): State<Shared>, request: Request) -> Response {
    let (at, (parts, mut rest)) = (Instant::now(), request.into_parts());
    let mut body = Value::Null;
    if parts.headers.get(CONTENT_TYPE).is_some_and(|it| it == "application/json") {
        let bytes = to_bytes(std::mem::take(&mut rest), usize::MAX).await.unwrap_or_default();
        body = serde_json::from_slice(&bytes).unwrap_or_default();
    }
    let mut call = Call {
        method: parts.method.to_string(),
        path: parts.uri.path().into(),
        query: Query::try_from_uri(&parts.uri).unwrap().0,
        headers: parts.headers.clone(),
        body,
    };
    let effect =
        world.lock().faults.iter_mut().find(|it| it.times > 0 && call.matches(it.route)).map(
            |it| {
                it.times -= 1;
                it.effect.clone()
            },
        );
    let raw = |response: Response| Ok(Reply::Raw(response));
    let answer = match &effect {
        None | Some(Effect::LoseReply) => {
            route(&world, &call, Request::from_parts(parts, rest)).await
        }
        Some(Effect::Refuse(status, message)) => refuse(*status, *message),
        Some(Effect::Limit(header, seconds)) => {
            raw((StatusCode::TOO_MANY_REQUESTS, [(*header, seconds.to_string())]).into_response())
        }
        Some(Effect::Redirect(to)) => raw(axum::response::Redirect::temporary(to).into_response()),
        Some(Effect::Flood) => {
            let spaces = futures::stream::repeat(Ok::<_, String>(&[b' '; 1 << 16][..]));
            raw(Body::from_stream(spaces).into_response())
        }
    };
    let code = |status| StatusCode::from_u16(status).unwrap();
    let (response, reply) = match answer {
        Ok(Reply::Raw(response)) => (response, Value::Null),
        Ok(Reply::Empty(status)) => (code(status).into_response(), Value::Null),
        Ok(Reply::Json(status, body)) => ((code(status), axum::Json(&body)).into_response(), body),
        Err(Refusal(status, message)) => {
            let error = code(status).canonical_reason();
            let body = json!({"statusCode": status, "error": error, "message": message, "path": call.path});
            ((code(status), axum::Json(&body)).into_response(), body)
        }
    };
    if let Some(Value::String(input)) = call.body.get_mut("data") {
        *input = input.chars().take(20).collect();
    }
    world.lock().traffic.push(Exchange { call, status: response.status().as_u16(), reply, at });
    match effect {
        Some(Effect::LoseReply) => {
            let broken = futures::stream::iter([Err::<Vec<u8>, _>("the reply is lost")]);
            Body::from_stream(broken).into_response()
        }
        _ => response,
    }
}

async fn route(world: &Shared, call: &Call, request: Request) -> Answer {
    let path: Vec<_> = call.path.split('/').skip(1).collect();
    if !["api", "toolbox"].contains(&path[0]) {
        return Ok(Reply::Raw(Html("<title>Daytona</title>").into_response()));
    }
    let token = call.header(AUTHORIZATION.as_str()).and_then(|it| it.strip_prefix("Bearer "));
    let Some(key) = token.and_then(|it| world.lock().keys.get(it).cloned()) else {
        return refuse(401, format!("Invalid credentials: {}", token.unwrap_or_default()));
    };
    match path[..] {
        ["api", ref rest @ ..] => world.lock().api(&key, call, rest),
        [_, id, ref rest @ ..] => toolbox::route(world, &key, id, call, rest, request).await,
        _ => Err(call.no_route()),
    }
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
