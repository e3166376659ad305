//! The crash test: real cores, workers and Postgres under load and under fire, judged by a record
//! that Leasehold has no hand in. docs/guarantees.md says what it shows.
//!
//! The seed fixes each stream of random choices, but not how the processes interleave.

mod audit;
mod faults;
mod load;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasehold_client::v1::ResourceState;
use leasehold_proto::provider::v1::Capability;
use tokio::task::JoinSet;

use self::faults::Faults;
use self::load::Load;
use crate::harness::{Backend, Deployment, PATIENCE};

/// Every interval is shrunk so that claims lapse, windows close and leases expire all the time.
const SETTINGS: &str = "--claim-ttl 700ms --call-timeout 1s --acquire-timeout 4s --attempt-timeout 300ms \
    --attempt-cap 4 --max-cooldown 300ms --stuck-cooldown 2s --outage-threshold 500ms --poll-interval 100ms \
    --database-connections 4";
const SETTLE_WINDOW: Duration = Duration::from_millis(1500);
const PROVIDERS: [&str; 2] = ["idempotent", "one-shot"];
const TENANTS: [&str; 2] = ["red", "blue"];
const POOL_SIZE: usize = 3;

struct Plan {
    seed: u64,
    has_inventory: bool,
    /// Faults go on until there have been at least this many of each.
    kills: usize,
    leases: usize,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_without_inventory() {
    run(Plan { seed: 1, has_inventory: false, kills: 25, leases: 500 }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_with_inventory() {
    run(Plan { seed: 2, has_inventory: true, kills: 25, leases: 500 }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes: see docs/guarantees.md"]
async fn long_without_inventory() {
    run(long(false)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes: see docs/guarantees.md"]
async fn long_with_inventory() {
    run(long(true)).await;
}

fn long(has_inventory: bool) -> Plan {
    let seed =
        std::env::var("CRASH_SEED").map_or_else(|_| rand::random(), |seed| seed.parse().unwrap());
    Plan { seed, has_inventory, kills: 1000, leases: 20_000 }
}

async fn run(plan: Plan) {
    println!("seed {}, inventory {}", plan.seed, if plan.has_inventory { "on" } else { "off" });
    let inventory = if plan.has_inventory { "--inventory-interval 500ms" } else { "" };
    let mut deployment = Deployment::with(&format!("{SETTINGS} {inventory}")).await;
    deployment.add_core().await;
    let (mut backends, mut workers) = (Vec::new(), Vec::new());
    for name in PROVIDERS {
        let simulated = deployment.simulated_with(name, |world| {
            (world.settle_window, world.page_size, world.keeps_calls) = (SETTLE_WINDOW, 10, false);
            world
                .capabilities
                .retain(|&it| name == "idempotent" || it != Capability::IdempotentCreate);
        });
        let simulated = simulated.await;
        let second =
            deployment.proxy(&format!("{name}-2"), &deployment.backend_address(name), &[]).await;
        let endpoints =
            format!("--endpoint {} --endpoint {}", simulated.worker.address, second.address);
        deployment.ok(&format!("provider update {name} {endpoints}")).await;
        workers.extend([simulated.worker, second]);
        backends.push(simulated.backend);
    }

    let load = Arc::new(Load::new(&deployment).await);
    let mut callers = JoinSet::new();
    load.start(plan.seed, &mut callers);
    let began = Instant::now();
    let mut faults = Faults::begin(plan.seed, &backends);
    while faults.kills < plan.kills || load.tenures() < plan.leases {
        // Faults are paced by the work done, so that a slow machine sees as many for each lease.
        let (next_strike, deadline) =
            (load.tenures() + faults.leases_until_next(), Instant::now() + PATIENCE);
        while load.tenures() < next_strike {
            assert!(Instant::now() < deadline, "hardly a lease has been granted for a minute");
            faults.revive_due(&mut deployment, &mut workers);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        faults.strike(&mut deployment, &mut workers).await;
    }
    load.stop();
    let summary = faults.end(&mut deployment, &mut workers, &backends).await;
    let (under_fire, last_fault) = (began.elapsed(), Instant::now());

    callers.join_all().await;
    let mut violations = settle(&deployment, &backends).await;
    let settled_in = last_fault.elapsed();
    violations.extend(audit::violations(&deployment, &backends, &load).await);
    println!(
        "{under_fire:.0?} of faults: {summary}\n{}\n{}",
        load.summary(),
        audit::summary(&backends)
    );
    println!("from the last fault to a clean backend: {settled_in:.1?}");
    assert!(
        violations.is_empty(),
        "{} violations, among them:\n{}",
        violations.len(),
        violations[..violations.len().min(10)].join("\n")
    );
}

/// Waits, with no help from an operator, until the warm pools are all that exists and all that is
/// unfinished. Returns what is wrong if that does not come.
async fn settle(deployment: &Deployment, backends: &[Backend]) -> Vec<String> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let rows = deployment.sandboxes(&[]).await;
        let (pooled, open): (Vec<_>, Vec<_>) =
            rows.iter().partition(|it| it.state() == ResourceState::Idle && it.lease_id.is_empty());
        let pooled: BTreeSet<_> = pooled.iter().map(|it| it.id.clone()).collect();
        let existing: BTreeSet<_> = backends.iter().flat_map(Backend::ids).collect();

        let mut faults: Vec<_> =
            existing.difference(&pooled).map(|id| format!("leaked: {id}")).collect();
        faults.extend(
            pooled
                .difference(&existing)
                .map(|id| format!("in a pool, but not at its provider: {id}")),
        );
        faults
            .extend(open.iter().map(|it| format!("never finished: {} is {:?}", it.id, it.state())));
        if pooled.len() != POOL_SIZE * PROVIDERS.len() * TENANTS.len() {
            faults.push(format!("the pools hold {}", pooled.len()));
        }
        if backends.iter().any(|backend| backend.world().in_flight > 0) {
            faults.push("calls are still on their way".into());
        }
        if faults.is_empty() || Instant::now() > deadline {
            return faults;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
