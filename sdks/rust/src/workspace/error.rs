//! The error of a push or a pull.

use leasehold_workspace::Error as TreeError;

/// Why a push, a pull or a copy failed. Nothing is lost, and it can be run again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyncError {
    /// A call to Leasehold failed.
    #[error(transparent)]
    Call(#[from] crate::Error),
    /// A tree, an archive or git was at fault.
    #[error(transparent)]
    Tree(#[from] TreeError),
    /// An asset could not be staged.
    #[error("asset {0:?}: {1}")]
    Asset(String, Box<SyncError>),
}

pub(super) type Result<T, E = SyncError> = std::result::Result<T, E>;
