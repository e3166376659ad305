//! Moves commits between the host's repository and a sandbox's.
//!
//! Only packs and the names of refs ever cross, so the host's credentials, remotes and hooks stay
//! at home, and the sandbox's config and hooks stay there. Working files move like any others.

mod receive;
mod repo;
mod send;
mod survey;

pub use receive::{Branch, Fetch, PACK, PACK_SCRIPT, Received};
pub use repo::Repo;
pub use send::{INSTALL_SCRIPT, PARCEL_DIR, Parcel};
pub use survey::{SURVEY_SCRIPT, Sandbox, Survey};

/// Where a repository's `HEAD` stands.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Position {
    /// The commit, or nothing on a branch that has none yet.
    #[prost(string, tag = 1)]
    head: String,
    /// The branch's full ref, or nothing if `HEAD` is detached.
    #[prost(string, tag = 2)]
    branch: String,
}
