//! Postgres and the cores on it, with short ways to call them.

use std::path::PathBuf;
use std::process::Command;

use leasehold_client::Client;
use leasehold_client::v1::*;
use leasehold_core::Keyring;
use leasehold_postgres::Postgres;
use leasehold_transport::Address;
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use super::{Outcome, Process, leasehold, scratch, until};

/// Timers far shorter than the defaults. A test's own flags win over these.
const FAST_TIMERS: [(&str, &str); 5] = [
    ("LEASEHOLD_POLL_INTERVAL", "40ms"),
    ("LEASEHOLD_COOLDOWN", "20ms"),
    ("LEASEHOLD_MAX_COOLDOWN", "100ms"),
    ("LEASEHOLD_STUCK_COOLDOWN", "100ms"),
    // Off unless a test asks, so that the inventory cannot hide a leak in the ledger's own cleanup.
    ("LEASEHOLD_INVENTORY_INTERVAL", "0s"),
];

pub(crate) struct Deployment {
    pub(crate) cores: Vec<Process>,
    /// An operator's client of the first core.
    pub(crate) client: Client,
    pub(crate) token: String,
    pub(crate) encryption_key: String,
    pub(crate) postgres: Postgres,
    flags: String,
    pub(crate) dir: TempDir,
}

impl Deployment {
    pub(crate) async fn start() -> Self {
        Self::with("").await
    }

    /// One core, with these flags for `serve`, and no provider yet.
    pub(crate) async fn with(flags: &str) -> Self {
        let (dir, postgres) = (scratch(), Postgres::throwaway().await.unwrap());
        let mut create = leasehold(dir.path());
        create.args(["key", "create", "--role", "operator", "--database-url", postgres.url()]);
        let token = Outcome::of(create, b"").await.ok();
        Self::on(dir, postgres, token, Keyring::generate_key(), flags).await
    }

    /// As [`Self::with`], on a database that has this operator's token.
    pub(crate) async fn on(
        dir: TempDir,
        postgres: Postgres,
        token: String,
        encryption_key: String,
        flags: &str,
    ) -> Self {
        let client = Client::new(Address::Unix(dir.path().join("core-0")), &token).unwrap();
        let flags = flags.to_owned();
        let mut deployment =
            Self { cores: Vec::new(), client, token, encryption_key, postgres, flags, dir };
        deployment.add_core().await;
        deployment
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn core_address(&self, number: usize) -> Address {
        Address::Unix(self.path(&format!("core-{number}")))
    }

    /// The command that would start this core.
    pub(crate) fn serve(&self, number: usize) -> Command {
        let mut serve = leasehold(self.dir.path());
        serve.args(["serve", "--listen", &self.core_address(number).to_string()]);
        serve
            .args(self.flags.split_whitespace())
            .envs(FAST_TIMERS)
            .env("DATABASE_URL", self.postgres.url());
        serve.env("LEASEHOLD_ENCRYPTION_KEY", &self.encryption_key);
        serve
    }

    /// Starts one more replica, and returns an operator's client of it.
    pub(crate) async fn add_core(&mut self) -> Client {
        let number = self.cores.len();
        self.cores
            .push(Process::spawn(self.serve(number), self.path(&format!("core-{number}.log"))));
        self.revive_core(number).await
    }

    /// Starts a replica unless it runs, and waits until it answers.
    pub(crate) async fn revive_core(&mut self, number: usize) -> Client {
        let client = match number {
            0 => self.client.clone(),
            _ => Client::new(self.core_address(number), &self.token).unwrap(),
        };
        let core = &mut self.cores[number];
        core.start();
        until("the core answers", async || {
            assert!(core.is_running(), "{}", core.log());
            client.tenants().list_tenants(ListTenantsRequest::default()).await.is_ok()
        })
        .await;
        client
    }

    pub(crate) async fn answers(&self, number: usize) -> bool {
        let client = Client::new(self.core_address(number), &self.token).unwrap();
        client.tenants().list_tenants(ListTenantsRequest::default()).await.is_ok()
    }

    /// `kill -9` and a new start of the first core.
    pub(crate) async fn crash_core(&mut self) {
        self.cores[0].kill();
        self.revive_core(0).await;
    }

    /// The CLI as the operator. `line` is split as a shell would.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = leasehold(self.dir.path());
        command.args(shlex::split(line).unwrap()).current_dir(self.dir.path());
        command
            .env("LEASEHOLD_ADDR", self.core_address(0).to_string())
            .env("LEASEHOLD_TOKEN", &self.token);
        command
    }

