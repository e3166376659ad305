//! What this worker gives a sandbox: its settings, its variables, and the blueprint of its confinement.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use leasehold_egress::Exit;
use leasehold_sdk::settings::Egress;
use leasehold_sdk::{Capability, Description, Settings};

use crate::agent_home;
use crate::cgroup::Limits;
use crate::confinement::{Confinement, OWN_MOUNTS};
use crate::control::Blueprint;
use crate::flags::SandboxFlags;
use crate::record::{Base, Record};
use crate::room::Room;
use crate::starter::Starter;
use crate::store::{Entry, ROOT, Store};
use crate::users::Users;

pub(crate) const USER_NAME: &str = "sandbox";
const SYSTEM_PROGRAMS: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// How this worker sets up its sandboxes.
pub(crate) struct Policy {
    pub(crate) store: Store,
    pub(crate) flags: SandboxFlags,
    /// None if the operator opted out.
    pub(crate) confinement: Option<Confinement>,
    pub(crate) starter: Starter,
    /// That of a sandbox without an image.
    pub(crate) shell: String,
    /// Those directories of the worker's PATH that such a sandbox can see, then the usual ones.
    programs: Vec<String>,
}

impl Policy {
    pub(crate) fn new(store: Store, flags: SandboxFlags, confinement: Option<Confinement>) -> Self {
        let inherited = env::var("PATH").unwrap_or_default();
        let mut programs = Vec::new();
        for dir in inherited.split(':').chain(SYSTEM_PROGRAMS).map(String::from) {
            let visible = confinement.as_ref().is_none_or(|it| it.view.exposes(dir.as_ref()));
            if dir.starts_with('/') && visible && !programs.contains(&dir) {
                programs.push(dir);
            }
        }
        let shell = (programs.iter().map(|dir| format!("{dir}/bash")))
            .find(|bash| Path::new(bash).is_file())
            .unwrap_or_else(|| "/bin/sh".into());
        Self { store, flags, confinement, starter: Starter::default(), shell, programs }
    }

    /// Adds what confinement brings, and how.
    pub(crate) fn describe(&self, description: &mut Description) {
        use Capability::{Image, Scan, Stats, SyncIn, SyncOut};
        let Some(confinement) = &self.confinement else {
            // A confined sandbox's files may be in layers, which only its agent sees whole.
            description.capabilities.extend([SyncIn, SyncOut, Scan]);
            description.enforcement.insert("confinement".into(), "none: --unconfined".into());
            return;
        };
        description.default_settings = self.default_settings();
        description.max_settings = Settings {
            egress: (!confinement.has_egress).then_some(Egress::None),
            ..self.flags.containers.max_settings()
        };
        let defaults = description.default_settings.given().map(|it| it.capability);
        description
            .capabilities
            .extend(defaults.chain([Stats]).chain(self.has_images().then_some(Image)));

        let processes = self.flags.containers.max_processes;
        let cgroup = confinement.cgroup.as_ref();
        let by_cgroup = cgroup.map(|it| format!("cgroup v{}", 1 + u8::from(it.is_v2)));
        let or_else =
            |how: &str| by_cgroup.clone().unwrap_or_else(|why| format!("{how}, as {why}"));
        let cpu = match cgroup.is_ok_and(|it| !it.limits_cpu()) {
            true => "not enforced, as the worker's cgroup has no controller for it".into(),
            false => or_else("not enforced"),
        };
        let egress = match confinement.has_egress {
            true => "a network of its own, whose only way out is its watcher",
            false => "a network of its own with no way out, as the kernel lacks nftables with NAT",
        };
        let templates = match confinement.has_layers {
            true => "layers, by overlayfs",
            false => "copies, as overlayfs cannot be mounted in the state directory",
        };
        description.enforcement.extend(
            [
                ("cpu", cpu),
                ("memory", or_else("measured, and the largest process killed")),
                ("processes", format!("{processes}, by {}", or_else("RLIMIT_NPROC"))),
                ("disk", "measured, and writes refused beyond it".into()),
                ("egress", egress.into()),
                ("system calls", "a seccomp filter".into()),
                ("templates", templates.into()),
                ("users", confinement.users.describe()),
            ]
            .map(|(name, how)| (name.to_owned(), how)),
        );
    }

    pub(crate) fn default_settings(&self) -> Settings {
        let Some(confinement) = &self.confinement else { return Settings::default() };
        let limits_cpu = confinement.cgroup.as_ref().is_ok_and(|it| it.limits_cpu());
        let all = self.flags.containers.default_settings(machine_bytes());
        let egress = if confinement.has_egress { Egress::Public } else { Egress::None };
        Settings { cpu: all.cpu.filter(|_| limits_cpu), egress: Some(egress), ..all }
    }

