//! The core's settings. Each is a flag, and a variable named after it.

use std::time::Duration;

use leasehold_agent::start::Binaries;
use leasehold_transport::{ConsoleUrl, PreviewUrl};

use clap::builder::RangedU64ValueParser;
use clap::{Args, FromArgMatches};

use crate::timestamps::{LONGEST, whole_millis};

pub(crate) const MAX_CAPTURE_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);

/// The core's tuning. Flatten it into a `clap` command.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Tuning")]
pub struct Settings {
    /// How often to look for work that is due
    #[arg(long, env = "LEASEHOLD_POLL_INTERVAL", default_value = "500ms", value_name = "DURATION", value_parser = positive)]
    pub(crate) poll_interval: Duration,
    /// How long a replica's claim on a row outlives the replica
    #[arg(long, env = "LEASEHOLD_CLAIM_TTL", default_value = "30s", value_name = "DURATION", value_parser = positive)]
    pub(crate) claim_ttl: Duration,
    /// How long a lease may take to become active
    #[arg(long, env = "LEASEHOLD_ACQUIRE_TIMEOUT", default_value = "10m", value_name = "DURATION", value_parser = positive)]
    pub(crate) acquire_timeout: Duration,
    /// How often a create or a resume is tried while it fails with transient errors
    #[arg(long, env = "LEASEHOLD_ACQUIRE_ATTEMPTS", default_value = "8", value_name = "N", value_parser = count())]
    pub(crate) acquire_attempts: u32,
    /// How long a worker may take over a call that makes or starts nothing
    #[arg(long, env = "LEASEHOLD_CALL_TIMEOUT", default_value = "60s", value_name = "DURATION", value_parser = positive)]
    pub(crate) call_timeout: Duration,

    /// A directory of agents for sandboxes of other architectures, named as leasehold-agent-aarch64
    #[arg(long = "agent-dir", env = "LEASEHOLD_AGENT_DIR", value_name = "DIR", value_parser = Binaries::with_dir)]
    pub(crate) agents: Option<Binaries>,

    /// Where the gateway serves previews, with * for each one's own name, as in https://*.preview.example
    #[arg(long, env = "LEASEHOLD_PREVIEW_URL", value_name = "URL")]
    pub preview_url: Option<PreviewUrl>,
    /// Where the gateway serves the console, as in https://leasehold.example
    #[arg(long, env = "LEASEHOLD_CONSOLE_URL", value_name = "URL")]
    pub console_url: Option<ConsoleUrl>,

    /// The hard deadline to ask of the provider for a new sandbox
    #[arg(long, env = "LEASEHOLD_LIFETIME", default_value = "24h", value_name = "DURATION", value_parser = positive)]
    pub(crate) lifetime: Duration,
    /// The same for a sandbox with a reuse key, or in a warm pool
    #[arg(long, env = "LEASEHOLD_REUSE_LIFETIME", default_value = "7d", value_name = "DURATION", value_parser = positive)]
    pub(crate) reuse_lifetime: Duration,
    /// How long before its sandbox's hard deadline a lease must end; at most a tenth of the lifetime
    #[arg(long, env = "LEASEHOLD_DEADLINE_MARGIN", default_value = "5m", value_name = "DURATION", value_parser = positive)]
    pub(crate) deadline_margin: Duration,
    /// How long an unanswered call can still take effect, if the worker does not say
    #[arg(long, env = "LEASEHOLD_SETTLE_WINDOW", default_value = "30m", value_name = "DURATION", value_parser = positive)]
    pub(crate) settle_window: Duration,
    /// A gap this long in which no replica reached Postgres gives live leases a fresh TTL
    #[arg(long, env = "LEASEHOLD_OUTAGE_THRESHOLD", default_value = "5s", value_name = "DURATION", value_parser = positive)]
    pub(crate) outage_threshold: Duration,

    /// The wait after a first failed cleanup attempt. It doubles with each further failure
    #[arg(long, env = "LEASEHOLD_COOLDOWN", default_value = "2s", value_name = "DURATION", value_parser = positive)]
    pub(crate) cooldown: Duration,
    /// The longest that the cooldown grows
    #[arg(long, env = "LEASEHOLD_MAX_COOLDOWN", default_value = "5m", value_name = "DURATION", value_parser = positive)]
    pub(crate) max_cooldown: Duration,
    /// After this many failed attempts, a cleanup is stuck
    #[arg(long, env = "LEASEHOLD_ATTEMPT_CAP", default_value = "10", value_name = "N", value_parser = count())]
    pub(crate) attempt_cap: u32,
    /// After being pending this long, a cleanup is stuck
    #[arg(long, env = "LEASEHOLD_STUCK_AFTER", default_value = "30m", value_name = "DURATION", value_parser = positive)]
    pub(crate) stuck_after: Duration,
    /// The wait between attempts past the cap
    #[arg(long, env = "LEASEHOLD_STUCK_COOLDOWN", default_value = "30m", value_name = "DURATION", value_parser = positive)]
    pub(crate) stuck_cooldown: Duration,
    /// How long a destroy may stay in progress before its attempt fails
    #[arg(long, env = "LEASEHOLD_ATTEMPT_TIMEOUT", default_value = "10m", value_name = "DURATION", value_parser = positive)]
    pub(crate) attempt_timeout: Duration,
    /// The most destroys that a replica runs at once at one provider; likewise background creates and stops, and keep-alives
    #[arg(long, env = "LEASEHOLD_PROVIDER_CONCURRENCY", default_value = "512", value_name = "N", value_parser = count())]
    pub(crate) provider_concurrency: u32,
    /// The same in one account
    #[arg(long, env = "LEASEHOLD_ACCOUNT_CONCURRENCY", default_value = "64", value_name = "N", value_parser = count())]
    pub(crate) account_concurrency: u32,

