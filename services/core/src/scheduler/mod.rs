//! Claims the rows that are due, runs their steps, and keeps the claims alive meanwhile.
//!
//! Waking a lane only saves time: a timer wakes every lane that has due rows.

mod lane;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::lane::{Lane, Turn};
use crate::error::{Error, Reason, Result};
use crate::ids::AccountId;
use crate::settings::MAX_CAPTURE_TIMEOUT;
use crate::shutdown::Shutdown;
use crate::states::ResourceKind;
use crate::steps::{Context, Next, Step};
use crate::store::claims::{Claim, Claimed, Queue};
use crate::store::cleanups::PendingCleanup;
use crate::store::lease_ends::{Cleaner, Demand};
use crate::store::locator::Locator;

const CLOSE_LANE_AFTER: Duration = Duration::from_secs(60);
const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Scheduler {
    context: Context,
    shutdown: Shutdown,
    lanes: Mutex<HashMap<(Queue, AccountId), Arc<Lane>>>,
    claims: Mutex<HashSet<Claim>>,
    steps: TaskTracker,
}

/// Stops renewing a claim when its step ends, however that is.
struct HeldClaim(Arc<Scheduler>, Claim);

impl Drop for HeldClaim {
    fn drop(&mut self) {
        let Self(scheduler, claim) = self;
        scheduler.claims.lock().remove(claim);
        scheduler.context.watcher.notify(claim.id);
    }
}

impl Scheduler {
    pub(crate) fn new(context: Context, shutdown: Shutdown) -> Self {
        let (lanes, claims, steps) = Default::default();
        Self { context, shutdown, lanes, claims, steps }
    }

    /// Call it after a row may have been sent to cleanup. It also tells the calls that watch the row.
    pub(crate) fn wake_cleanup(self: &Arc<Self>, row: Locator<'_>) {
        self.context.watcher.notify(row.id);
        self.wake(Queue::Cleanup, row.account_id, row.provider);
    }

    /// The same, for the rows that a statement has sent there.
    pub(crate) fn wake_cleanups(self: &Arc<Self>, rows: &[PendingCleanup]) {
        for row in rows {
            self.context.watcher.notify(row.id);
            self.wake(Queue::Cleanup, row.account_id, &row.provider);
        }
    }

    pub(crate) async fn wake_due_lanes(self: &Arc<Self>) -> Result<()> {
        for (queue, account, provider) in self.context.store.due_lanes().await? {
            self.wake(queue, account, &provider);
        }
        Ok(())
    }

    pub(crate) fn wake(self: &Arc<Self>, queue: Queue, account: AccountId, provider: &str) {
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.get(&(queue, account)) {
            return lane.wake.notify_one();
        }
        let sibling = lanes.values().find(|lane| lane.queue == queue && lane.provider == provider);
        let (sibling, settings) = (sibling.map(Arc::as_ref), &self.context.settings);
        let lane = Arc::new(Lane::new((queue, account), provider, sibling, settings));
        lanes.insert((queue, account), lane.clone());
        let draining = self.shutdown.draining.clone();
        tokio::spawn(draining.run_until_cancelled_owned(self.clone().run_lane(lane)));
    }

    async fn run_lane(self: Arc<Self>, lane: Arc<Lane>) {
        let mut was_ready = true;
        loop {
            let outcome = self.start_due_steps(&lane).await;
            lane.set_caught_up(outcome.is_ok());
            let is_ready = !outcome.as_ref().is_err_and(|it| it.reason == Reason::WorkerNotReady);
            match outcome {
                Err(error) if was_ready && !is_ready => tracing::warn!(%error, "work waits"),
                Err(error) => tracing::debug!(%error, "nothing was claimed"),
                Ok(()) => {}
            }
            was_ready = is_ready;
            while timeout(CLOSE_LANE_AFTER, lane.wake.notified()).await.is_err() {
                if lane.is_idle() {
                    self.lanes.lock().remove(&(lane.queue, lane.account));
                    return;
                }
            }
        }
    }

