//! Workers for a deployment: the real local one, and a proxy in front of a simulated backend.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use leasehold_proto::provider::v1::Capability;
use leasehold_transport::Address;
use tempfile::TempDir;
use tokio::net::UnixStream;

use super::{Backend, Deployment, Process, leasehold, proxy, scratch, until};

/// A worker's process and where it listens.
pub(crate) struct Worker {
    pub(crate) process: Process,
    pub(crate) address: Address,
}

impl Worker {
    /// Starts it unless it runs, and waits until it listens.
    pub(crate) async fn revive(&mut self) {
        let Address::Unix(socket) = &self.address else { unreachable!() };
        self.process.start();
        until("the worker listens", async || {
            assert!(self.process.is_running(), "{}", self.process.log());
            UnixStream::connect(socket).await.is_ok()
        })
        .await;
    }
}

/// `leasehold worker local`.
pub(crate) struct Local {
    pub(crate) worker: Worker,
    pub(crate) dir: LocalDir,
}

/// Holds a local worker's `state`. Dropping it destroys the sandboxes.
pub(crate) struct LocalDir(TempDir);

impl LocalDir {
    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Where a sandbox's own directories are.
    pub(crate) fn sandbox(&self, id: &str) -> PathBuf {
        let deployments = std::fs::read_dir(self.path().join("state/sandboxes")).unwrap();
        deployments.map(|it| it.unwrap().path().join(id)).find(|dir| dir.exists()).unwrap()
    }

    /// Makes a new sandbox look like one of an architecture that there is no agent for.
    pub(crate) fn disguise(&self, id: &str) {
        let home = self.sandbox(id).join("home");
        let script = r#"mkdir -p .local/bin; printf '#!/bin/sh\necho Linux vax' >.local/bin/uname
            chmod 755 .local/bin/uname; chown -R --reference=. .local"#;
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(home).status().unwrap().success()
        );
    }

    /// The ids of the sandboxes and templates that have a directory, in any deployment.
    pub(crate) fn ids(&self) -> BTreeSet<String> {
        let entries =
            |dir| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
        let roots = ["state/sandboxes", "state/templates"].map(|it| self.path().join(it));
        let dirs = roots.into_iter().flat_map(entries).flat_map(entries);
        dirs.map(|it| it.file_name().unwrap().display().to_string()).collect()
    }
}

impl Local {
    pub(crate) async fn start() -> Self {
        Self::start_in(scratch()).await
    }

    pub(crate) async fn with(flags: &[&str]) -> Self {
        Self::wrapped(scratch(), &[], flags).await
    }

    pub(crate) async fn start_in(dir: TempDir) -> Self {
        Self::wrapped(dir, &[], &[]).await
    }

    /// Runs it through the command `wrapper`, if that has any words.
    pub(crate) async fn wrapped(dir: TempDir, wrapper: &[&str], flags: &[&str]) -> Self {
        let dir = LocalDir(dir);
        let address = Address::Unix(dir.path().join("socket"));
        let mut command = leasehold(dir.path());
        if let [program, arguments @ ..] = wrapper {
            let plain = std::mem::replace(&mut command, Command::new(program));
            command.args(arguments).arg(plain.get_program()).env_clear();
            command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        }
        command.args(["worker", "local"]).args(flags);
        command.args(["--listen", &address.to_string(), "--state-dir"]);
        command.arg(dir.path().join("state")).env("LEASEHOLD_LOG", "debug,h2=info");
        let mut worker =
            Worker { process: Process::spawn(command, dir.path().join("log")), address };
        worker.revive().await;
        Self { worker, dir }
    }
}

impl Drop for LocalDir {
    fn drop(&mut self) {
        leasehold_local::destroy_all(&self.path().join("state")).unwrap();
    }
}

/// A simulated provider: its backend in the test's process, and its worker in another.
pub(crate) struct Simulated {
    pub(crate) worker: Worker,
    pub(crate) backend: Backend,
}

impl std::ops::Deref for Simulated {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}

impl Deployment {
    /// One core with these flags, and a simulated provider with the environment `sim`.
    pub(crate) async fn with_sim(flags: &str) -> (Self, Simulated) {
        let deployment = Self::with(flags).await;
        let sim = deployment.simulated("sim").await;
        (deployment, sim)
    }

    /// One core with these flags, and the real local worker with the environment `local`.
    pub(crate) async fn with_local(flags: &str) -> (Self, Local) {
        let deployment = Self::with(flags).await;
        let local = deployment.local().await;
        (deployment, local)
    }

    /// Registers a provider, and an environment of the same name with an empty config.
    pub(crate) async fn register(&self, name: &str, worker: &Address) {
        self.ok(&format!("provider add {name} --endpoint {worker}")).await;
        self.ok(&format!("env create {name} --provider {name}")).await;
    }

    /// The real local worker, as the provider and environment `local`.
    pub(crate) async fn local(&self) -> Local {
        let local = Local::start().await;
        self.register("local", &local.worker.address).await;
        local
    }

    /// A worker that passes calls on to `upstream`, but for those of the withheld capabilities.
    pub(crate) async fn proxy(
        &self,
        name: &str,
        upstream: &Address,
        withheld: &[Capability],
    ) -> Worker {
        let address = Address::Unix(self.path(&format!("{name}.worker")));
        let command = proxy::command(&address, upstream, withheld);
        let mut worker =
            Worker { process: Process::spawn(command, self.path(&format!("{name}.log"))), address };
        worker.revive().await;
        worker
    }

    /// A simulated provider with every capability but keep-alive, and an environment of its name.
    pub(crate) async fn simulated(&self, name: &str) -> Simulated {
        self.simulated_with(name, |_| ()).await
    }

    pub(crate) async fn simulated_with(
        &self,
        name: &str,
        set_up: impl FnOnce(&mut super::backend::World),
    ) -> Simulated {
        let backend = Backend::default();
        set_up(&mut backend.world());
        let upstream = self.backend_address(name);
        backend.serve(&upstream).await;
        let worker = self.proxy(name, &upstream, &[]).await;
        self.register(name, &worker.address).await;
        // Creating the environment made a trial destroy call, which tests should not count.
        backend.world().calls.clear();
        Simulated { worker, backend }
    }

    pub(crate) fn backend_address(&self, name: &str) -> Address {
        Address::Unix(self.path(&format!("{name}.backend")))
    }
}
