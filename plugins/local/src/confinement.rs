//! Turns the operator's flags into what confined sandboxes see of the machine. This module only
//! decides; the keeper and the watcher enforce.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use leasehold_containers::{APT_CONFIG, CA_BUNDLE, CA_VARIABLES, EXTRAS, apt_trust};
use leasehold_egress::Gate;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cgroup::Cgroup;
use crate::layers::Layers;
use crate::store::{AGENT, HOME, Store, TMP, WORKSPACE};
use crate::users::Users;

/// Where a confined sandbox sees its own directories. The paths are the same in every sandbox, so
/// tools that record where they were installed still work in a copy.
pub(crate) const OWN_MOUNTS: [(&str, &str); 4] =
    [(WORKSPACE, "/workspace"), (HOME, "/home/sandbox"), (TMP, "/tmp"), (AGENT, AGENT_HOME)];
const AGENT_HOME: &str = "/.leasehold-agent";
pub(crate) const HOST_NAME: &str = "sandbox";
/// Where an image gets mounts. These cover whatever it has there, such as a link.
pub(crate) const MOUNT_POINTS: [&str; 6] =
    ["/dev", "/proc", "/sys", "/tmp", "/workspace", AGENT_HOME];

/// What every sandbox without an image may read, where it exists.
const SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc",
    "/etc/resolv.conf",
    "/opt",
    "/nix/store",
    "/run/current-system/sw",
];

/// The files that make the sandbox's own network known to it.
pub(crate) fn network_files() -> [(&'static str, String); 3] {
    leasehold_egress::network_files(std::net::Ipv4Addr::LOCALHOST)
}

/// What this machine and its operator give confined sandboxes.
pub(crate) struct Confinement {
    pub(crate) view: View,
    pub(crate) users: Users,
    /// The parent of sandboxes' cgroups, or why there is none.
    pub(crate) cgroup: Result<Cgroup, String>,
    /// Overlayfs works in the state directory.
    pub(crate) has_layers: bool,
    /// The kernel can redirect connections. Without that, every sandbox has `egress: none`.
    pub(crate) has_egress: bool,
    pub(crate) gate: Gate,
    pub(crate) setup: Setup,
}

/// The part of the machine that a sandbox without an image sees.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct View {
    /// Each path as it was named, and the real path that it leads to.
    pub(crate) readable: BTreeMap<PathBuf, PathBuf>,
    /// Paths that stay out of sight even within those. They need not exist yet.
    pub(crate) hidden: Vec<PathBuf>,
}

impl View {
    /// Fails with the path of `allowed` that cannot be shown, and why.
    pub(crate) fn new(
        allowed: &[PathBuf],
        mut hidden: Vec<PathBuf>,
    ) -> Result<Self, (PathBuf, String)> {
        let mut readable: BTreeMap<_, _> = (SYSTEM_PATHS.iter().map(PathBuf::from))
            .filter_map(|path| path.canonicalize().ok().map(|real| (path, real)))
            .collect();
        for path in allowed {
            let refuse = |why: String| (path.clone(), why);
            let real = path.canonicalize().map_err(|error| refuse(error.to_string()))?;
            let named = std::path::absolute(path).map_err(|error| refuse(error.to_string()))?;
            let mounted = ["/dev", "/proc", crate::cgroup::ROOT];
            for own in OWN_MOUNTS.map(|(_, at)| at).into_iter().chain(mounted) {
                if [&named, &real]
                    .iter()
                    .any(|it| it.starts_with(own) || Path::new(own).starts_with(it))
                {
                    return Err(refuse(format!("a sandbox has its own {own}; name another path")));
                }
            }
            let has_dot_dot = named.iter().any(|part| part == "..");
            readable.insert(if has_dot_dot { real.clone() } else { named }, real);
        }

        let state_homes = [
            env::var_os("XDG_STATE_HOME").map(PathBuf::from),
            env::home_dir().map(|home| home.join(".local/state")),
            Some("/var/lib".into()),
        ];
        hidden.extend(state_homes.into_iter().flatten().map(|dir| dir.join("leasehold")));
        let hidden = hidden.iter().filter_map(|path| std::path::absolute(path).ok()).collect();
        Ok(Self { readable, hidden })
    }

    /// The real paths of what is hidden and exists now.
    pub(crate) fn hidden_now(&self) -> impl Iterator<Item = PathBuf> {
        self.hidden.iter().filter_map(|path| path.canonicalize().ok())
    }

    /// Whether a sandbox would see `path`, which exists.
    pub(crate) fn exposes(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| {
            self.readable.values().any(|exposed| path.starts_with(exposed))
                && !self.hidden_now().any(|hidden| path.starts_with(hidden))
        })
    }
}

/// The files that the worker adds to sandboxes, as the top layer of an image.
pub(crate) struct Setup {
    pub(crate) root: PathBuf,
    /// The variables that lead tools to them.
    pub(crate) env: BTreeMap<&'static str, &'static str>,
}

impl Setup {
    /// `ca_bundle` is all that sandboxes are to trust, if the operator has added to that.
    pub(crate) fn new(store: &Store, users: Users, ca_bundle: Option<&str>) -> io::Result<Self> {
        let network = network_files();
        let mut files = BTreeMap::from_iter(network.iter().map(|(path, text)| (*path, &**text)));
        let mut env = BTreeMap::new();
        files.insert("/etc/profile.d/leasehold.sh", leasehold_agent::PROFILE);
        let mut apt = String::new();
        if users.ids() == 1 {
            apt += "APT::Sandbox::User \"root\";\n";
        }
        if let Some(bundle) = ca_bundle {
            apt += &apt_trust();
            files.insert(CA_BUNDLE, bundle);
            env.extend(CA_VARIABLES.map(|name| (name, CA_BUNDLE)));
        }
        if !apt.is_empty() {
            files.insert(APT_CONFIG, &apt);
            env.insert("APT_CONFIG", APT_CONFIG);
        }

        // Named by content and never removed, since sandboxes outlive a change of flags.
        let name = hex::encode(&Sha256::digest(format!("{files:?} {MOUNT_POINTS:?}"))[..8]);
        let layers = Layers(store.root.join("setup"));
        let root = layers.path(&name).join("root");
        let at = |root: &Path, path: &str| root.join(&path[1..]);
        let is_whole = |(path, text): (&&str, &&str)| {
            fs::read(at(&root, path)).is_ok_and(|found| found == text.as_bytes())
        };
        if !files.iter().all(is_whole) {
            crate::tree::remove(&layers.path(&name))?;
            let draft = layers.draft()?;
            let new = draft.path.join("root");
            let set_mode = |path: &Path, mode| {
                fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
            };
            for dir in MOUNT_POINTS.into_iter().chain([EXTRAS, "/etc", "/etc/profile.d"]) {
                fs::create_dir_all(at(&new, dir)).and_then(|()| set_mode(&at(&new, dir), 0o755))?;
            }
            for (path, text) in files {
                fs::write(at(&new, path), text).and_then(|()| set_mode(&at(&new, path), 0o644))?;
            }
            layers.commit(draft, &name)?;
        }
        Ok(Self { root, env })
    }
}
