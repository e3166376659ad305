//! `leasehold dev`, and `leasehold run` with no server to talk to.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::harness::{Outcome, Process, leasehold, scratch, until};

/// A user's machine: a state directory, and a temporary directory of its own.
pub(crate) struct Home(TempDir);

impl Home {
    pub(crate) fn new() -> Self {
        let home = Self(scratch());
        std::fs::create_dir(home.path().join("tmp")).unwrap();
        // Under root, Postgres runs as another user.
        std::fs::set_permissions(home.path(), PermissionsExt::from_mode(0o755)).unwrap();
        home
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = leasehold(self.path());
        command
            .args(shlex::split(line).unwrap())
            .current_dir(self.path())
            .env("TMPDIR", self.path().join("tmp"));
        command
    }

    pub(crate) async fn cli(&self, line: &str) -> Outcome {
        Outcome::of(self.command(line), b"").await
    }

    pub(crate) async fn dev(&self, flags: &str) -> Process {
        let log = self.path().join("dev.log");
        std::fs::remove_file(&log).ok();
        let mut dev =
            Process::spawn(self.command(&format!("dev --listen 127.0.0.1:0 {flags}")), log);
        until("dev is ready", async || {
            assert!(dev.is_running(), "{}", dev.log());
            dev.log().contains("AcquireLease")
        })
        .await;
        dev
    }

    /// The processes whose command line or working directory is in this home.
    fn processes(&self) -> Vec<(Pid, String)> {
        let describe = |entry: std::fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let line =
                std::fs::read_to_string(entry.path().join("cmdline")).ok()?.replace('\0', " ");
            Some((
                pid,
                format!("{line} in {}", entry.path().join("cwd").read_link().ok()?.display()),
            ))
        };
        let all = std::fs::read_dir("/proc").unwrap().flatten().filter_map(describe);
        all.filter(|(_, line)| line.contains(self.path().to_str().unwrap())).collect()
    }

    fn files(&self) -> Vec<String> {
        let entries =
            [self.path(), &self.path().join("tmp")].map(|dir| std::fs::read_dir(dir).unwrap());
        let names = entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name != "tmp" && !name.ends_with(".log")).collect()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        for state in ["leasehold/local", "elsewhere/local"].map(|dir| self.path().join(dir)) {
            if state.exists() {
                leasehold_local::destroy_all(&state).unwrap();
            }
        }
    }
}

/// A command line that no other test's process has.
fn unique_sleep() -> String {
    format!("sleep 300.{}", rand::random::<u32>())
}

fn is_running(line: &str) -> bool {
    let lines = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| std::fs::read_to_string(it.path().join("cmdline")).ok());
    lines.into_iter().any(|it| it.replace('\0', " ").trim_end() == line)
}

#[tokio::test]
async fn run_with_no_server_brings_its_own_and_leaves_nothing_behind() {
    let (home, sleep) = (Home::new(), unique_sleep());
    let script = format!("cat; mkdir -p a/b; chmod 000 a; setsid {sleep} & exit 3");
    let outcome = Outcome::of(home.command(&format!("run -- sh -c '{script}'")), b"hello").await;
    assert_eq!((&*outcome.stdout, &*outcome.stderr, outcome.code), ("hello", "", Some(3)));
    assert_eq!((home.files(), home.processes(), is_running(&sleep)), (vec![], vec![], false));

    home.cli("run --env other -- true").await.fails_with(&["no environment other"]);
    assert_eq!((home.files(), home.processes()), (vec![], vec![]));
}

