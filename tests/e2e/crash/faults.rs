//! What goes wrong: to processes, to links, to Postgres, and to calls at the backends.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use leasehold_proto::provider::v1::ErrorReason;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal};

use super::SETTLE_WINDOW;
use super::rig::Rig;
use crate::harness::backend::Call;
use crate::harness::{Backend, Behavior, Gate, Op, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    Kill,
    Freeze,
    GracefulRestart,
    CutLink,
    SilentLink,
    PostgresRestart,
    Failover,
}

/// How many of each there are in 200.
const HARMS: [(Harm, u32); 7] = [
    (Harm::Kill, 100),
    (Harm::Freeze, 24),
    (Harm::GracefulRestart, 24),
    (Harm::CutLink, 28),
    (Harm::SilentLink, 20),
    (Harm::PostgresRestart, 3),
    (Harm::Failover, 1),
];

pub(super) struct Faults {
    rng: StdRng,
    /// Opens when the faults end.
    calm: Gate,
    /// These come first, so that even a short run has each kind.
    unseen: Vec<Harm>,
    /// By the number of a process, until when it stays dead or frozen.
    out_until: HashMap<usize, Instant>,
    /// By the number of a link, when the connections that it swallows are closed.
    silent_until: HashMap<usize, Instant>,
    /// By the number of a process, the last one that was asked to stop.
    stopping: HashMap<usize, Pid>,
    done: BTreeMap<Harm, usize>,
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
        let mut unseen = HARMS.map(|(harm, _)| harm).to_vec();
        unseen.shuffle(&mut rng);
        let (out_until, silent_until, stopping, done) = Default::default();
        Self { rng, calm, unseen, out_until, silent_until, stopping, done }
    }

    pub(super) fn count(&self) -> usize {
        self.done.values().sum()
    }

    pub(super) fn leases_until_next(&mut self, on_average: usize) -> usize {
        self.rng.random_range(0..2 * on_average)
    }

    /// Brings back the processes and links that have been out for long enough.
    pub(super) fn mend_due(&mut self, rig: &mut Rig) {
        for (number, process) in rig.processes().into_iter().enumerate() {
            if !self.is_out(number) {
                process.signal(Signal::CONT);
                process.start();
            }
        }
        for (number, _) in self.silent_until.extract_if(|_, end| *end <= Instant::now()) {
            rig.links[number].cut();
        }
    }

    fn is_out(&self, number: usize) -> bool {
        self.out_until.get(&number).is_some_and(|end| *end > Instant::now())
    }

    /// Does one harm, unless its victim is out already.
    pub(super) async fn strike(&mut self, rig: &mut Rig) {
        let drawn = HARMS.choose_weighted(&mut self.rng, |(_, weight)| *weight).unwrap().0;
        let harm = self.unseen.last().copied().unwrap_or(drawn);
        let link = self.rng.random_range(0..rig.links.len());
        let (cores, all) = (rig.deployment.cores.len(), rig.processes().len());
        let victims = if self.rng.random() { 0..cores } else { cores..all };
        let victim = self.rng.random_range(victims);
        let mut after = |range| Instant::now() + millis(&mut self.rng, range);
        let (soon, later) = (after(0..100), after(200..2000));
        match harm {
            Harm::CutLink => rig.links[link].cut(),
            Harm::SilentLink => {
                rig.links[link].silence();
                self.silent_until.entry(link).or_insert(later);
            }
            Harm::PostgresRestart => {
                let postgres = &rig.deployment.postgres;
                if self.rng.random() { postgres.crash().await } else { postgres.stop().await }
                    .unwrap();
                tokio::time::sleep(millis(&mut self.rng, 0..1000)).await;
                postgres.restart().await.unwrap();
            }
            Harm::Failover => rig.fail_over().await,
            // One that is out already is left to come back: a frozen one must wake to do harm.
            _ if self.is_out(victim) || !rig.processes()[victim].is_running() => return,
            Harm::Freeze => {
                rig.processes()[victim].signal(Signal::STOP);
                self.out_until.insert(victim, later);
            }
            Harm::GracefulRestart => {
                self.stopping.insert(victim, rig.processes()[victim].pid());
                rig.processes()[victim].signal(Signal::TERM);
            }
            Harm::Kill => {
                rig.processes()[victim].kill();
                self.out_until.insert(victim, soon);
            }
        }
        self.unseen.pop();
        *self.done.entry(harm).or_default() += 1;
    }

    /// Mends everything, and says what there was.
    pub(super) async fn end(self, rig: &mut Rig) -> String {
        rig.backends.iter().for_each(|backend| backend.world().chaos = None);
        self.calm.open();
        rig.links.iter().for_each(|link| link.cut());
        // Only those that are on their way out, since a restart could hide what is stuck in another.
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
