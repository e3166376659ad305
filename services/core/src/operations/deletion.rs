//! Deleting an environment: what blocks it, what consent lifts, and the delete itself.

use std::sync::Arc;

use leasehold_proto::v1::{Blocker, BlockerKind};
use tokio::time::Instant;

use super::cleanups::{Cleanups, Outcome, WaitMode};
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::policy::lease_end::Cause;
use crate::store::Store;
use crate::store::cleanups::RetryScope;
use crate::store::deletion::{Contents, Group};
use crate::store::environments::Environment;

/// Errors travel in a trailer, which some clients limit to 8 KiB.
const IDS_IN_AN_ERROR: usize = 5;

pub(crate) struct Deletions {
    pub(crate) store: Store,
    pub(crate) cleanups: Arc<Cleanups>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Consent {
    pub(crate) revoke_leases: bool,
    pub(crate) destroy_sandboxes: bool,
    pub(crate) destroy_templates: bool,
}

/// What stands in the way of a delete with this consent.
pub(crate) fn blockers(contents: &Contents, consent: Consent) -> Vec<Blocker> {
    use BlockerKind::*;
    let flag = Group { count: contents.protected.into(), ids: Vec::new() };
    let table = [
        (Protected, &flag, false, "clear the flag with `leasehold env update --protected=false`"),
        (
            InUse,
            &contents.templates_in_use,
            false,
            "give the environments that start from these templates another, or none",
        ),
        (
            ActiveLeases,
            &contents.leases,
            consent.revoke_leases,
            "release them, or consent with revoke_leases (--revoke-leases)",
        ),
        (
            ReusableSandboxes,
            &contents.kept,
            consent.destroy_sandboxes,
            "consent with destroy_sandboxes (--destroy-sandboxes)",
        ),
        (
            PendingSandboxCleanup,
            &contents.pending_cleanups,
            consent.destroy_sandboxes,
            "consent with destroy_sandboxes (--destroy-sandboxes), which tries their cleanups now",
        ),
        (
            Templates,
            &contents.templates,
            consent.destroy_templates,
            "consent with destroy_templates (--destroy-templates)",
        ),
    ];
    (table.into_iter().filter(|(_, group, is_lifted, _)| group.count > 0 && !is_lifted))
        .map(|(kind, group, _, remedy)| Blocker {
            kind: kind.into(),
            count: group.count,
            ids: group.ids.clone(),
            remedy: remedy.to_owned(),
        })
        .collect()
}

/// The first blocker gives the reason. Each blocker has a reason of the same name.
fn refusal(opening: String, blockers: &[Blocker]) -> Error {
    let name = |it: &Blocker| it.kind().as_str_name().trim_start_matches("BLOCKER_KIND_");
    let reason = blockers.first().and_then(|it| Reason::from_short_name(name(it)));
    let lines: Vec<_> =
        blockers.iter().map(|it| format!("{} ({}): {}", name(it), it.count, it.remedy)).collect();
    let message = format!("{opening}: {}", lines.join("; "));
    Error::new(reason.unwrap_or(Reason::Internal), message).with_details(|details| {
        for blocker in blockers {
            let ids: Vec<_> =
                blocker.ids.iter().take(IDS_IN_AN_ERROR).map(String::as_str).collect();
            details.add_precondition_failure_violation(
                name(blocker),
                ids.join(","),
                &blocker.remedy,
            );
        }
    })
}

impl Deletions {
    pub(crate) async fn delete(
        &self,
        caller: &Caller,
        environment: &Environment,
        consent: Consent,
        deadline: Instant,
    ) -> Result<()> {
        let (actor, id, name) = (caller.actor(), environment.id, &environment.name);
        let approve = |contents: &Contents| match blockers(contents, consent).as_slice() {
            [] => Ok(()),
            blockers => Err(refusal(
                format!("the environment {name} was not deleted, and nothing was touched"),
                blockers,
            )),
        };
        let revoke = Cause::Revoked("its environment was deleted").by(&actor);
        self.store.begin_deletion(&actor, id, approve, revoke).await??;

        let scope = RetryScope::Environment(id);
        let outcomes = self
            .cleanups
            .retry(&actor, "environment_deleted", None, &scope, WaitMode::WholeAttempt, deadline)
            .await?;
        self.store.finish_deletions(&actor, Some(id)).await?;
        if self.store.environment_by_id(id).await?.is_none() {
            return Ok(());
        }

        let cause = match outcomes.first() {
            Some((Outcome::Failed(error) | Outcome::WorkerNotReady(error), _)) => error,
            _ => "the provider has not finished",
        };
        let left: Vec<_> =
            outcomes.iter().filter(|(outcome, _)| *outcome != Outcome::Done).collect();
        let blocker = Blocker {
            kind: BlockerKind::PendingSandboxCleanup.into(),
            count: left.len() as i64,
            ids: left.iter().take(IDS_IN_AN_ERROR).map(|(_, id)| id.to_string()).collect(),
            remedy: format!("see `leasehold cleanup list --env {name}` ({cause})"),
        };
        Err(refusal(
            format!("the environment {name} is DELETING, and goes once its cleanups are done"),
            &[blocker],
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn everything() -> Contents {
        let one = || Group { count: 1, ids: vec!["id".into()] };
        Contents {
            protected: true,
            leases: one(),
            kept: one(),
            pending_cleanups: one(),
            templates: one(),
            pool: one(),
            templates_in_use: Group::default(),
        }
    }

    fn kinds(consent: Consent) -> Vec<BlockerKind> {
        blockers(&everything(), consent).iter().map(Blocker::kind).collect()
    }

    #[test]
    fn each_consent_lifts_its_own_blockers_and_none_lifts_protection() {
        use BlockerKind::*;
        let none = Consent::default();
        assert_eq!(
            kinds(none),
            [Protected, ActiveLeases, ReusableSandboxes, PendingSandboxCleanup, Templates]
        );
        assert_eq!(
            kinds(Consent { revoke_leases: true, ..none }),
            [Protected, ReusableSandboxes, PendingSandboxCleanup, Templates]
        );
        assert_eq!(
            kinds(Consent { destroy_sandboxes: true, ..none }),
            [Protected, ActiveLeases, Templates]
        );
        assert_eq!(
            kinds(Consent {
                revoke_leases: true,
                destroy_sandboxes: true,
                destroy_templates: true
            }),
            [Protected]
        );
    }

    #[test]
    fn a_warm_pool_blocks_nothing() {
        let contents = Contents { pool: everything().pool, ..Contents::default() };
        assert_eq!(blockers(&contents, Consent::default()), []);
    }

    #[test]
    fn every_blocker_has_an_error_reason() {
        for blocker in blockers(&everything(), Consent::default()) {
            assert_ne!(refusal(String::new(), &[blocker]).reason, Reason::Internal);
        }
    }
}
