//! A short crash test. The engine's own lists are the record that Leasehold does not write.

use std::cell::Cell;
use std::time::Duration;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::Engine;
use crate::harness::{Deployment, until};

const CALLERS: u64 = 3;
const FAULTS: usize = 16;
const JOBS: usize = 8;

/// Any step may fail, and then its lease is left to expire. None may give a wrong answer.
async fn job(deployment: &Deployment, rng: &mut StdRng) -> Option<()> {
    let attempt = async |line: String| {
        Some(deployment.cli(&line).await).filter(|it| it.code == Some(0)).map(|it| it.stdout)
    };
    let key = rng.random::<u64>();
    let acquire = || attempt(format!("lease acquire local --ttl 20s --reuse-key {key}"));
    let first = acquire().await?;
    attempt(format!("exec {first} -- sh -c 'echo {key} >file; sleep 600 >/dev/null 2>&1 &'"))
        .await?;
    let next = if rng.random() {
        attempt(format!("fork {first}")).await?
    } else {
        attempt(format!("lease release {first} --keep --wait")).await?;
        acquire().await?
    };
    let found = attempt(format!("exec {next} -- sh -c 'cat file || echo lost'")).await?;
    assert_eq!(found, key.to_string());
    attempt(format!("lease release {first}")).await;
    attempt(format!("lease release {next}")).await.map(drop)
}

#[tokio::test]
#[ignore = "needs root, and what .ci/machine installs"]
async fn nothing_leaks_when_the_worker_the_core_or_the_engine_is_killed() {
    let mut engine = Engine::start("docker").await;
    let mut worker = engine.worker("--settle-window 5s").await;
    let mut deployment =
        Deployment::with("--claim-ttl 2s --max-cooldown 1s --poll-interval 100ms").await;
    deployment.register("local", &worker.address).await;
    deployment.ok("env update local --warm-pool 1").await;
    let mut core = deployment.cores.remove(0);

    let (jobs, is_over) = (Cell::new(0), Cell::new(false));
    let callers = join_all((0..CALLERS).map(async |seed| {
        let mut rng = StdRng::seed_from_u64(seed);
        while !is_over.get() {
            match job(&deployment, &mut rng).await {
                Some(()) => jobs.update(|it| it + 1),
                None => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }));
    let faults = async {
        let mut rng = StdRng::seed_from_u64(CALLERS);
        for number in 0..FAULTS {
            // Paced by the work done, and then at any moment of what comes next.
            until("more jobs have ended", async || jobs.get() >= number * JOBS / FAULTS).await;
            tokio::time::sleep(Duration::from_millis(rng.random_range(300..2500))).await;
            if number == FAULTS / 2 {
                engine.process.kill();
                engine.revive().await;
            } else if rng.random_bool(0.7) {
                worker.process.kill();
                worker.revive().await;
            } else {
                core.kill();
                core.start();
            }
        }
        is_over.set(true);
    };
    tokio::join!(callers, faults);

    until("the core answers", async || deployment.answers(0).await).await;
    // If it cannot finish now, it must finish by itself.
    deployment
        .cli("env delete local --revoke-leases --destroy-sandboxes --destroy-templates")
        .await;
    until("the environment is gone", async || {
        deployment.cli("env get local").await.code != Some(0)
    })
    .await;
    // The engine may have died between an image's tag and the image. Only that is left to the sweep.
    let leftovers = engine.leftovers().await;
    assert!(leftovers.iter().all(|it| it.contains(r#"["<none>:<none>"]"#)), "{leftovers:#?}");
    engine.until_empty().await;
    println!("{FAULTS} faults, and {} whole jobs", jobs.get());
}
