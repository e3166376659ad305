//! Converts the API server's errors to the plugin API's, and keeps the cluster's message.

use std::fmt::Display;
use std::time::Duration;

use leasehold_sdk::{Error, Result};

/// The API server gives up on a request after a minute, and so do we.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Awaits one request to the API server, with a timeout. `action` completes "cannot ...".
pub(crate) async fn call<T>(
    action: impl Display,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| classify(action, &error)),
        Err(_) => Err(Error::transient(format!("cannot {action}: the API server does not answer"))),
    }
}

fn classify(action: impl Display, error: &kube::Error) -> Error {
    let kube::Error::Api(status) = error else {
        let mut cause: &dyn std::error::Error = error;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        return Error::transient(format!("cannot {action}: {cause}"));
    };
    let message = format!("cannot {action}: {}", status.message);
    // RBAC, quotas and admission all answer 403, and differ only in their message.
    let says = |words| status.message.contains(words);
    match status.code {
        401 => Error::credentials(message),
        403 if says("exceeded quota") => Error::quota(message),
        403 if says("status unknown for quota") => Error::transient(message),
        403 if says("User \"") && says("cannot ") => Error::credentials(format!(
            "{message}; bind the worker to the Role in deploy/kubernetes-worker"
        )),
        400 | 403 | 404 | 422 => Error::bad_config(message),
        _ => match status.details.as_ref().map_or(0, |details| details.retry_after_seconds) {
            0 => Error::transient(message),
            seconds => Error::transient(message).retry_after(Duration::from_secs(seconds.into())),
        },
    }
}
