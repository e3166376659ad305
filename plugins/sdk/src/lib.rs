//! Write a Leasehold provider in Rust: implement [`Provider`], and call [`serve`].
//!
//! `provider.proto` is the contract. This crate keeps the parts of it that are the same for every
//! backend: it checks the token, the ids, the account and `not_after`, decodes the config, orders
//! the messages of an exec, and serves health and reflection.

mod auth;
mod config;
mod error;
mod exec;
mod health;
mod provider;
mod request;
mod serve;
mod service;

pub use error::{Error, Result};
pub use exec::{Command, Disconnected, ExecInput, ExecOutput, Exit, Input};
pub use leasehold_proto::provider::v1::{
    Capability, DestroyOutcome, ErrorReason, SandboxState, Signal, TemplateState, TerminalSize,
    Violation,
};
pub use provider::{Description, Page, Provider, Sandbox, Started, Template, Validation};
pub use request::{Capture, Create, NotAfter, PageRequest, Ref, Scope, Secrets};
pub use serve::{ServeArgs, ServeError, serve};
