//! Why a call failed, as its caller is told.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use leasehold_proto::agent::v1::Failure;
pub(crate) use leasehold_proto::v1::ErrorReason as Reason;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) enum Error {
    /// The call has failed, and the connection goes on.
    Failed(Failure),
    /// The connection is closed, or is of no more use.
    Closed,
}

impl Error {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self::Failed(Failure { reason: reason.into(), message: message.into() })
    }
}

impl From<leasehold_workspace::Error> for Error {
    fn from(error: leasehold_workspace::Error) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}

pub(crate) trait Context<T> {
    /// Types an I/O error. `action` completes "cannot ...".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        let error = match self {
            Ok(value) => return Ok(value),
            Err(error) => error.into(),
        };
        let (reason, cause) = match error.kind() {
            ErrorKind::NotFound => (Reason::FileNotFound, "it does not exist; check the path"),
            ErrorKind::PermissionDenied => {
                (Reason::FilePermissionDenied, "permission denied; check its mode and owner")
            }
            ErrorKind::ReadOnlyFilesystem => {
                (Reason::FilePermissionDenied, "its file system is read-only; use another path")
            }
            ErrorKind::IsADirectory => (Reason::IsADirectory, "it is a directory; name a file"),
            ErrorKind::NotADirectory => {
                (Reason::NotADirectory, "part of the path is not a directory; check the path")
            }
            ErrorKind::AlreadyExists => {
                (Reason::FileExists, "something is there already; remove it, or use another path")
            }
            ErrorKind::DirectoryNotEmpty => {
                (Reason::DirectoryNotEmpty, "the directory is not empty; remove it recursively")
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                (Reason::NoSpace, "the sandbox's disk is full; remove something")
            }
            _ => (Reason::FileError, &*error.to_string()),
        };
        Err(Error::new(reason, format!("cannot {action}: {cause}")))
    }
}
