//! The load of the crash test: callers that acquire, hold and release leases, and delete environments.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use leasehold_client::Client;
use leasehold_client::v1::*;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tonic::Response;

use super::caller::{Caller, Grant, Records, call};
use super::rig::Rig;
use crate::harness::time;

pub(super) const TENANTS: [&str; 2] = ["red", "blue"];
pub(super) const POOL_SIZE: usize = 3;
const CALLERS: usize = 40;
/// Real sandboxes cost far more.
const CALLERS_WHO_WORK: usize = 6;
const DELETERS: usize = 2;
const TTL: Duration = Duration::from_secs(3);

pub(super) struct Load {
    /// For each tenant, an admin's client of each core.
    clients: HashMap<&'static str, Vec<Client>>,
    providers: Vec<&'static str>,
    works: bool,
    records: Arc<Records>,
    is_stopped: AtomicBool,
}

fn caller_count(works: bool) -> usize {
    if works { CALLERS_WHO_WORK } else { CALLERS }
}

impl Load {
    pub(super) async fn new(rig: &Rig, works: bool) -> Self {
        let (deployment, mut clients) = (&rig.deployment, HashMap::new());
        for tenant in TENANTS {
            let token = deployment.ok(&format!("key create --tenant {tenant} --role admin")).await;
            let clients_of =
                rig.core_addresses.iter().map(|it| Client::new(it.clone(), &token).unwrap());
            clients.insert(tenant, clients_of.collect());
            for name in &rig.providers {
                let flags = format!(
                    "--tenant {tenant} --provider {name} --keep-duration 3s --warm-pool {POOL_SIZE}"
                );
                deployment.ok(&format!("env create {name} {flags}")).await;
            }
        }
        let (records, is_stopped) = Default::default();
        Self { clients, providers: rig.providers.clone(), works, records, is_stopped }
    }

