//! What the console's scripts are told when a call fails.

use std::fmt::Display;

use http::StatusCode;
use leasehold_client::v1::ErrorReason;
use serde_json::{Value, json};

use super::{JSON, respond, with_status};
use crate::body::Response;

pub(super) type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone)]
pub(super) struct Failure {
    status: StatusCode,
    reason: ErrorReason,
    message: String,
}

impl Failure {
    pub(super) fn new(reason: ErrorReason, message: impl Display) -> Self {
        let status = match reason {
            ErrorReason::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorReason::PermissionDenied => StatusCode::FORBIDDEN,
            ErrorReason::NotFound => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, reason, message: message.to_string() }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorReason::InvalidArgument, message)
    }

    pub(super) fn is_about_the_session(&self) -> bool {
        self.reason == ErrorReason::Unauthenticated
    }

    pub(super) fn to_json(&self) -> Value {
        json!({"status": self.status.as_u16(), "reason": self.reason.short_name(), "message": self.message})
    }

    pub(super) fn into_response(self) -> Response {
        with_status(self.status, respond(JSON, self.to_json().to_string()))
    }
}

impl From<leasehold_client::Error> for Failure {
    fn from(error: leasehold_client::Error) -> Self {
        // The cause would tell a visitor where the core is.
        let message = if error.is_disconnect() {
            "the gateway cannot reach the core"
        } else {
            error.status().message()
        };
        let failure = Self::new(error.reason().unwrap_or_default(), message);
        Self {
            status: if error.is_outage() {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                failure.status
            },
            ..failure
        }
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        leasehold_client::Error::from(status).into()
    }
}
