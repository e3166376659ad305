//! How a child ended, and what it used.

use std::fs;
use std::time::Duration;

use leasehold_proto::v1::{ExecResult, exec_result};
use rustix::process::Pid;

/// Where cgroup v2 and v1 count the kills for lack of memory.
const OOM_COUNTERS: [&str; 2] =
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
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

/// How many processes the kernel has killed in this sandbox for lack of memory, if it shows that.
pub(super) fn oom_kills() -> u64 {
    let count = |path| {
        let text = fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    OOM_COUNTERS.into_iter().find_map(count).unwrap_or(0)
}
