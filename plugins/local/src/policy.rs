//! Turns the operator's flags into what a sandbox gets: its user, its visible paths and its
//! environment variables. This module only decides; `keeper::confine` enforces.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::store::{HOME, TMP, WORKSPACE};

/// Where a confined sandbox sees its own directories. The paths are the same in every sandbox, so
/// tools that record where they were installed still work in a copy.
pub(crate) const OWN_MOUNTS: [(&str, &str); 3] =
    [(WORKSPACE, "/workspace"), (HOME, "/home/sandbox"), (TMP, "/tmp")];
pub(crate) const USER_NAME: &str = "sandbox";
/// The user and group of a root worker's sandboxes. Distributions give it to no account, unlike
/// `nobody`, which other services share.
const UNPRIVILEGED_ID: u32 = 65530;

/// What every confined sandbox may read, where it exists.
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
    "/sys/devices/system/cpu",
];
const SYSTEM_PROGRAMS: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// The part of the machine that a confined sandbox sees.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Confinement {
    /// Each path as it was named, and the real path that it leads to.
    pub(crate) readable: BTreeMap<PathBuf, PathBuf>,
    /// Paths that stay out of sight even within those. They need not exist yet.
    pub(crate) hidden: Vec<PathBuf>,
    /// The user and group id to run as, if the worker is root.
    pub(crate) run_as: Option<u32>,
}

impl Confinement {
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
            for own in OWN_MOUNTS.map(|(_, at)| at).into_iter().chain(["/dev", "/proc"]) {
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
        let run_as = rustix::process::geteuid().is_root().then_some(UNPRIVILEGED_ID);
        Ok(Self { readable, hidden, run_as })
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

/// How this worker sets up its sandboxes.
pub(crate) struct Policy {
    /// None if the operator opted out.
    pub(crate) confinement: Option<Confinement>,
    pub(crate) shell: String,
    /// Those directories of the worker's PATH that a sandbox can see, then the usual ones.
    programs: Vec<String>,
}

impl Policy {
    pub(crate) fn new(confinement: Option<Confinement>) -> Self {
        let inherited = env::var("PATH").unwrap_or_default();
        let mut programs = Vec::new();
        for dir in inherited.split(':').chain(SYSTEM_PROGRAMS).map(String::from) {
            let visible = confinement.as_ref().is_none_or(|it| it.exposes(dir.as_ref()));
            if dir.starts_with('/') && visible && !programs.contains(&dir) {
                programs.push(dir);
            }
        }
        let shell = (programs.iter().map(|dir| format!("{dir}/bash")))
            .find(|bash| Path::new(bash).is_file())
            .unwrap_or_else(|| "/bin/sh".into());
        Self { confinement, shell, programs }
    }

    /// Who must own a sandbox's files, if not the worker's user.
    pub(crate) fn owner(&self) -> Option<u32> {
        self.confinement.as_ref()?.run_as
    }

    /// The whole environment of the sandbox in `dir`.
    pub(crate) fn environment(&self, dir: &Path) -> BTreeMap<String, String> {
        let confined = self.confinement.is_some();
        let [_, home, tmp] = own_paths(dir, confined);
        let user = env::var("USER").ok().filter(|_| !confined).unwrap_or_else(|| USER_NAME.into());
        let variables = [
            ("PATH", format!("{home}/.local/bin:{}", self.programs.join(":"))),
            ("HOME", home),
            ("TMPDIR", tmp),
            ("SHELL", self.shell.clone()),
            ("USER", user),
            ("LANG", "C.UTF-8".into()),
        ];
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}

/// The work, home and temporary directories of the sandbox in `dir`, as it sees them.
pub(crate) fn own_paths(dir: &Path, confined: bool) -> [String; 3] {
    OWN_MOUNTS
        .map(|(name, at)| if confined { at.into() } else { dir.join(name).display().to_string() })
}
