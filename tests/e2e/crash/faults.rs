//! Injects faults into processes, links, Postgres and the backends' calls.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use leasehold_proto::provider::v1::ErrorReason;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal};

use super::rig::{Rig, SETTLE_WINDOW};
use crate::harness::backend::Call;
use crate::harness::{Backend, Behavior, Gate, Op, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    GracefulRestart,
    CutLink,
    SilentLink,
    PostgresRestart,
    Failover,
}

/// How many of each there are in 200.
const FAULTS: [(Fault, u32); 7] = [
    (Fault::Kill, 100),
    (Fault::Freeze, 24),
    (Fault::GracefulRestart, 24),
    (Fault::CutLink, 28),
    (Fault::SilentLink, 20),
    (Fault::PostgresRestart, 3),
    (Fault::Failover, 1),
];

pub(super) struct Faults {
    rng: StdRng,
    /// Opens when the faults end.
    faults_over: Gate,
    /// These come first, so that even a short run has each kind.
    not_yet_injected: Vec<Fault>,
    /// By the number of a process, until when it stays dead or frozen.
    down_until: HashMap<usize, Instant>,
    /// By the number of a link, when the connections that it swallows are closed.
    silent_until: HashMap<usize, Instant>,
    /// By the number of a process, the last one that was asked to stop.
    stopping: HashMap<usize, Pid>,
    done: BTreeMap<Fault, usize>,
}

fn millis(rng: &mut StdRng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(rng.random_range(range))
}

impl Faults {
    pub(super) fn begin(seed: u64, backends: &[Backend]) -> Self {
        let (mut rng, faults_over) = (StdRng::seed_from_u64(seed), Gate::default());
        for backend in backends {
            let (mut rng, faults_over) = (StdRng::from_rng(&mut rng), faults_over.clone());
            backend.world().chaos =
                Some(Box::new(move |call| misbehave(&mut rng, call, &faults_over)));
        }
        let mut not_yet_injected = FAULTS.map(|(fault, _)| fault).to_vec();
        not_yet_injected.shuffle(&mut rng);
        let (down_until, silent_until, stopping, done) = Default::default();
        Self { rng, faults_over, not_yet_injected, down_until, silent_until, stopping, done }
    }

    pub(super) fn count(&self) -> usize {
        self.done.values().sum()
    }

    pub(super) fn leases_until_next(&mut self, on_average: usize) -> usize {
        self.rng.random_range(0..2 * on_average)
    }

    /// Restores the processes and links that have been down for long enough.
    pub(super) fn restore_due(&mut self, rig: &mut Rig) {
        for (number, process) in rig.processes().into_iter().enumerate() {
            if !self.is_down(number) {
                process.signal(Signal::CONT);
                process.start();
            }
        }
        for (number, _) in self.silent_until.extract_if(|_, end| *end <= Instant::now()) {
            rig.links[number].cut();
        }
    }

    fn is_down(&self, number: usize) -> bool {
        self.down_until.get(&number).is_some_and(|end| *end > Instant::now())
    }

    /// Injects one fault, unless its target is down already.
    pub(super) async fn inject(&mut self, rig: &mut Rig) {
        let drawn = FAULTS.choose_weighted(&mut self.rng, |(_, weight)| *weight).unwrap().0;
        let fault = self.not_yet_injected.last().copied().unwrap_or(drawn);
        let link = self.rng.random_range(0..rig.links.len());
        let (cores, all) = (rig.deployment.cores.len(), rig.processes().len());
        let targets = if self.rng.random() { 0..cores } else { cores..all };
        let target = self.rng.random_range(targets);
        let mut after = |range| Instant::now() + millis(&mut self.rng, range);
        let (soon, later) = (after(0..100), after(200..2000));
        match fault {
            Fault::CutLink => rig.links[link].cut(),
            Fault::SilentLink => {
                rig.links[link].silence();
                self.silent_until.entry(link).or_insert(later);
            }
            Fault::PostgresRestart => {
                let postgres = &rig.deployment.postgres;
                if self.rng.random() { postgres.crash().await } else { postgres.stop().await }
                    .unwrap();
                tokio::time::sleep(millis(&mut self.rng, 0..1000)).await;
                postgres.restart().await.unwrap();
            }
            Fault::Failover => rig.fail_over().await,
            // Leave a process that is down alone: a frozen one can do damage only if it wakes.
            _ if self.is_down(target) || !rig.processes()[target].is_running() => return,
            Fault::Freeze => {
                rig.processes()[target].signal(Signal::STOP);
                self.down_until.insert(target, later);
            }
            Fault::GracefulRestart => {
                self.stopping.insert(target, rig.processes()[target].pid());
                rig.processes()[target].signal(Signal::TERM);
            }
            Fault::Kill => {
                rig.processes()[target].kill();
                self.down_until.insert(target, soon);
            }
        }
        self.not_yet_injected.pop();
        *self.done.entry(fault).or_default() += 1;
    }

    /// Restores everything, and returns a summary of the faults.
    pub(super) async fn end(self, rig: &mut Rig) -> String {
        rig.backends.iter().for_each(|backend| backend.world().chaos = None);
        self.faults_over.open();
        rig.links.iter().for_each(|link| link.cut());
        // Wait only for those that were asked to stop. Restarting another could hide that it is
        // stuck.
        for (number, process) in rig.processes().into_iter().enumerate() {
            process.signal(Signal::CONT);
            if self
                .stopping
                .get(&number)
                .is_some_and(|&pid| process.is_running() && process.pid() == pid)
            {
                process.exit().await;
            }
        }
        for worker in &mut rig.workers {
            worker.revive().await;
        }
        for number in 0..rig.deployment.cores.len() {
            // One that began to start while Postgres was down is about to exit.
            until("the core is back", async || {
                rig.deployment.cores[number].start();
                rig.deployment.answers(number).await
            })
            .await;
        }
        format!("{} in all, {:?}", self.count(), self.done)
    }
}

fn misbehave(rng: &mut StdRng, call: &Call, faults_over: &Gate) -> Behavior {
    use Behavior::*;
    let mut hasher = DefaultHasher::new();
    call.id.hash(&mut hasher);
    let slowly = |rng: &mut StdRng, then| Slowly(millis(rng, 0..400), Box::new(then));
    match (call.op, rng.random_range(0..100)) {
        // Some sandboxes cannot be destroyed for as long as the faults last.
        (Op::Destroy, _) if hasher.finish().is_multiple_of(400) => HoldBefore(faults_over.clone()),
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
