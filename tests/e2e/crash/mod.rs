//! The crash test: real cores, workers and Postgres run under load while faults are injected. The
//! result is checked against records that Leasehold does not write. See docs/guarantees.md.
//!
//! The seed fixes each stream of random choices, but not how the processes interleave.

mod audit;
mod breakages;
mod caller;
mod failover;
mod faults;
mod forgeries;
mod load;
pub(crate) mod machine;
mod rig;
mod usage;
mod work;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasehold_client::v1::ResourceState;
use tokio::task::JoinSet;

use self::faults::Faults;
use self::load::{Load, POOL_SIZE, TENANTS};
use self::rig::Rig;
use crate::harness::{Backend, Local, WAIT_TIMEOUT};

struct Plan {
    seed: u64,
    has_inventory: bool,
    /// The real local provider, and callers who work in its sandboxes.
    is_local: bool,
    /// Faults go on until there have been at least this many of each.
    faults: usize,
    leases: usize,
    /// SQL that breaks a rule.
    breakage: Option<String>,
}

impl Plan {
    fn short(seed: u64) -> Self {
        Self {
            seed,
            has_inventory: false,
            is_local: false,
            faults: 45,
            leases: 500,
            breakage: None,
        }
    }

    fn long() -> Self {
        let number = |name| std::env::var(name).ok().map(|it| it.parse().unwrap());
        let faults = number("CRASH_FAULTS").unwrap_or(2500) as usize;
        let seed = number("CRASH_SEED").unwrap_or_else(rand::random);
        Self { faults, leases: faults * 20, ..Self::short(seed) }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_without_inventory() {
    run(Plan::short(1)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_with_inventory() {
    run(Plan { has_inventory: true, ..Plan::short(2) }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_on_the_local_provider() {
    run(Plan { is_local: true, faults: 25, leases: 80, ..Plan::short(4) }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes long: see docs/guarantees.md"]
async fn long_without_inventory() {
    run(Plan::long()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes long: see docs/guarantees.md"]
async fn long_with_inventory() {
    run(Plan { has_inventory: true, ..Plan::long() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes long: see docs/guarantees.md"]
async fn long_on_the_local_provider() {
    let plan = Plan::long();
    run(Plan { is_local: true, leases: plan.faults * 3, ..plan }).await;
}

async fn run(plan: Plan) {
    let violations = violations(plan).await;
    assert!(
        violations.is_empty(),
        "{} violations, among them:\n{}",
        violations.len(),
        violations[..violations.len().min(10)].join("\n")
    );
}

async fn violations(plan: Plan) -> Vec<String> {
    println!("seed {}, inventory {}", plan.seed, if plan.has_inventory { "on" } else { "off" });
    let mut state = None;
    let mut rig = Rig::start(plan.has_inventory).await;
    if plan.is_local {
        let Local { worker, dir } = Local::start().await;
        rig.add_provider("local", vec![worker]).await;
        state = Some(dir);
    } else {
        rig.add_simulated("idempotent", true).await;
        rig.add_simulated("one-shot", false).await;
    }
    if let Some(breakage) = plan.breakage {
        let breakage = sqlx::raw_sql(sqlx::AssertSqlSafe(breakage));
        breakage.execute(&mut rig.database().await).await.unwrap();
    }

    let load = Arc::new(Load::new(&rig, plan.is_local).await);
    let mut callers = JoinSet::new();
    load.start(plan.seed, &mut callers);
    let began = Instant::now();
    let mut faults = Faults::begin(plan.seed, &rig.backends);
    while faults.count() < plan.faults || load.grants() < plan.leases || !load.has_done_all() {
        assert!(
            load.has_done_all() || load.grants() < 10 * plan.leases,
            "no fork or no job ever got to its end"
        );
        // Faults are paced by the work done, so that a slow machine sees as many for each lease.
        let pause = faults.leases_until_next(plan.leases / plan.faults);
        let (next_fault, deadline) = (load.grants() + pause, Instant::now() + WAIT_TIMEOUT);
        while load.grants() < next_fault {
            assert!(Instant::now() < deadline, "almost no lease has been granted for a minute");
            faults.restore_due(&mut rig);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        faults.inject(&mut rig).await;
    }
    load.stop();
    let summary = faults.end(&mut rig).await;
    let (fault_time, last_fault) = (began.elapsed(), Instant::now());

    callers.join_all().await;
    let leased = load.promises().into_iter().map(|it| it.lease.sandbox_id).collect();
    let existing = || match &state {
        Some(dir) => machine::leftovers(dir, &leased),
        None => rig.backends.iter().flat_map(Backend::ids).collect(),
    };
    let mut violations = wait_until_clean(&rig, existing).await;
    let settled_in = last_fault.elapsed();
    violations.extend(audit::violations(&rig, &load).await);
    violations.extend(load.violations());
    violations.extend(usage::violations(&rig).await);
    violations.extend(crate::counts::miscounted(&mut rig.database().await).await);
    println!("{fault_time:.0?} of faults: {summary}\n{}", load.summary());
    if !plan.is_local {
        println!("{}", audit::summary(&rig.backends));
    }
    println!("from the last fault to a clean backend: {settled_in:.1?}");
    violations
}

/// Waits, with no help from an operator, until the warm pools are all that exists and all that is
/// unfinished. Returns what is wrong if that does not come.
async fn wait_until_clean(rig: &Rig, existing: impl Fn() -> BTreeSet<String>) -> Vec<String> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        let rows = rig.deployment.sandboxes(&[]).await;
        let (pooled, open): (Vec<_>, Vec<_>) =
            rows.iter().partition(|it| it.state() == ResourceState::Idle && it.lease_id.is_empty());
        let (pooled, existing): (BTreeSet<_>, _) =
            (pooled.iter().map(|it| it.id.clone()).collect(), existing());

        let mut violations: Vec<_> =
            existing.difference(&pooled).map(|id| format!("leaked: {id}")).collect();
        violations.extend(
            pooled
                .difference(&existing)
                .map(|id| format!("in a pool, but not at its provider: {id}")),
        );
        violations
            .extend(open.iter().map(|it| format!("never finished: {} is {:?}", it.id, it.state())));
        if pooled.len() != POOL_SIZE * rig.providers.len() * TENANTS.len() {
            violations.push(format!("the pools hold {}", pooled.len()));
        }
        if rig.backends.iter().any(|backend| backend.world().in_flight > 0) {
            violations.push("calls are still on their way".into());
        }
        if violations.is_empty() || Instant::now() > deadline {
            return violations;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
