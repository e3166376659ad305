//! A directory on the host and a sandbox to work in, by each route that files can take.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use leasehold_client::Client;
use leasehold_client::v1::Lease;
use leasehold_client::workspace::{Changes, Pulled, Push, RelPath, SyncOptions};
use leasehold_proto::provider::v1::Capability::{self, ExecBinarySafe, Scan, SyncIn, SyncOut};
use leasehold_transport::Address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream, unix};

use crate::harness::workers::Worker;
use crate::harness::{Deployment, Local, Outcome};

/// Each is an environment, whose provider is the local worker less these capabilities.
pub(super) const ROUTES: [(&str, &[Capability]); 3] = [
    ("local", &[]),
    ("raw", &[Scan, SyncIn, SyncOut]),
    ("base64", &[Scan, SyncIn, SyncOut, ExecBinarySafe]),
];

/// Makes two tests of each function: one on every route, and one on the fallbacks with busybox.
macro_rules! on_every_route {
    ($(async fn $name:ident($job:ident: Job) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn case($job: Job) $body

            #[tokio::test]
            async fn natively_and_over_exec() {
                let site = crate::workspaces::job::Site::start().await;
                for route in ["local", "raw", "base64"] {
                    case(site.job(route, false).await).await;
                }
            }

            #[tokio::test]
            #[ignore = "needs busybox in /bin or /usr/bin"]
            async fn with_busybox() {
                let site = crate::workspaces::job::Site::start().await;
                for route in ["raw", "base64"] {
                    case(site.job(route, true).await).await;
                }
            }
        }
    )*};
}
pub(super) use on_every_route;

pub(super) struct Site {
    // Their logs are in the deployment's directory, so they go first.
    _proxies: Vec<Worker>,
    pub(super) deployment: Deployment,
    pub(super) local: Local,
}

impl Site {
    pub(super) async fn start() -> Arc<Self> {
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
pub(super) fn sh(dir: &Path, script: &str) -> String {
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

pub(super) fn names(paths: &[RelPath]) -> Vec<String> {
    paths.iter().map(ToString::to_string).collect()
}

/// Stands between a client and the core. It counts the bytes of both directions, and can cut.
#[derive(Default)]
pub(super) struct Wire {
    count: AtomicI64,
    /// Zero means never.
    cut_at: AtomicI64,
}

impl Wire {
    fn between(listen: &Path, core: PathBuf) -> Arc<Self> {
        let (listener, wire) = (UnixListener::bind(listen).unwrap(), Arc::new(Self::default()));
        let shared = wire.clone();
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut far, wire) = (UnixStream::connect(&core).await.unwrap(), shared.clone());
                tokio::spawn(async move {
                    let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
                    tokio::select! { _ = wire.carry(near_in, far_out) => {}, _ = wire.carry(far_in, near_out) => {} }
                });
            }
        });
        wire
    }

    async fn carry(&self, mut from: unix::ReadHalf<'_>, mut to: unix::WriteHalf<'_>) -> Option<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let size = from.read(&mut buffer).await.ok().filter(|size| *size > 0)?;
            if (1..=self.count.fetch_add(size as i64, SeqCst)).contains(&self.cut_at.load(SeqCst)) {
                self.cut_at.store(0, SeqCst);
                return None;
            }
            to.write_all(&buffer[..size]).await.ok()?;
        }
    }

    pub(super) fn take_count(&self) -> i64 {
        self.count.swap(0, SeqCst)
    }

    /// Cuts one connection, once this many more bytes have passed.
    pub(super) fn cut_after(&self, bytes: i64) {
        self.take_count();
        self.cut_at.store(bytes, SeqCst);
    }
}
