//! Runs one of Postgres's programs so that it cannot outlive this process.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::user::User;

/// Starts a watchdog and then execs the program. The watchdog reads a pipe from us, and stops the
/// program at end-of-file. Unlike `PR_SET_PDEATHSIG`, this is portable and not tied to one thread.
///
/// Standard output arrives as the cluster's locked directory, and moves to descriptor 9.
const WATCHDOG: &str = r#"exec 8<&0 9<&1 </dev/null >&2
(read -r _ <&8 || kill -QUIT $$) &
exec "$@" 8<&-"#;

/// The cluster's directory as the program can reach it on Linux, whatever its parents' modes.
pub(crate) const INHERITED_DIR: &str = "/proc/self/fd/9";

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A running program. Dropping it stops the program at once.
pub(crate) struct Process(Child);

impl Process {
    /// Every descendant inherits `locked_dir`, so its lock is free only once all are gone.
    pub(crate) fn spawn(
        program: &Path,
        args: &[String],
        user: Option<User>,
        locked_dir: File,
        log: File,
    ) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHDOG, "leasehold-postgres"]).arg(program).args(args);
        command.env_clear().env("LC_ALL", "C").env("TZ", "UTC").current_dir("/");
        command.stdin(Stdio::piped()).stdout(locked_dir).stderr(log);
        // Ctrl-C reaches only the parent, which then stops things in order.
        command.process_group(0);
        if let Some(user) = user {
            command.uid(user.uid).gid(user.gid);
        }
        command.spawn().map(Self)
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }

    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.0.try_wait().ok()??;
        if let Some(mut watchdog) = self.0.stdin.take() {
            let _ = watchdog.write_all(b"\n");
        }
        Some(status)
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        // Until it is reaped, its id cannot have passed to another process.
        if self.exit_status().is_none() {
            let _ = rustix::process::kill_process(Pid::from_child(&self.0), signal);
        }
    }

    /// `None` if it still runs after `timeout`.
    pub(crate) async fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        while self.exit_status().is_none() && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.exit_status()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for signal in [Signal::QUIT, Signal::KILL] {
            self.signal(signal);
            let deadline = Instant::now() + Duration::from_secs(10);
            while self.exit_status().is_none() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
