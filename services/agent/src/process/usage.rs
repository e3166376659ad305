//! How a child ended, and what it used.

use std::fs;
use std::time::Duration;

use leasehold_proto::v1::{ExecResult, exec_result};
use rustix::process::{Pid, Resource, getrlimit};

/// Where cgroup v2 and v1 count the kills for lack of memory.
const MEMORY_EVENTS: [&str; 2] =
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
/// The same for the forks that were refused.
const PROCESS_EVENTS: [&str; 2] = ["/sys/fs/cgroup/pids.events", "/sys/fs/cgroup/pids/pids.events"];
const MAXRSS_UNIT: u64 = if cfg!(target_os = "macos") { 1 } else { 1024 };

pub(super) struct Ended {
    pub(super) id: Pid,
    /// It has the exit code or the signal, the CPU time and the peak memory.
    pub(super) result: ExecResult,
}

/// Reaps one child, if any has ended.
pub(super) fn reap() -> Option<Ended> {
    // SAFETY: `rusage` is plain integers, and `wait4` writes only to the two places that it is given.
    let (id, status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        (libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage), status, usage)
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    let signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
    let result = ExecResult {
        exit_code: signal.is_none().then(|| libc::WEXITSTATUS(status)),
        status: signal.map(exec_result::Status::Signal),
        cpu_time: (time(usage.ru_utime) + time(usage.ru_stime)).try_into().ok(),
        peak_memory_bytes: usage.ru_maxrss as u64 * MAXRSS_UNIT,
        ..ExecResult::default()
    };
    Some(Ended { id: Pid::from_raw(id.max(0))?, result })
}

/// How often the sandbox has run into its limits, as far as it shows that.
#[derive(Clone, Copy, Default)]
pub(super) struct LimitHits {
    memory: u64,
    processes: u64,
}

impl LimitHits {
    pub(super) fn now() -> Self {
        let count = |paths: [&str; 2], key: &str| {
            let text = paths.iter().find_map(|path| fs::read_to_string(path).ok())?;
            text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
        };
        Self {
            memory: count(MEMORY_EVENTS, "oom_kill ").unwrap_or(0),
            processes: count(PROCESS_EVENTS, "max ").unwrap_or(0),
        }
    }

    /// Says in a failed command's result which limits have been hit since these.
    pub(super) fn explain(self, result: &mut ExecResult) {
        if result.exit_code == Some(0) {
            return;
        }
        // A shell reports its child's death by a signal in its own exit code.
        let died_of = |signal| {
            result.status == Some(exec_result::Status::Signal(signal))
                || result.exit_code == Some(128 + signal)
        };
        let (was_killed, wrote_too_much) = (died_of(libc::SIGKILL), died_of(libc::SIGXFSZ));
        let now = Self::now();
        result.out_of_memory = was_killed && !result.timed_out && now.memory > self.memory;
        result.out_of_processes = now.processes > self.processes;
        // The local provider limits a file to the whole disk, and to nothing once that is used up.
        let largest_file = getrlimit(Resource::Fsize).current;
        result.out_of_disk = largest_file.is_some_and(|size| size == 0 || wrote_too_much);
    }
}
