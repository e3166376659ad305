//! Refuses a filter with a mistyped name, which would pass for an empty list.

use anyhow::{Result, ensure};
use leasehold_client::v1::*;

use crate::flags::{Paging, all_pages};
use crate::session::{Session, call};

/// Each kind of thing, and what can happen to it. A sandbox or a template can also enter any state.
const EVENT_TYPES: [(&str, &[&str]); 19] = [
    ("access", &["granted"]),
    ("account", &["abandoned"]),
    ("budget", &["set", "near", "reached", "deleted"]),
    ("cleanup", &["retried", "stuck"]),
    ("command", &["started", "ended"]),
    ("database", &["copied", "restored"]),
    ("environment", &["created", "updated", "deleting", "deleted"]),
    ("key", &["created", "revoked"]),
    ("lease", &["acquiring", "active", "asleep", "awake", "ended"]),
    ("orphan", &["found"]),
    ("outage", &["ended"]),
    ("preview", &["created", "revoked"]),
    ("provider", &["created", "updated", "deleted"]),
    ("sandbox", &["recovered"]),
    ("secret", &["set", "closed", "opened", "deleted"]),
    ("secrets", &["reencrypted"]),
    ("session", &["started", "ended"]),
    ("share", &["created", "deleted"]),
    ("tenant", &["quota_set"]),
];

/// One that has been deleted passes while the ledger has any of its sandboxes, or the log its events.
pub(crate) async fn check_environment(session: &Session, name: Option<&String>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let request = ListEnvironmentsRequest { tenant: session.tenant(), ..Default::default() };
    let all =
        all_pages!(session, Paging::all(), environments.list_environments(request).environments);
    if all.environments.iter().any(|it| it.name == *name) {
        return Ok(());
    }
    let states = crate::ids::all_states();
    let request = ListSandboxesRequest {
        tenant: session.tenant(),
        environment: name.clone(),
        states,
        page_size: 1,
        ..Default::default()
    };
    let filter = EventFilter { environment: name.clone(), ..Default::default() };
    // A caller's key may not read the log.
    let existed = !call!(session, sandboxes.list_sandboxes(request)).sandboxes.is_empty()
        || has_events(session, filter).await.unwrap_or(false);
    ensure!(
        existed,
        "there is no environment {name}; `leasehold env list` shows those that there are"
    );
    Ok(())
}

/// One that is newer than this program passes once the log has it.
pub(crate) async fn check_event_type(session: &Session, name: &str) -> Result<()> {
    let (kind, change) = name.split_once('_').unwrap_or_default();
    let is_state =
        ResourceState::from_str_name(&format!("RESOURCE_STATE_{}", change.to_uppercase()))
            .is_some();
    let is_known = matches!(kind, "sandbox" | "template") && is_state
        || EVENT_TYPES.iter().any(|(it, changes)| *it == kind && changes.contains(&change));
    let filter = EventFilter { types: vec![name.into()], ..Default::default() };
    ensure!(
        is_known || has_events(session, filter).await?,
        "there is no event type {name}; docs/operations.md lists them, such as lease_ended"
    );
    Ok(())
}

async fn has_events(session: &Session, filter: EventFilter) -> Result<bool> {
    let filter = Some(EventFilter { tenant: session.tenant(), ..filter });
    Ok(!call!(
        session,
        events.list_events(ListEventsRequest { filter, page_size: 1, ..Default::default() })
    )
    .events
    .is_empty())
}
