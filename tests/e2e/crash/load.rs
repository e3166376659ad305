//! The callers. They go through either core, give up on calls that hang, and write down what they
//! were promised.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use leasehold_client::v1::*;
use leasehold_client::{Client, Error};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tonic::{Response, Status};

use super::rig::Rig;
use super::{POOL_SIZE, TENANTS};
use crate::harness::{PATIENCE, time};

const CALLERS: usize = 40;
/// Real sandboxes cost far more.
const CALLERS_WHO_WORK: usize = 6;
const DELETERS: usize = 2;
const TTL: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// A time for which a caller was promised a sandbox.
#[derive(Clone, Debug)]
pub(super) struct Tenure {
    pub(super) lease: Lease,
    /// What the caller asked for: its tenant, environment and reuse key.
    pub(super) owner: (&'static str, String, String),
    /// When it was told that the lease is active.
    pub(super) from: SystemTime,
    /// The last expiry that it was told of, or when it first asked for the lease to end.
    pub(super) until: SystemTime,
}

pub(super) struct Load {
    /// For each tenant, an admin's client of each core.
    clients: HashMap<&'static str, Vec<Client>>,
    tenures: Mutex<Vec<Tenure>>,
    /// When the delete of each environment was first asked for.
    deletes: Mutex<HashMap<String, SystemTime>>,
    providers: Vec<&'static str>,
    /// Whether the sandboxes are real, so that there is work to do in them.
    works: bool,
    pub(super) jobs: AtomicUsize,
    pub(super) syncs: AtomicUsize,
    pub(super) complaints: Mutex<Vec<String>>,
    captures: AtomicUsize,
    is_stopped: AtomicBool,
}

pub(super) struct Caller {
    pub(super) load: Arc<Load>,
    tenant: &'static str,
    rng: StdRng,
}

impl Load {
    pub(super) async fn new(rig: &Rig, works: bool) -> Self {
        let (deployment, mut clients) = (&rig.deployment, HashMap::new());
        for tenant in TENANTS {
            let token = deployment.ok(&format!("key create --tenant {tenant} --role admin")).await;
            let clients_of = rig.fronts.iter().map(|it| Client::new(it.clone(), &token).unwrap());
            clients.insert(tenant, clients_of.collect());
            for name in &rig.providers {
                let flags = format!(
                    "--tenant {tenant} --provider {name} --keep-duration 3s --warm-pool {POOL_SIZE}"
                );
                deployment.ok(&format!("env create {name} {flags}")).await;
            }
        }
        let (tenures, deletes, jobs, syncs, complaints, captures, is_stopped) = Default::default();
        let providers = rig.providers.clone();
        Self {
            clients,
            tenures,
            deletes,
            providers,
            works,
            jobs,
            syncs,
            complaints,
            captures,
            is_stopped,
        }
    }

    pub(super) fn start(self: &Arc<Self>, seed: u64, tasks: &mut JoinSet<()>) {
        let mut seeds = StdRng::seed_from_u64(!seed);
        let callers = self.callers();
        for number in 0..callers + DELETERS {
            let tenant = TENANTS[number % TENANTS.len()];
            let mut caller =
                Caller { load: self.clone(), tenant, rng: StdRng::from_rng(&mut seeds) };
            tasks.spawn(async move {
                while !caller.load.is_stopped.load(Ordering::Relaxed) {
                    let provider = *caller.load.providers.choose(&mut caller.rng).unwrap();
                    if number < callers {
                        caller.live(provider, false).await
                    } else {
                        caller.use_and_delete(provider).await
                    }
                }
            });
        }
    }

    fn callers(&self) -> usize {
        if self.works { CALLERS_WHO_WORK } else { CALLERS }
    }

    pub(super) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    pub(super) fn tenures(&self) -> usize {
        self.tenures.lock().len()
    }

    /// Asking for an environment's delete gives up its leases.
    pub(super) fn promises(&self) -> Vec<Tenure> {
        let (mut tenures, deletes) = (self.tenures.lock().clone(), self.deletes.lock());
        for tenure in &mut tenures {
            tenure.until =
                tenure.until.min(deletes.get(&tenure.owner.1).copied().unwrap_or(tenure.until));
        }
        tenures
    }

    /// What callers found wrong in their sandboxes.
    pub(super) fn complaints(&self) -> Vec<String> {
        assert!(
            !self.works || self.syncs.load(Ordering::Relaxed) > 0,
            "no job ever got to its end"
        );
        self.complaints.lock().clone()
    }

