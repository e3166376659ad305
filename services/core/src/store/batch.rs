//! Lets calls that arrive together share a statement and a commit.
//!
//! A call runs at once, unless one of its kind is in flight, so a quiet replica pays nothing. On a
//! busy one, calls come in bursts, and a batch waits for the end of its burst: most of a small
//! statement's cost is in starting it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use sqlx::{PgConnection, PgPool};
use tokio::sync::futures::OwnedNotified;
use tokio::sync::{Notify, oneshot};

use super::connections::{LastUsed, SILENCE_TIMEOUT, within};
use super::error::{Error, Result};

const MAX_BATCH: usize = 256;
/// A busy kind's batch starts with this many jobs, or after a pause between them.
const WORTHWHILE_BATCH: usize = 24;
const PAUSE: Duration = Duration::from_millis(1);
/// How long a kind stays busy after a shared batch.
const BUSY_FOR: Duration = Duration::from_millis(30);
/// How long the connection is kept for one more job. Giving it back takes two round trips, which would
/// otherwise compete with the call that has just been answered.
const HOLD: Duration = Duration::from_millis(3);

/// One call's share of a statement.
pub(super) trait Job: Sized + Send + Sync + 'static {
    /// Jobs share a statement only if they are equal in this.
    type Kind: Clone + Eq + Hash + Send + Sync;
    /// What pairs a job with its outcome.
    type Id: Eq + Hash + Send;
    type Outcome: Clone + Send;

    /// Whether its statement costs enough to be worth waiting for more jobs.
    const LINGERS: bool = false;

    fn kind(&self) -> Self::Kind;

    fn id(&self) -> Self::Id;

    /// Runs at least one job, all or nothing. A job that has no effect has no outcome. It must skip
    /// locked rows, so that one row holds up no others and nothing can deadlock.
    fn run(
        connection: &mut PgConnection,
        jobs: &[Self],
    ) -> impl Future<Output = Result<Outcomes<Self>>> + Send;

    /// Runs one job, and waits for its rows if [`run`](Self::run) would skip them.
    fn run_alone(
        self,
        connection: &mut PgConnection,
    ) -> impl Future<Output = Result<Outcomes<Self>>> + Send {
        async { Self::run(connection, &[self]).await }
    }
}

pub(super) type Outcomes<J> = HashMap<<J as Job>::Id, <J as Job>::Outcome>;

/// The job comes back too, in case it must be run again.
type Answer<J> = (J, Result<Option<<J as Job>::Outcome>>);
/// A kind has an entry for as long as a task drains it. The limits on calls and steps bound the queues.
type Queues<J> = Mutex<HashMap<<J as Job>::Kind, Queue<J>>>;

struct Queue<J: Job> {
    jobs: Vec<(J, oneshot::Sender<Answer<J>>)>,
    arrival: Arc<Notify>,
}

pub(super) struct Batcher<J: Job> {
    pool: PgPool,
    /// How long a silent connection may hold up every job of a kind.
    timeout: Duration,
    queues: Arc<Queues<J>>,
}

impl<J: Job> Batcher<J> {
    pub(super) fn new(pool: &PgPool) -> Self {
        Self::with_timeout(pool, SILENCE_TIMEOUT)
    }

    pub(super) fn with_timeout(pool: &PgPool, timeout: Duration) -> Self {
        Self { pool: pool.clone(), timeout, queues: Arc::default() }
    }

    /// For a read, which skips nothing. It sees all that was committed before this call.
    pub(super) async fn read(&self, job: J) -> Result<Option<J::Outcome>> {
        self.together(job).await?.1
    }

    /// A job that was skipped, or whose batch failed, is run again alone.
    pub(super) async fn write(&self, job: J) -> Result<Option<J::Outcome>> {
        match self.together(job).await? {
            (_, Ok(Some(outcome))) => Ok(Some(outcome)),
            // It may have committed.
            (_, Err(error @ Error::Unavailable(_))) => Err(error),
            (job, outcome) => {
                if let Err(Error::Internal(cause)) = outcome {
                    tracing::error!(cause, "a batch failed");
                }
                self.alone(job).await
            }
        }
    }

