//! A failed call, and which failures are worth sending again.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use leasehold_proto::v1::{ERROR_DOMAIN, ErrorReason};
use tonic::{Code, Status};
use tonic_types::{ErrorInfo, StatusExt};

/// The outcome of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. The `Status` of a generated client converts into one.
#[derive(Clone, Debug)]
pub struct Error(Status);

impl Error {
    /// Leasehold's reason. `None` if the failure was the connection's, or is newer than this client.
    pub fn reason(&self) -> Option<ErrorReason> {
        ErrorReason::from_short_name(&self.info()?.reason)
    }

    /// A value that the reason comes with, such as `lease_id`.
    pub fn metadata(&self, key: &str) -> Option<String> {
        self.info()?.metadata.remove(key)
    }

    /// The gRPC status, with all its details.
    pub fn status(&self) -> &Status {
        &self.0
    }

    /// How long the server asks for before the call is sent again, if that is worth doing.
    pub fn retry_delay(&self) -> Option<Duration> {
        self.0.get_details_retry_info()?.retry_delay
    }

    /// Whether the server could not be reached, or the connection broke.
    pub fn is_disconnect(&self) -> bool {
        self.info().is_none() && (self.0.source().is_some() || self.0.code() == Code::Unavailable)
    }

    /// Whether the server or its database is unavailable. The call may or may not have been applied,
    /// and a retry may succeed.
    pub fn is_outage(&self) -> bool {
        use ErrorReason::{
            Conflict, DatabaseUnavailable, DeadlineExceeded, Overloaded, ShuttingDown,
        };
        // What a server or a proxy answers if it is the first to see the call's deadline pass.
        let is_cut = matches!(self.0.code(), Code::Cancelled | Code::DeadlineExceeded);
        self.is_disconnect()
            || is_cut && self.info().is_none()
            || matches!(
                self.reason(),
                Some(DatabaseUnavailable | ShuttingDown | Conflict | Overloaded | DeadlineExceeded)
            )
    }

    /// Whether something between the caller and a sandbox is down, and may come back.
    pub fn is_interruption(&self) -> bool {
        use ErrorReason::{AgentFailed, ProviderUnavailable, WorkerNotReady};
        self.is_outage()
            || matches!(self.reason(), Some(WorkerNotReady | ProviderUnavailable | AgentFailed))
    }

    /// Whether the call never reached the server, or was turned away. Any such call can be sent again.
    pub fn had_no_effect(&self) -> bool {
        let mut causes = std::iter::successors(self.0.source(), |cause| (*cause).source());
        causes.any(|it| it.is::<tonic::ConnectError>())
            || self.reason() == Some(ErrorReason::Overloaded)
    }

    /// The server broke the API's contract.
    pub(crate) fn protocol(what: &str) -> Self {
        Self(Status::unknown(format!("the server answered with {what}")))
    }

    fn info(&self) -> Option<ErrorInfo> {
        self.0.get_details_error_info().filter(|info| info.domain == ERROR_DOMAIN)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root_cause = std::iter::successors(self.0.source(), |cause| (*cause).source()).last();
        match (self.info(), root_cause) {
            (Some(info), _) => write!(f, "{} [{}]", self.0.message(), info.reason),
            (None, Some(cause)) => write!(f, "the connection to Leasehold failed: {cause}"),
            (None, None) => write!(f, "{} [{:?}]", self.0.message(), self.0.code()),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_the_far_side_timed_out_is_in_doubt_and_worth_repeating() {
        for status in [Status::cancelled("Timeout expired"), Status::deadline_exceeded("upstream")]
        {
            let error = Error::from(status);
            assert!(error.is_outage() && !error.had_no_effect(), "{error}");
        }
        assert!(!Error::from(Status::unimplemented("")).is_outage());
    }
}
