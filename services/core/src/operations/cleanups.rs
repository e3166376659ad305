//! What people do about cleanups: look, retry, give up, and wait for the outcome.
//!
//! None of this calls a destroy. It makes rows due and watches them, so every attempt goes through
//! the same lanes, limits and claims.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::v1::WaitingFor;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::scheduler::Scheduler;
use crate::states::ResourceState;
use crate::store::claims::Queue;
use crate::store::cleanups::RetryScope;
use crate::store::locator::Locator;
use crate::store::resources::Resource;
use crate::store::{BATCH, Store, Written};
use crate::watcher::{StepResult, Watcher};
use crate::workers::Workers;

pub(crate) struct Cleanups {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) poll_interval: Duration,
}

/// What became of a row that was waited for. The order is that of a report: trouble first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Failed(String),
    WorkerNotReady(String),
    InFlight,
    InProgress,
    Done,
}

/// How long a retry waits for a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WaitMode {
    /// Until its own attempt has had an answer.
    OneAnswer,
    /// Until any attempt has ended, others' too.
    WholeAttempt,
}

/// The rows being waited for, each with how often it had failed before.
type Watched = HashMap<ResourceId, i32>;

impl Cleanups {
    /// What a row's cleanup waits for, and the same in words.
    pub(crate) async fn waiting_for(&self, row: &Resource) -> (WaitingFor, String) {
        if !matches!(row.state, ResourceState::PendingCleanup | ResourceState::Unconfirmed) {
            return (WaitingFor::Unspecified, String::new());
        }
        if !row.is_claimed
            && let Err(error) = self.workers.readiness(&row.provider).await
        {
            return (WaitingFor::Worker, error.message);
        }
        let (what, words) = match row.state {
            _ if row.is_claimed => (WaitingFor::Attempt, "a call to the provider is running"),
            _ if row.has_dependent => (WaitingFor::Dependent, "something is being made from it"),
            _ if row.due_at.is_some_and(|due| due <= row.read_at) => {
                (WaitingFor::Turn, "it is due")
            }
            ResourceState::Unconfirmed
                if row.create_settles_at.is_some_and(|end| end > row.read_at) =>
            {
                (WaitingFor::SettleWindow, "a create that went unanswered can still land")
            }
            _ if row.attempt_started_at.is_some() => {
                (WaitingFor::Provider, "the provider is destroying it")
            }
            _ => (WaitingFor::Cooldown, "the last try failed; `leasehold cleanup retry` tries now"),
        };
        (what, words.to_owned())
    }

    pub(crate) async fn abandon(
        &self,
        actor: &str,
        row: Resource,
        reason: &str,
    ) -> Result<Resource> {
        let id = row.id;
        if row.state == ResourceState::Unconfirmed
            && self.store.send_to_cleanup(actor, "it is being abandoned", &row, None).await?
                == Written::Stale
        {
            return Err(Error::conflict("the cleanup"));
        }
        let written = self.store.abandon(actor, reason, id).await?;
        let row = self.store.resource(id).await?.ok_or_else(|| Error::not_found("sandbox", id))?;
        if written == Written::Stale && row.state != ResourceState::Abandoned {
            let message = format!(
                "{id} is {}; only a cleanup that is PENDING_CLEANUP or UNCONFIRMED can be abandoned",
                row.state
            );
            return Err(Error::new(Reason::WrongState, message));
        }
        Ok(row)
    }

    /// One attempt now at each pending cleanup in the scope. The outcomes come sorted, trouble first.
    pub(crate) async fn retry(
        &self,
        actor: &str,
        reason: &str,
        tenant: Option<&str>,
        scope: &RetryScope,
        mode: WaitMode,
        deadline: Instant,
    ) -> Result<Vec<(Outcome, ResourceId)>> {
        let (mut outcomes, mut watched) = (Vec::new(), Watched::new());
        for batch in self.store.pending_cleanups(tenant, scope).await?.chunks(BATCH as usize) {
            let mut ready = Vec::new();
            for row in batch {
                match self.workers.readiness(&row.provider).await {
                    Ok(()) => ready.push(row),
                    Err(error) => outcomes.push((Outcome::WorkerNotReady(error.message), row.id)),
                }
            }
            let ids: Vec<_> = ready.iter().map(|row| row.id).collect();
            let moved = self.store.retry_now(actor, reason, &ids).await?;
            for row in ready {
                if moved.contains(&row.id) || mode == WaitMode::WholeAttempt {
                    self.scheduler.wake(Queue::Cleanup, row.account_id, &row.provider);
                    watched.insert(row.id, row.tries);
                } else {
                    outcomes.push((Outcome::InFlight, row.id));
                }
            }
        }
        outcomes.extend(self.wait_for_outcomes(watched, mode, deadline).await?);
        outcomes.sort();
        Ok(outcomes)
    }

