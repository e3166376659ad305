//! Forks: new leases whose files are another's at one instant.
//!
//! A fork adds nothing to the ledger's rules. Its snapshot is a template that expires, and its children
//! are leases that one transaction places. If the replica dies, what it has made is cleaned up or
//! carried on as any such row is.

mod copy;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::acquire::{Acquire, Acquires, MAX_ROUNDS, Permits, ensure_same_request};
use super::agents::Agents;
use super::leases::Leases;
use super::sandbox_calls::SandboxCalls;
use super::templates::Templates;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::policy::lease_end::Cause;
use crate::settings::Settings;
use crate::states::{EndReason, LeaseState};
use crate::store::leases::Lease;
use crate::store::placement::{Choices, NewLease, Parentage, Placement};
use crate::store::shares::ShareOptions;
use crate::store::templates::{NewTemplate, Purpose};
use crate::store::{self, SYSTEM, Store};

/// As for an acquire.
const MAX_LABELS: usize = 64;

pub(crate) struct Forks {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Store,
    pub(crate) leases: Arc<Leases>,
    pub(crate) acquires: Arc<Acquires>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) calls: Arc<SandboxCalls>,
    pub(crate) agents: Arc<Agents>,
}

pub(crate) struct Fork {
    pub(crate) source: LeaseId,
    pub(crate) count: usize,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: [u8; 32],
    pub(crate) ttl: Option<Duration>,
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) keepable: bool,
    pub(crate) share: Option<ShareOptions>,
}

/// What placing the children came to.
enum Children {
    New(Vec<Lease>),
    /// Another call with the same request id has placed them.
    Earlier(Vec<Lease>),
}

impl Fork {
    fn request_id_of(&self, child: usize) -> Option<String> {
        self.request_id.as_ref().map(|id| format!("{id}/fork-{child}"))
    }

    /// What each child asks for. Without a `snapshot`, it is to get its files by a copy.
    fn child(&self, source: &Lease, snapshot: Option<ResourceId>) -> Acquire {
        let mut choices = Choices {
            settings: source.settings.0.clone(),
            template_id: snapshot,
            fork: Some(Parentage { source: source.id, by_copy: snapshot.is_none() }),
            resumes: None,
            share: self.share,
            ..source.choices.0.clone()
        };
        choices.settings.image.take_if(|_| snapshot.is_some());
        let lease = NewLease {
            choices,
            holder: self.holder.clone().or_else(|| source.holder.clone()),
            labels: source.labels.0.clone().into_iter().chain(self.labels.clone()).collect(),
            request_sha256: self.request_sha256,
            // Each child has its own in place of this.
            reuse_key: self.keepable.then(String::new),
            on_expiry: source.on_expiry.filter(|_| self.keepable),
            ..NewLease::default()
        };
        Acquire {
            tenant: source.tenant.clone(),
            environment: source.environment.clone(),
            ttl: self.ttl.or(Some(source.ttl)),
            lease,
            ..Acquire::default()
        }
    }
}

impl Forks {
    /// Returns the children once none is acquiring.
    pub(crate) async fn fork(self: &Arc<Self>, caller: &Caller, fork: Fork) -> Result<Vec<Lease>> {
        // Spawned, so that a caller who leaves can repeat the call and find it done.
        let (this, caller) = (self.clone(), caller.clone());
        let permit = self.templates.under_way.take(caller.own_tenant())?;
        let forking = async move {
            let (children, _permit) = (Box::pin(this.make_children(&caller, &fork)).await?, permit);
            Box::pin(this.all_or_none(&caller, children)).await
        };
        tokio::spawn(forking.in_current_span()).await.map_err(Error::internal)?
    }

    async fn make_children(&self, caller: &Caller, fork: &Fork) -> Result<Vec<Lease>> {
        if fork.request_id.is_some()
            && let Some(children) =
                self.earlier(&self.leases.get(caller, fork.source).await?, fork).await?
        {
            return Ok(children);
        }
        let source = self.calls.enter(caller, fork.source).await?;
        // Before the source is disturbed.
        let child = fork.child(&source, None);
        if child.lease.labels.len() > MAX_LABELS {
            return Err(Error::invalid(
                "labels",
                format!("and those of the source are more than {MAX_LABELS}"),
            ));
        }
        self.check(caller, fork, &child).await?;
        match Box::pin(self.by_snapshot(caller, &source, fork)).await {
            Err(error) if error.reason == Reason::CapabilityUnsupported => {
                Box::pin(self.agents.connect(&source)).await??;
                match Box::pin(self.place(caller, &source, fork, None)).await? {
                    Children::New(children) => Box::pin(self.fill(&source, children)).await,
                    Children::Earlier(children) => Ok(children),
                }
            }
            outcome => outcome,
        }
    }

