//! An rsync daemon on loopback, as the yardstick for a sync, and set up to be quick there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::rig::{Process, find_program, free_port, output, until_listening};
use crate::timing::timed;

pub(crate) const MISSING: &str = "rsync is missing: install it";

pub(crate) struct Rsync {
    pub(crate) port: u16,
    /// The directory that the daemon serves.
    pub(crate) served: PathBuf,
    _daemon: Process,
}

impl Rsync {
    /// Keeps its files in the new directory `dir`. `None` if it is not installed.
    pub(crate) async fn start(dir: &Path) -> Result<Option<Self>> {
        let Some(program) = find_program("rsync") else { return Ok(None) };
        let (port, served, config) = (free_port()?, dir.join("served"), dir.join("rsyncd.conf"));
        fs::create_dir_all(&served)?;
        // Root's daemon would become `nobody`, and anyone else's cannot choose.
        let user = if rustix::process::geteuid().is_root() { "uid = 0\ngid = 0\n" } else { "" };
        let settings = format!(
            "address = 127.0.0.1\nport = {port}\nsocket options = TCP_NODELAY\n\
             reverse lookup = no\nuse chroot = no\nlog file = /dev/null\n{user}\
             [tree]\nread only = no\npath = {}\n",
            served.display()
        );
        fs::write(&config, settings)?;
        let mut command = Command::new(program);
        let daemon =
            Process::spawn(command.args(["--daemon", "--no-detach", "--config"]).arg(config))?;
        until_listening("rsync", port).await?;
        Ok(Some(Self { port, served, _daemon: daemon }))
    }
}

/// The seconds that it takes to make the served directory `name` the same as `dir`, or the reverse.
pub(crate) async fn copy(
    port: u16,
    flag: &str,
    dir: &Path,
    name: &str,
    is_pull: bool,
) -> Result<f64> {
    let url = format!("rsync://127.0.0.1:{port}/tree/{name}/");
    let mut command = tokio::process::Command::new("rsync");
    command.args(["--archive", "--delete", flag, "--sockopts=TCP_NODELAY"]);
    command.args(if is_pull { [&url, "./"] } else { ["./", &url] });
    Ok(timed(output(command.current_dir(dir).env_remove("LD_LIBRARY_PATH"))).await?.1)
}
