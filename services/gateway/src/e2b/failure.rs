//! Errors, in the forms from which E2B's SDKs choose an exception.

use std::fmt::Display;

use http::StatusCode;
use leasehold_client::v1::ErrorReason;
use serde_json::{Value, json};

use super::json;
use crate::body::Response;

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(super) kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Invalid,
    Unauthenticated,
    Denied,
    NotFound,
    /// The sandbox was killed, has timed out or is paused.
    Gone,
    Exists,
    Conflict,
    Limit,
    NoSpace,
    NotServed,
    TimedOut,
    Unavailable,
    Internal,
}

impl Kind {
    /// HTTP's status, and the code of the Connect protocol.
    fn codes(self) -> (u16, &'static str) {
        match self {
            Self::Invalid => (400, "invalid_argument"),
            Self::Unauthenticated => (401, "unauthenticated"),
            Self::Denied => (403, "permission_denied"),
            Self::NotFound => (404, "not_found"),
            Self::Exists => (409, "already_exists"),
            Self::Conflict => (409, "failed_precondition"),
            Self::Limit => (429, "resource_exhausted"),
            Self::Internal => (500, "internal"),
            Self::NotServed => (501, "unimplemented"),
            Self::Gone => (502, "unavailable"),
            Self::Unavailable => (503, "unavailable"),
            Self::TimedOut => (504, "deadline_exceeded"),
            Self::NoSpace => (507, "internal"),
        }
    }
}

impl Failure {
    pub(super) fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub(super) fn not_served(what: &str, remedy: &str) -> Self {
        Self::new(Kind::NotServed, format!("Leasehold does not serve {what}; {remedy}"))
    }

    /// The SDKs look for "was not found".
    pub(super) fn gone() -> Self {
        Self::new(Kind::Gone, "The sandbox was not found")
    }

    pub(super) fn restless() -> Self {
        Self::new(Kind::Conflict, "the sandbox keeps being paused and resumed; try again")
    }

    pub(super) fn late() -> Self {
        Self::new(Kind::TimedOut, "the call's timeout has passed")
    }

    pub(crate) fn busy() -> Self {
        Self::new(Kind::Limit, "too many requests are open")
    }

    pub(crate) fn slow() -> Self {
        Self::new(Kind::TimedOut, "the request took longer than the gateway's --response-timeout")
    }

    pub(super) fn for_control(self) -> Response {
        let kind = if self.kind == Kind::Gone { Kind::NotFound } else { self.kind };
        Self { kind, ..self }.for_http()
    }

    pub(crate) fn for_http(self) -> Response {
        json::respond(self.status(), &self.for_rest())
    }

    pub(super) fn for_rest(&self) -> Value {
        json!({"code": self.status().as_u16(), "message": self.message})
    }

    pub(super) fn for_connect(&self) -> Value {
        json!({"code": self.kind.codes().1, "message": self.message})
    }

    pub(super) fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.kind.codes().0).unwrap_or_default()
    }
}

impl From<leasehold_client::Error> for Failure {
    fn from(error: leasehold_client::Error) -> Self {
        use ErrorReason::*;
        let is_of_sandbox =
            || matches!(error.metadata("kind").as_deref(), Some("share" | "lease" | "sandbox"));
        let kind = match error.reason() {
            Some(LeaseEnded | SandboxUnrecoverable) => return Self::gone(),
            Some(NotFound) if is_of_sandbox() => return Self::gone(),
            Some(NotFound | FileNotFound) => Kind::NotFound,
            Some(Unauthenticated) => Kind::Unauthenticated,
            Some(PermissionDenied | FilePermissionDenied) => Kind::Denied,
            Some(
                InvalidArgument | FileError | IsADirectory | NotADirectory | ProgramNotFound
                | ProgramNotExecutable,
            ) => Kind::Invalid,
            Some(AlreadyExists | FileExists) => Kind::Exists,
            Some(
                WrongState | RequestIdReused | ReuseKeyBusy | MaxLifetimeReached
                | DirectoryNotEmpty,
            ) => Kind::Conflict,
            Some(QuotaExceeded | BudgetExceeded | Overloaded) => Kind::Limit,
            Some(NoSpace) => Kind::NoSpace,
            Some(CapabilityUnsupported) => Kind::NotServed,
            _ if error.is_interruption() => Kind::Unavailable,
            _ => Kind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        leasehold_client::Error::from(status).into()
    }
}

/// Turns a failure of this kind into `None`.
pub(super) fn unless<T>(kind: Kind, outcome: Result<T, impl Into<Failure>>) -> Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(failure) if failure.kind == kind => Ok(None),
        outcome => outcome.map(Some),
    }
}
