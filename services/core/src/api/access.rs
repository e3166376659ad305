//! The layer that lets a call in, by its key's role. Which tenants' things the caller can then access
//! is decided by `Caller`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tokio::time::Instant;
use tonic::Status;

use super::call::Call;
use super::cutoff::cut_off;
use super::rpcs::Policy;
use crate::error::{Error, Reason, Result};
use crate::operations::keys::Keys;

/// How long a call that waits for cleanups does so, if its caller set no deadline.
const DEFAULT_WAIT: Duration = Duration::from_secs(60);

/// It also cuts off a call whose key is revoked while it is open.
pub(super) async fn guard(State(keys): State<Arc<Keys>>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let (call, token) = match admit(&keys, &parts).await {
        Ok(admitted) => admitted,
        Err(refusal) => return refusal.into_http(),
    };
    parts.extensions.insert(call);
    let revocation = async move { keys.wait_until_revoked(&token).await };
    cut_off(next.run(Request::from_parts(parts, body)), revocation).await
}

async fn admit(keys: &Keys, request: &http::request::Parts) -> Result<(Call, String), Status> {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let wait = match header("grpc-timeout").and_then(parse_timeout) {
        Some(timeout) => timeout - (timeout / 5).min(Duration::from_secs(1)),
        None => DEFAULT_WAIT,
    };
    let deadline = Instant::now() + wait;

    let policy = Policy::of(request.uri.path()).ok_or_else(|| {
        Status::unimplemented("this server has no such call; reflection lists those that it has")
    })?;
    let token = header("authorization").and_then(|value| value.split_once(' '));
    let Some((_, token)) = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        let message = "the call has no key; send the header `authorization: Bearer <key>`";
        return Err(Error::new(Reason::Unauthenticated, message).into());
    };
    let caller = keys.authenticate(token.trim()).await?;
    if !caller.is_operator() {
        tracing::Span::current().record("tenant", caller.own_tenant());
    }
    if caller.scope.as_ref().is_some_and(|scope| !policy.admits(scope)) {
        let message = "the token of a preview, a share or a link cannot make this call; use a key";
        return Err(Error::new(Reason::PermissionDenied, message).into());
    }
    if caller.role < policy.role {
        let message = format!(
            "this call needs a key with the role {}, and this one's is {}",
            policy.role, caller.role
        );
        return Err(Error::new(Reason::PermissionDenied, message).into());
    }
    Ok((Call { caller, policy, deadline }, token.trim().to_owned()))
}

/// Reads gRPC's form of a timeout: up to eight digits, and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(60 * 60),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(crate::timestamps::whole_millis(unit.checked_mul(digits.parse().ok()?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        assert_eq!(parse_timeout("2M"), Some(Duration::from_secs(120)));
        assert_eq!(parse_timeout("119999872u"), Some(Duration::from_millis(119_999)));
        for text in ["", "S", "5", "-1S", "1é"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }
}
