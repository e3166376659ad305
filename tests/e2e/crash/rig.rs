//! Two cores, their workers and Postgres, with a link that can fail between each two that talk.

use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehold_proto::provider::v1::Capability;
use leasehold_transport::Address;
use sqlx::{Connection, PgConnection};

use super::failover;
use crate::harness::{Backend, Deployment, Link, Process, Worker, socket_of};

/// Every interval is shrunk so that claims lapse, windows close and leases expire all the time.
const SETTINGS: &str = "--claim-ttl 700ms --call-timeout 1s --acquire-timeout 4s --attempt-timeout 300ms \
    --attempt-cap 4 --max-cooldown 300ms --stuck-cooldown 2s --outage-threshold 500ms --poll-interval 100ms \
    --database-connections 4 --drain-timeout 500ms";
pub(super) const SETTLE_WINDOW: Duration = Duration::from_millis(1500);
const CORES: usize = 2;

pub(super) struct Rig {
    pub(super) workers: Vec<Worker>,
    pub(super) backends: Vec<Backend>,
    pub(super) providers: Vec<&'static str>,
    /// Where callers find the cores.
    pub(super) core_addresses: Vec<Address>,
    /// The first `CORES` of these lead from a core to Postgres.
    pub(super) links: Vec<Link>,
    /// The URL of the first primary. Promoted standbys have the same password.
    database_url: String,
    pub(super) deployment: Deployment,
}

impl Rig {
    pub(super) async fn start(has_inventory: bool) -> Self {
        let inventory = if has_inventory { "--inventory-interval 500ms" } else { "" };
        let mut deployment = Deployment::with(&format!("{SETTINGS} {inventory}")).await;
        deployment.add_core().await;
        let database_url = deployment.postgres.url().to_owned();
        let (workers, backends, providers, core_addresses, links) = Default::default();
        let mut rig =
            Self { workers, backends, providers, core_addresses, links, database_url, deployment };
        for core in 0..CORES {
            let near = rig.link(&socket_of(&rig.deployment.postgres));
            let url = format!("{}&host={}", rig.database_url, near.parent().unwrap().display());
            rig.deployment.cores[core].command.env("DATABASE_URL", url);
            rig.deployment.cores[core].kill();
            rig.deployment.revive_core(core).await;
        }
        for core in 0..CORES {
            let front = rig.linked(&rig.deployment.core_address(core));
            rig.core_addresses.push(front);
        }
        rig
    }

    /// Makes a link to `far`, and returns its socket, which has the same file name.
    fn link(&mut self, far: &Path) -> PathBuf {
        let dir = self.deployment.path(&format!("link-{}", self.links.len()));
        std::fs::create_dir(&dir).unwrap();
        let near = dir.join(far.file_name().unwrap());
        self.links.push(Link::new(&near, far.into(), Duration::MAX));
        near
    }

    fn linked(&mut self, far: &Address) -> Address {
        let Address::Unix(far) = far else { unreachable!() };
        Address::Unix(self.link(far))
    }

    pub(super) async fn add_provider(&mut self, name: &'static str, workers: Vec<Worker>) {
        let endpoints: Vec<_> =
            workers.iter().map(|it| format!("--endpoint {}", self.linked(&it.address))).collect();
        self.deployment.ok(&format!("provider add {name} {}", endpoints.join(" "))).await;
        self.workers.extend(workers);
        self.providers.push(name);
    }

    /// A simulated backend behind two workers.
    pub(super) async fn add_simulated(&mut self, name: &'static str, is_idempotent: bool) {
        let (backend, address) = (Backend::default(), self.deployment.backend_address(name));
        {
            let mut world = backend.world();
            (world.settle_window, world.page_size, world.keeps_calls) = (SETTLE_WINDOW, 10, false);
            // Its sandboxes have no agent to freeze commands for a fork.
            world.disable(Capability::Exec);
            world.capabilities.retain(|&it| is_idempotent || it != Capability::IdempotentCreate);
        }
        backend.serve(&address).await;
        let mut workers = Vec::new();
        for number in 0..2 {
            let upstream = self.linked(&address);
            workers.push(self.deployment.proxy(&format!("{name}-{number}"), &upstream, &[]).await);
        }
        self.add_provider(name, workers).await;
        self.backends.push(backend);
    }

    /// The cores, and then the workers.
    pub(super) fn processes(&mut self) -> Vec<&mut Process> {
        let workers = self.workers.iter_mut().map(|it| &mut it.process);
        self.deployment.cores.iter_mut().chain(workers).collect()
    }

    pub(super) async fn fail_over(&mut self) {
        let promoted = failover::fail_over(&self.deployment.postgres, &self.database_url).await;
        self.links[..CORES].iter().for_each(|link| link.redirect(socket_of(&promoted)));
        self.deployment.postgres = promoted;
    }

    /// A connection to whichever server is the primary now.
    pub(super) async fn database(&self) -> PgConnection {
        let socket = socket_of(&self.deployment.postgres);
        let url = format!("{}&host={}", self.database_url, socket.parent().unwrap().display());
        PgConnection::connect(&url).await.unwrap()
    }
}
