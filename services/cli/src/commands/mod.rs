//! One module for each command. A command makes its calls and words the answer, and no more.

pub(crate) mod cleanup;
pub(crate) mod detached;
pub(crate) mod dev;
pub(crate) mod environment;
pub(crate) mod events;
pub(crate) mod exec;
pub(crate) mod key;
pub(crate) mod lease;
pub(crate) mod provider;
pub(crate) mod run;
mod run_workspace;
pub(crate) mod sandbox;
pub(crate) mod secret;
pub(crate) mod serve;
pub(crate) mod status;
pub(crate) mod template;
pub(crate) mod tenant;
pub(crate) mod workspace;
