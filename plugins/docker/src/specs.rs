//! The names, labels and containers of a sandbox, as they are sent to the engine. Nothing here does I/O.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::models::{ContainerCreateBody, HostConfig, HostConfigLogConfig, Mount, MountType};
use leasehold_containers::{APT_CONFIG, CA_BUNDLE, CA_VARIABLES, EXTRAS};
use leasehold_sdk::Create;
use leasehold_sdk::settings::Egress;
use uuid::Uuid;

use crate::provider::Containers;

pub(crate) const DEPLOYMENT: &str = "leasehold.deployment";
pub(crate) const SANDBOX: &str = "leasehold.sandbox";
/// The hard deadline, in seconds since 1970.
const DEADLINE: &str = "leasehold.deadline";
/// On every image that a worker has loaded.
pub(crate) const LOADED: &str = "leasehold.loaded";

/// Repositories in the engine. No registry has them, and no tenant can name them.
pub(crate) const PULLED: &str = "localhost/leasehold-image";
pub(crate) const SANDBOXES: &str = "localhost/leasehold-sandbox";
pub(crate) const TEMPLATES: &str = "localhost/leasehold-template";

pub(crate) const WORK_DIR: &str = "/workspace";
/// In the sidecar's volume, which the sandbox can only read.
pub(crate) const AGENT: &str = "/.leasehold/agent";
pub(crate) const PROXY: &str = "/leasehold-egress";
/// In the year 9999.
const NEVER: u64 = 253_402_300_799;
/// Podman would otherwise hand a container its own.
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "ftp_proxy"];

pub(crate) type Labels = HashMap<String, String>;

/// Which sandbox or template, of which deployment.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) deployment: Uuid,
    pub(crate) id: Uuid,
}

impl Identity {
    pub(crate) fn of_container(labels: &Labels) -> Option<Self> {
        let id = |label| labels.get(label)?.parse().ok();
        Some(Self { deployment: id(DEPLOYMENT)?, id: id(SANDBOX)? })
    }

    /// The inverse of [`tag`](Self::tag).
    pub(crate) fn of_tag(repository: &str, tag: &str) -> Option<Self> {
        let (deployment, id) = tag.strip_prefix(repository)?.strip_prefix(':')?.split_once('_')?;
        Some(Self { deployment: deployment.parse().ok()?, id: id.parse().ok()? })
    }

    /// The part of a tag after its repository.
    pub(crate) fn version(self) -> String {
        format!("{}_{}", self.deployment, self.id)
    }

    pub(crate) fn tag(self, repository: &str) -> String {
        format!("{repository}:{}", self.version())
    }

    pub(crate) fn container(self) -> String {
        format!("leasehold-{}", self.id)
    }

    pub(crate) fn volume(self) -> String {
        format!("leasehold-{}", self.version())
    }

    pub(crate) fn sidecar(self) -> String {
        format!("leasehold-{}-egress", self.id)
    }
}

pub(crate) fn deadline(labels: &Labels) -> Option<SystemTime> {
    let seconds = labels.get(DEADLINE)?.parse().ok().filter(|it| *it < NEVER)?;
    Some(UNIX_EPOCH + Duration::from_secs(seconds))
}

fn seconds(request: &Create) -> String {
    let deadline = request.hard_deadline.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    deadline.map_or(NEVER, |it| it.as_secs().min(NEVER)).to_string()
}

fn texts<const N: usize>(texts: [&str; N]) -> Option<Vec<String>> {
    Some(texts.map(String::from).into())
}

impl Containers {
    fn labels(&self, identity: Identity, request: &Create) -> Option<Labels> {
        let given =
            request.labels.iter().map(|(name, value)| (format!("leasehold.{name}"), value.clone()));
        let own = [
            ("leasehold.owner", request.owner.clone()),
            (DEPLOYMENT, identity.deployment.to_string()),
            (SANDBOX, identity.id.to_string()),
            (DEADLINE, seconds(request)),
        ];
        let own = own.map(|(name, value)| (name.to_owned(), value));
        Some(self.options.labels.iter().cloned().chain(given).chain(own).collect())
    }

    pub(crate) fn sidecar_spec(
        &self,
        identity: Identity,
        request: &Create,
        image: String,
    ) -> ContainerCreateBody {
        let egress = request.settings.egress.as_ref().unwrap_or(&Egress::None).to_string();
        let ports = self.outside.gate.host_ports.iter().map(u16::to_string);
        let command =
            [PROXY.into(), "serve".into(), seconds(request), egress].into_iter().chain(ports);
        let programs = Mount {
            typ: Some(MountType::VOLUME),
            // Named, since an engine that dies in a create or a removal leaves it without its container.
            source: Some(identity.volume()),
            target: Some(EXTRAS.into()),
            ..Default::default()
        };
        ContainerCreateBody {
            image: Some(image),
            entrypoint: Some(command.collect()),
            hostname: Some("sandbox".into()),
            labels: self.labels(identity, request),
            host_config: Some(HostConfig {
                network_mode: Some("host".into()),
                mounts: Some(vec![programs]),
                // It gives these up once it has made the sandbox's network.
                cap_drop: texts(["ALL"]),
                cap_add: texts(["SYS_ADMIN", "NET_ADMIN", "NET_BIND_SERVICE", "SYS_CHROOT"]),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    pub(crate) fn container_spec(
        &self,
        identity: Identity,
        request: &Create,
        runtime: Option<String>,
    ) -> ContainerCreateBody {
        // Not in `/tmp`, which commands may empty.
        let mut env = vec!["LEASEHOLD_AGENT_HOME=/var/lib".to_owned()];
        if self.outside.ca_bundle.is_some() {
            env.extend(CA_VARIABLES.map(|name| format!("{name}={CA_BUNDLE}")));
            env.push(format!("APT_CONFIG={APT_CONFIG}"));
        }
        if self.engine.is_podman {
            env.extend(
                PROXY_VARIABLES
                    .iter()
                    .flat_map(|it| [format!("{it}="), format!("{}=", it.to_uppercase())]),
            );
        }
        let (settings, sidecar) = (&request.settings, identity.sidecar());
        let memory = settings.memory.map(|it| i64::try_from(it.0).unwrap_or(i64::MAX));
        ContainerCreateBody {
            image: Some(identity.tag(SANDBOXES)),
            entrypoint: texts([AGENT, "init", &seconds(request)]),
            working_dir: Some(WORK_DIR.into()),
            env: Some(env),
            labels: self.labels(identity, request),
            host_config: Some(HostConfig {
                network_mode: Some(format!("container:{sidecar}")),
                volumes_from: Some(vec![format!("{sidecar}:ro")]),
                runtime,
                init: Some(false),
                cap_drop: texts(["MKNOD", "NET_RAW"]),
                nano_cpus: settings.cpu.map(|it| i64::from(it.0) * 1_000_000),
                memory,
                memory_swap: memory,
                pids_limit: self
                    .machine
                    .limits_processes
                    .then_some(self.options.containers.max_processes.into()),
                storage_opt: settings.disk.map(|it| [("size".into(), it.0.to_string())].into()),
                // The sandbox can write to its first process's output.
                log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}
