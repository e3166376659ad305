//! The agent: it runs processes, moves files and reaches ports inside one sandbox, and knows nothing outside it.
//!
//! ```text
//! core ──bytes, by way of a worker──▶ connection ──▶ attached command
//!                                         ├──fork──▶ one call on files
//!                                         └──fork──▶ supervisor ──▶ detached command
//! ```
//!
//! Each connection is a process with one thread, and carries one call at a time. Connections share
//! only files, so any of them may be killed, or be of another version.
//!
//! The core uses [`wire`] and [`start`]. A worker that has a process in the sandbox runs it for [`serve_stdin`],
//! one that has a terminal there uses a [`tunnel`], and one that can give it a whole [`container`] does that.

mod activity;
mod channel;
pub mod container;
mod daemon;
mod error;
mod files;
mod fork;
mod listen;
pub mod os;
mod ports;
mod process;
mod session;
pub mod start;
mod state;
mod sync;
pub mod tunnel;
mod user;
pub mod wire;

pub use listen::{connect, listen, serve_stdin, serve_worker};
pub use state::{PROFILE, dir_name};
