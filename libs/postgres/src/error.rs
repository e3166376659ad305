//! What can go wrong, each with its remedy.

use std::io;
use std::path::{Path, PathBuf};

/// Why Postgres could not be started or stopped.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Fault);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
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

pub(crate) type Result<T> = std::result::Result<T, Fault>;

/// Says what was being done to which path when an I/O call failed.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Fault::Io { action, path: path.to_owned(), cause })
    }
}