    /// Claims only as many rows as the lane will soon have room for, until none is due.
    async fn start_due_steps(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<()> {
        let Context { store, workers, settings, .. } = &self.context;
        loop {
            let turns = lane.turns().await;
            // Readiness comes before the claim, so that a worker that is away costs no attempt.
            workers.readiness(&lane.provider).await?;
            let room = turns.len() + lane.ahead();
            let rows =
                store.claim_due(lane.queue, lane.account, room as i64, settings.claim_ttl).await?;
            let is_last = rows.len() < room;
            // Spawned, so that a drain, which ends the lane, strands no claim.
            let starting = self.clone().start_in_turn(lane.clone(), rows, turns);
            self.steps.spawn(starting).await.map_err(Error::internal)?;
            if is_last {
                return Ok(());
            }
            lane.set_caught_up(false);
        }
    }

    /// Starts the steps of rows that have just been claimed, and gives back those that get no turn.
    async fn start_in_turn(
        self: Arc<Self>,
        lane: Arc<Lane>,
        rows: Vec<Claimed>,
        mut turns: Vec<Turn>,
    ) {
        let deadline = Instant::now() + lane.max_wait;
        for row in rows {
            let turn = match turns.pop() {
                None => timeout_at(deadline, lane.turn()).await.ok(),
                free => free,
            };
            if let Some((step, call)) = turn.map(|it| lane.begin(it)) {
                self.spawn_step(row, step, call);
            } else {
                let store = self.context.store.clone();
                // If this fails, the claim lapses.
                self.spawn(
                    async move { _ = timeout(HAND_BACK_TIMEOUT, store.undo_claim(&row)).await },
                );
            }
        }
    }

    /// Runs the step of a row that was claimed outside a lane. `guard` is dropped when the step ends.
    pub(crate) fn start_step(self: &Arc<Self>, row: Claimed, guard: impl Send + 'static) {
        self.spawn_step(row, guard, ());
    }

    /// Runs other work that calls a provider, and that a drain should wait for as it does for a step.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.steps.spawn(self.shutdown.stopped.clone().run_until_cancelled_owned(work));
    }

    /// `permits` are held until the step ends, and `call_permits` at least until the provider has answered.
    fn spawn_step(
        self: &Arc<Self>,
        row: Claimed,
        permits: impl Send + 'static,
        call_permits: impl Send + 'static,
    ) {
        let (Some(step), settings) = (Step::of(&row), &self.context.settings) else { return };
        self.claims.lock().insert(row.claim());
        let (held, span) = (HeldClaim(self.clone(), row.claim()), step.span(&row));
        let longest_call = match row.kind {
            ResourceKind::Sandbox => settings.acquire_timeout,
            ResourceKind::Template => MAX_CAPTURE_TIMEOUT,
        };
        // Its calls have deadlines; this bounds a wait for a database that went silent.
        let limit = longest_call + settings.call_timeout * 4;
        let run = async move {
            let (_permits, scheduler) = (permits, &held.0);
            match timeout(limit, Box::pin(step.run(&scheduler.context, &row, call_permits))).await {
                Ok(Ok(next)) => scheduler.start_next(&row, next),
                Ok(Err(error)) => {
                    tracing::warn!(%error, "step failed, and is due again when its claim lapses");
                }
                Err(_) => tracing::warn!("step took too long"),
            }
        };
        self.spawn(run.instrument(span));
    }

    fn start_next(self: &Arc<Self>, row: &Claimed, next: Next) {
        match next {
            Next::Nothing => {}
            Next::Cleanup => self.wake_cleanup(row.locator()),
            Next::Replacement(replacement) => {
                self.wake_cleanup(row.locator());
                self.start_step(*replacement, ());
            }
        }
    }

    pub(crate) async fn renew_claims(&self) -> Result<()> {
        self.extend_claims(self.held_claims(), self.context.settings.claim_ttl).await
    }

    /// Lets the running steps go on until the drain is over, ends them, and hands back their claims.
    pub(crate) async fn finish(&self) {
        self.steps.close();
        self.shutdown.drained.run_until_cancelled(self.steps.wait()).await;
        let unfinished = self.held_claims();
        self.shutdown.stopped.cancel();
        // If this fails, they lapse by themselves.
        timeout(HAND_BACK_TIMEOUT, self.extend_claims(unfinished, Duration::ZERO)).await.ok();
    }

    fn held_claims(&self) -> Vec<Claim> {
        self.claims.lock().iter().copied().collect()
    }

    async fn extend_claims(&self, claims: Vec<Claim>, ttl: Duration) -> Result<()> {
        if !claims.is_empty() {
            self.context.store.extend_claims(&claims, ttl).await?;
        }
        Ok(())
    }
}

impl Cleaner for Scheduler {
    fn demand(&self, count: usize) -> Demand {
        let (lanes, is_serving) = (self.lanes.lock(), !self.shutdown.draining.is_cancelled());
        let is_waiting =
            |lane: &&Arc<Lane>| lane.queue == Queue::Cleanup && is_serving && lane.can_take(count);
        let accounts = lanes.values().filter(is_waiting).map(|lane| lane.account).collect();
        Demand { accounts, claim_ttl: self.context.settings.claim_ttl }
    }

    fn start(self: Arc<Self>, rows: Vec<Claimed>) {
        let mut by_account = HashMap::<_, Vec<_>>::new();
        rows.into_iter().for_each(|row| by_account.entry(row.account_id).or_default().push(row));
        for (account, rows) in by_account {
            // A lane closes only a minute after it was last caught up.
            if let Some(lane) = self.lanes.lock().get(&(Queue::Cleanup, account)) {
                self.steps.spawn(self.clone().start_in_turn(lane.clone(), rows, Vec::new()));
            }
        }
    }
}
