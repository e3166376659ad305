//! Moves commits between the host's repositories and a sandbox's.
//!
//! Working files move like any others, byte for byte. This module makes git in the sandbox see them
//! as git on the host does, and brings back the commits that are made there. Only objects, the names
//! of refs and a few inert settings ever cross, so neither side runs a program of the other's.
//!
//! | A push | A pull |
//! |---|---|
//! | `objects` chooses what history goes in | `fetch` brings objects, and checks them |
//! | `setup_files` describes the checkout | `audit` looks for changes that the host's git would not make, in a `scratch_index` |
//! | `mask` hides what differs only because of the transfer | `branch` records refs, and moves the user's |

mod audit;
mod branch;
mod command;
mod config;
mod fetch;
mod lfs;
mod location;
mod mask;
mod objects;
mod pull;
mod push;
mod repo;
mod repo_baseline;
mod sandbox;
mod scratch_index;
mod setup_files;
mod status;

pub use branch::{Branch, Received};
pub(crate) use config::Config;
pub use lfs::fill_pointers;
pub(crate) use location::Location;
pub use pull::{PulledCommits, SandboxRepos};
pub use push::{Push, Sent, is_same_project};
pub(crate) use repo::Repo;
pub(crate) use repo_baseline::{RepoBaseline, StoredRepoBaseline};
pub use sandbox::Remote;