    async fn by_snapshot(
        &self,
        caller: &Caller,
        source: &Lease,
        fork: &Fork,
    ) -> Result<Vec<Lease>> {
        self.templates.require_capture(source).await?;
        let timeout = self.settings.acquire_timeout;
        let new = NewTemplate { label: "fork".into(), timeout, purpose: Purpose::Fork };
        // It need last only until the children are placed.
        let ttl = self.settings.claim_ttl * 4;
        let snapshot = Box::pin(self.templates.take_snapshot(caller, source, &new, ttl)).await?;
        let placed = Box::pin(self.place(caller, source, fork, Some(snapshot.id))).await;
        let (templates, caller) = (self.templates.clone(), caller.clone());
        // If this fails, it expires.
        tokio::spawn(async move { templates.discard(&caller, &snapshot).await });
        placed.map(|(Children::New(children) | Children::Earlier(children))| children)
    }

    /// Checks one child as an acquire, and that there is room for all.
    async fn check(
        &self,
        caller: &Caller,
        fork: &Fork,
        child: &Acquire,
    ) -> Result<(Placement, Permits)> {
        let (actor, environment) =
            (caller.actor(), self.store.environment(&child.tenant, &child.environment).await?);
        let (mut placement, permits) = self.acquires.check(&actor, child, environment).await?;
        placement.plan.fits_pool = false;
        if let Some(quota) =
            self.store.quota_short_of(&placement.plan.environment, fork.count).await?
            && !self.acquires.make_room(&actor, &placement.plan, (&quota, fork.count)).await?
        {
            let mut refusal = Error::from(store::Error::QuotaExceeded(quota));
            refusal.message = format!("there is no room for {} children: {refusal}", fork.count);
            return Err(refusal);
        }
        Ok((placement, permits))
    }

    async fn place(
        &self,
        caller: &Caller,
        source: &Lease,
        fork: &Fork,
        snapshot: Option<ResourceId>,
    ) -> Result<Children> {
        let (began, child) = (Instant::now(), fork.child(source, snapshot));
        for _ in 0..MAX_ROUNDS {
            let placing = async {
                let (mut first, permits) = self.check(caller, fork, &child).await?;
                if snapshot.is_none() {
                    // `fill` renews this, so that the children soon fail if it dies.
                    first.plan.acquire_timeout = self.settings.claim_ttl;
                }
                let provider = &first.plan.environment.revision.spec.provider;
                let more = (1..fork.count).map(|_| self.acquires.permits(&child.tenant, provider));
                let permits: Vec<_> =
                    [Ok(permits)].into_iter().chain(more).collect::<Result<_>>()?;
                let placements = Vec::from_iter((0..fork.count).map(|number| {
                    let (id, request_id) = (LeaseId::generate(), fork.request_id_of(number));
                    let reuse_key = fork.keepable.then(|| format!("fork-{id}"));
                    let lease = NewLease { request_id, reuse_key, ..first.lease.clone() };
                    Placement { id, lease, ..first.clone() }
                }));
                Result::<_>::Ok(self.store.place_children(&placements).await?.zip(Some(permits)))
            };
            let refusal = match placing.await {
                Ok(Some((placed, permits))) => {
                    let start = |(child, permits)| self.acquires.start(child, permits, began).0;
                    return Ok(Children::New(placed.into_iter().zip(permits).map(start).collect()));
                }
                outcome => outcome.err(),
            };
            if let Some(children) = self.earlier(source, fork).await? {
                return Ok(Children::Earlier(children));
            }
            refusal.map_or(Ok(()), Err)?;
        }
        Err(Error::conflict("the environment"))
    }

    /// The children of an earlier request with the same id.
    async fn earlier(&self, source: &Lease, fork: &Fork) -> Result<Option<Vec<Lease>>> {
        let mut children = Vec::new();
        for id in (0..fork.count).filter_map(|number| fork.request_id_of(number)) {
            let Some(child) = self.store.lease_for_request(&source.tenant, &id).await? else {
                break;
            };
            ensure_same_request(&child, &fork.request_sha256)?;
            children.push(child);
        }
        Ok(Some(children).filter(|it| !it.is_empty()))
    }

    /// Waits for the children. If one has failed, it ends the others, and fails as that one did.
    async fn all_or_none(&self, caller: &Caller, children: Vec<Lease>) -> Result<Vec<Lease>> {
        let settled =
            children.iter().map(|it| self.leases.wait_for_state(it.clone(), LeaseState::Active));
        // The first must not expire while the last is made.
        let (began, interval) =
            (Instant::now(), children.first().map_or(Duration::MAX, |it| it.ttl / 3));
        let renew = async {
            loop {
                sleep(interval).await;
                join_all(children.iter().map(|it| self.store.renew_lease(None, it.id, None))).await;
            }
        };
        let mut children =
            tokio::select! { settled = try_join_all(settled) => settled?, never = renew => never };
        if began.elapsed() >= interval {
            children =
                try_join_all(children.iter().map(|it| self.leases.get(caller, it.id))).await?;
        }
        let Some(failed) = children.iter().find(|it| it.end_reason == Some(EndReason::Failed))
        else {
            return Ok(children);
        };
        self.end_all(&children, Cause::Revoked("another child of its fork has failed")).await?;
        self.leases.wait_until_active(failed.clone()).await.map(|it| vec![it])
    }

    async fn end_all(&self, children: &[Lease], cause: Cause<'_>) -> Result<()> {
        for child in children {
            self.leases.try_end(SYSTEM, None, child.id, cause).await?;
        }
        Ok(())
    }
}