    pub(super) fn summary(&self) -> String {
        let mut origins = BTreeMap::<_, usize>::new();
        self.tenures
            .lock()
            .iter()
            .for_each(|it| *origins.entry(it.lease.origin()).or_default() += 1);
        let (captures, deletes) =
            (self.captures.load(Ordering::Relaxed), self.deletes.lock().len());
        format!(
            "{} acknowledged leases {origins:?}, {captures} captures, {deletes} environment deletes, {} jobs, {} pushes and pulls",
            self.tenures(),
            self.jobs.load(Ordering::Relaxed),
            self.syncs.load(Ordering::Relaxed)
        )
    }
}

macro_rules! call {
    ($caller:ident, $service:ident.$method:ident($request:ident)) => {{
        let send = |client: Client| {
            let request = $request.clone();
            async move { client.$service().$method(request).await }
        };
        $caller.call(send).await
    }};
}
pub(super) use call;

impl Caller {
    /// Makes a call through one core after another, until one gives an answer of its own.
    pub(super) async fn call<T, F>(&mut self, send: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (began, granted) = (SystemTime::now(), self.load.tenures());
        loop {
            let client = self.any_client();
            // It grows, since on a busy machine a call that is always cancelled never commits.
            let timeout = CALL_TIMEOUT + began.elapsed().unwrap_or_default() / 4;
            let answer = tokio::time::timeout(timeout, send(client)).await;
            let error = match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")))
            {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => Error::from(status),
            };
            match error.reason() {
                Some(ErrorReason::Internal) => panic!("{error}"),
                None
                | Some(
                    ErrorReason::DatabaseUnavailable
                    | ErrorReason::Conflict
                    | ErrorReason::ShuttingDown,
                ) => {}
                Some(_) => return Err(error),
            }
            let call = std::any::type_name::<T>();
            assert!(
                began.elapsed().unwrap_or_default() < PATIENCE,
                "no {call} for a minute, in which others had {} leases: {error}",
                self.load.tenures() - granted
            );
            self.pause(10..40).await;
        }
    }

    pub(super) fn any_client(&mut self) -> Client {
        self.load.clients[self.tenant].choose(&mut self.rng).unwrap().clone()
    }

    async fn pause(&mut self, millis: std::ops::Range<u64>) {
        tokio::time::sleep(Duration::from_millis(self.rng.random_range(millis))).await;
    }

    /// One lease, from its acquire to whatever end.
    async fn live(&mut self, environment: &str, may_capture: bool) {
        let has_key = self.rng.random_bool(0.25);
        let reuse_key = if has_key {
            format!("key-{}", self.rng.random_range(0..self.load.callers().div_ceil(4)))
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
        let mut tenure = (lease.state() == LeaseState::Active).then(|| Tenure {
            owner: (self.tenant, environment.into(), reuse_key),
            from: SystemTime::now(),
            until: time(lease.expire_time),
            lease,
        });
        if let Some(tenure) = &mut tenure {
            self.hold(tenure, may_capture).await;
        }
        let walks_away = self.rng.random_bool(0.03);
        self.load.tenures.lock().extend(tenure.map(|tenure| {
            let until = if walks_away { tenure.until } else { tenure.until.min(SystemTime::now()) };
            Tenure { until, ..tenure }
        }));
        if !walks_away {
            let request = ReleaseLeaseRequest { lease_id, keep: keep.into(), ..Default::default() };
            // If it is refused, the lease expires.
            call!(self, leases.release_lease(request)).ok();
        }
    }

    async fn hold(&mut self, tenure: &mut Tenure, may_capture: bool) {
        if self.load.works {
            self.work(tenure).await.ok();
        }
        let lease_id = &tenure.lease.id;
        if may_capture && self.rng.random_bool(0.5) {
            self.capture(&tenure.lease).await;
        }
        // Some are held for longer than a process stays frozen.
        let renewals = if self.rng.random_bool(0.1) { self.rng.random_range(1..4) } else { 0 };
        self.pause(0..40).await;
        for _ in 0..renewals {
            self.pause(300..900).await;
            let request = RenewLeaseRequest { lease_id: lease_id.clone(), ttl: None };
            match call!(self, leases.renew_lease(request)) {
                Ok(renewed) => tenure.until = time(renewed.lease.unwrap().expire_time),
                // The audit judges whether it was due.
                Err(_) => return,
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
        self.load.captures.fetch_add(1, Ordering::Relaxed);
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

    /// Makes an environment, and deletes it under the feet of those who use it.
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
            let mut user = Self {
                load: self.load.clone(),
                tenant: self.tenant,
                rng: StdRng::from_rng(&mut self.rng),
            };
            let name = name.clone();
            users.spawn(async move {
                for _ in 0..3 {
                    user.live(&name, true).await;
                }
            });
        }
        self.pause(0..1200).await;
        self.load.deletes.lock().insert(name.clone(), SystemTime::now());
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
                // A delete that waits for a hung teardown does not answer in time.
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
