//! Turns the API server's refusals into the plugin API's typed errors, in the cluster's own words.

use std::fmt::Display;
use std::time::Duration;

use leasehold_sdk::{Error, Result};

/// The API server gives up on a request after a minute, and so do we.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Waits for the answer to one request.
pub(crate) async fn ask<T>(
    action: impl Display,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| classify(action, &error)),
        Err(_) => Err(Error::transient(format!("cannot {action}: the API server does not answer"))),
    }
}

pub(crate) fn classify(action: impl Display, error: &kube::Error) -> Error {
    let kube::Error::Api(status) = error else {
        let mut cause: &dyn std::error::Error = error;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        return Error::transient(format!("cannot {action}: {cause}"));
    };
    let message = format!("cannot {action}: {}", status.message);
    // RBAC, quotas and admission all answer 403, and differ only in their words.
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

/// Whether the API server refused with this HTTP status.
pub(crate) fn is_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}
