//! Deleting an environment: what blocks it, what consent lifts, and the delete itself.

use std::sync::Arc;

use leasehold_proto::v1::{Blocker, BlockerKind};
use tokio::time::Instant;

use super::cleanup::{Outcome, Patience};
use crate::Core;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::store::cleanups::RetryScope;
use crate::store::deletion::{Group, Holdings};
use crate::store::environments::Environment;

/// Errors travel in a trailer, which some clients limit to 8 KiB.
const IDS_IN_AN_ERROR: usize = 5;

#[derive(Clone, Copy, Default)]
pub(crate) struct Consent {
    pub(crate) revoke_leases: bool,
    pub(crate) destroy_sandboxes: bool,
    pub(crate) destroy_templates: bool,
}

/// What stands in the way of a delete with this consent.
pub(crate) fn blockers(holdings: &Holdings, consent: Consent) -> Vec<Blocker> {
    use BlockerKind::*;
    let flag = Group { count: holdings.protected.into(), ids: Vec::new() };
    let table = [
        (Protected, &flag, false, "clear the flag with `leasehold env update --protected=false`"),
        (
            ActiveLeases,
            &holdings.leases,
            consent.revoke_leases,
            "release them, or consent with revoke_leases (--revoke-leases)",
        ),
        (
            ReusableSandboxes,
            &holdings.kept,
            consent.destroy_sandboxes,
            "consent with destroy_sandboxes (--destroy-sandboxes)",
        ),
        (
            PendingSandboxCleanup,
            &holdings.owed,
            consent.destroy_sandboxes,
            "consent with destroy_sandboxes (--destroy-sandboxes), which tries their teardowns now",
        ),
        (
            Templates,
            &holdings.templates,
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

impl Core {
    pub(crate) async fn delete_environment(
        self: &Arc<Self>,
        caller: &Caller,
        environment: &Environment,
        consent: Consent,
        until: Instant,
    ) -> Result<()> {
        let (actor, id, name) = (caller.actor(), environment.id, &environment.name);
        let approve = |holdings: &Holdings| match blockers(holdings, consent).as_slice() {
            [] => Ok(()),
            blockers => Err(refusal(
                format!("the environment {name} was not deleted, and nothing was touched"),
                blockers,
            )),
        };
        self.store.condemn_environment(&actor, id, approve).await?;

        let scope = RetryScope::Environment(id);
        let outcomes = self
            .retry(&actor, "environment_deleted", None, &scope, Patience::WholeAttempt, until)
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
            outcomes.iter().filter(|(outcome, _)| *outcome != Outcome::AtRest).collect();
        let blocker = Blocker {
            kind: BlockerKind::PendingSandboxCleanup.into(),
            count: left.len() as i64,
            ids: left.iter().take(IDS_IN_AN_ERROR).map(|(_, id)| id.to_string()).collect(),
            remedy: format!("see `leasehold cleanup list --env {name}` ({cause})"),
        };
        Err(refusal(
            format!("the environment {name} is DELETING, and goes once its teardowns are done"),
            &[blocker],
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn everything() -> Holdings {
        let one = || Group { count: 1, ids: vec!["id".into()] };
        Holdings {
            protected: true,
            leases: one(),
            kept: one(),
            owed: one(),
            templates: one(),
            pool: one(),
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
        let holdings = Holdings { pool: everything().pool, ..Holdings::default() };
        assert_eq!(blockers(&holdings, Consent::default()), []);
    }

    #[test]
    fn every_blocker_has_an_error_reason() {
        for blocker in blockers(&everything(), Consent::default()) {
            assert_ne!(refusal(String::new(), &[blocker]).reason, Reason::Internal);
        }
    }
}
