//! The worker runs its own binary again for what needs a process with one thread. This tells those
//! runs from ordinary ones.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::OnceLock;
use std::{env, io};

use crate::{starter, sweep, users};

/// Set for a run that is to begin by making the worker's user namespace, unless it is root's.
const RESTARTED: &str = "_LEASEHOLD_RESTARTED";
const DESTROYER: &str = "leasehold-destroyer";

static START: OnceLock<Start> = OnceLock::new();

/// How this process began.
pub(crate) enum Start {
    Ordinary,
    /// By [`restart`]. It has the number of ids in its user namespace, if it had to make one.
    Restarted(Option<io::Result<u32>>),
}

/// `None` in a program that has no helpers.
pub(crate) fn start() -> Option<&'static Start> {
    START.get()
}

/// Becomes one of the worker's helpers and never returns, if this process was started for that.
///
/// Call it first in `main`, before any thread is started or file opened.
pub fn run_helper_if_asked() {
    let start = if env::var_os(RESTARTED).is_some() {
        // SAFETY: there is one thread.
        unsafe { env::remove_var(RESTARTED) };
        Start::Restarted((!rustix::process::geteuid().is_root()).then(users::become_root_of_own))
    } else {
        Start::Ordinary
    };
    _ = START.set(start);
    let outcome = match &Vec::from_iter(env::args_os())[..] {
        [name, _] if name == starter::STARTER => starter::run(),
        [name, state_dir] if name == DESTROYER => sweep::destroy_all(state_dir.as_ref()),
        _ => return,
    };
    process::exit(outcome.is_err().into());
}

/// This program. On Linux the link still leads to it after an upgrade has replaced its file.
pub(crate) fn own_binary() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { env::current_exe() }
}

/// Runs this process's command line again, in its place and through `wrapper`, if that has any words.
pub(crate) fn restart(wrapper: &[&str]) -> io::Result<std::convert::Infallible> {
    let binary = env::current_exe()?.into_os_string();
    let mut words = wrapper.iter().map(Into::into).chain([binary]).chain(env::args_os().skip(1));
    let mut command = Command::new(words.next().unwrap_or_default());
    Err(command.args(words).env(RESTARTED, "1").exec())
}

/// Runs [`sweep::destroy_all`] with the rights of an ordinary user's worker. Says if it succeeded.
pub(crate) fn destroy_as_worker(state_dir: &Path) -> io::Result<bool> {
    let mut destroyer = Command::new(own_binary()?);
    Ok(destroyer.arg0(DESTROYER).arg(state_dir).env(RESTARTED, "1").status()?.success())
}
