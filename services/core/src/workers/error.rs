//! Why a call to a worker did not succeed, and what may be concluded from that.

use std::error::Error as _;
use std::time::Duration;

use leasehold_proto::provider::v1::{ERROR_DOMAIN, ErrorReason};
use tonic::{Code, ConnectError, Status};
use tonic_types::StatusExt;

use crate::error::{Error, Reason};
use crate::store;
use crate::timestamps::whole_millis;

const MAX_MESSAGE_CHARS: usize = 1000;
/// A worker cannot put off a retry for longer.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug)]
pub(crate) enum CallError {
    /// The worker never heard of the call.
    NotSent(Error),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) reason: ErrorReason,
    provider: String,
    /// In the worker's words, without secrets.
    message: String,
    retry_after: Option<Duration>,
}

impl CallError {
    pub(crate) fn new(reason: ErrorReason, provider: &str, message: impl Into<String>) -> Self {
        let (provider, message) = (provider.to_owned(), message.into());
        Self::Failed(Failure { reason, provider, message, retry_after: None })
    }

    /// An answer that breaks the contract proves nothing, so it counts as no answer.
    pub(crate) fn invalid_response(provider: &str, what: &str) -> Self {
        Self::new(ErrorReason::Transient, provider, format!("its worker answered with {what}"))
    }

    pub(crate) fn not_ready(provider: &str, cause: &str) -> Self {
        let message = format!(
            "no worker of the provider {provider} is ready ({cause}); start one, or correct its \
             address with `leasehold provider update`"
        );
        Self::NotSent(Error::new(Reason::WorkerNotReady, message).with("provider", provider))
    }

    pub(crate) fn from_status(provider: &str, status: &Status, secrets: &[String]) -> Self {
        let causes = || std::iter::successors(status.source(), |cause| (*cause).source());
        if causes().any(|cause| cause.is::<ConnectError>()) {
            return Self::not_ready(provider, &root_cause(status));
        }
        let info = status.get_details_error_info().filter(|info| info.domain == ERROR_DOMAIN);
        let reason = match info.and_then(|info| ErrorReason::from_short_name(&info.reason)) {
            Some(reason) if reason != ErrorReason::Unspecified => reason,
            _ if status.code() == Code::Unimplemented => ErrorReason::Unsupported,
            _ => ErrorReason::Transient,
        };
        let delay = status.get_details_retry_info().and_then(|info| info.retry_delay);
        Self::Failed(Failure {
            reason,
            provider: provider.to_owned(),
            message: scrub(&root_cause(status), secrets),
            retry_after: delay.map(|delay| whole_millis(delay.min(MAX_RETRY_DELAY))),
        })
    }

    pub(crate) fn reason(&self) -> Option<ErrorReason> {
        match self {
            Self::NotSent(_) => None,
            Self::Failed(failure) => Some(failure.reason),
        }
    }

    /// The form in which the ledger keeps it.
    pub(crate) fn summary(self) -> String {
        Error::from(self).summary()
    }

    /// Whether the call may yet take effect.
    pub(crate) fn may_take_effect(&self) -> bool {
        self.reason() == Some(ErrorReason::Transient)
    }

    /// Whether the same call is worth sending again soon.
    pub(crate) fn is_retryable(&self) -> bool {
        matches!(self.reason(), None | Some(ErrorReason::Transient | ErrorReason::TooLate))
    }

    /// `wait`, or longer if the provider asked for that.
    pub(crate) fn wait_at_least(&self, wait: Duration) -> Duration {
        match self {
            Self::Failed(Failure { retry_after: Some(asked), .. }) => wait.max(*asked),
            _ => wait,
        }
    }

    /// For a destroy. A worker that has none gets an error reason of its own.
    pub(crate) fn into_destroy_error(self, provider: &str) -> Error {
        if self.reason() != Some(ErrorReason::Unsupported) {
            return self.into();
        }
        let message = format!(
            "the worker of the provider {provider} has no destroy, so its sandboxes would leak; \
             run a worker that has one"
        );
        Error::new(Reason::TeardownUnsupported, message).with("provider", provider)
    }

