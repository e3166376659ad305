//! The worker's entry point: its flags and its startup.

use std::error::Error;
use std::time::Duration;

use leasehold_agent::start::Binaries;
use leasehold_sdk::{ServeArgs, ServeError};

use crate::accounts::Accounts;
use crate::policy::{Policy, PolicyArgs, PolicyError};
use crate::provider::Daytona;
use crate::wire::{self, Limits};

/// The flags of the Daytona worker.
#[derive(Debug, clap::Args)]
#[group(id = "daytona")]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    limits: Limits,

    /// How long a command runs on while the worker cannot reach it. Then its sandbox kills it
    #[arg(long, env = "LEASEHOLD_DAYTONA_RECONNECT_WINDOW", default_value = "2m", value_name = "DURATION", value_parser = wait)]
    reconnect_window: Duration,

    /// A directory of agents for sandboxes of other architectures, named as leasehold-agent-x86_64
    #[arg(long = "agent-dir", env = "LEASEHOLD_AGENT_DIR", value_name = "DIR", value_parser = Binaries::with_dir)]
    agents: Option<Binaries>,

    /// How long a snapshot may take to appear once its capture has ended. Then the capture has failed
    #[arg(long, env = "LEASEHOLD_DAYTONA_CAPTURE_GRACE", default_value = "30s", value_name = "DURATION", value_parser = wait)]
    capture_grace: Duration,
}

fn wait(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(60 * 60);
    (humantime::parse_duration(text).ok().filter(|it| allowed.contains(it)))
        .ok_or_else(|| "write a duration from 1s to 1h, like 90s or 15m".into())
}

/// Why the Daytona worker could not run.
#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("cannot make an HTTPS client; are this machine's CA certificates installed?")]
    Client(#[source] Box<dyn Error + Send + Sync>),
    #[error(transparent)]
    Serve(ServeError),
}

/// Runs the worker until SIGTERM or SIGINT. Its sandboxes go on without it.
///
/// `DAYTONA_API_URL` and `DAYTONA_API_KEY` count where the flags give no URL and no key.
pub async fn run(args: Args) -> Result<(), impl Error + Send + Sync + 'static> {
    let Args { serve, policy, limits, reconnect_window, agents, capture_grace } = args;
    let policy = Policy::new(policy)?;
    tracing::info!(api = %policy.api_url, has_key = policy.key.is_some(), "starting");
    // Plain HTTP to a loopback API must not go through a proxy, which would see the key.
    let client = wire::client(!policy.has_loopback_api());
    let accounts = Accounts::new(client.map_err(|e| StartError::Client(e.into()))?, limits);
    let binaries = agents.unwrap_or_default();
    let provider = Daytona { policy, accounts, binaries, reconnect_window, capture_grace };
    leasehold_sdk::serve(provider, &serve).await.map_err(StartError::Serve)
}
