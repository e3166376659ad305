//! Finds Postgres's programs: in LEASEHOLD_POSTGRES_BIN, else an installation, else a download.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::download::{self, Download};
use crate::error::{ErrorKind, Result};

const OLDEST_MAJOR: u32 = 14;

/// Where packages put Postgres, as a directory, the start of a name in it, and the rest.
const PACKAGED: &[(&str, &str, &str)] = &[
    ("/usr/lib/postgresql", "", "bin"),
    ("/usr", "pgsql-", "bin"),
    ("/usr/libexec", "postgresql", ""),
    ("/opt/homebrew/opt", "postgresql", "bin"),
    ("/usr/local/opt", "postgresql", "bin"),
    ("/Applications/Postgres.app/Contents/Versions", "", "bin"),
];

/// The places to look, in order.
pub(crate) struct Sources {
    pub(crate) explicit: Option<PathBuf>,
    pub(crate) installed: Vec<PathBuf>,
    pub(crate) download: Option<Download>,
}

impl Sources {
    pub(crate) fn from_env() -> Self {
        let explicit = env::var_os("LEASEHOLD_POSTGRES_BIN").filter(|dir| !dir.is_empty());
        // Packages come first: as root, PATH often leads into a home that no one else can enter.
        let mut installed = packaged_dirs();
        installed.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        Self { explicit: explicit.map(PathBuf::from), installed, download: Download::from_env() }
    }

    /// The directory of a Postgres of this major version, or of any supported one.
    pub(crate) async fn find(&self, major: Option<u32>) -> Result<PathBuf> {
        let wanted = match major {
            Some(major) => format!("Postgres {major} (which made the existing data)"),
            None => format!("Postgres {OLDEST_MAJOR} or later"),
        };
        let is_suitable = |found: u32| major.map_or(found >= OLDEST_MAJOR, |major| found == major);
        let usable = |dir: &PathBuf| {
            let dir = fs::canonicalize(dir.join("initdb")).ok()?.parent()?.to_owned();
            major_version(&dir).is_some_and(is_suitable).then_some(dir)
        };
        if let Some(dir) = &self.explicit {
            return usable(dir).ok_or(ErrorKind::BadOverride { dir: dir.clone(), wanted });
        }
        if let Some(dir) = self.installed.iter().find_map(usable) {
            return Ok(dir);
        }
        let why_not_fetched = match &self.download {
            None => "downloading is off, or there is no build for this system".to_owned(),
            Some(download) if download.is_default() && !is_suitable(download::MAJOR) => {
                format!("the build to download is Postgres {}", download::MAJOR)
            }
            Some(download) => match download.fetch().await {
                Ok(dir) => match usable(&dir) {
                    Some(dir) => return Ok(dir),
                    None => format!("the build in {dir:?} is another version or does not run here"),
                },
                Err(cause) => format!("downloading it failed: {cause}"),
            },
        };
        let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let install = install_command(&os_release, major);
        Err(ErrorKind::NotInstalled { wanted, why_not_fetched, install })
    }
}

/// Newest first, as far as names tell.
fn packaged_dirs() -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    for (parent, prefix, rest) in PACKAGED {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        dirs.extend(named.map(|entry| entry.path().join(rest)));
    }
    dirs.sort_by(|a, b| b.cmp(a));
    dirs
}

/// Reads `postgres (PostgreSQL) 15.4 (Debian ...)` or `postgres (PostgreSQL) 18beta1`.
fn major_version(dir: &Path) -> Option<u32> {
    let output = Command::new(dir.join("postgres")).arg("--version").output().ok()?;
    let version = str::from_utf8(&output.stdout).ok()?.split_whitespace().nth(2)?;
    version.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn install_command(os_release: &str, major: Option<u32>) -> String {
    let ids: String = os_release.lines().filter(|line| line.starts_with("ID")).collect();
    let versioned = |sep: &str| major.map(|major| format!("{sep}{major}")).unwrap_or_default();
    if cfg!(target_os = "macos") {
        format!("brew install postgresql@{}", major.unwrap_or(download::MAJOR))
    } else if ids.contains("alpine") {
        format!("sudo apk add postgresql{}", versioned(""))
    } else if ids.contains("fedora") || ids.contains("rhel") {
        format!("sudo dnf install postgresql{}-server", versioned(""))
    } else if ids.contains("suse") {
        format!("sudo zypper install postgresql{}-server", versioned(""))
    } else if ids.contains("arch") {
        "sudo pacman -S postgresql".to_owned()
    } else {
        format!("sudo apt-get install postgresql{}", versioned("-"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn the_install_command_suits_the_system() {
        let rocky = "NAME=\"Rocky\"\nID=\"rocky\"\nID_LIKE=\"rhel centos\"\n";
        assert_eq!(install_command(rocky, None), "sudo dnf install postgresql-server");
        assert_eq!(install_command("ID=ubuntu\n", Some(16)), "sudo apt-get install postgresql-16");
    }

    #[tokio::test]
    async fn data_of_a_version_that_is_not_installed_names_that_version() {
        let sources = Sources { explicit: None, download: None, ..Sources::from_env() };
        let error = sources.find(Some(99)).await.unwrap_err().to_string();
        assert!(error.contains("Postgres 99") && error.contains("Install it with"), "{error}");
    }

    #[tokio::test]
    async fn a_wrong_override_is_not_passed_over() {
        let explicit = Some("/nonexistent".into());
        let sources = Sources { explicit, download: None, ..Sources::from_env() };
        assert!(matches!(sources.find(None).await, Err(ErrorKind::BadOverride { .. })));
    }
}