#[tokio::test]
async fn an_interrupted_run_leaves_nothing_and_a_killed_one_nothing_that_the_next_does_not_remove()
{
    let home = Home::new();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let sleep = unique_sleep();
        let mut run =
            Process::spawn(home.command(&format!("run -- {sleep}")), home.path().join("run.log"));
        until("the command runs", async || is_running(&sleep)).await;
        kill_process_group(run.pid(), signal).unwrap();
        let exit = run.exit().await;
        if signal == Signal::KILL {
            until("the command and the servers are gone", async || {
                !is_running(&sleep)
                    && home
                        .processes()
                        .iter()
                        .all(|(_, it)| !it.contains("postgres") && !it.contains("worker local"))
            })
            .await;
            home.cli("run -- true").await.ok();
        } else {
            assert_eq!(exit.code(), Some(128 + signal.as_raw()), "{}", run.log());
        }
        assert_eq!((home.files(), home.processes(), is_running(&sleep)), (vec![], vec![], false));
    }
}

#[tokio::test]
async fn dev_is_found_by_the_cli_stops_cleanly_and_keeps_its_state_even_through_a_kill() {
    let home = Home::new();
    home.cli("lease list").await.fails_with(&["no server", "leasehold dev"]);
    let mut dev = home.dev("").await;
    let token_file = home.path().join("leasehold/token");
    let token = std::fs::read_to_string(&token_file).unwrap();
    assert_eq!(token_file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!dev.log().contains(token.trim()));

    home.cli("run --hide /etc/hosts -- true").await.fails_with(&["--hide", "has its own"]);
    let mut by_variable = home.command("run -- true");
    by_variable.env("LEASEHOLD_MAX_PROCESSES", "100");
    Outcome::of(by_variable, b"").await.ok();

    let lease = home.cli("lease acquire local").await.ok();
    Outcome::of(home.command("secret set word"), b"kept").await.ok();
    home.cli(&format!("exec {lease} -- sh -c 'echo work > file'")).await.ok();
    home.cli(&format!("exec {lease} -- cat {}", token_file.display()))
        .await
        .fails_with(&["No such file"]);

    for signal in [Signal::INT, Signal::KILL] {
        kill_process_group(dev.pid(), signal).unwrap();
        assert_eq!(dev.exit().await.success(), signal == Signal::INT, "{}", dev.log());
        let is_server =
            |(_, line): &(Pid, String)| line.contains("postgres") || line.contains("worker local");
        until("its children are gone", async || !home.processes().iter().any(is_server)).await;
        home.cli("lease list").await.fails_with(&["no server"]);

        dev = home.dev("").await;
        let line = format!("exec {lease} --secret-env W=word -- sh -c 'echo $W $(cat file)'");
        assert_eq!(home.cli(&line).await.ok(), "kept work");
    }
    assert_eq!(std::fs::read_to_string(&token_file).unwrap(), token);
    dev.signal(Signal::TERM);
    dev.exit().await;
}

#[tokio::test]
async fn dev_starts_its_worker_again_and_refuses_a_taken_port_or_directory() {
    let home = Home::new();
    let mut dev = home.dev("--state-dir elsewhere").await;
    let address = std::fs::read_to_string(home.path().join("elsewhere/address")).unwrap();
    home.cli("dev --state-dir elsewhere")
        .await
        .fails_with(&["another `leasehold dev`", "--state-dir"]);
    home.cli(&format!("dev --listen {address}")).await.fails_with(&["in use", "--listen"]);
    let line = format!("dev --listen 127.0.0.1:0 --http-listen {address}");
    home.cli(&line).await.fails_with(&["in use", "--http-listen"]);

    let workers = || {
        home.processes()
            .into_iter()
            .filter(|(_, line)| line.contains("worker local"))
            .map(|(pid, _)| pid)
            .collect::<Vec<_>>()
    };
    let first = workers();
    kill_process(first[0], Signal::KILL).unwrap();
    until("there is a new worker", async || workers().iter().any(|pid| !first.contains(pid))).await;
    until("leases work again", async || home.cli("run -- true").await.code == Some(0)).await;
    assert!(home.cli("lease list --all").await.ok().contains("RELEASED"));
    dev.signal(Signal::TERM);
    dev.exit().await;
}
