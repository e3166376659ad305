//! `leasehold env`: creates, changes, checks and deletes environments.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use leasehold_client::v1::*;
use prost_types::{Duration, FieldMask};

use crate::config_file;
use crate::flags::{self, Paging, all_pages};
use crate::output::{details, exit_code, name, note, table};
use crate::session::{Action, Session, call};
use crate::settings::{self, SettingFlags};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create an environment
    #[command(mut_arg("provider", |provider| provider.required(true)))]
    Create {
        /// Its name
        name: String,
        #[command(flatten)]
        spec: SpecFlags,
    },
    /// Change what is given, and leave the rest
    Update {
        /// Its name
        name: String,
        #[command(flatten)]
        spec: SpecFlags,
        /// Put a field back to its default, such as secret_env or template_id
        #[arg(long, value_name = "FIELD")]
        reset: Vec<String>,
        #[command(flatten)]
        kept: KeptFlags,
    },
    /// Show an environment
    Get {
        /// Its name
        name: String,
    },
    /// List environments
    #[command(visible_alias = "ls")]
    List(Paging),
    /// Ask the worker whether an environment works now; fails if not
    Probe {
        /// Its name
        name: String,
    },
    /// Show what stands in the way of deleting an environment
    Impact {
        /// Its name
        name: String,
    },
    /// Delete an environment. Without consent to all that it holds, nothing is touched
    #[command(visible_alias = "rm")]
    Delete {
        /// Its name
        name: String,
        /// Consent to destroy its kept sandboxes, and to retry its pending cleanups now
        #[arg(long)]
        destroy_sandboxes: bool,
        /// Consent to end its leases
        #[arg(long)]
        revoke_leases: bool,
        /// Consent to destroy its templates
        #[arg(long)]
        destroy_templates: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct SpecFlags {
    /// The provider to make sandboxes at
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// The provider's config: a .json or .toml file, or else YAML; - for standard input
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Give the provider a stored secret as a credential; together they replace the earlier ones
    #[arg(long = "secret", value_name = "KEY=SECRET", value_parser = flags::pair)]
    secrets: Option<Vec<(String, String)>>,
    /// Give every command a stored secret as a variable; together they replace the earlier ones
    #[arg(long, value_name = "NAME=SECRET", value_parser = flags::pair)]
    secret_env: Option<Vec<(String, String)>>,
    /// The TTL of a lease that names none [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    default_ttl: Option<Duration>,
    /// The longest TTL that a lease may name [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    max_ttl: Option<Duration>,
    /// How long a sandbox is kept under a reuse key [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    keep_duration: Option<Duration>,
    /// The most sandboxes at once, counting idle ones and those in cleanup; 0 for no limit
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<i32>,
    /// The most snapshots at once [default: 20]
    #[arg(long, value_name = "N")]
    max_snapshots: Option<i32>,
    /// The longest that a snapshot may last [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    max_snapshot_ttl: Option<Duration>,
    /// How many unused sandboxes to keep ready
    #[arg(long = "warm-pool", value_name = "N")]
    warm_pool_size: Option<i32>,
    /// Refuse to delete it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    protected: Option<bool>,
    #[command(flatten)]
    settings: SettingFlags,
    /// Give every command a variable; together they replace the earlier ones
    #[arg(short = 'e', long = "var", value_name = "NAME[=VALUE]")]
    env: Option<Vec<String>>,
    /// Let an acquire choose this image, or with a final * all that begin so; together they replace the earlier ones
    #[arg(long = "allow-image", value_name = "PATTERN", value_delimiter = ',')]
    allowed_images: Option<Vec<String>>,
    /// Allow the templates of this environment too; together they replace the earlier ones
    #[arg(long = "allow-templates-of", value_name = "ENV", value_delimiter = ',')]
    template_environments: Option<Vec<String>>,
    /// What an hour of one sandbox costs, from now on
    #[arg(long, value_name = "AMOUNT")]
    price_per_hour: Option<f64>,
    /// What each of its cores adds to that
    #[arg(long, value_name = "AMOUNT")]
    price_per_cpu_hour: Option<f64>,
    /// What each GiB of its memory adds to that
    #[arg(long, value_name = "AMOUNT")]
    price_per_gib_hour: Option<f64>,
}

#[derive(clap::Args)]
pub(crate) struct KeptFlags {
    /// Destroy the kept sandboxes that have another provider, account, config, template or settings
    #[arg(long)]
    retire_kept: bool,
}

impl KeptFlags {
    /// Updates an environment, and says what became of its kept sandboxes.
    pub(super) async fn update(
        self,
        session: &Session,
        request: UpdateEnvironmentRequest,
    ) -> Result<UpdateEnvironmentResponse> {
        let request =
            UpdateEnvironmentRequest { retire_kept_sandboxes: self.retire_kept, ..request };
        let response = call!(session, environments.update_environment(request));
        if response.retired_kept_sandboxes > 0 {
            note(format_args!("kept sandboxes retired: {}", response.retired_kept_sandboxes));
        }
        if response.outdated_kept_sandboxes > 0 {
            note(format_args!(
                "sandboxes with a reuse key that stay as they were made: {}. --retire-kept destroys \
                 those that are not leased",
                response.outdated_kept_sandboxes
            ));
        }
        Ok(response)
    }
}

impl SpecFlags {
    /// The spec, and the names of the fields that were given.
    fn parse(self) -> Result<(EnvironmentSpec, Vec<String>)> {
        let (mut spec, mut given) = (EnvironmentSpec::default(), Vec::new());
        macro_rules! set {
            ($flags:expr; $($field:ident = $convert:expr),*) => {$(
                if let Some($field) = $flags.$field {
                    spec.$field = $convert;
                    given.push(stringify!($field).to_owned());
                }
            )*};
        }
        set!(
            self;
            provider = provider,
            config = config_file::read(&config)?.map(leasehold_transport::json::to_struct),
            secrets = secrets.into_iter().collect(),
            secret_env = secret_env.into_iter().collect(),
            default_ttl = Some(default_ttl),
            max_ttl = Some(max_ttl),
            keep_duration = Some(keep_duration),
            max_sandboxes = max_sandboxes,
            max_snapshots = Some(max_snapshots),
            max_snapshot_ttl = Some(max_snapshot_ttl),
            warm_pool_size = warm_pool_size,
            protected = protected,
            env = settings::variables(env)?,
            allowed_images = allowed_images,
            template_environments = template_environments,
            price_per_hour = price_per_hour,
            price_per_cpu_hour = price_per_cpu_hour,
            price_per_gib_hour = price_per_gib_hour
        );
        set!(
            self.settings;
            image = image,
            template_id = template_id,
            cpu = cpu,
            memory = memory,
            disk = disk,
            egress = egress,
            sleep_after = Some(sleep_after)
        );
        Ok((spec, given))
    }
}

impl Action for Command {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let tenant = session.tenant();
        match self {
            Self::Create { name, spec } => {
                let request =
                    CreateEnvironmentRequest { name, tenant, spec: Some(spec.parse()?.0) };
                let response = call!(session, environments.create_environment(request));
                session.report(&response, |it| details(&it.environment))
            }
            Self::Update { name, spec, reset, kept } => {
                let (spec, mut paths) = spec.parse()?;
                if spec.config.is_none() && paths.iter().any(|path| path == "config") {
                    bail!(
                        "the config file is empty. To wipe the config, pass --reset config instead"
                    );
                }
                paths.extend(reset.iter().map(|field| field.replace('-', "_")));
                if paths.is_empty() && kept.retire_kept {
                    bail!("--retire-kept goes with a change; repeat the one that outdated them");
                } else if paths.is_empty() {
                    bail!(
                        "there is nothing to change; `leasehold env update --help` shows the flags"
                    );
                }
                let request = UpdateEnvironmentRequest {
                    name,
                    tenant,
                    spec: Some(spec),
                    update_mask: Some(FieldMask { paths }),
                    ..Default::default()
                };
                session.report(&kept.update(session, request).await?, |it| details(&it.environment))
            }
            Self::Get { name } => {
                let response = call!(
                    session,
                    environments.get_environment(GetEnvironmentRequest { name, tenant })
                );
                session.report(&response, |it| details(&it.environment))
            }
            Self::List(paging) => {
                let request = ListEnvironmentsRequest { tenant, ..Default::default() };
                let response = all_pages!(
                    session,
                    paging,
                    environments.list_environments(request).environments
                );
                let header = ["NAME", "TENANT", "STATE", "PROVIDER", "REVISION", "POOL", "ACCOUNT"];
                session.report(&response, |it| table(header, it.environments.iter().map(row)))
            }
            Self::Probe { name } => {
                let request = ProbeEnvironmentRequest { name, tenant };
                let probe = call!(session, environments.probe_environment(request));
                session.report(&probe, |it| match it.ok {
                    true => abilities(it),
                    false => crate::output::escape(&it.problem),
                })?;
                Ok(exit_code(probe.ok))
            }
            Self::Impact { name } => {
                let response = call!(
                    session,
                    environments.get_delete_impact(GetDeleteImpactRequest { name, tenant })
                );
                session.report(&response, impact)
            }
            Self::Delete { name, destroy_sandboxes, revoke_leases, destroy_templates } => {
                let request = DeleteEnvironmentRequest {
                    name,
                    tenant,
                    revoke_leases,
                    destroy_sandboxes,
                    destroy_templates,
                };
                let response = call!(session, environments.delete_environment(request));
                session.report(&response, |_| String::new())
            }
        }
    }
}