    pub(crate) async fn cli(&self, line: &str) -> Outcome {
        Outcome::of(self.command(line), b"").await
    }

    /// What a command that must succeed prints.
    pub(crate) async fn ok(&self, line: &str) -> String {
        let outcome = self.cli(line).await;
        assert_eq!(outcome.code, Some(0), "leasehold {line}: {}{}", outcome.stdout, outcome.stderr);
        outcome.stdout
    }

    /// Runs a command that must fail, with all these parts in its message.
    pub(crate) async fn fails(&self, line: &str, parts: &[&str]) {
        // Shown if the test fails, since the panic does not name the caller.
        eprintln!("expecting a failure of: leasehold {line}");
        self.cli(line).await.fails_with(parts);
    }

    /// Repeats a command until its output has `text`.
    pub(crate) async fn until_prints(&self, line: &str, text: &str) {
        until(&format!("`{line}` prints {text}"), async || self.ok(line).await.contains(text))
            .await;
    }

    pub(crate) async fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.ok(&format!("{line} --json")).await).unwrap()
    }

    pub(crate) async fn set_secret(&self, name: &str, value: &str) {
        Outcome::of(self.command(&format!("secret set {name}")), value.as_bytes()).await.ok();
    }

    /// A client with a new key.
    pub(crate) async fn client_of(&self, tenant: &str, role: &str) -> Client {
        let token = self.ok(&format!("key create --tenant {tenant} --role {role}")).await;
        Client::new(self.core_address(0), &token).unwrap()
    }

    /// `leasehold lease acquire` with these arguments.
    pub(crate) async fn acquire(&self, arguments: &str) -> Lease {
        self.lease(&self.ok(&format!("lease acquire {arguments}")).await).await
    }

    pub(crate) async fn release(&self, lease: &Lease) {
        let request = ReleaseLeaseRequest { lease_id: lease.id.clone(), ..Default::default() };
        self.client.leases().release_lease(request).await.unwrap();
    }

    pub(crate) async fn lease(&self, id: &str) -> Lease {
        let response =
            self.client.leases().get_lease(GetLeaseRequest { lease_id: id.into() }).await;
        response.unwrap().into_inner().lease.unwrap()
    }

    /// The ledger's row of a sandbox or template, in any state.
    pub(crate) async fn row(&self, id: &str) -> Cleanup {
        let response =
            self.client.sandboxes().get_cleanup(GetCleanupRequest { resource_id: id.into() }).await;
        response.unwrap().into_inner().cleanup.unwrap()
    }

    pub(crate) async fn until_row(&self, id: &str, state: ResourceState) {
        until(&format!("{id} is {state:?}"), async || self.row(id).await.state() == state).await;
    }

    pub(crate) async fn until_ended(&self, lease: &Lease) -> Lease {
        until("the lease ends", async || self.lease(&lease.id).await.state() == LeaseState::Ended)
            .await;
        self.lease(&lease.id).await
    }

    /// The sandboxes in these states; with none, all that are not destroyed.
    pub(crate) async fn sandboxes(&self, states: &[ResourceState]) -> Vec<Sandbox> {
        let states = states.iter().map(|&state| state.into()).collect();
        let request = ListSandboxesRequest { states, page_size: 1000, ..Default::default() };
        self.client.sandboxes().list_sandboxes(request).await.unwrap().into_inner().sandboxes
    }

    /// The events of one type, newest first.
    pub(crate) async fn events(&self, kind: &str) -> Vec<Event> {
        let filter = Some(EventFilter { types: vec![kind.into()], ..Default::default() });
        let request = ListEventsRequest { filter, page_size: 1000, ..Default::default() };
        self.client.events().list_events(request).await.unwrap().into_inner().events
    }

    /// Waits until a transaction that uses `table` is blocked. With `None`, it is any transaction
    /// that waits for another, not for a table.
    pub(crate) async fn until_blocked(&self, table: Option<&str>) {
        let mut database = self.database().await;
        let blocked = "SELECT EXISTS (SELECT FROM pg_locks wait JOIN pg_locks used USING (pid)
            WHERE NOT wait.granted AND (used.relation = to_regclass($1) OR $1 IS NULL AND wait.relation IS NULL))";
        until("a statement is blocked", async || {
            sqlx::query_scalar(blocked).bind(table).fetch_one(&mut database).await.unwrap()
        })
        .await;
    }

    /// For tests that must hold a lock or leave a transaction open.
    pub(crate) async fn database(&self) -> PgConnection {
        PgConnection::connect(self.postgres.url()).await.unwrap()
    }
}