    pub(super) fn start(self: &Arc<Self>, seed: u64, tasks: &mut JoinSet<()>) {
        let mut seeds = StdRng::seed_from_u64(!seed);
        let callers = caller_count(self.works);
        for number in 0..callers + DELETERS {
            let tenant = TENANTS[number % TENANTS.len()];
            let (load, clients) = (self.clone(), self.clients[tenant].clone());
            let (records, rng) = (self.records.clone(), StdRng::from_rng(&mut seeds));
            let mut caller = Caller { tenant, clients, works: self.works, records, rng };
            tasks.spawn(async move {
                while !load.is_stopped.load(Ordering::Relaxed) {
                    let provider = *load.providers.choose(&mut caller.rng).unwrap();
                    if Arc::strong_count(&load.records.overdue) > 1 {
                        caller.pause(50..100).await
                    } else if number < callers {
                        caller.run_lease(provider, false).await
                    } else {
                        caller.use_and_delete(provider).await
                    }
                }
            });
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    pub(super) fn grants(&self) -> usize {
        self.records.grants.lock().len()
    }

    /// Whether a fork, and a job if there are any, has got through the faults.
    pub(super) fn has_done_all(&self) -> bool {
        let Records { syncs, children, .. } = &*self.records;
        children.load(Ordering::Relaxed) > 0 && (!self.works || syncs.load(Ordering::Relaxed) > 0)
    }

    /// The grants, each cut short where its environment's delete was requested.
    pub(super) fn promises(&self) -> Vec<Grant> {
        let (mut grants, deletes) =
            (self.records.grants.lock().clone(), self.records.deletes.lock());
        for grant in &mut grants {
            grant.until =
                grant.until.min(deletes.get(&grant.owner.1).copied().unwrap_or(grant.until));
        }
        grants
    }

    /// What callers found wrong in their sandboxes.
    pub(super) fn violations(&self) -> Vec<String> {
        self.records.violations.lock().clone()
    }

    pub(super) fn summary(&self) -> String {
        let mut origins = BTreeMap::<_, usize>::new();
        for grant in self.records.grants.lock().iter() {
            *origins.entry(grant.lease.origin()).or_default() += 1;
        }
        let (captures, deletes) =
            (self.records.captures.load(Ordering::Relaxed), self.records.deletes.lock().len());
        format!(
            "{} acknowledged leases {origins:?}, {} of them forked, {captures} captures, {deletes} environment deletes, {} jobs, {} pushes and pulls",
            self.grants(),
            self.records.children.load(Ordering::Relaxed),
            self.records.jobs.load(Ordering::Relaxed),
            self.records.syncs.load(Ordering::Relaxed)
        )
    }
}

impl Caller {
    /// One lease, from its acquire to whatever end.
    async fn run_lease(&mut self, environment: &str, may_capture: bool) {
        let has_key = self.rng.random_bool(0.25);
        let reuse_key = if has_key {
            format!("key-{}", self.rng.random_range(0..caller_count(self.works).div_ceil(4)))
        } else {
            String::new()
        };
        let modes = [KeepMode::Unspecified, KeepMode::Stopped, KeepMode::Running];
        let keep =
            if has_key { *modes.choose(&mut self.rng).unwrap() } else { KeepMode::Unspecified };
        let request = AcquireLeaseRequest {
            environment: environment.into(),
            ttl: TTL.try_into().ok(),
            request_id: format!("{:x}", self.rng.random::<u128>()),
            reuse_key: reuse_key.clone(),
            on_expiry: keep.into(),
            no_wait: self.rng.random_bool(0.1),
            ..Default::default()
        };
        let Ok(answer) = call!(self, leases.acquire_lease(request)) else {
            return self.pause(10..60).await;
        };
        let lease = answer.lease.unwrap();
        let lease_id = lease.id.clone();

        // A lease that is still acquiring is released at once, in the middle of its create.
        let mut grant = (lease.state() == LeaseState::Active).then(|| Grant {
            owner: (self.tenant, environment.into(), reuse_key),
            from: SystemTime::now(),
            until: time(lease.expire_time),
            lease,
        });
        if let Some(grant) = &mut grant {
            self.hold(grant, may_capture).await;
        }
        let walks_away = self.rng.random_bool(0.03);
        self.records.grants.lock().extend(grant.map(|grant| {
            let until = if walks_away { grant.until } else { grant.until.min(SystemTime::now()) };
            Grant { until, ..grant }
        }));
        if !walks_away {
            let request = ReleaseLeaseRequest { lease_id, keep: keep.into(), ..Default::default() };
            // If it is refused, the lease expires.
            call!(self, leases.release_lease(request)).ok();
        }
    }

    async fn hold(&mut self, grant: &mut Grant, may_capture: bool) {
        if self.works {
            self.work(grant).await.ok();
        }
        let lease_id = &grant.lease.id;
        if may_capture && self.rng.random_bool(0.5) {
            self.capture(&grant.lease).await;
        }
        if self.rng.random_bool(if self.works { 0.25 } else { 0.1 }) {
            self.fork(grant).await;
        }
        // Some are held for longer than a process stays frozen.
        let renewals = if self.rng.random_bool(0.1) { self.rng.random_range(1..4) } else { 0 };
        self.pause(0..40).await;
        for _ in 0..renewals {
            self.pause(300..900).await;
            let request = RenewLeaseRequest { lease_id: lease_id.clone(), ttl: None };
            match call!(self, leases.renew_lease(request)) {
                Ok(renewed) => grant.until = time(renewed.lease.unwrap().expire_time),
                // The audit checks whether the lease had really expired.
                Err(_) => return,
            }
        }
    }

    /// Some children are released, and the rest left to expire.
    async fn fork(&mut self, source: &Grant) {
        let request = ForkLeaseRequest {
            lease_id: source.lease.id.clone(),
            count: self.rng.random_range(1..4),
            request_id: format!("{:x}", self.rng.random::<u128>()),
            ..Default::default()
        };
        let Ok(forked) = call!(self, leases.fork_lease(request)) else {
            return;
        };
        for lease in forked.leases.into_iter().filter(|it| it.state() == LeaseState::Active) {
            let request = ReleaseLeaseRequest { lease_id: lease.id.clone(), ..Default::default() };
            let (from, expiry, is_released) =
                (SystemTime::now(), time(lease.expire_time), self.rng.random_bool(0.8));
            let (owner, until) = (
                (self.tenant, source.owner.1.clone(), String::new()),
                if is_released { from.min(expiry) } else { expiry },
            );
            self.records.grants.lock().push(Grant { lease, owner, from, until });
            self.records.children.fetch_add(1, Ordering::Relaxed);
            if is_released {
                call!(self, leases.release_lease(request)).ok();
            }
        }
    }

    async fn capture(&mut self, lease: &Lease) {
        let request = CaptureTemplateRequest {
            lease_id: lease.id.clone(),
            timeout: TTL.try_into().ok(),
            ..Default::default()
        };
        let Ok(captured) = call!(self, templates.capture_template(request)) else { return };
        self.records.captures.fetch_add(1, Ordering::Relaxed);
        let spec = Some(EnvironmentSpec {
            template_id: captured.template.unwrap().id,
            ..Default::default()
        });
        let request = UpdateEnvironmentRequest {
            name: lease.environment.clone(),
            spec,
            ..Default::default()
        };
        call!(self, environments.update_environment(request)).ok();
    }

    /// Creates an environment, and deletes it while it is in use.
    async fn use_and_delete(&mut self, provider: &str) {
        let name = format!("brief-{:x}", self.rng.random::<u64>());
        let spec = Some(EnvironmentSpec {
            provider: provider.into(),
            warm_pool_size: 1,
            ..Default::default()
        });
        let request = CreateEnvironmentRequest { name: name.clone(), spec, ..Default::default() };
        // A refusal may follow a lost success, so it is deleted in any case.
        call!(self, environments.create_environment(request)).ok();

        let mut users = JoinSet::new();
        for _ in 0..2 {
            let (clients, records) = (self.clients.clone(), self.records.clone());
            let mut user = Self { clients, records, rng: StdRng::from_rng(&mut self.rng), ..*self };
            let name = name.clone();
            users.spawn(async move {
                for _ in 0..3 {
                    user.run_lease(&name, true).await;
                }
            });
        }
        self.pause(0..1200).await;
        self.records.deletes.lock().insert(name.clone(), SystemTime::now());
        let request = DeleteEnvironmentRequest {
            name,
            revoke_leases: true,
            destroy_sandboxes: true,
            destroy_templates: true,
            ..Default::default()
        };
        let deleted = self.call(|client| {
            let get = GetEnvironmentRequest { name: request.name.clone(), ..Default::default() };
            let request = request.clone();
            async move {
                // A delete that waits for a hung cleanup does not answer in time.
                let found = client.environments().get_environment(get).await?.into_inner();
                match found.environment.unwrap().state() {
                    EnvironmentState::Deleting => Ok(Response::new(Default::default())),
                    _ => client.environments().delete_environment(request).await,
                }
            }
        });
        // One that cannot finish now must finish by itself.
        if let Err(error) = deleted.await {
            assert!(
                matches!(
                    error.reason(),
                    Some(ErrorReason::NotFound | ErrorReason::PendingSandboxCleanup)
                ),
                "{error}"
            );
        }
        users.join_all().await;
    }
}
