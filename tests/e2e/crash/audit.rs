//! Holds what callers were promised against what the backends did. Leaks are found by `settle`.

use std::collections::HashMap;

use leasehold_client::v1::{Lease, ListLeasesRequest};

use super::load::{Load, Tenure};
use super::rig::Rig;
use crate::harness::backend::Deed;
use crate::harness::{Backend, Deployment, Op, time};

pub(super) async fn violations(rig: &Rig, load: &Load) -> Vec<String> {
    let deeds = rig.backends.iter().flat_map(|backend| backend.world().deeds.clone());
    let deeds = (!rig.backends.is_empty()).then(|| deeds.collect());
    judge(&History { tenures: load.promises(), deeds, leases: all_leases(&rig.deployment).await })
}

#[derive(Clone)]
pub(super) struct History {
    pub(super) tenures: Vec<Tenure>,
    /// `None` if the provider is a real one, which keeps no record.
    pub(super) deeds: Option<Vec<Deed>>,
    /// What the ledger says in the end, by id.
    pub(super) leases: HashMap<String, Lease>,
}

pub(super) fn judge(History { tenures, deeds: all_deeds, leases }: &History) -> Vec<String> {
    let mut deeds = HashMap::<_, Vec<_>>::new();
    for deed in all_deeds.iter().flatten() {
        deeds.entry(&deed.id).or_default().push(deed);
    }
    let mut tenures: Vec<_> = tenures.iter().collect();
    tenures.sort_by_key(|it| (&it.lease.sandbox_id, time(it.lease.create_time)));

    let mut found = Vec::new();
    for tenure in &tenures {
        let deeds = deeds.get(&tenure.lease.sandbox_id).map_or(&[][..], Vec::as_slice);
        let faults = broken_promises(
            tenure,
            all_deeds.as_ref().map(|_| deeds),
            leases.get(&tenure.lease.id),
        );
        found.extend(faults.map(|fault| {
            format!("{fault}: the lease {} of {}", tenure.lease.id, tenure.lease.sandbox_id)
        }));
    }
    for pair in
        tenures.windows(2).filter(|pair| pair[0].lease.sandbox_id == pair[1].lease.sandbox_id)
    {
        found.extend(
            bad_successions(pair[0], pair[1])
                .map(|fault| format!("{fault}: {}", pair[0].lease.sandbox_id)),
        );
    }
    found
}

fn broken_promises(
    tenure: &Tenure,
    deeds: Option<&[&Deed]>,
    record: Option<&Lease>,
) -> impl Iterator<Item = &'static str> {
    let did = |op| deeds.into_iter().flatten().filter(move |it| it.op == op).map(|it| it.time);
    let is_honoured = |record: &Lease| {
        record.sandbox_id == tenure.lease.sandbox_id
            && record.end_time.is_none_or(|end| time(Some(end)) + CLOCK_GRAIN >= tenure.until)
    };
    failing([
        (
            deeds.is_some() && did(Op::Create).all(|time| time > tenure.from),
            "active before its sandbox existed",
        ),
        (did(Op::Destroy).any(|time| time < tenure.until), "destroyed under a live lease"),
        (
            did(Op::Stop).any(|time| tenure.from < time && time < tenure.until),
            "stopped under a live lease",
        ),
        (!record.is_some_and(is_honoured), "an acknowledged lease was lost"),
    ])
}

/// Postgres keeps no nanoseconds.
const CLOCK_GRAIN: std::time::Duration = std::time::Duration::from_micros(1);

fn bad_successions(earlier: &Tenure, later: &Tenure) -> impl Iterator<Item = &'static str> {
    failing([
        (later.from < earlier.until, "two holders at once"),
        (
            later.owner != earlier.owner || later.owner.2.is_empty(),
            "a used sandbox reached another key or tenant",
        ),
    ])
}

fn failing<const N: usize>(
    checks: [(bool, &'static str); N],
) -> impl Iterator<Item = &'static str> {
    checks.into_iter().filter_map(|(has_failed, fault)| has_failed.then_some(fault))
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
            .map(|it| it.world().deeds.iter().filter(|deed| deed.op == op).count())
            .sum::<usize>()
    };
    let too_late: usize = backends.iter().map(|backend| backend.world().too_late).sum();
    let (created, captured, stopped) = (count(Op::Create), count(Op::Capture), count(Op::Stop));
    format!(
        "the backends made {created} sandboxes and {captured} templates, stopped {stopped}, and refused {too_late} stale calls"
    )
}
