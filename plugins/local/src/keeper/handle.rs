//! The worker's side of a keeper: starts it, finds it and stops it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::control::{self, KeeperConfig};
use crate::error::{Context, if_present};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a keeper gets to stop when asked, and again to die when killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts a keeper, and returns once it takes commands.
pub(crate) fn start(config: &KeeperConfig) -> io::Result<()> {
    // This link still leads to the running binary after an upgrade has replaced its file.
    let binary =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let (keeper, its_end) = UnixStream::pair()?;
    keeper.set_read_timeout(Some(START_TIMEOUT))?;
    let mut launcher = Command::new(binary)
        .arg0(control::PROGRAM_NAME)
        .args(config.dir.file_name())
        .env_clear()
        .stdin(OwnedFd::from(its_end))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("run the keeper")?;
    let report = control::send(&keeper, config)
        .and_then(|()| control::receive::<Result<(), String>>(&keeper));
    _ = launcher.kill();
    launcher.wait()?;
    report.context("hear from the keeper")?.map_err(io::Error::other)
}

pub(crate) fn is_running(dir: &Path) -> io::Result<bool> {
    Ok(keeper_pid(dir)?.is_some())
}

/// Returns once the sandbox in `dir` has no process left.
pub(crate) fn stop(dir: &Path) -> io::Result<()> {
    if !is_running(dir)? {
        return Ok(());
    }
    _ = ask_to_stop(dir);
    let began = Instant::now();
    while let Some(holder) = keeper_pid(dir)? {
        // The id is zero, and so None, for a keeper outside the worker's PID namespace.
        if let Some(keeper) = Pid::from_raw(holder.max(0)) {
            _ = kill_process(keeper, Signal::KILL);
        }
        if began.elapsed() > STOP_TIMEOUT {
            return Err(io::Error::other(format!("its keeper, process {holder}, will not die")));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn ask_to_stop(dir: &Path) -> io::Result<()> {
    let mut keeper = control::connect(dir)?;
    keeper.set_read_timeout(Some(STOP_TIMEOUT))?;
    keeper.write_all(&[control::STOP])?;
    keeper.read_to_end(&mut Vec::new()).map(drop)
}

/// The keeper's process id. The kernel keeps it with the lock, so it is never a stale one.
fn keeper_pid(dir: &Path) -> io::Result<Option<libc::pid_t>> {
    let Some(lock_file) = if_present(File::open(dir.join(control::LOCK_FILE)))? else {
        return Ok(None);
    };
    // SAFETY: `flock` is plain integers, for which zeros mean the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // SAFETY: the descriptor is open, and `lock` is what F_GETLK reads and writes.
    if unsafe { libc::fcntl(lock_file.as_raw_fd(), libc::F_GETLK, &raw mut lock) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok((lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_pid))
}