    /// Waits until a row is neither PENDING_CLEANUP nor PARKING, and fails with the cause if it stays so.
    pub(crate) async fn wait_until_done(&self, id: ResourceId, deadline: Instant) -> Result<()> {
        let outcomes = self
            .wait_for_outcomes(Watched::from([(id, 0)]), WaitMode::WholeAttempt, deadline)
            .await?;
        let (reason, cause) = match outcomes.into_iter().next() {
            None | Some((Outcome::Done, _)) => return Ok(()),
            Some((Outcome::Failed(error), _)) => (Reason::ProviderUnavailable, error),
            Some((Outcome::WorkerNotReady(error), _)) => (Reason::WorkerNotReady, error),
            Some((Outcome::InFlight | Outcome::InProgress, _)) => {
                (Reason::ProviderTimeout, "the provider has not finished".to_owned())
            }
        };
        Err(Error::new(
            reason,
            format!(
                "{id} has not been destroyed or stopped yet, and Leasehold keeps trying: {cause}"
            ),
        ))
    }

    /// A shortcut before [`Self::wait_until_done`] that needs no read: whether this replica's next
    /// step on a newly pending cleanup finds the sandbox gone.
    pub(crate) async fn is_gone_soon(&self, sandbox: Locator<'_>, deadline: Instant) -> bool {
        let mut subscription = self.watcher.subscribe(sandbox.id);
        let deadline = deadline.min(Instant::now() + self.poll_interval);
        let outcome = timeout_at(deadline, subscription.changed());
        self.workers.readiness(sandbox.provider).await.is_ok()
            && matches!(outcome.await, Ok(Some(StepResult::Gone)))
    }

    async fn wait_for_outcomes(
        &self,
        mut watched: Watched,
        mode: WaitMode,
        deadline: Instant,
    ) -> Result<Vec<(Outcome, ResourceId)>> {
        let mut outcomes = Vec::new();
        while let Some(&any) = watched.keys().next() {
            let mut subscription = self.watcher.subscribe(any);
            let ids: Vec<_> = watched.keys().copied().collect();
            let before = std::mem::take(&mut watched);
            for batch in ids.chunks(BATCH as usize) {
                for row in self.store.resources(batch).await? {
                    let (id, failures) = (row.id, before[&row.id]);
                    match self.outcome(&row, failures, mode).await {
                        Some(outcome) => outcomes.push((outcome, id)),
                        None if Instant::now() >= deadline => {
                            outcomes.push((Outcome::InProgress, id))
                        }
                        None => drop(watched.insert(id, failures)),
                    }
                }
            }
            if watched.contains_key(&any) {
                let next_read = deadline.min(Instant::now() + self.poll_interval);
                timeout_at(next_read, subscription.changed()).await.ok();
            }
        }
        Ok(outcomes)
    }

    /// `None` while it is worth waiting.
    async fn outcome(
        &self,
        row: &Resource,
        failures_before: i32,
        mode: WaitMode,
    ) -> Option<Outcome> {
        match (row.state, &row.last_error) {
            (ResourceState::Abandoned, _) => {
                return Some(Outcome::Failed("it was abandoned".into()));
            }
            (ResourceState::PendingCleanup | ResourceState::Parking, Some(error))
                if row.tries > failures_before =>
            {
                return Some(Outcome::Failed(error.clone()));
            }
            (ResourceState::PendingCleanup | ResourceState::Parking, _) => {}
            _ => return Some(Outcome::Done),
        }
        if row.is_claimed {
            return None;
        }
        if let Err(error) = self.workers.readiness(&row.provider).await {
            return Some(Outcome::WorkerNotReady(error.message));
        }
        let has_answered = row.due_at.is_some_and(|due| due > row.read_at);
        (mode == WaitMode::OneAnswer && has_answered).then_some(Outcome::InProgress)
    }
}
