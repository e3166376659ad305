//! What people do about teardowns: look, ask for one, retry, give up, and wait for the outcome.
//!
//! None of this calls a destroy. It makes rows due and watches them, so every attempt goes through
//! the same lanes, limits and fences.

use std::collections::HashMap;
use std::sync::Arc;

use leasehold_proto::v1::WaitingFor;
use tokio::time::Instant;

use crate::Core;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::ResourceId;
use crate::states::{EndReason, ResourceKind, ResourceState};
use crate::store::cleanups::RetryScope;
use crate::store::endings::Ending;
use crate::store::ledger::{Resource, ResourceFilter};
use crate::store::paging::Page;
use crate::store::work::Queue;
use crate::store::{BATCH, Written};

/// What became of a row that was waited for. The order is that of a report: trouble first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Failed(String),
    WorkerNotReady(String),
    InFlight,
    InProgress,
    AtRest,
}

/// How long a retry stays with a row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    /// Until its own attempt has had an answer.
    OneAnswer,
    /// Until any attempt has ended, others' too.
    WholeAttempt,
}

/// The rows being waited for, each with how often it had failed before.
type Watched = HashMap<ResourceId, i32>;

impl Core {
    /// `kind` is `None` where either will do.
    pub(crate) async fn resource(
        &self,
        caller: &Caller,
        kind: Option<ResourceKind>,
        id: ResourceId,
    ) -> Result<Resource> {
        let is_match = |it: &Resource| {
            caller.reaches(it.tenant.as_deref()) && kind.is_none_or(|kind| kind == it.address.kind)
        };
        let name = if kind == Some(ResourceKind::Template) { "template" } else { "sandbox" };
        self.store.resource(id).await?.filter(is_match).ok_or_else(|| Error::not_found(name, id))
    }

