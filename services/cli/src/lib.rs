//! The `leasehold` command line: parses the arguments and runs one command.
//!
//! This is a library only for the sake of the binary and its tests. To call Leasehold from Rust,
//! use `leasehold-client`.

mod commands;
mod config_file;
mod filters;
mod flags;
mod forwarding;
mod helper;
mod ids;
mod interrupts;
mod output;
mod relay;
mod security;
mod session;
mod settings;
mod stack;
mod stats;
mod telemetry;
mod terminal;
mod transfer;
mod typed_flags;
mod variables;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::*;
use crate::session::{Group, Single};
use crate::telemetry::Server;

/// Leases sandboxes, and never leaks one.
#[derive(Parser)]
#[command(version, after_help = "To try it: leasehold run -- uname -a")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Lease a sandbox, run a command in it and release it; needs no server
    Run(run::Run),
    /// Run Postgres, the core, the gateway and a local worker on this machine
    Dev(Server<dev::Dev>),
    /// Run the core alone, on your own Postgres
    Serve(Server<serve::Serve>),
    /// Run the gateway, which serves previews, the console and E2B's API
    Gateway(Server<gateway::Gateway>),
    /// Run a provider's worker
    Worker(Server<worker::Worker>),
    /// Test a provider's worker against the plugin API; needs no server
    Conformance(conformance::Conformance),

    /// Acquire, renew, release and list leases
    Lease(Group<lease::Command>),
    /// The same as `lease list`
    Ls(Single<lease::List>),
    /// The same as `lease release`
    Rm(Single<release::Release>),
    /// Run a command in a lease's sandbox
    Exec(Single<exec::Exec>),
    /// Open a shell in a lease's sandbox, or come back to it
    Shell(Single<exec::Shell>),
    /// Follow a detached command's output, and exit as it does
    Attach(Single<detached::Attach>),
    /// List a lease's detached commands
    Execs(Single<detached::List>),
    /// Signal a detached command
    Signal(Single<detached::SendSignal>),
    /// Copy a file or a directory into a lease's sandbox, or out of it
    Cp(Single<copy::Copy>),
    /// Copy a directory's changes, and its commits, into a lease's sandbox
    Push(Single<workspace::Push>),
    /// Merge a sandbox's changes, and its commits, back into a directory
    Pull(Single<workspace::Pull>),
    /// Make new leases with a copy of a lease's files, and print their ids
    Fork(Single<fork::Fork>),
    /// List the ports that a lease's sandbox listens on, or wait for one
    Ports(Single<ports::List>),
    /// Make a port in a lease's sandbox reachable on this machine, until interrupted
    Forward(Single<ports::Forward>),
    /// Print a new URL that opens a port in a lease's sandbox to whoever has it
    Url(Single<ports::Url>),
    /// List and end shares, by which programs without a key use a sandbox
    Share(Group<share::Command>),

    /// Set providers, environments and quotas from a file, and show what changes
    Apply(Single<apply::Apply>),
    /// Manage environments, the recipes for sandboxes
    Env(Group<environment::Command>),
    /// Capture sandboxes as templates for new ones
    Template(Group<template::Command>),
    /// Manage secrets
    Secret(Group<secret::Command>),
    /// Look at the ledger, destroy sandboxes, and compare with the providers
    Sandbox(Group<sandbox::Command>),
    /// See, retry and abandon pending cleanups
    Cleanup(Group<cleanup::Command>),
    /// Register providers' workers
    Provider(Group<provider::Command>),
    /// Manage API keys
    Key(Group<key::Command>),
    /// List tenants and set their quotas
    Tenant(Group<tenant::Command>),
    /// Show whether anything is leaking, and why
    Status(Single<status::Status>),
    /// Show what sandboxes have used and cost
    Usage(Single<usage::Usage>),
    /// Limit what a tenant or an environment may cost
    Budget(Group<budget::Command>),
    /// Print a link that signs in to the console, once
    Console(Single<console::Console>),
    /// Show the event log
    Events(Single<events::Events>),
    /// Print a script that completes commands and flags in your shell
    Completions(completions::Completions),
    /// Serve the Python or TypeScript package that started it
    #[command(hide = true)]
    Helper(helper::Helper),
}

impl Command {
    async fn run_with_telemetry(self) -> anyhow::Result<ExitCode> {
        let (service, args) = match &self {
            Self::Dev(it) => ("leasehold-core", it.telemetry.clone()),
            Self::Serve(it) => ("leasehold-core", it.telemetry.clone()),
            Self::Gateway(it) => ("leasehold-gateway", it.telemetry.clone()),
            Self::Worker(it) => ("leasehold-worker", it.telemetry.clone()),
            _ => return telemetry::as_client(self.run()).await,
        };
        telemetry::as_server(service, &args, self.run()).await
    }

    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(command) => command.run().await,
            Self::Dev(server) => server.command.run().await.map(|()| ExitCode::SUCCESS),
            Self::Serve(server) => server.command.run().await.map(|()| ExitCode::SUCCESS),
            Self::Gateway(server) => server.command.run().await.map(|()| ExitCode::SUCCESS),
            Self::Worker(server) => server.command.run().await.map(|()| ExitCode::SUCCESS),
            Self::Conformance(command) => command.run().await,
            Self::Lease(command) => command.run().await,
            Self::Ls(command) => command.run().await,
            Self::Rm(command) => command.run().await,
            Self::Helper(command) => command.run().await,
            Self::Exec(command) => command.run().await,
            Self::Shell(command) => command.run().await,
            Self::Attach(command) => command.run().await,
            Self::Execs(command) => command.run().await,
            Self::Signal(command) => command.run().await,
            Self::Cp(command) => command.run().await,
            Self::Push(command) => command.run().await,
            Self::Pull(command) => command.run().await,
            Self::Fork(command) => command.run().await,
            Self::Ports(command) => command.run().await,
            Self::Forward(command) => command.run().await,
            Self::Url(command) => command.run().await,
            Self::Share(command) => command.run().await,
            Self::Apply(command) => command.run().await,
            Self::Env(command) => command.run().await,
            Self::Template(command) => command.run().await,
            Self::Secret(command) => command.run().await,
            Self::Sandbox(command) => command.run().await,
            Self::Cleanup(command) => command.run().await,
            Self::Provider(command) => command.run().await,
            Self::Key(command) => command.run().await,
            Self::Tenant(command) => command.run().await,
            Self::Status(command) => command.run().await,
            Self::Usage(command) => command.run().await,
            Self::Budget(command) => command.run().await,
            Self::Console(command) => command.run().await,
            Self::Events(command) => command.run().await,
            Self::Completions(completions) => {
                completions.run(command()).map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

/// The commands and their flags, as `--help` shows them.
pub fn command() -> clap::Command {
    variables::for_help(Cli::command())
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    leasehold_local::run_helper_if_asked();
    let Cli { command } = variables::parse();
    let forwards_exit_code = matches!(
        command,
        Command::Run(_) | Command::Exec(_) | Command::Shell(_) | Command::Attach(_)
    );

    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run_with_telemetry());
        // An interrupted transfer clears up after itself, but a write to a full pipe may never return.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        outcome
    });
    outcome.unwrap_or_else(|error| output::report_failure(&error, forwards_exit_code))
}
