//! Creating, starting, stopping and destroying a sandbox.
//!
//! Daytona's answer to a change says little: a success is only a beginning, and a refusal may mean
//! that somebody else has done it. So each step is decided from the state that a read shows.

use std::time::{Duration, SystemTime};

use leasehold_sdk::{
    self as sdk, Create, DestroyOutcome, Error, ErrorReason, NotAfter, Result, Started,
};

use crate::config::{Config, MAX_ARCHIVE_MINUTES, MAX_MINUTES};
use crate::sandboxes::{
    Match, Poll, Presence, Sandboxes, Wanted, cause_of_death, describe, handle, label, name,
};
use crate::wire::{Failure, Kind, NewSandbox, Phase, Sandbox, Source};

/// Daytona itself gives up on a pull or a restore after 30 minutes.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(35 * 60);
/// A recovery that has failed again can look just like one that goes on.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5 * 60);

impl Sandboxes<'_> {
    pub(crate) async fn create(&self, config: &Config, request: Create) -> Result<sdk::Sandbox> {
        let source = match &request.template {
            Some(template) => {
                Some(Source::Snapshot { snapshot: self.usable_snapshot(template.id).await? })
            }
            None => source(config),
        };
        let lifetime = request.hard_deadline.map(minutes_until);
        let new = NewSandbox {
            name: name(request.id),
            labels: self.labels(label::SANDBOX, request.id),
            source,
            target: config.target.as_deref(),
            auto_stop_interval: config.auto_stop_minutes,
            auto_archive_interval: config.auto_archive_minutes,
            // Counted from a stop, the lifetime ends after the deadline. It stands in for a TTL on
            // a server that has none.
            auto_delete_interval: config
                .ephemeral
                .then_some(0)
                .or(config.auto_delete_minutes)
                .or(lifetime),
            ttl_minutes: lifetime,
            network_block_all: config.network.block_all,
            network_allow_list: &config.network.allow_cidrs,
            domain_allow_list: &config.network.allow_domains,
        };
        let made = match self.api().create(&new, request.not_after).await {
            Ok(made) => made,
            Err(unsent @ Failure { kind: Kind::TooLate | Kind::Limited(_), .. }) => {
                return Err(unsent.into());
            }
            // Even a refusal may have left the sandbox, or be due to an earlier try's.
            Err(failure) => match self.read(request.id, &new.name).await {
                Ok(Some(left)) => left,
                // A create that went unanswered may yet land, which only its own error admits.
                Err(error) if failure.kind != Kind::Unknown => return Err(error),
                _ => return Err(why_not_made(failure)),
            },
        };
        let (mut sandbox, _) = self.make_run(made).await?;
        if let (None, Some(deadline)) = (sandbox.deadline(), request.hard_deadline) {
            sandbox = self.insist_on_ttl(sandbox, deadline).await?;
        }
        if sandbox.deadline().is_none() && is_archived_first(&new) {
            self.put_off_archiving(&sandbox).await?;
        }
        let mut created = describe(request.id, &sandbox);
        (created.work_dir, created.shell) = self.prepare(&sandbox).await?;
        Ok(created)
    }

    /// A server drops the fields of a create that it does not know.
    async fn insist_on_ttl(&self, sandbox: Sandbox, deadline: SystemTime) -> Result<Sandbox> {
        let sandbox = match self.api().set_ttl(&sandbox.id, minutes_until(deadline)).await {
            Ok(changed) => changed,
            Err(failure) if failure.may_pass() => return Err(failure.into()),
            Err(_) => sandbox,
        };
        if sandbox.deadline().is_none() {
            tracing::warn!("Daytona has set no TTL, so the sandbox has no hard deadline");
        }
        Ok(sandbox)
    }

    /// Without a TTL only auto-delete ends an abandoned sandbox, and it passes over an archived one.
    async fn put_off_archiving(&self, sandbox: &Sandbox) -> Result<()> {
        match self.api().set_auto_archive(&sandbox.id, MAX_ARCHIVE_MINUTES).await {
            Ok(()) => {
                tracing::warn!("without a TTL, `auto_archive_minutes` gives way to auto-delete")
            }
            Err(failure) if failure.may_pass() => return Err(failure.into()),
            Err(failure) => tracing::warn!(%failure, "Daytona will never delete it by itself"),
        }
        Ok(())
    }

    pub(crate) async fn make_run(&self, mut sandbox: Sandbox) -> Result<(Sandbox, Started)> {
        let (mut poll, mut recovery) = (Poll::within(CHANGE_TIMEOUT), None::<Poll>);
        loop {
            if let Some(cause) = cause_of_death(&sandbox) {
                return Err(Error::unrecoverable(cause));
            }
            let asked = match (sandbox.phase(), &recovery) {
                (Phase::Running, None) => return Ok((sandbox, Started::Intact)),
                (Phase::Running, Some(_)) => return Ok((sandbox, Started::Recovered)),
                (Phase::Stopped | Phase::Paused, _) => self.api().start(&sandbox.id).await,
                (Phase::Recoverable, None) => {
                    // Also after a refusal: if it comes to run, somebody has recovered it.
                    recovery = Some(Poll::within(RECOVERY_TIMEOUT));
                    self.api().recover(&sandbox.id).await
                }
                (Phase::Recoverable, Some(wait)) if wait.is_over() => {
                    let reason = sandbox.reason();
                    return Err(Error::transient(format!(
                        "Daytona has not recovered it: {reason}"
                    )));
                }
                // The old error goes on showing while a recovery runs.
                _ => Ok(()),
            };
            sandbox = self.see_effect(asked, &mut poll, &sandbox).await?;
        }
    }

    pub(crate) async fn stop(&self, mut sandbox: Sandbox, not_after: NotAfter) -> Result<()> {
        if sandbox.is_ephemeral() {
            return Err(Error::unsupported("the sandbox is ephemeral, so a stop would destroy it"));
        }
        // A token would let its holder in again under the next lease.
        if cause_of_death(&sandbox).is_none() {
            not_after.check()?;
            self.api().revoke_ssh(&sandbox.id).await?;
        }
        let (mut poll, mut may_land) = (Poll::within(CHANGE_TIMEOUT), false);
        loop {
            if let Some(cause) = cause_of_death(&sandbox) {
                return Err(Error::unrecoverable(cause));
            }
            let asked = match sandbox.phase() {
                // One that has failed cannot be stopped, and the next start recovers it.
                Phase::Stopped | Phase::Recoverable => return Ok(()),
                Phase::Running | Phase::Paused => self.api().stop(&sandbox.id, not_after).await,
                _ => Ok(()),
            };
            may_land |= asked.is_ok() && matches!(sandbox.phase(), Phase::Running | Phase::Paused);
            sandbox = match self.see_effect(asked, &mut poll, &sandbox).await {
                // Any other kind of error would promise that the stop can no longer take effect.
                Err(error) if may_land && error.reason() != ErrorReason::NotFound => {
                    return Err(Error::transient(error.to_string()));
                }
                seen => seen?,
            };
        }
    }

    /// Reads a sandbox after a request. A refusal counts only if the state does not explain it.
    async fn see_effect(
        &self,
        asked: Result<(), Failure>,
        poll: &mut Poll,
        before: &Sandbox,
    ) -> Result<Sandbox> {
        let refusal = match asked {
            Ok(()) => None,
            Err(it @ Failure { kind: Kind::Invalid | Kind::Conflict | Kind::Missing, .. }) => {
                Some(it)
            }
            Err(failure) => return Err(failure.into()),
        };
        let after = self.poll(poll, before).await?;
        refusal.filter(|_| after.phase() == before.phase()).map_or(Ok(after), |it| Err(it.into()))
    }

    /// One step. The core asks again until the sandbox is absent.
    pub(crate) async fn destroy(&self, wanted: Wanted) -> Result<DestroyOutcome> {
        let sandbox = match self.search(&wanted, Match::OrTwin).await? {
            Presence::Absent => return Ok(DestroyOutcome::Gone),
            Presence::Here(sandbox) | Presence::OnlyListed(sandbox) => sandbox,
        };
        // The delete takes the name away, so the id must be on record first.
        if wanted.handle.is_none() {
            return Ok(DestroyOutcome::Found(handle(&sandbox)));
        }
        match sandbox.phase() {
            Phase::Deleting => return Ok(DestroyOutcome::InProgress),
            Phase::Recoverable | Phase::Failed | Phase::BuildFailed => {
                match self.api().add_label(&sandbox, label::WRITTEN_OFF, "true").await {
                    Err(failure) if failure.may_pass() || failure.kind == Kind::Conflict => {
                        return Err(failure.into());
                    }
                    // Without the label the teardown is stuck, but the sandbox is deleted.
                    _ => {}
                }
            }
            _ => {}
        }
        match self.api().delete(&sandbox.id).await {
            Err(Failure { kind: Kind::Missing, .. })
                if sandbox.phase() == Phase::DeletedInError =>
            {
                Err(Error::transient(format!(
                    "Daytona failed to delete its sandbox {}, and takes no more calls about it: {}",
                    sandbox.id,
                    sandbox.reason()
                )))
            }
            Ok(()) | Err(Failure { kind: Kind::Conflict | Kind::Missing, .. }) => {
                Ok(DestroyOutcome::InProgress)
            }
            Err(failure) => Err(failure.into()),
        }
    }
}