    pub(super) async fn alone(&self, job: J) -> Result<Option<J::Outcome>> {
        Ok(job.run_alone(&mut *self.pool.acquire().await?).await?.into_values().next())
    }

    async fn together(&self, job: J) -> Result<Answer<J>> {
        let (answer, answered) = oneshot::channel();
        match self.queues.lock().entry(job.kind()) {
            Entry::Occupied(mut queue) => {
                queue.get_mut().jobs.push((job, answer));
                queue.get().arrival.notify_waiters();
            }
            Entry::Vacant(queue) => {
                tokio::spawn(drain(
                    self.pool.clone(),
                    self.timeout,
                    self.queues.clone(),
                    queue.key().clone(),
                ));
                queue.insert(Queue { jobs: vec![(job, answer)], arrival: Arc::default() });
            }
        }
        answered.await.map_err(|cause| Error::Internal(cause.to_string()))
    }
}

async fn drain<J: Job>(pool: PgPool, timeout: Duration, queues: Arc<Queues<J>>, kind: J::Kind) {
    let mut last = LastUsed::default();
    while let Some((jobs, answers)) = take(&queues, &kind) {
        let is_busy = J::LINGERS && jobs.len() > 1;
        // A panic must not end this loop, or the kind's later jobs would wait for ever.
        let run = AssertUnwindSafe(run(&pool, timeout, &mut last, &jobs)).catch_unwind();
        let outcomes =
            run.await.unwrap_or_else(|_| Err(Error::Internal("a statement panicked".into())));
        for (job, answer) in jobs.into_iter().zip(answers) {
            let outcome =
                outcomes.as_ref().map(|it| it.get(&job.id()).cloned()).map_err(Error::clone);
            answer.send((job, outcome)).ok();
        }
        let (hold, wanted) = if is_busy { (BUSY_FOR, WORTHWHILE_BATCH) } else { (HOLD, 1) };
        while let Some((queued, arrival)) = watch(&queues, &kind)
            && queued < wanted
            && tokio::time::timeout(if queued == 0 { hold } else { PAUSE }, arrival).await.is_ok()
        {
        }
    }
}

/// How many jobs are queued, and the arrival of the next.
fn watch<J: Job>(queues: &Queues<J>, kind: &J::Kind) -> Option<(usize, OwnedNotified)> {
    queues.lock().get(kind).map(|queue| (queue.jobs.len(), queue.arrival.clone().notified_owned()))
}

async fn run<J: Job>(
    pool: &PgPool,
    timeout: Duration,
    last: &mut LastUsed,
    jobs: &[J],
) -> Result<Outcomes<J>> {
    let mut connection = last.take(pool).await?;
    let outcomes = within(timeout, J::run(&mut connection, jobs)).await?;
    last.keep(pool, connection);
    Ok(outcomes)
}

type Batch<J> = (Vec<J>, Vec<oneshot::Sender<Answer<J>>>);

fn take<J: Job>(queues: &Queues<J>, kind: &J::Kind) -> Option<Batch<J>> {
    let mut queues = queues.lock();
    let queue = &mut queues.get_mut(kind)?.jobs;
    // Jobs whose callers gave up are dropped, or in an outage the queue would only grow.
    queue.retain(|(_, answer)| !answer.is_closed());
    if queue.is_empty() {
        queues.remove(kind);
        return None;
    }
    Some(queue.drain(..queue.len().min(MAX_BATCH)).unzip())
}

/// One field of each job, as a parameter for `unnest`.
pub(super) fn column<'a, J, T>(jobs: &'a [J], field: impl Fn(&'a J) -> T) -> Vec<T> {
    jobs.iter().map(field).collect()
}
