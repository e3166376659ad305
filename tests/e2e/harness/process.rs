//! Child processes that can be killed, frozen and started again, and never outlive their test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use super::{WAIT_TIMEOUT, until};

/// A temporary directory. It is not in `/tmp`, which a sandbox's own `/tmp` would hide.
pub(crate) fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("leasehold-test-").tempdir_in("/var/tmp").unwrap()
}

/// The real binary, which sees none of the developer's settings and finds no `dev` but in `home`.
pub(crate) fn leasehold(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasehold"));
    let describes_the_machine =
        ["LEASEHOLD_POSTGRES_", "LEASEHOLD_CACHE_DIR", "LEASEHOLD_UNCONFINED"];
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if ["LEASEHOLD_", "DAYTONA_", "OTEL_", "TRACEPARENT"].iter().any(|it| text.starts_with(it))
            && !describes_the_machine.iter().any(|it| text.starts_with(it))
        {
            command.env_remove(name);
        }
    }
    command.env_remove("DATABASE_URL").env("XDG_STATE_HOME", home).stdin(Stdio::null());
    command
}

/// What a finished command did.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) bytes: Vec<u8>,
    /// `bytes` as text, without the white space at its end.
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    pub(crate) async fn of(command: Command, stdin: &[u8]) -> Self {
        let what = format!("{command:?}");
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        let feed = async move { input.write_all(stdin).await.ok() };
        let finished = tokio::time::timeout(WAIT_TIMEOUT * 2, async {
            tokio::join!(child.wait_with_output(), feed).0
        });
        let output = finished.await.unwrap_or_else(|_| panic!("{what} hangs")).unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).trim_end().into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            bytes: output.stdout,
        }
    }

    /// The standard output of a success.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts an orderly failure whose message has all these parts.
    #[track_caller]
    pub(crate) fn fails_with(self, parts: &[&str]) {
        assert!(!matches!(self.code, None | Some(0 | 101)), "{self:?}");
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in: {}", self.stderr);
        }
    }
}

pub(crate) struct Process {
    /// It can be changed for the next start.
    pub(crate) command: Command,
    log: PathBuf,
    child: Option<Child>,
}

impl Process {
    /// Both outputs go to `log`. Call it from the test's own thread, with which the child dies.
    pub(crate) fn spawn(mut command: Command, log: PathBuf) -> Self {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        command.process_group(0);
        let mut process = Self { command, log, child: None };
        process.start();
        process
    }

    /// Starts it, unless it runs.
    pub(crate) fn start(&mut self) {
        if !self.is_running() {
            let log = fs::File::options().create(true).append(true).open(&self.log).unwrap();
            self.child =
                Some(self.command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        }
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    /// `kill -9`.
    pub(crate) fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().ok();
            child.wait().ok();
        }
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(self.pid(), signal).unwrap();
        }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        until("the process exits", async || !self.is_running()).await;
        self.child.take().unwrap().wait().unwrap()
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// The word that follows the last `phrase` in the log, once there is one.
    pub(crate) async fn word_after(&mut self, phrase: &str) -> String {
        until(&format!("it logs `{phrase}`"), async || {
            assert!(self.is_running(), "{}", self.log());
            self.log().rsplit_once(phrase).is_some_and(|(_, rest)| rest.contains('\n'))
        })
        .await;
        let log = self.log();
        let (_, rest) = log.rsplit_once(phrase).unwrap();
        rest.trim_start().split([' ', '"', '\n']).next().unwrap().into()
    }

    /// The most memory that it has ever held, in MiB.
    pub(crate) fn peak_memory(&self) -> u64 {
        self.mebibytes("VmHWM:")
    }

    pub(crate) fn memory(&self) -> u64 {
        self.mebibytes("VmRSS:")
    }

    fn mebibytes(&self, field: &str) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.pid().as_raw_nonzero())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(15).collect();
            eprintln!("--- the end of {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
