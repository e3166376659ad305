//! The audit accepts a valid history, and names the violation in each forged one.

use std::time::{Duration, SystemTime};

use leasehold_client::v1::Lease;

use super::audit::{History, check};
use super::caller::Grant;
use crate::harness::Op;
use crate::harness::backend::Change;

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

/// One sandbox is leased from 10 to 20, kept stopped, and leased again from 30 to 40.
fn valid() -> History {
    let grant = |id: &str, from, until| Grant {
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
    let grants = vec![grant("first", 10, 20), grant("second", 30, 40)];
    let changes = [(Op::Create, 9), (Op::Stop, 21), (Op::Destroy, 41)].map(|(op, time)| Change {
        op,
        id: "sandbox".into(),
        time: at(time),
    });
    let leases = grants.iter().map(|it| (it.lease.id.clone(), it.lease.clone())).collect();
    History { grants, changes: Some(changes.into()), leases }
}

#[track_caller]
fn rejects(violation: &str, forge: impl FnOnce(&mut History)) {
    let mut history = valid();
    assert_eq!(check(&history), [""; 0]);
    forge(&mut history);
    let found = check(&history);
    assert!(!found.is_empty() && found.iter().all(|it| it.starts_with(violation)), "{found:?}");
}

fn move_change(op: Op, to: u64) -> impl FnOnce(&mut History) {
    move |it| it.changes.iter_mut().flatten().find(|change| change.op == op).unwrap().time = at(to)
}

#[test]
fn a_sandbox_that_is_not_there_for_its_lease() {
    rejects("destroyed under a live lease", move_change(Op::Destroy, 35));
    rejects("destroyed under a live lease", move_change(Op::Destroy, 25));
    rejects("stopped under a live lease", move_change(Op::Stop, 35));
    rejects("active before its sandbox existed", move_change(Op::Create, 11));
    rejects("active before its sandbox existed", |it| it.changes = Some(Vec::new()));
}

#[test]
fn a_sandbox_in_the_wrong_hands() {
    rejects("two holders at once", |it| {
        it.grants[1].from = at(19);
        move_change(Op::Stop, 41)(it);
    });
    let stranger = "a used sandbox reached another key or tenant";
    rejects(stranger, |it| it.grants[1].owner.0 = "blue");
    rejects(stranger, |it| it.grants[1].owner.1 = "another".into());
    rejects(stranger, |it| it.grants[1].owner.2 = "another".into());
    rejects(stranger, |it| it.grants.iter_mut().for_each(|it| it.owner.2.clear()));
}

#[test]
fn a_lease_whose_transaction_began_before_the_last_holders_is_no_second_holder() {
    let mut history = valid();
    history.grants[1].lease.create_time = Some(at(5).into());
    history.grants.reverse();
    assert_eq!(check(&history), [""; 0]);
}

#[test]
fn a_lease_that_the_ledger_did_not_honour() {
    let lost = "an acknowledged lease was lost";
    rejects(lost, |it| drop(it.leases.remove("first")));
    rejects(lost, |it| it.leases.get_mut("first").unwrap().end_time = Some(at(19).into()));
    rejects(lost, |it| it.leases.get_mut("first").unwrap().sandbox_id = "another".into());
}
