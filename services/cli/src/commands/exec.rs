//! `leasehold exec` and `leasehold shell`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result};
use leasehold_client::v1::{self, Lease};

use crate::flags;
use crate::interrupts::Interrupts;
use crate::relay::relay;
use crate::session::{Action, Session, call};

pub(super) const EXIT_CODES: &str = "It exits as the command does: with its code, or with 128 plus the signal that \
    killed it. 124 means that it timed out, 127 that its program was not found, and 125 that Leasehold failed.";

#[derive(clap::Args)]
pub(crate) struct CommandFlags {
    /// Kill the command, and all that it started, after this long
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    timeout: Option<prost_types::Duration>,
    /// The directory to start in: absolute, or relative to the work directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; NAME alone passes on your own value, which keeps it out of process lists
    #[arg(short = 'e', long = "var", value_name = "NAME[=VALUE]")]
    variables: Vec<String>,
    /// Set a variable from a stored secret
    #[arg(long, value_name = "NAME=SECRET", value_parser = flags::pair)]
    secret_env: Vec<(String, String)>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// The program and its arguments. No shell interprets them
    #[arg(last = true, required = true, value_name = "CMD")]
    argv: Vec<String>,
}

impl CommandFlags {
    /// The command, and whether it gets a terminal.
    pub(super) fn parse(self) -> Result<(v1::Command, bool)> {
        let variable = |text: String| match flags::pair(&text) {
            Ok(pair) => Ok(pair),
            Err(_) => std::env::var(&text)
                .with_context(|| format!("cannot pass on {text}"))
                .map(|value| (text, value)),
        };
        let command = v1::Command {
            argv: self.argv,
            cwd: self.cwd.unwrap_or_default(),
            env: self.variables.into_iter().map(variable).collect::<Result<_>>()?,
            secret_env: self.secret_env.into_iter().collect(),
            timeout: self.timeout,
        };
        Ok((command, self.tty))
    }
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub(crate) struct Exec {
    /// The lease's id
    lease: String,
    /// Start it, print its id and return. It outlives restarts of Leasehold; `attach` follows it
    #[arg(long, conflicts_with = "tty")]
    detach: bool,
    /// The detached command's id. Starting an id again starts nothing [default: a new one]
    #[arg(long, requires = "detach")]
    id: Option<String>,
    #[command(flatten)]
    command: CommandFlags,
}

impl Action for Exec {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let (command, tty) = self.command.parse()?;
        if !self.detach {
            let _renewal = session.keep_renewed(&self.lease);
            let interrupts = &mut Interrupts::catch()?;
            return Ok(relay(&session.client, &self.lease, command, tty, interrupts).await?.into());
        }
        let exec_id =
            self.id.unwrap_or_else(|| format!("{:08x}", uuid::Uuid::new_v4().as_fields().0));
        let request = v1::StartExecRequest {
            lease_id: self.lease,
            exec_id: exec_id.clone(),
            command: Some(command),
        };
        let response = call!(session, execs.start_exec(request));
        session.report(&response, |_| exec_id)
    }
}

#[derive(clap::Args)]
pub(crate) struct Shell {
    /// The lease's id
    lease: String,
}

impl Action for Shell {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let request = v1::RenewLeaseRequest { lease_id: self.lease, ttl: None };
        let lease = call!(session, leases.renew_lease(request)).lease;
        shell(session, &lease.unwrap_or_default()).await
    }
}

/// Without a terminal, the shell runs what standard input gives it.
pub(super) async fn shell(session: &Session, lease: &Lease) -> Result<ExitCode> {
    let _renewal = session.client.keep_renewed(lease);
    let (command, tty) =
        (leasehold_client::command([&lease.shell]), std::io::stdin().is_terminal());
    Ok(relay(&session.client, &lease.id, command, tty, &mut Interrupts::catch()?).await?.into())
}
