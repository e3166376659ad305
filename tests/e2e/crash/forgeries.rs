//! The audit accepts a sound history, and names the fault in each forged one.

use std::time::{Duration, SystemTime};

use leasehold_client::v1::Lease;

use super::audit::{History, judge};
use super::load::Tenure;
use crate::harness::Op;
use crate::harness::backend::Deed;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

/// One sandbox is leased from 10 to 20, kept stopped, and leased again from 30 to 40.
fn sound() -> History {
    let tenure = |id: &str, from, until| Tenure {
        lease: Lease {
            id: id.into(),
            sandbox_id: "sandbox".into(),
            create_time: Some(at(from - 1).into()),
            end_time: Some(at(until).into()),
            ..Default::default()
        },
        owner: ("red", "environment".into(), "key".into()),
        from: at(from),
        until: at(until),
    };
    let tenures = vec![tenure("first", 10, 20), tenure("second", 30, 40)];
    let deeds = [(Op::Create, 9), (Op::Stop, 21), (Op::Destroy, 41)].map(|(op, time)| Deed {
        op,
        id: "sandbox".into(),
        time: at(time),
    });
    let leases = tenures.iter().map(|it| (it.lease.id.clone(), it.lease.clone())).collect();
    History { tenures, deeds: Some(deeds.into()), leases }
}

#[track_caller]
fn rejects(fault: &str, forge: impl FnOnce(&mut History)) {
    let mut history = sound();
    assert_eq!(judge(&history), [""; 0]);
    forge(&mut history);
    let found = judge(&history);
    assert!(!found.is_empty() && found.iter().all(|it| it.starts_with(fault)), "{found:?}");
}

fn move_deed(op: Op, to: u64) -> impl FnOnce(&mut History) {
    move |it| it.deeds.iter_mut().flatten().find(|deed| deed.op == op).unwrap().time = at(to)
}

#[test]
fn a_sandbox_that_is_not_there_for_its_lease() {
    rejects("destroyed under a live lease", move_deed(Op::Destroy, 35));
    rejects("destroyed under a live lease", move_deed(Op::Destroy, 25));
    rejects("stopped under a live lease", move_deed(Op::Stop, 35));
    rejects("active before its sandbox existed", move_deed(Op::Create, 11));
    rejects("active before its sandbox existed", |it| it.deeds = Some(Vec::new()));
}

#[test]
fn a_sandbox_in_the_wrong_hands() {
    rejects("two holders at once", |it| {
        it.tenures[1].from = at(19);
        move_deed(Op::Stop, 41)(it);
    });
    let stranger = "a used sandbox reached another key or tenant";
    rejects(stranger, |it| it.tenures[1].owner.0 = "blue");
    rejects(stranger, |it| it.tenures[1].owner.1 = "another".into());
    rejects(stranger, |it| it.tenures[1].owner.2 = "another".into());
    rejects(stranger, |it| it.tenures.iter_mut().for_each(|it| it.owner.2.clear()));
}

#[test]
fn a_lease_that_the_ledger_did_not_honour() {
    let lost = "an acknowledged lease was lost";
    rejects(lost, |it| drop(it.leases.remove("first")));
    rejects(lost, |it| it.leases.get_mut("first").unwrap().end_time = Some(at(19).into()));
    rejects(lost, |it| it.leases.get_mut("first").unwrap().sandbox_id = "another".into());
}
