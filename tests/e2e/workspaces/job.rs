//! A directory on the host and a sandbox to work in, by each route that files can take.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use leasehold_client::Client;
use leasehold_client::v1::Lease;
use leasehold_client::workspace::{Changes, Pulled, Push, RelPath, SyncOptions};
use leasehold_proto::provider::v1::Capability::{
    self, Agent, ExecBinarySafe, Scan, SyncIn, SyncOut,
};
use leasehold_transport::Address;

use crate::harness::workers::Worker;
use crate::harness::{Deployment, Local, Outcome, Wire};

/// Each is an environment, whose provider is the local worker less these capabilities. In those that
/// are named `script`, no agent can run.
const ROUTES: [(&str, &[Capability]); 5] = [
    ("local", &[]),
    ("raw", &[Agent, Scan, SyncIn, SyncOut]),
    ("base64", &[Agent, Scan, SyncIn, SyncOut, ExecBinarySafe]),
    ("script", &[Agent, Scan, SyncIn, SyncOut]),
    ("script64", &[Agent, Scan, SyncIn, SyncOut, ExecBinarySafe]),
];

/// Makes two tests of each function: one with the agent and without, and one without it on busybox.
macro_rules! on_every_route {
    ($(async fn $name:ident($job:ident: Job) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn case($job: Job) $body

            #[tokio::test]
            async fn natively_and_over_exec() {
                let site = crate::workspaces::job::Site::start().await;
                for route in ["local", "base64", "script"] {
                    case(site.job(route, false).await).await;
                }
            }

            #[tokio::test]
            #[ignore = "needs busybox in /bin or /usr/bin"]
            async fn with_busybox() {
                let site = crate::workspaces::job::Site::start().await;
                for route in ["script", "script64"] {
                    case(site.job(route, true).await).await;
                }
            }
        }
    )*};
}
pub(super) use on_every_route;

pub(crate) struct Site {
    // Their logs are in the deployment's directory, so they go first.
    _proxies: Vec<Worker>,
    pub(crate) deployment: Deployment,
    pub(crate) local: Local,
}

impl Site {
    pub(crate) async fn start() -> Arc<Self> {
        let deployment = Deployment::start().await;
        let (local, mut proxies) = (deployment.local().await, Vec::new());
        for (name, withheld) in &ROUTES[1..] {
            let proxy = deployment.proxy(name, &local.worker.address, withheld).await;
            deployment.register(name, &proxy.address).await;
            proxies.push(proxy);
        }
        Arc::new(Self { deployment, _proxies: proxies, local })
    }

    pub(super) async fn job(self: &Arc<Self>, route: &'static str, busybox: bool) -> Job {
        let dir = self.deployment.path(&format!("host-{}", uuid::Uuid::new_v4()));
        std::fs::create_dir(&dir).unwrap();
        Job::new(self, route, busybox, dir).await
    }
}

pub(super) struct Job {
    pub(super) site: Arc<Site>,
    pub(super) route: &'static str,
    busybox: bool,
    pub(super) dir: PathBuf,
    pub(super) lease: Lease,
    /// Its calls cross `wire`.
    pub(super) client: Client,
    pub(super) wire: Arc<Wire>,
    pub(super) options: SyncOptions,
}

impl Job {
    async fn new(site: &Arc<Site>, route: &'static str, busybox: bool, dir: PathBuf) -> Self {
        eprintln!("--- on the route {route}");
        let deployment = &site.deployment;
        let key = uuid::Uuid::new_v4();
        let lease = deployment.acquire(&format!("{route} --reuse-key {key}")).await;
        if route.starts_with("script") {
            site.local.dir.disguise(&lease.sandbox_id);
        }
        let socket = deployment.path(&format!("wire-{key}"));
        let wire = Wire::between(&socket, deployment.path("core-0"));
        let client = Client::new(Address::Unix(socket), &deployment.token).unwrap();
        // Where the CLI keeps them too.
        let mut options = SyncOptions::default();
        options.baseline_dir = Some(deployment.path("leasehold/sync"));
        let job = Self { site: site.clone(), route, busybox, dir, lease, client, wire, options };
        if busybox {
            job.in_sandbox("mkdir -p ~/.local/bin; busybox --install -s ~/.local/bin").await;
            let tools = job.in_sandbox("readlink /proc/$$/exe; tar --help 2>&1 || true").await;
            assert!(tools.contains("busybox\nBusyBox"), "{tools}");
        }
        job
    }

    /// A new sandbox, for a directory below this job's.
    pub(super) async fn afresh_in(&self, subdirectory: &str) -> Self {
        Self::new(&self.site, self.route, self.busybox, self.dir.join(subdirectory)).await
    }

    /// A new sandbox, from a template of this one.
    pub(super) async fn afresh_from_its_template(&self) -> Self {
        let deployment = &self.site.deployment;
        let template = deployment.ok(&format!("template capture {}", self.lease.id)).await;
        deployment.ok(&format!("template use {template}")).await;
        self.afresh_in("").await
    }

    pub(super) fn has_agent(&self) -> bool {
        !self.route.starts_with("script")
    }

    /// Stops the sandbox, and takes it up again under a new lease.
    pub(super) async fn keep_and_resume(&mut self) {
        let deployment = &self.site.deployment;
        deployment.ok(&format!("lease release {} --keep --wait", self.lease.id)).await;
        let lease = deployment
            .acquire(&format!("{} --reuse-key {}", self.route, self.lease.reuse_key))
            .await;
        assert_eq!(lease.sandbox_id, self.lease.sandbox_id);
        self.lease = lease;
    }

    #[track_caller]
    pub(super) fn on_host(&self, script: &str) -> String {
        sh(&self.dir, script)
    }

    pub(super) async fn in_sandbox(&self, script: &str) -> String {
        let command = leasehold_client::command(["sh", "-ec", script]);
        let request = leasehold_client::v1::RunRequest {
            lease_id: self.lease.id.clone(),
            command: Some(command),
            ..Default::default()
        };
        let ran = self.site.deployment.client.execs().run(request).await.unwrap().into_inner();
        assert_eq!(ran.result.unwrap().exit_code, Some(0), "{script}: {}", ran.stderr);
        ran.stdout
    }

    pub(super) fn workspace(&self) -> Push {
        Push::new(&self.dir)
    }

    pub(super) async fn push(&self) -> Changes {
        self.client
            .push(&self.lease.id, self.workspace(), &self.options)
            .await
            .unwrap()
            .workspace
            .unwrap()
            .changes
    }

    pub(super) async fn pull(&self) -> Pulled {
        self.client.pull(&self.lease.id, &self.dir, &self.options).await.unwrap()
    }

    /// `push` or `pull` of this lease and directory, and then any flags.
    pub(super) fn command(&self, words: &[&str]) -> Command {
        let mut command = self.site.deployment.command(words[0]);
        command.arg(&self.lease.id).arg(&self.dir).args(&words[1..]);
        command
    }

    pub(super) async fn cli(&self, words: &[&str]) -> Outcome {
        Outcome::of(self.command(words), b"").await
    }
}

/// What a script that must succeed prints. Git in it sees none of the developer's settings.
#[track_caller]
pub(crate) fn sh(dir: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir);
    let output = command
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

pub(crate) fn names(paths: &[RelPath]) -> Vec<String> {
    paths.iter().map(ToString::to_string).collect()
}
