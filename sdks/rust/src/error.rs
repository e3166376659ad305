//! A failed call, and which failures are worth sending again.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use leasehold_proto::v1::{ERROR_DOMAIN, ErrorReason};
use tonic::{Code, Status};
use tonic_types::{ErrorInfo, StatusExt};

/// How many times an idempotent call is tried, and the first delay between two tries.
const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(100);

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
    pub(crate) fn is_outage(&self) -> bool {
        use ErrorReason::{
            Conflict, DatabaseUnavailable, DeadlineExceeded, Overloaded, ShuttingDown,
        };
        self.is_disconnect()
            || matches!(
                self.reason(),
                Some(DatabaseUnavailable | ShuttingDown | Conflict | Overloaded | DeadlineExceeded)
            )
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

/// Makes an idempotent call, and retries it through a brief outage or overload.
pub(crate) async fn with_retries<T, F>(call: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<tonic::Response<T>, Status>>,
{
    let mut attempt = 1;
    loop {
        let error = match call().await.map_err(Error::from) {
            Err(error) if error.is_outage() && attempt < ATTEMPTS => error,
            outcome => return outcome.map(tonic::Response::into_inner),
        };
        let asked = error.retry_delay().filter(|_| error.reason() == Some(ErrorReason::Overloaded));
        tokio::time::sleep(asked.unwrap_or(FIRST_WAIT * 2_u32.pow(attempt - 1))).await;
        attempt += 1;
    }
}
