//! Capturing and deleting templates. Making one current is an edit of its environment.

use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::provider::v1::Capability;
use time::OffsetDateTime;

use super::environments::Environments;
use super::leases::Leases;
use super::resources::Resources;
use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::ids::{LeaseId, ResourceId};
use crate::scheduler::Scheduler;
use crate::states::{ResourceKind, ResourceState};
use crate::store::Store;
use crate::store::resources::Resource;
use crate::watcher::Watcher;
use crate::workers::Workers;

const MAX_LABEL_LEN: usize = 40;

pub(crate) struct Templates {
    pub(crate) store: Store,
    pub(crate) workers: Arc<Workers>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) environments: Arc<Environments>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) claim_ttl: Duration,
}

impl Templates {
    /// Waits until the template is ready. Its row's expiry bounds the wait.
    pub(crate) async fn capture(
        &self,
        caller: &Caller,
        lease: LeaseId,
        label: &str,
        timeout: Duration,
    ) -> Result<Resource> {
        let lease = self.leases.get_active(caller, lease).await?;
        let provider = self.workers.describe_for(lease.revision_id).await?;
        provider.require(Capability::Templates, "capture a template")?;
        let revision = self.workers.revision(lease.revision_id).await?;
        self.environments.require_capture_now(&revision).await?;

        let (actor, label) = (caller.actor(), sanitize(label, OffsetDateTime::now_utc()));
        let placed = self.store.place_template(&actor, lease.id, &label, timeout, self.claim_ttl);
        let Some(row) = placed.await? else {
            return Err(self.leases.wait_until_ended(&lease).await);
        };
        let id = row.id;
        let mut subscription = self.watcher.subscribe(id);
        self.scheduler.start_step(row, ());
        loop {
            subscription.changed().await;
            let template = self.resources.get(caller, None, id).await?;
            match template.state {
                ResourceState::Creating => {}
                ResourceState::Ready => return Ok(template),
                _ => return Err(self.why_capture_failed(id).await?.with("template_id", id)),
            }
        }
    }

    async fn why_capture_failed(&self, id: ResourceId) -> Result<Error> {
        let cause = self.store.first_cleanup_reason(id).await?;
        let typed = cause
            .split_once(": ")
            .and_then(|(name, rest)| Some((Reason::from_short_name(name)?, rest)));
        let (reason, cause) = typed.unwrap_or((Reason::WrongState, &cause));
        Ok(Error::new(reason, format!("no template was made, and the lease is as it was: {cause}")))
    }

    pub(crate) async fn delete(&self, caller: &Caller, id: ResourceId) -> Result<()> {
        let template = self.resources.get(caller, Some(ResourceKind::Template), id).await?;
        self.store.delete_template(&caller.actor(), &template).await?;
        self.scheduler.wake_cleanup(template.locator());
        Ok(())
    }
}

/// Reduces a label to what any provider takes in a name.
fn sanitize(label: &str, now: OffsetDateTime) -> String {
    let words = label.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut label = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    label.truncate(MAX_LABEL_LEN);
    match label.trim_end_matches('-') {
        "" => format!(
            "template-{}-{:02}{:02}{:02}",
            now.date(),
            now.hour(),
            now.minute(),
            now.second()
        ),
        label => label.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_label_becomes_a_safe_one() {
        let long = format!("{} b", "a".repeat(39));
        let table = [
            ("Node 22 / Rust", "node-22-rust"),
            ("<b>www.x</b>; rm -rf", "b-www-x-b-rm-rf"),
            (&long, &long[..39]),
            ("—日本語—", "template-1970-01-01-000000"),
            ("", "template-1970-01-01-000000"),
        ];
        for (label, expected) in table {
            assert_eq!(sanitize(label, OffsetDateTime::UNIX_EPOCH), expected);
        }
    }
}
