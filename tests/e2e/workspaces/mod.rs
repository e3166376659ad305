//! Push and pull through the real core and worker: natively, and over exec in both framings.

mod checkouts;
mod drawn;
pub(crate) mod git;
pub(crate) mod job;
mod large;
mod lfs;
mod merging;
mod nested;
mod private;
mod replacing;
mod run;
mod transfers;