    pub(crate) fn settings_of(&self, record: &Record) -> Settings {
        // A sandbox from before there were settings may hold more than the default disk.
        record
            .settings
            .clone()
            .unwrap_or_else(|| Settings { disk: None, ..self.default_settings() })
    }

    /// The variables that go with the files which this worker adds to a sandbox as it starts.
    pub(crate) fn setup_env(&self) -> BTreeMap<String, String> {
        let env = self.confinement.iter().flat_map(|it| &it.setup.env);
        env.map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    fn has_images(&self) -> bool {
        self.confinement.as_ref().is_some_and(|it| it.has_layers && it.users != Users::Shared)
    }

    /// On the disk of sandboxes and templates.
    pub(crate) fn room(&self) -> Room {
        Room::new(self.store.root.clone(), self.flags.min_free_disk)
    }

    /// Who must own a sandbox's files, if not the worker's user.
    pub(crate) fn owner(&self, base: &Base) -> Option<u32> {
        Some(self.confinement.as_ref()?.users.on_disk(base.image.is_some()))
    }

    /// What lies beneath one of a sandbox's directories, from the top down.
    pub(crate) fn lower_dirs(&self, base: &Base, volume: &str) -> Vec<PathBuf> {
        let own = base.layers.iter().map(|name| self.store.template_layers().path(name));
        let image = base.image_layers().iter().filter(|_| volume == ROOT);
        let all = own.chain(image.map(|name| self.store.image_layers().path(name)));
        all.map(|layer| layer.join(volume)).collect()
    }

    /// How to confine a sandbox, and the way out of its network. `None` if it is not to be confined.
    pub(crate) fn blueprint(&self, entry: &Entry, record: &Record) -> Option<(Blueprint, Exit)> {
        let (confinement, base) = (self.confinement.as_ref()?, &record.base);
        let Settings { cpu, memory, disk, egress, .. } = self.settings_of(record);
        let exit = Exit { egress: egress.unwrap_or(Egress::None), gate: confinement.gate.clone() };
        let blueprint = Blueprint {
            view: base.image.is_none().then(|| confinement.view.clone()),
            users: confinement.users,
            user: record.user.clone(),
            setup: confinement.setup.root.clone(),
            volumes: base.volumes().map(|name| (name.into(), self.lower_dirs(base, name))).into(),
            stores: [self.store.root.clone(), self.store.images()].into(),
            copies_workspace: false,
            limits: Limits { cpu, memory, disk, processes: self.flags.containers.max_processes },
            room: self.room(),
            cgroup: confinement.cgroup.as_ref().ok().map(|parent| parent.child(entry.id)),
            has_egress: confinement.has_egress,
            host_ports: exit.gate.host_ports.clone(),
        };
        Some((blueprint, exit))
    }

    /// The whole environment of the sandbox in `dir`.
    pub(crate) fn environment(&self, dir: &Path, record: &Record) -> BTreeMap<String, String> {
        let [_, home, tmp, agent] = own_paths(dir, record.confined, record.user.as_deref());
        let agent = if agent_home::exists(dir) { agent } else { home.clone() };
        let (home, user, programs) = match record.base.image {
            Some(_) => {
                let home = if record.user.is_some() { home } else { "/root".into() };
                (home, "root".into(), SYSTEM_PROGRAMS.join(":"))
            }
            None => {
                let user =
                    if record.confined { record.user.clone() } else { env::var("USER").ok() };
                (home, user.unwrap_or_else(|| USER_NAME.into()), self.programs.join(":"))
            }
        };
        let own = [
            ("PATH", format!("{home}/.local/bin:{programs}")),
            ("HOME", home),
            ("SHELL", record.shell.clone()),
            ("USER", user),
            ("LANG", "C.UTF-8".into()),
        ];
        let mut variables = BTreeMap::from(own.map(|(name, value)| (name.to_owned(), value)));
        variables.extend(record.base.image.iter().flat_map(|image| image.env.clone()));
        variables.extend(record.setup_env.clone());
        variables.insert("TMPDIR".into(), tmp);
        variables.insert("LEASEHOLD_AGENT_HOME".into(), agent);
        variables
    }
}

fn machine_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    pages.max(0) as u64 * rustix::param::page_size() as u64
}

/// The work, home, temporary and agent's directories of the sandbox in `dir`, as it sees them.
pub(crate) fn own_paths(dir: &Path, confined: bool, user: Option<&str>) -> [String; 4] {
    let [workspace, home, tmp, agent] = OWN_MOUNTS
        .map(|(name, at)| if confined { at.into() } else { dir.join(name).display().to_string() });
    match user.map(|name| format!("/home/{name}")) {
        Some(home) => [home.clone(), home, tmp, agent],
        None => [workspace, home, tmp, agent],
    }
}
