//! Push and pull through the real core and worker: natively, and over exec in both framings.

mod git;
mod job;
mod large;
mod merging;
mod run;
mod transfers;