fn source(Config { snapshot, image, cpu, memory, disk, .. }: &Config) -> Option<Source> {
    let of_image = |image| Source::Image { image, cpu: *cpu, memory: *memory, disk: *disk };
    snapshot.clone().map(|snapshot| Source::Snapshot { snapshot }).or(image.clone().map(of_image))
}

/// Whether archiving would forestall auto-delete, and can be put off until after that.
fn is_archived_first(new: &NewSandbox) -> bool {
    let too_late = new.auto_archive_interval..MAX_ARCHIVE_MINUTES;
    new.auto_delete_interval.is_some_and(|minutes| too_late.contains(&minutes))
}

/// For a create that failed and left no sandbox to be found.
fn why_not_made(failure: Failure) -> Error {
    match failure.kind {
        // An unknown snapshot is a 400, and an unknown region a 404.
        Kind::Invalid | Kind::Missing | Kind::Unsupported => failure.means(ErrorReason::BadConfig),
        _ => failure.into(),
    }
}

/// Rounded up, and never 0, which to Daytona is no limit.
pub(crate) fn whole_minutes(span: Duration) -> u32 {
    span.as_millis().div_ceil(60_000).clamp(1, MAX_MINUTES.into()) as u32
}

fn minutes_until(deadline: SystemTime) -> u32 {
    whole_minutes(deadline.duration_since(SystemTime::now()).unwrap_or_default())
}