    /// What a row's teardown waits for, and the same in words.
    pub(crate) async fn waiting_for(&self, row: &Resource) -> (WaitingFor, String) {
        if !matches!(row.state, ResourceState::PendingCleanup | ResourceState::Unconfirmed) {
            return (WaitingFor::Unspecified, String::new());
        }
        if !row.is_claimed
            && let Err(error) = self.workers.readiness(&row.address.provider).await
        {
            return (WaitingFor::Worker, error.message);
        }
        let (what, words) = match row.state {
            _ if row.is_claimed => (WaitingFor::Attempt, "a call to the provider is running"),
            _ if row.has_dependent => (WaitingFor::Dependent, "something is being made from it"),
            _ if row.due_at.is_some_and(|due| due <= row.now) => (WaitingFor::Turn, "it is due"),
            ResourceState::Unconfirmed
                if row.create_settles_at.is_some_and(|end| end > row.now) =>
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

    pub(crate) async fn sandbox_under_key(
        &self,
        tenant: String,
        environment: String,
        key: String,
    ) -> Result<ResourceId> {
        use ResourceState::*;
        let missing =
            Error::not_found("sandbox", format!("under that key in the environment {environment}"));
        let filter = ResourceFilter {
            tenant: Some(tenant),
            environment: Some(environment),
            reuse_key: Some(key),
            states: vec![Creating, Leased, Parking, Idle],
            ..ResourceFilter::default()
        };
        let found = self.store.list_resources(&filter, Page { size: 1, after: None }).await?;
        found.items.first().map(|it| it.address.id).ok_or(missing)
    }

    /// Sends a sandbox, or an orphan of either kind, to cleanup.
    pub(crate) async fn destroy_sandbox(
        self: &Arc<Self>,
        caller: &Caller,
        id: ResourceId,
        revoke_lease: bool,
    ) -> Result<()> {
        use ResourceState::*;
        let actor = caller.actor();
        if caller.is_operator()
            && let Some(orphan) = self.store.adopt_orphans(&actor, Some(id), None).await?.first()
        {
            self.teardown_is_owed(orphan);
            return Ok(());
        }
        for _ in 0..10 {
            let row = self.resource(caller, None, id).await?;
            match (row.state, row.lease_id) {
                (PendingCleanup | Unconfirmed | Destroyed | Abandoned, _) => return Ok(()),
                _ if row.address.kind == ResourceKind::Template => {
                    return Err(Error::invalid(
                        "sandbox_id",
                        "names a template; use `leasehold template delete`",
                    ));
                }
                (Creating | Leased, Some(lease)) if revoke_lease => {
                    let ending = Ending::new(&actor, EndReason::Revoked)
                        .because("its sandbox was destroyed");
                    self.end_lease(caller, lease, &ending).await?;
                }
                (Creating | Leased, Some(lease)) => {
                    let message = format!(
                        "the sandbox {id} has the lease {lease}; release that, or set revoke_lease"
                    );
                    return Err(Error::new(Reason::WrongState, message).with("lease_id", lease));
                }
                _ => {
                    self.store.retire(&actor, "it was destroyed on request", &row, None).await?;
                    self.teardown_is_owed(&row.address);
                }
            }
        }
        Err(Error::conflict("the sandbox"))
    }

    pub(crate) async fn abandon(
        &self,
        caller: &Caller,
        id: ResourceId,
        reason: &str,
    ) -> Result<Resource> {
        let (actor, row) = (caller.actor(), self.resource(caller, None, id).await?);
        if row.state == ResourceState::Unconfirmed
            && self.store.retire(&actor, "it is being abandoned", &row, None).await?
                == Written::Stale
        {
            return Err(Error::conflict("the teardown"));
        }
        let written = self.store.abandon(&actor, reason, id).await?;
        let row = self.resource(caller, None, id).await?;
        if written == Written::Stale && row.state != ResourceState::Abandoned {
            let message = format!(
                "{id} is {}; only a teardown that is PENDING_CLEANUP or UNCONFIRMED can be abandoned",
                row.state
            );
            return Err(Error::new(Reason::WrongState, message));
        }
        Ok(row)
    }

    /// One attempt now at each owed row in the scope. The outcomes come sorted, trouble first.
    pub(crate) async fn retry(
        self: &Arc<Self>,
        actor: &str,
        reason: &str,
        tenant: Option<&str>,
        scope: &RetryScope,
        patience: Patience,
        until: Instant,
    ) -> Result<Vec<(Outcome, ResourceId)>> {
        let (mut outcomes, mut watched) = (Vec::new(), Watched::new());
        for batch in self.store.owed_in(tenant, scope).await?.chunks(BATCH as usize) {
            let mut ready = Vec::new();
            for row in batch {
                match self.workers.readiness(&row.provider).await {
                    Ok(()) => ready.push(row),
                    Err(error) => outcomes.push((Outcome::WorkerNotReady(error.message), row.id)),
                }
            }
            let ids: Vec<_> = ready.iter().map(|row| row.id).collect();
            let moved = self.store.expedite(actor, reason, &ids).await?;
            for row in ready {
                if moved.contains(&row.id) || patience == Patience::WholeAttempt {
                    self.wake_lane(Queue::Cleanup, row.account_id, &row.provider);
                    watched.insert(row.id, row.tries);
                } else {
                    outcomes.push((Outcome::InFlight, row.id));
                }
            }
        }
        outcomes.extend(self.await_outcomes(watched, patience, until).await?);
        outcomes.sort();
        Ok(outcomes)
    }

    /// Waits until a row is neither owed nor parking, and fails with the cause if it stays so.
    pub(crate) async fn await_rest(&self, id: ResourceId, until: Instant) -> Result<()> {
        let outcomes =
            self.await_outcomes(Watched::from([(id, 0)]), Patience::WholeAttempt, until).await?;
        let (reason, cause) = match outcomes.into_iter().next() {
            None | Some((Outcome::AtRest, _)) => return Ok(()),
            Some((Outcome::Failed(error), _)) => (Reason::ProviderUnavailable, error),
            Some((Outcome::WorkerNotReady(error), _)) => (Reason::WorkerNotReady, error),
            Some((Outcome::InFlight | Outcome::InProgress, _)) => {
                (Reason::ProviderTimeout, "the provider has not finished".to_owned())
            }
        };
        Err(Error::new(
            reason,
            format!("{id} is still owed its teardown or stop, and Leasehold keeps trying: {cause}"),
        ))
    }

    async fn await_outcomes(
        &self,
        mut watched: Watched,
        patience: Patience,
        until: Instant,
    ) -> Result<Vec<(Outcome, ResourceId)>> {
        let mut outcomes = Vec::new();
        while let Some(&any) = watched.keys().next() {
            let mut subscription = self.watcher.subscribe(any);
            let ids: Vec<_> = watched.keys().copied().collect();
            let before = std::mem::take(&mut watched);
            for batch in ids.chunks(BATCH as usize) {
                for row in self.store.resources(batch).await? {
                    let (id, failures) = (row.address.id, before[&row.address.id]);
                    match self.judge(&row, failures, patience).await {
                        Some(outcome) => outcomes.push((outcome, id)),
                        None if Instant::now() >= until => outcomes.push((Outcome::InProgress, id)),
                        None => drop(watched.insert(id, failures)),
                    }
                }
            }
            if watched.contains_key(&any) {
                let next_look = until.min(Instant::now() + self.settings.poll_interval);
                tokio::time::timeout_at(next_look, subscription.changed()).await.ok();
            }
        }
        Ok(outcomes)
    }

    /// `None` while it is worth waiting.
    async fn judge(
        &self,
        row: &Resource,
        failures_before: i32,
        patience: Patience,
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
            _ => return Some(Outcome::AtRest),
        }
        if row.is_claimed {
            return None;
        }
        if let Err(error) = self.workers.readiness(&row.address.provider).await {
            return Some(Outcome::WorkerNotReady(error.message));
        }
        let has_answered = row.due_at.is_some_and(|due| due > row.now);
        (patience == Patience::OneAnswer && has_answered).then_some(Outcome::InProgress)
    }
}
