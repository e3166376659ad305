//! This crate's errors. Each message says what to do about it.

use std::io;
use std::path::{Path, PathBuf};

/// Why Postgres could not be started or stopped.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] ErrorKind);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ErrorKind {
    #[error(
        "{wanted} is not installed, and {why_not_fetched}. Install it with `{install}`, or set \
         LEASEHOLD_POSTGRES_BIN to the directory that holds `initdb`"
    )]
    NotInstalled { wanted: String, why_not_fetched: String, install: String },

    #[error(
        "LEASEHOLD_POSTGRES_BIN is {dir:?}, which does not hold `postgres` and `initdb` of \
         {wanted}. Correct it or unset it"
    )]
    BadOverride { dir: PathBuf, wanted: String },

    #[error("another process runs Postgres in {0:?}. Stop it, or choose another state directory")]
    InUse(PathBuf),

    #[error("Postgres refuses to run as root, and {0}. Run as an ordinary user")]
    Root(&'static str),

    #[error("{program} {outcome}. The end of its log:\n{log}")]
    Failed { program: &'static str, outcome: String, log: String },

    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

pub(crate) type Result<T> = std::result::Result<T, ErrorKind>;

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| ErrorKind::Io { action, path: path.to_owned(), cause })
    }
}
