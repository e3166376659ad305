//! The operator's say in what sandboxes get. `dev` and `run` take these flags too, and pass them on.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use leasehold_sdk::settings::{Cores, Host, Rule, Size};

/// What local sandboxes may see, reach and use.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Local sandboxes")]
pub struct SandboxFlags {
    /// Let sandboxes without an image read this path as well as the system's directories; repeat it, or separate with `:`
    #[arg(long, env = "LEASEHOLD_ALLOW_READ", value_name = "PATH", value_delimiter = ':')]
    pub(crate) allow_read: Vec<PathBuf>,

    /// Keep this path from sandboxes even if it lies in a readable one; repeat it, or separate with `:`
    #[arg(long, env = "LEASEHOLD_HIDE", value_name = "PATH")]
    pub(crate) hide: Vec<PathBuf>,

    /// Do not confine sandboxes: their commands can do all that the worker's user can
    #[arg(long, env = "LEASEHOLD_UNCONFINED", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) unconfined: bool,

    /// Let sandboxes reach these addresses although they are not public
    #[arg(long, env = "LEASEHOLD_ALLOW_EGRESS", value_name = "CIDR[:PORT]", value_delimiter = ',', value_parser = range)]
    pub(crate) allow_egress: Vec<Rule>,

    /// Let sandboxes reach this port of the machine's loopback, as the same port of their own
    #[arg(long, env = "LEASEHOLD_ALLOW_HOST_PORT", value_name = "PORT", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) allow_host_port: Vec<u16>,

    /// Send sandboxes' connections and image pulls through this HTTP proxy
    #[arg(long, env = "HTTPS_PROXY", value_name = "URL")]
    pub(crate) upstream_proxy: Option<String>,

    /// Reach these domains or ranges without the proxy
    #[arg(long, env = "NO_PROXY", value_name = "HOST", value_delimiter = ',')]
    pub(crate) no_proxy: Vec<String>,

    /// Trust these certificates, in PEM, as well as the system's: in sandboxes and for image pulls
    #[arg(long, env = "LEASEHOLD_SANDBOX_CA_FILE", value_name = "FILE")]
    pub(crate) sandbox_ca_file: Option<PathBuf>,

    /// Pull images from this registry although it is not public. Beyond loopback, plain HTTP needs http://
    #[arg(
        long,
        env = "LEASEHOLD_ALLOW_REGISTRY",
        value_name = "HOST[:PORT]",
        value_delimiter = ','
    )]
    pub(crate) allow_registry: Vec<AllowedRegistry>,

    /// Pull images only from the registries of --allow-registry
    #[arg(long, env = "LEASEHOLD_NO_PUBLIC_REGISTRIES", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) no_public_registries: bool,

    /// Credentials for registries, as in Docker's config.json. Every tenant pulls with them
    #[arg(long, env = "LEASEHOLD_REGISTRY_AUTH_FILE", value_name = "FILE")]
    pub registry_auth_file: Option<PathBuf>,

    /// Remove an image's layers once nothing has used them for this long
    #[arg(long, env = "LEASEHOLD_IMAGE_TTL", value_name = "DURATION", default_value = "72h", value_parser = humantime::parse_duration)]
    pub(crate) image_ttl: Duration,

    /// The most cores that a sandbox may be given
    #[arg(long, env = "LEASEHOLD_MAX_CPU", value_name = "N")]
    pub(crate) max_cpu: Option<Cores>,

    /// The most memory that a sandbox may be given
    #[arg(long, env = "LEASEHOLD_MAX_MEMORY", value_name = "SIZE")]
    pub(crate) max_memory: Option<Size>,

    /// The most disk that a sandbox may be given
    #[arg(long, env = "LEASEHOLD_MAX_DISK", value_name = "SIZE")]
    pub(crate) max_disk: Option<Size>,

    /// How many processes and threads each sandbox may have
    #[arg(long, env = "LEASEHOLD_MAX_PROCESSES", value_name = "N", default_value = "2048", value_parser = clap::value_parser!(u32).range(16..=1 << 22))]
    pub(crate) max_processes: u32,

    /// With less than this free, no sandbox can be made or can write [default: 1GiB, or a twentieth of a small disk]
    #[arg(long, env = "LEASEHOLD_MIN_FREE_DISK", value_name = "SIZE")]
    pub(crate) min_free_disk: Option<Size>,

    /// Make sandboxes' cgroups below this one, such as /leasehold; or `none` [default: the worker's own]
    #[arg(long, env = "LEASEHOLD_CGROUP", value_name = "PATH")]
    pub(crate) cgroup: Option<PathBuf>,
}

/// It leaves out the proxy's password.
impl std::fmt::Debug for SandboxFlags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.arguments().fmt(f)
    }
}

impl SandboxFlags {
    /// Gives a `leasehold worker local` the same flags. The proxy's URL may hold a password, so it
    /// goes in a variable.
    pub fn pass_to(&self, worker: &mut std::process::Command) {
        worker.args(self.arguments());
        worker.envs(self.upstream_proxy.iter().map(|url| ("HTTPS_PROXY", url)));
    }

    fn arguments(&self) -> Vec<OsString> {
        fn texts<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<OsString> {
            values.into_iter().map(|value| value.to_string().into()).collect()
        }
        let paths = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(OsString::from));
        let values = [
            ("--allow-read=", paths(&self.allow_read)),
            ("--hide=", paths(&self.hide)),
            ("--unconfined", texts(self.unconfined.then_some(""))),
            ("--allow-egress=", texts(&self.allow_egress)),
            ("--allow-host-port=", texts(&self.allow_host_port)),
            ("--no-proxy=", texts(&self.no_proxy)),
            ("--sandbox-ca-file=", paths(self.sandbox_ca_file.as_slice())),
            ("--allow-registry=", texts(&self.allow_registry)),
            ("--no-public-registries", texts(self.no_public_registries.then_some(""))),
            ("--registry-auth-file=", paths(self.registry_auth_file.as_slice())),
            ("--image-ttl=", texts([humantime::format_duration(self.image_ttl)])),
            ("--max-cpu=", texts(self.max_cpu)),
            ("--max-memory=", texts(self.max_memory)),
            ("--max-disk=", texts(self.max_disk)),
            ("--max-processes=", texts([self.max_processes])),
            ("--min-free-disk=", texts(self.min_free_disk)),
            ("--cgroup=", paths(self.cgroup.as_slice())),
        ];
        let joined = |(flag, values): (&'static str, Vec<OsString>)| {
            values.into_iter().map(move |value| OsString::from_iter([flag.into(), value]))
        };
        values.into_iter().flat_map(joined).collect()
    }
}

fn range(text: &str) -> Result<Rule, &'static str> {
    let rule = text.parse().ok().filter(|it: &Rule| matches!(it.host, Host::Range(_)));
    rule.ok_or("write it like 10.1.0.0/16 or 10.1.2.3:5432")
}

#[derive(Clone)]
pub(crate) struct AllowedRegistry {
    pub(crate) rule: Rule,
    pub(crate) is_plain: bool,
}

impl std::str::FromStr for AllowedRegistry {
    type Err = leasehold_sdk::settings::Malformed;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = text.strip_prefix("http://");
        let host = plain.or(text.strip_prefix("https://")).unwrap_or(text);
        Ok(Self { rule: host.trim_end_matches('/').parse()?, is_plain: plain.is_some() })
    }
}

impl std::fmt::Display for AllowedRegistry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.is_plain { "http://" } else { "" }, self.rule)
    }
}
