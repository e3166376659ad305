//! The one error type of the core's operations, and the one place that makes it a gRPC status.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use leasehold_proto::v1::ERROR_DOMAIN;
pub(crate) use leasehold_proto::v1::ErrorReason as Reason;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// What a caller is told. The message names the cause and the remedy, and holds no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub(crate) reason: Reason,
    pub(crate) message: String,
    extras: Box<Extras>,
}

#[derive(Clone, Debug, Default)]
struct Extras {
    metadata: HashMap<String, String>,
    details: ErrorDetails,
}

impl Error {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), extras: Box::default() }
    }

    /// `problem` continues a sentence that begins with the field's name.
    pub(crate) fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(Reason::InvalidArgument, format!("{field} {problem}")).with("field", field)
    }

    pub(crate) fn not_found(kind: &str, name: impl Display) -> Self {
        let command = match kind {
            "environment" => "env",
            other => other,
        };
        let message =
            format!("there is no {kind} {name}; `leasehold {command} list` shows those that exist");
        Self::new(Reason::NotFound, message).with("kind", kind)
    }

    pub(crate) fn conflict(what: &str) -> Self {
        Self::new(Reason::Conflict, format!("{what} changed during the call; send it again"))
    }

    /// Logs the cause, which callers are not shown.
    pub(crate) fn internal(cause: impl Display) -> Self {
        tracing::error!(%cause, "internal error");
        Self::new(Reason::Internal, "Leasehold failed; the server's log has the cause")
    }

    /// Adds to the `ErrorInfo`'s metadata.
    pub(crate) fn with(mut self, key: &str, value: impl Display) -> Self {
        self.extras.metadata.insert(key.to_owned(), value.to_string());
        self
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.extras.metadata.get(key).map(String::as_str)
    }

    /// Adds other standard details.
    pub(crate) fn with_details(mut self, add: impl FnOnce(&mut ErrorDetails)) -> Self {
        add(&mut self.extras.details);
        self
    }

    /// The form in which the ledger keeps it.
    pub(crate) fn summary(&self) -> String {
        format!("{}: {}", self.reason.short_name(), self.message)
    }

    fn code(&self) -> Code {
        use Reason::*;
        match self.reason {
            Unspecified | Internal => Code::Internal,
            InvalidArgument | InvalidConfig | ProgramNotFound | ProgramNotExecutable => {
                Code::InvalidArgument
            }
            Unauthenticated => Code::Unauthenticated,
            PermissionDenied | FilePermissionDenied => Code::PermissionDenied,
            NotFound | FileNotFound => Code::NotFound,
            SyncLimitExceeded => Code::OutOfRange,
            TransferIncomplete => Code::DataLoss,
            AlreadyExists | RequestIdReused | FileExists => Code::AlreadyExists,
            DatabaseUnavailable | WorkerNotReady | ProviderUnavailable | ShuttingDown
            | AgentFailed | PortClosed => Code::Unavailable,
            Conflict | ReuseKeyBusy => Code::Aborted,
            QuotaExceeded | BudgetExceeded | ProviderQuota | Overloaded => Code::ResourceExhausted,
            ProviderTimeout | DeadlineExceeded => Code::DeadlineExceeded,
            InUse
            | WrongState
            | DatabaseUnconfirmed
            | LeaseEnded
            | LeaseNotActive
            | MaxLifetimeReached
            | SandboxUnrecoverable
            | ProviderCredentials
            | ProviderRefused
            | AccountMismatch
            | CapabilityUnsupported
            | TeardownUnsupported
            | EnvironmentDeleting
            | Protected
            | ActiveLeases
            | ReusableSandboxes
            | PendingSandboxCleanup
            | Templates
            | EncryptionKeyMissing
            | ExecLost
            | SyncUnsupported
            | FileError
            | IsADirectory
            | NotADirectory
            | DirectoryNotEmpty
            | NoSpace
            | CommandFailed => Code::FailedPrecondition,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = error.code();
        let Extras { metadata, mut details } = *error.extras;
        details.set_error_info(error.reason.short_name(), ERROR_DOMAIN, metadata);
        let worth_retrying =
            matches!(code, Code::Unavailable | Code::Aborted | Code::ResourceExhausted);
        if worth_retrying && details.retry_info().is_none() {
            details.set_retry_info(Some(DEFAULT_RETRY_DELAY));
        }
        Self::with_error_details(code, error.message, details)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_has_the_code_that_its_comment_in_the_proto_gives() {
        let pool = prost_reflect::DescriptorPool::decode(leasehold_proto::v1::FILE_DESCRIPTOR_SET)
            .unwrap();
        let reasons = pool.get_enum_by_name("leasehold.v1.ErrorReason").unwrap();
        let file = reasons.parent_file();
        let locations = &file.file_descriptor_proto().source_code_info.as_ref().unwrap().location;
        for value in reasons.values().skip(1) {
            let comment =
                locations.iter().find(|it| it.path == value.path()).unwrap().leading_comments();
            let documented = comment.trim().split('.').next().unwrap().replace('_', "");
            let code = Error::new(value.number().try_into().unwrap(), "").code();
            assert_eq!(format!("{code:?}").to_uppercase(), documented, "{}", value.name());
        }
    }
}
