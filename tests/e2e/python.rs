//! The example provider in Python, built as docs/writing-a-provider.md says.

use std::path::{Path, PathBuf};
use std::process::Command;

use leasehold_transport::Address;
use prost::Message;
use prost_types::FileDescriptorSet;
use tempfile::TempDir;

use crate::agent::{self, Subject};
use crate::conformance::Report;
use crate::harness::{Deployment, Outcome, Process, Worker, scratch, until};
use crate::journeys::{self, Project};
use crate::upgrades::{release_file, unpack_recording};

const PYTHON: &str = "LEASEHOLD_TEST_PYTHON";

/// Whose protos and example programs are used.
#[derive(Clone, Copy)]
pub(crate) enum Version {
    Current,
    Released,
}

/// The command for a program, which runs in `dir` with one package's stubs generated there.
pub(crate) async fn with_stubs(
    version: Version,
    program: &str,
    package: &str,
    dir: &Path,
) -> Command {
    let python = std::env::var_os(PYTHON).unwrap_or_else(|| panic!("set {PYTHON}"));
    let mut protoc = Command::new(&python);
    protoc.args(["-m", "grpc_tools.protoc", "--python_out=.", "--grpc_python_out=."]);
    let root = match version {
        Version::Current => {
            let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
            let files = root.join("proto").join(package).read_dir().unwrap();
            protoc.arg("-I").arg(root.join("proto")).args(files.map(|it| it.unwrap().path()));
            root
        }
        Version::Released => {
            let protos = release_file("protos.binpb");
            let files = FileDescriptorSet::decode(&*std::fs::read(&protos).unwrap()).unwrap().file;
            protoc.arg("--descriptor_set_in").arg(protos);
            protoc.args(files.iter().map(|it| it.name()).filter(|it| it.starts_with(package)));
            unpack_recording(&dir.join("released"));
            dir.join("released")
        }
    };
    protoc.current_dir(dir);
    Outcome::of(protoc, b"").await.ok();

    let mut command = Command::new(&python);
    command.arg("-B").arg(root.join(program)).current_dir(dir).env("PYTHONPATH", dir);
    command
}

struct Example {
    worker: Worker,
    dir: TempDir,
}

impl Example {
    async fn start(version: Version) -> Self {
        let dir = scratch();
        let mut command = with_stubs(
            version,
            "plugins/examples/python/worker.py",
            "leasehold/provider/v1",
            dir.path(),
        )
        .await;
        let address = Address::Unix(dir.path().join("socket"));
        command.args(["--listen", &address.to_string(), "--state-dir", "state"]);
        let process = Process::spawn(command, dir.path().join("log"));
        let mut worker = Worker { process, address };
        worker.revive().await;
        Self { worker, dir }
    }

    fn sandboxes(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.dir.path().join("state")).unwrap();
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect()
    }

    /// A deployment that has this provider, and a lease there.
    async fn leased(&self) -> (Deployment, String) {
        let deployment = Deployment::start().await;
        deployment.register("python", &self.worker.address).await;
        let lease = deployment.acquire("python").await.id;
        (deployment, lease)
    }
}

#[tokio::test]
#[ignore = "needs LEASEHOLD_TEST_PYTHON, a Python with the example's requirements.txt"]
async fn it_passes_conformance_with_the_required_calls_and_plain_exec() {
    let example = Example::start(Version::Current).await;
    let report = Report::of(example.dir.path(), &example.worker.address, "").await;
    report.assert_passed_but_for(&[
        "token.",
        "create.settings",
        "settings.",
        "egress.",
        "exec.heartbeat",
        "backend.",
        "worker.memory",
        "create.repeated",
        "create.concurrent",
        "create.hard-deadline",
        "list.",
        "start.",
        "stop.",
        "freeze.",
        "keep-alive.",
        "access.",
        "template.",
        "exec.binary-safe",
        "pty.",
        "agent.",
        "sync",
        "scan.",
    ]);
    assert_eq!(example.sandboxes(), [] as [PathBuf; 0]);
}

#[tokio::test]
#[ignore = "needs LEASEHOLD_TEST_PYTHON, a Python with the example's requirements.txt"]
async fn the_core_gives_it_detached_commands_that_outlive_the_worker() {
    let mut example = Example::start(Version::Current).await;
    let (deployment, lease) = example.leased().await;
    journeys::detach_across_a_crash(&deployment, &lease, &mut example.worker).await;
    let hide = "env -i setsid sleep 300 >/dev/null 2>&1 & echo $!";
    let hidden = deployment.ok(&format!("exec {lease} -- sh -c '{hide}'")).await;
    deployment.ok(&format!("lease release {lease}")).await;
    until("the sandbox is gone", async || example.sandboxes().is_empty()).await;
    assert_eq!(std::fs::read(format!("/proc/{hidden}/cmdline")).unwrap_or_default(), b"");
}

#[tokio::test]
#[ignore = "needs LEASEHOLD_TEST_PYTHON, a Python with the example's requirements.txt"]
async fn the_agent_gives_it_processes_files_and_sync() {
    let example = Example::start(Version::Released).await;
    let (deployment, environment) = (&example.leased().await.0, "python");
    agent::check(Subject { deployment, environment, has_tools: true, has_templates: false }).await;
    // The last cleanups may still be due, and an agent would outlive the test.
    deployment.ok("env delete python --revoke-leases --destroy-sandboxes").await;
    until("the sandboxes are gone", async || example.sandboxes().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs LEASEHOLD_TEST_PYTHON, a Python with the example's requirements.txt"]
async fn as_it_was_released_it_still_serves_the_core() {
    let mut example = Example::start(Version::Released).await;
    let (deployment, lease) = example.leased().await;
    Project::push_and_run(&deployment, &lease).await.pull(&deployment, &lease).await;
    journeys::detach_across_a_crash(&deployment, &lease, &mut example.worker).await;
    deployment.ok(&format!("lease release {lease}")).await;
    until("the sandbox is gone", async || example.sandboxes().is_empty()).await;
}