    /// How often each account is compared with the ledger; 0s for only on request
    #[arg(long, env = "LEASEHOLD_INVENTORY_INTERVAL", default_value = "5m", value_name = "DURATION", value_parser = duration)]
    pub(crate) inventory_interval: Duration,
    /// Destroy orphans that have been known this long [default: only when an operator asks]
    #[arg(long, env = "LEASEHOLD_ORPHAN_GRACE", value_name = "DURATION", value_parser = duration)]
    pub(crate) orphan_grace: Option<Duration>,
    /// How long ended leases, destroyed sandboxes and events are kept. Totals of usage stay
    #[arg(long, env = "LEASEHOLD_RETENTION", default_value = "30d", value_name = "DURATION", value_parser = positive)]
    pub(crate) retention: Duration,
    /// The most connections that a replica opens to Postgres. Half are kept for renewals and cleanup
    #[arg(long, env = "LEASEHOLD_DATABASE_CONNECTIONS", default_value = "16", value_name = "N", value_parser = clap::value_parser!(u32).range(2..=10_000))]
    pub(crate) database_connections: u32,
    /// How often the ledger is counted for the metrics, if they are exported
    #[arg(long, env = "LEASEHOLD_GAUGE_INTERVAL", default_value = "15s", value_name = "DURATION", value_parser = positive)]
    pub(crate) gauge_interval: Duration,

    /// The most quick calls that a replica has open
    #[arg(long, env = "LEASEHOLD_MAX_REQUESTS", default_value = "1024", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_requests: u32,
    /// The most of those for one tenant
    #[arg(long, env = "LEASEHOLD_MAX_TENANT_REQUESTS", default_value = "256", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_tenant_requests: u32,
    /// The most streams, and calls that wait for a provider, that a replica has open
    #[arg(long, env = "LEASEHOLD_MAX_STREAMS", default_value = "4096", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_streams: u32,
    /// The most of those for one tenant
    #[arg(long, env = "LEASEHOLD_MAX_TENANT_STREAMS", default_value = "1024", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_tenant_streams: u32,
    /// The most of those that carry commands, files or events. Each can hold about 8 MiB. One tenant may have three quarters
    #[arg(long, env = "LEASEHOLD_MAX_DATA_STREAMS", default_value = "400", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_data_streams: u32,
    /// The most idle connections to sandboxes' agents that a replica keeps. Each is an open call to a worker
    #[arg(long, env = "LEASEHOLD_MAX_IDLE_AGENTS", default_value = "128", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_idle_agents: u32,
    /// The most acquires that a replica has under way at one provider. One tenant may have half
    #[arg(long, env = "LEASEHOLD_MAX_PROVIDER_ACQUIRES", default_value = "1024", value_name = "N", value_parser = count(), help_heading = "Limits")]
    pub(crate) max_provider_acquires: u32,
    /// The longest that a quick call or a renewal may take
    #[arg(long, env = "LEASEHOLD_REQUEST_TIMEOUT", default_value = "30s", value_name = "DURATION", value_parser = positive, help_heading = "Limits")]
    pub(crate) request_timeout: Duration,
    /// The longest that a command's stream, to a caller or from a worker, carries nothing. Readers give up after three times this
    #[arg(long, env = "LEASEHOLD_HEARTBEAT_INTERVAL", default_value = "15s", value_name = "DURATION", value_parser = positive, help_heading = "Limits")]
    pub(crate) heartbeat_interval: Duration,
    /// On SIGTERM, how long open calls and provider calls may go on
    #[arg(long, env = "LEASEHOLD_DRAIN_TIMEOUT", default_value = "10s", value_name = "DURATION", value_parser = duration, help_heading = "Limits")]
    pub(crate) drain_timeout: Duration,
}

/// The defaults, whatever the environment says.
impl Default for Settings {
    fn default() -> Self {
        let command =
            Self::augment_args(clap::Command::new("defaults")).mut_args(|arg| arg.env(None));
        Self::from_arg_matches(&command.get_matches_from(["defaults"]))
            .expect("every setting has a default")
    }
}

impl Settings {
    /// How long before the end of a sandbox that lives this long its lease must end.
    pub(crate) fn margin(&self, lifetime: Duration) -> Duration {
        whole_millis(self.deadline_margin.min(lifetime / 10))
    }
}

fn count() -> RangedU64ValueParser<u32> {
    RangedU64ValueParser::new().range(1..=1_000_000)
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration > LONGEST => Err("the most is 10 years".into()),
        Ok(duration) => Ok(whole_millis(duration)),
        Err(error) => Err(format!("{error}; write it like 90s or 15m")),
    }
}

fn positive(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "the least is 1ms".into())
}