fn abilities(probe: &ProbeEnvironmentResponse) -> String {
    let ProbeEnvironmentResponse { worker, capabilities, settings, enforcement, .. } = probe;
    let names = std::collections::BTreeSet::from_iter(settings.keys().chain(enforcement.keys()));
    let row = |name: &String| {
        let [value, how] =
            [settings, enforcement].map(|it| it.get(name).cloned().unwrap_or_default());
        [name.clone(), value, how]
    };
    let mut text = format!("ok: {worker}, which can {}", capabilities.join(" "));
    if !names.is_empty() {
        text =
            format!("{text}\n\n{}", table(["WHAT", "SETTING", "HOW"], names.into_iter().map(row)));
    }
    text
}

fn row(it: &Environment) -> [String; 7] {
    let spec = it.spec.clone().unwrap_or_default();
    let (state, pool) =
        (name(it.state(), EnvironmentState::as_str_name), spec.warm_pool_size.to_string());
    [
        it.name.clone(),
        it.tenant.clone(),
        state,
        spec.provider,
        it.revision.to_string(),
        pool,
        it.account.clone(),
    ]
}

fn impact(impact: &GetDeleteImpactResponse) -> String {
    let mut lines = Vec::new();
    for blocker in &impact.blockers {
        lines.push(format!(
            "{} ({}): {}",
            name(blocker.kind(), BlockerKind::as_str_name),
            blocker.count,
            blocker.remedy
        ));
        lines.extend(blocker.ids.iter().map(|id| format!("  {id}")));
    }
    if lines.is_empty() {
        lines.push("Nothing blocks a delete.".into());
    }
    if impact.warm_pool_sandboxes > 0 {
        lines.push(format!("The warm pool ({}) would go unasked.", impact.warm_pool_sandboxes));
    }
    lines.join("\n")
}
