//! Checks what callers were promised against what the backends did. `wait_until_clean` finds leaks.

use std::collections::HashMap;

use leasehold_client::v1::{Lease, ListLeasesRequest};

use super::caller::Grant;
use super::load::Load;
use super::rig::Rig;
use crate::harness::backend::Change;
use crate::harness::{Backend, Deployment, Op, time};

pub(super) async fn violations(rig: &Rig, load: &Load) -> Vec<String> {
    let changes = rig.backends.iter().flat_map(|backend| backend.world().changes.clone());
    let changes = (!rig.backends.is_empty()).then(|| changes.collect());
    check(&History { grants: load.promises(), changes, leases: all_leases(&rig.deployment).await })
}

#[derive(Clone)]
pub(super) struct History {
    pub(super) grants: Vec<Grant>,
    /// `None` if the provider is a real one, which keeps no record.
    pub(super) changes: Option<Vec<Change>>,
    /// What the ledger says in the end, by id.
    pub(super) leases: HashMap<String, Lease>,
}

pub(super) fn check(History { grants, changes: all_changes, leases }: &History) -> Vec<String> {
    let mut changes = HashMap::<_, Vec<_>>::new();
    for change in all_changes.iter().flatten() {
        changes.entry(&change.id).or_default().push(change);
    }
    let mut grants: Vec<_> = grants.iter().collect();
    grants.sort_by_key(|it| &it.lease.sandbox_id);

    let mut found = Vec::new();
    for grant in &grants {
        let changes = changes.get(&grant.lease.sandbox_id).map_or(&[][..], Vec::as_slice);
        let broken = broken_promises(
            grant,
            all_changes.as_ref().map(|_| changes),
            leases.get(&grant.lease.id),
        );
        found.extend(broken.map(|violation| {
            format!("{violation}: the lease {} of {}", grant.lease.id, grant.lease.sandbox_id)
        }));
    }
    // Every pair, in no order: `create_time` is when a transaction began, which may then have stalled.
    for shared in grants.chunk_by(|a, b| a.lease.sandbox_id == b.lease.sandbox_id) {
        for (index, a) in shared.iter().enumerate() {
            for b in &shared[index + 1..] {
                let held = [a, b].map(|it| (&it.lease.id, it.from..it.until));
                found.extend(
                    reuse_violations(a, b).map(|violation| {
                        format!("{violation}: {} by {held:?}", a.lease.sandbox_id)
                    }),
                );
            }
        }
    }
    found
}

fn broken_promises(
    grant: &Grant,
    changes: Option<&[&Change]>,
    record: Option<&Lease>,
) -> impl Iterator<Item = &'static str> {
    let did = |op| changes.into_iter().flatten().filter(move |it| it.op == op).map(|it| it.time);
    let is_honoured = |record: &Lease| {
        record.sandbox_id == grant.lease.sandbox_id
            && record.end_time.is_none_or(|end| time(Some(end)) + CLOCK_RESOLUTION >= grant.until)
    };
    failing([
        (
            changes.is_some() && did(Op::Create).all(|time| time > grant.from),
            "active before its sandbox existed",
        ),
        (did(Op::Destroy).any(|time| time < grant.until), "destroyed under a live lease"),
        (
            did(Op::Stop).any(|time| grant.from < time && time < grant.until),
            "stopped under a live lease",
        ),
        (!record.is_some_and(is_honoured), "an acknowledged lease was lost"),
    ])
}

/// Postgres keeps no nanoseconds.
const CLOCK_RESOLUTION: std::time::Duration = std::time::Duration::from_micros(1);

fn reuse_violations(a: &Grant, b: &Grant) -> impl Iterator<Item = &'static str> {
    failing([
        (a.from < b.until && b.from < a.until, "two holders at once"),
        (
            a.owner != b.owner || a.owner.2.is_empty(),
            "a used sandbox reached another key or tenant",
        ),
    ])
}

fn failing<const N: usize>(
    checks: [(bool, &'static str); N],
) -> impl Iterator<Item = &'static str> {
    checks.into_iter().filter_map(|(has_failed, violation)| has_failed.then_some(violation))
}

async fn all_leases(deployment: &Deployment) -> HashMap<String, Lease> {
    let mut request =
        ListLeasesRequest { include_ended: true, page_size: 1000, ..Default::default() };
    let mut leases = HashMap::new();
    loop {
        let page =
            deployment.client.leases().list_leases(request.clone()).await.unwrap().into_inner();
        leases.extend(page.leases.into_iter().map(|lease| (lease.id.clone(), lease)));
        if page.next_page_token.is_empty() {
            return leases;
        }
        request.page_token = page.next_page_token;
    }
}

pub(super) fn summary(backends: &[Backend]) -> String {
    let count = |op| {
        backends
            .iter()
            .map(|it| it.world().changes.iter().filter(|change| change.op == op).count())
            .sum::<usize>()
    };
    let too_late: usize = backends.iter().map(|backend| backend.world().too_late).sum();
    let (created, captured, stopped) = (count(Op::Create), count(Op::Capture), count(Op::Stop));
    format!(
        "the backends made {created} sandboxes and {captured} templates, stopped {stopped}, and refused {too_late} stale calls"
    )
}
