//! Gives an I/O error its context, and its type in the plugin API.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use leasehold_sdk::Error;

pub(crate) trait Context<T> {
    /// Prefixes the error with "cannot `action`", and keeps its kind.
    fn doing(self, action: impl Display) -> io::Result<T>;

    /// As [`doing`](Self::doing), as the answer to a call.
    fn or_fail(self, action: impl Display) -> Result<T, Error>
    where
        Self: Sized,
    {
        self.doing(action).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::quota(error.to_string()),
            _ => Error::transient(error.to_string()),
        })
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
    }
}

/// Takes "no such file" for an answer, not a failure.
pub(crate) fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
