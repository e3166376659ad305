//! What goes wrong: to processes, to Postgres, and to calls at the backends.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use leasehold_proto::provider::v1::ErrorReason;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use super::SETTLE_WINDOW;
use crate::harness::backend::Call;
use crate::harness::workers::Worker;
use crate::harness::{Backend, Behavior, Deployment, Gate, Op, Process, until};

pub(super) struct Faults {
    rng: StdRng,
    /// Opens when the faults end.
    calm: Gate,
    /// For each core and then each worker: until when it stays dead or frozen.
    out_until: HashMap<usize, Instant>,
    pub(super) kills: usize,
    freezes: usize,
    postgres_restarts: usize,
}

fn processes<'a>(cores: &'a mut [Process], workers: &'a mut [Worker]) -> Vec<&'a mut Process> {
    cores.iter_mut().chain(workers.iter_mut().map(|it| &mut it.process)).collect()
}

fn millis(rng: &mut StdRng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.random_range(range))
}

impl Faults {
    pub(super) fn begin(seed: u64, backends: &[Backend]) -> Self {
        let (mut rng, calm) = (StdRng::seed_from_u64(seed), Gate::default());
        for backend in backends {
            let (mut rng, calm) = (StdRng::from_rng(&mut rng), calm.clone());
            backend.world().chaos = Some(Box::new(move |call| misbehave(&mut rng, call, &calm)));
        }
        Self { rng, calm, out_until: HashMap::new(), kills: 0, freezes: 0, postgres_restarts: 0 }
    }

    pub(super) fn leases_until_next(&mut self) -> usize {
        self.rng.random_range(0..28)
    }

    /// Brings back the processes that have been out for long enough.
    pub(super) fn revive_due(&mut self, deployment: &mut Deployment, workers: &mut [Worker]) {
        for (number, process) in processes(&mut deployment.cores, workers).into_iter().enumerate() {
            if !self.is_out(number) {
                process.signal(Signal::CONT);
                process.start();
            }
        }
    }

    fn is_out(&self, number: usize) -> bool {
        self.out_until.get(&number).is_some_and(|end| *end > Instant::now())
    }

    /// Does one harm.
    pub(super) async fn strike(&mut self, deployment: &mut Deployment, workers: &mut [Worker]) {
        let Deployment { cores, postgres, .. } = deployment;
        let core_count = cores.len();
        let mut processes = processes(cores, workers);
        let is_core = self.rng.random_bool(0.5);
        let victim = self.rng.random_range(if is_core {
            0..core_count
        } else {
            core_count..processes.len()
        });
        match self.rng.random_range(0..100) {
            0..2 => {
                self.postgres_restarts += 1;
                if self.rng.random() { postgres.crash().await } else { postgres.stop().await }
                    .unwrap();
                tokio::time::sleep(millis(&mut self.rng, 0..1000)).await;
                postgres.restart().await.unwrap();
            }
            // One that is out already is left to come back: a frozen one must wake to do harm.
            _ if self.is_out(victim) || !processes[victim].is_running() => {}
            2..18 => {
                self.freezes += 1;
                processes[victim].signal(Signal::STOP);
                self.out_until.insert(victim, Instant::now() + millis(&mut self.rng, 200..2000));
            }
            _ => {
                self.kills += 1;
                processes[victim].kill();
                self.out_until.insert(victim, Instant::now() + millis(&mut self.rng, 0..100));
            }
        }
    }

    /// Mends everything, and says what there was.
    pub(super) async fn end(
        self,
        deployment: &mut Deployment,
        workers: &mut [Worker],
        backends: &[Backend],
    ) -> String {
        backends.iter().for_each(|backend| backend.world().chaos = None);
        self.calm.open();
        for worker in workers {
            worker.process.signal(Signal::CONT);
            worker.revive().await;
        }
        // All first, since one that froze while starting may hold the migrations' lock.
        deployment.cores.iter_mut().for_each(|core| core.signal(Signal::CONT));
        for number in 0..deployment.cores.len() {
            // One that began to start while Postgres was down is about to exit.
            until("the core is back", async || {
                deployment.cores[number].start();
                deployment.answers(number).await
            })
            .await;
        }
        let Self { kills, freezes, postgres_restarts, .. } = self;
        format!("{kills} kills, {freezes} freezes, {postgres_restarts} restarts of Postgres")
    }
}

fn misbehave(rng: &mut StdRng, call: &Call, calm: &Gate) -> Behavior {
    use Behavior::*;
    let mut hasher = DefaultHasher::new();
    call.id.hash(&mut hasher);
    let slowly = |rng: &mut StdRng, then| Slowly(millis(rng, 0..400), Box::new(then));
    match (call.op, rng.random_range(0..100)) {
        // Some sandboxes cannot be destroyed for as long as the faults last.
        (Op::Destroy, _) if hasher.finish().is_multiple_of(400) => HoldBefore(calm.clone()),
        (Op::Destroy, _) if hasher.finish() % 400 == 1 => Stall,
        (Op::Destroy, 90..93) | (Op::List, 70..) => Stall,
        (Op::Destroy, 93..96) => Fail(ErrorReason::Credentials),
        (Op::Create | Op::Capture | Op::Stop, 90..94) => {
            LandAfter(SETTLE_WINDOW.mul_f64(rng.random()))
        }
        (Op::Create | Op::Start, 94..98) => slowly(rng, Fail(ErrorReason::Quota)),
        (_, 0..3) => LoseReply,
        (_, 3..5) => Fail(ErrorReason::Transient),
        (_, 5..15) => slowly(rng, Normal),
        _ => Normal,
    }
}
