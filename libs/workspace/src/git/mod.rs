//! Moves commits between the host's repositories and a sandbox's.
//!
//! Working files move like any others, byte for byte. This module makes git in the sandbox see them
//! as git on the host does, and brings back the commits that are made there. Only objects, the names
//! of refs and a few inert settings ever cross, so neither side runs a program of the other's.
//!
//! | A push | A pull |
//! |---|---|
//! | `objects` chooses what history goes in | `fetch` brings objects, and checks them |
//! | `parcel` describes the checkout | `audit` looks for changes that are not the work's, with a `rehearsal` |
//! | `mask` hides what differs only because of the transfer | `branch` records refs, and moves the user's |

mod agreement;
mod audit;
mod branch;
mod config;
mod fetch;
mod lfs;
mod mask;
mod objects;
mod parcel;
mod place;
mod pull;
mod push;
mod rehearsal;
mod repo;
mod sandbox;
mod status;

pub(crate) use agreement::{Agreement, StoredAgreement};
pub use branch::{Branch, Received};
pub(crate) use config::Config;
pub use lfs::fill_pointers;
pub(crate) use place::Place;
pub use pull::{Arrivals, Surveys};
pub use push::{Push, Sent};
pub(crate) use repo::Repo;
pub use sandbox::Remote;
