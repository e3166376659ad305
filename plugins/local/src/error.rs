//! Adds context to I/O errors, and converts them to the plugin API's errors.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use leasehold_sdk::Error;

pub(crate) trait Context<T> {
    /// Prefixes the error with "cannot `action`", and keeps its kind.
    fn context(self, action: impl Display) -> io::Result<T>;

    /// As [`context`](Self::context), and converts it to the plugin API's error.
    fn or_fail(self, action: impl Display) -> Result<T, Error>
    where
        Self: Sized,
    {
        self.context(action).map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::quota(error.to_string()),
            _ => Error::transient(error.to_string()),
        })
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
    }
}

/// Turns "no such file" into None.
pub(crate) fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Runs `work` on a thread that finishes it even if the call is cancelled.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.or_fail("finish the call")?
}
