//! A sandbox that a check works in, and the shell scripts by which it looks inside.

use leasehold_proto::provider::v1::{self as pb, SandboxState};

use crate::assert::{Checked, Expect, ensure, ensure_eq};
use crate::command::Command;
use crate::worker::{Worker, new_id};

/// Prints the pid files whose process is alive. Zombies, which `kill -0` accepts, are left out.
const LIVE_PROCESSES: &str = r#"for file in *.pid; do
    read -r pid <"$file"
    if kill -0 "$pid" 2>/dev/null && ! grep -qs '^State:.Z' "/proc/$pid/status"; then echo "$file"; fi
done"#;

#[derive(Clone)]
pub(crate) struct Sandbox {
    pub(crate) worker: Worker,
    pub(crate) created: pb::Sandbox,
    pub(crate) reference: pb::Ref,
    /// Where the check works, from the work directory. Empty if the sandbox is all its own.
    pub(crate) directory: String,
}

impl Sandbox {
    pub(crate) async fn new(worker: &Worker) -> Checked<Self> {
        Self::from_request(worker, worker.create_request()).await
    }

    pub(crate) async fn from_request(worker: &Worker, request: pb::CreateRequest) -> Checked<Self> {
        let id = request.sandbox_id.clone();
        let created = worker.create(request).await.succeeds("Create")?;
        let reference = pb::Ref { id, handle: created.handle.clone() };
        Ok(Self { worker: worker.clone(), created, reference, directory: String::new() })
    }

    /// A new directory in this sandbox, so that many checks can share it.
    pub(crate) async fn subdirectory(&self) -> Checked<Self> {
        let directory = new_id();
        self.sh(&format!("mkdir {directory}")).await?;
        Ok(Self { directory, ..self.clone() })
    }

    pub(crate) async fn ensure_state(&self, when: &str, expected: SandboxState) -> Checked {
        let found = self.worker.get(&self.reference).await.succeeds(&format!("Get {when}"))?;
        ensure_eq(&format!("the state {when}"), found.state(), expected)
    }

    pub(crate) fn program(&self, argv: &[&str]) -> pb::ExecStart {
        let cwd = match self.directory.as_str() {
            "" => String::new(),
            directory => format!("{}/{directory}", self.created.work_dir),
        };
        pb::ExecStart {
            scope: self.worker.scope(),
            sandbox: Some(self.reference.clone()),
            argv: argv.iter().map(ToString::to_string).collect(),
            cwd,
            ..Default::default()
        }
    }

    pub(crate) fn script(&self, script: &str) -> pb::ExecStart {
        self.program(&["sh", "-c", script])
    }

    pub(crate) async fn spawn(&self, start: pb::ExecStart) -> Checked<Command> {
        Command::start(&self.worker, start).await.succeeds("Exec")
    }

    /// The output of a command that gets no input and must succeed.
    pub(crate) async fn output(&self, start: pb::ExecStart) -> Checked<String> {
        let mut command = self.spawn(start).await?;
        command.close_stdin();
        command.exits_with(0).await?;
        Ok(command.text())
    }

    pub(crate) async fn sh(&self, script: &str) -> Checked<String> {
        self.output(self.script(script)).await
    }

    /// The names of the `*.pid` files here whose process is alive.
    pub(crate) async fn live_processes(&self) -> Checked<Vec<String>> {
        Ok(self.sh(LIVE_PROCESSES).await?.lines().map(String::from).collect())
    }

    pub(crate) async fn await_no_processes(&self, when: &str) -> Checked {
        let none_alive = async || {
            let alive = self.live_processes().await?;
            ensure(alive.is_empty(), format_args!("no process to be left {when}"), alive)
        };
        self.worker.eventually(none_alive).await
    }

    pub(crate) fn place(&self, below: &str) -> Option<pb::Place> {
        let parts = [self.directory.as_str(), below].into_iter().filter(|part| !part.is_empty());
        Some(pb::Place {
            scope: self.worker.scope(),
            sandbox: Some(self.reference.clone()),
            directory: parts.collect::<Vec<_>>().join("/").into(),
        })
    }
}
