//! What can go wrong with a tree, by what the caller can do about it.

use std::{fmt, io};

use crate::RelPath;

/// Why work on a tree failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A path, pattern, listing or archive is malformed or unsafe.
    #[error("{0}")]
    Invalid(String),
    /// One of the [limits](crate::limits) was passed.
    #[error("{0}; exclude what is not needed")]
    Limit(String),
    /// The path is missing, or can be reached only through a symlink.
    #[error("`{0}` does not exist, or lies behind a symlink")]
    NotFound(RelPath),
    /// An archive is not all that its sender sent.
    #[error("the transfer was cut or damaged, and nothing was changed; try again")]
    Incomplete,
    /// The file system or git refused.
    #[error("{0}")]
    Failed(String),
}

/// The result of work on a tree.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &str, path: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &str, path: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::Failed(format!("cannot {action} `{path}`: {}", cause.into())))
    }
}
