//! What every request goes through: injected faults, authentication, routing and the traffic log.

use std::time::Instant;

use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::response::{Html, IntoResponse, Response};
use serde_json::{Value, json};

use super::http::{Answer, Call, Effect, Exchange, Refusal, Reply, refuse};
use super::toolbox;
use super::world::Shared;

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