    /// The provider's reason, if this is evidence that the sandbox will never run again.
    pub(crate) fn unrecoverable_cause(&self) -> Option<&str> {
        let Self::Failed(failure) = self else { return None };
        match failure.reason {
            ErrorReason::NotFound => Some("the provider no longer has it"),
            ErrorReason::Unrecoverable => Some(or_unknown(&failure.message)),
            _ => None,
        }
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::NotSent(error)
    }
}

impl From<store::Error> for CallError {
    fn from(error: store::Error) -> Self {
        Self::NotSent(error.into())
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        use ErrorReason::*;
        let Failure { reason, provider, message, retry_after } = match error {
            CallError::NotSent(error) => return error,
            CallError::Failed(failure) => failure,
        };
        let (reason, remedy) = match reason {
            Unspecified | Transient | NotRunning => (Reason::ProviderUnavailable, "try again"),
            TooLate => (Reason::ProviderUnavailable, "if this recurs, check the worker's clock"),
            Quota => (Reason::ProviderQuota, "make room at the provider, or ask for less"),
            Credentials => (
                Reason::ProviderCredentials,
                "check the environment's secrets and the provider's token",
            ),
            BadConfig => (Reason::InvalidConfig, "correct it with `leasehold env update`"),
            Unsupported => (Reason::CapabilityUnsupported, "use a provider that can do this"),
            AccountMismatch => (
                Reason::AccountMismatch,
                "give the secret, or the worker, a credential of the original account",
            ),
            NotFound | Unrecoverable => (Reason::ProviderRefused, "see the worker's log"),
            ProgramNotFound => (Reason::ProgramNotFound, "check its name and the sandbox's PATH"),
            InvalidRequest => (Reason::InvalidArgument, "correct the request"),
            FileNotFound => (Reason::FileNotFound, "check the path"),
            FileError => (Reason::FileError, "put that right in the sandbox, and try again"),
            LimitExceeded => (Reason::SyncLimitExceeded, "move less at a time"),
            DigestMismatch => (Reason::TransferIncomplete, "send all of it"),
        };
        let message = format!("provider {provider}: {}; {remedy}", or_unknown(&message));
        Self::new(reason, message).with("provider", provider).with_details(|details| {
            if retry_after.is_some() {
                details.set_retry_info(retry_after);
            }
        })
    }
}

pub(super) fn or_unknown(reason: &str) -> &str {
    if reason.is_empty() { "unknown error" } else { reason }
}

/// For a failure of the transport, the message alone says little more than "transport error".
pub(super) fn root_cause(status: &Status) -> String {
    let root = std::iter::successors(status.source(), |cause| (*cause).source()).last();
    root.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// Makes a worker's text fit to store and show: short, on one line, and without secrets.
pub(crate) fn scrub(text: &str, secrets: &[String]) -> String {
    // Longest first, or a secret that contains another would survive in part.
    let mut secrets: Vec<_> = secrets.iter().filter(|secret| !secret.is_empty()).collect();
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let mut scrubbed = String::new();
    let mut rest = text;
    for _ in 0..MAX_MESSAGE_CHARS {
        if let Some(after) = secrets.iter().find_map(|secret| rest.strip_prefix(secret.as_str())) {
            scrubbed.push_str("[redacted]");
            rest = after;
        } else if let Some(next) = rest.chars().next() {
            scrubbed.push(if next.is_control() { ' ' } else { next });
            rest = &rest[next.len_utf8()..];
        }
    }
    scrubbed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_text_loses_secrets_control_characters_and_excess() {
        let secrets = ["key".to_owned(), "key-long".to_owned(), String::new()];
        assert_eq!(scrub("bad key-long\0or\nkey", &secrets), "bad [redacted] or [redacted]");
        assert_eq!(scrub(&"é".repeat(5000), &secrets).chars().count(), MAX_MESSAGE_CHARS);
    }

    #[test]
    fn a_bare_not_found_is_no_evidence() {
        let error = CallError::from_status("p", &Status::not_found("no route"), &[]);
        assert!(error.unrecoverable_cause().is_none() && error.may_take_effect());
    }
}
