//! File trees, and how two of them are kept in step without losing anything.
//!
//! A sync [scans](scan) both trees, [merges](merge) them against the [`Baseline`], moves the
//! content in an [archive] to a [`Stage`], and only then changes the other tree. Everything here
//! blocks, and nothing here knows how bytes reach a sandbox.
//!
//! Trees, archives and listings may be hostile, and a tree may change while it is being read.

mod apply;
pub mod archive;
mod baseline;
mod buckets;
mod dir;
mod error;
mod exclude;
pub mod git;
mod guard;
mod hashes;
pub mod limits;
mod merge;
#[cfg(feature = "messages")]
mod messages;
mod pack;
mod path;
mod patterns;
pub mod record;
mod scan;
mod stage;
mod staging;
mod swap;
mod tree;
mod workspace;

pub use apply::{Applied, apply, leads_outside};
pub use baseline::{Baseline, BaselineFile, Past};
pub use buckets::Buckets;
pub use dir::Dir;
pub use error::{Error, Result};
pub(crate) use exclude::IGNORE_FILE;
pub use exclude::{BUILD_FOLDERS, DEPENDENCY_FOLDERS, Matcher, RESERVED_FOLDERS, Rules, Scope};
pub use guard::Guard;
pub use hashes::HashCache;
pub use merge::{Action, ConflictCause, Step, merge};
pub use pack::Packer;
pub use path::RelPath;
pub use scan::{hash_ahead, scan};
pub use stage::{STAGE_PREFIX, Stage};
pub use staging::{Change, Staging};
pub use tree::{Entry, Hash, Node, Skip, Tree, beside, is_excluded};
pub use workspace::Workspace;
