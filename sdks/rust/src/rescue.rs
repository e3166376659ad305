//! Keeps work from being lost when a lease ends: stops a command in time to pull its changes, and
//! keeps a sandbox whose changes could not be pulled.

use std::time::{Duration, SystemTime};

use leasehold_proto::v1::{
    Command, ErrorReason, GetSandboxRequest, KeepMode, Lease, ReleaseLeaseRequest,
    RenewLeaseRequest, ResourceState,
};
use prost_types::Timestamp;

use crate::lease::with_timeout;
use crate::{Client, LeaseGuard};

/// The time reserved for the pull, up to a quarter of what the lease has left.
const PULL_TIME: Duration = Duration::from_secs(10 * 60);
/// The least time that a person gets to come back for the work, where the hard deadline allows.
const GRACE: Duration = Duration::from_secs(60 * 60);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a sandbox with unpulled work waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rescue {
    /// Its lease.
    pub lease: Lease,
    /// If true, the lease has ended, and an acquire with its `reuse_key` resumes the sandbox.
    /// Otherwise the lease is left to expire.
    pub is_kept: bool,
    /// The work is safe until then. `None` if Leasehold could not be asked.
    pub until: Option<SystemTime>,
}

impl LeaseGuard {
    /// Shortens the command's timeout, so that a pull can follow before the lease reaches its
    /// `max_expire_time`. Returns the new timeout, or `None` if it is unchanged.
    pub fn leave_time_to_pull(&self, command: &mut Command) -> Option<Duration> {
        let left = time_until(self.max_expire_time)?;
        let limit = Duration::from_millis((left - PULL_TIME.min(left / 4)).as_millis() as u64);
        let asked = command.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        if asked.is_some_and(|asked| asked <= limit) {
            return None;
        }
        command.timeout = Some(limit.try_into().ok()?);
        Some(limit)
    }

    /// The key under which [`rescue`](Self::rescue) keeps the sandbox.
    pub fn rescue_key(&self) -> String {
        match self.reuse_key.as_str() {
            "" => format!("unpulled-{}", self.id),
            key => key.to_owned(),
        }
    }

    /// Ends the lease and keeps its sandbox, under a new reuse key if it has none. If that fails, or
    /// the sandbox is too near its hard deadline to be resumed, the lease is left active instead.
    pub async fn rescue(mut self) -> Rescue {
        self.leave_on_drop();
        let ttl = self.ttl.and_then(|ttl| Duration::try_from(ttl).ok()).unwrap_or_default();
        // A sandbox can be resumed only while a whole TTL remains before its hard deadline.
        let last_resume = time(self.max_expire_time).and_then(|end| end.checked_sub(ttl));
        if last_resume > Some(SystemTime::now() + GRACE)
            && let Some(mut rescue) = self.client.keep_for_rescue(&self, self.rescue_key()).await
        {
            self.detach();
            rescue.until = rescue.until.min(last_resume);
            return rescue;
        }
        let client = self.client.clone();
        let lease = self.detach();
        // The environment may not allow a TTL that long.
        for ttl in [GRACE.try_into().ok(), None] {
            let request =
                with_timeout(CALL_TIMEOUT, RenewLeaseRequest { lease_id: lease.id.clone(), ttl });
            if let Ok(renewed) = client.leases().renew_lease(request).await {
                let until = renewed.into_inner().lease.and_then(|it| time(it.expire_time));
                return Rescue { lease, is_kept: false, until };
            }
        }
        Rescue { lease, is_kept: false, until: None }
    }
}

impl Client {
    async fn keep_for_rescue(&self, lease: &Lease, reuse_key: String) -> Option<Rescue> {
        let release = |keep: KeepMode| {
            let (lease_id, reuse_key) = (lease.id.clone(), reuse_key.clone());
            self.release(ReleaseLeaseRequest {
                lease_id,
                keep: keep.into(),
                reuse_key,
                wait: false,
            })
        };
        let usual = Some(lease.on_expiry()).filter(|mode| *mode != KeepMode::Unspecified);
        let lease = match release(usual.unwrap_or(KeepMode::Stopped)).await {
            Err(error) if error.reason() == Some(ErrorReason::CapabilityUnsupported) => {
                release(KeepMode::Running).await.ok()?
            }
            released => released.ok()?,
        };
        let request = with_timeout(
            CALL_TIMEOUT,
            GetSandboxRequest { sandbox_id: lease.sandbox_id.clone(), with_stats: false },
        );
        let sandbox =
            self.sandboxes().get_sandbox(request).await.ok().and_then(|it| it.into_inner().sandbox);
        // The lease may have ended before, and its sandbox with it.
        let is_kept = sandbox.as_ref().map_or(!lease.reuse_key.is_empty(), |sandbox| {
            matches!(sandbox.state(), ResourceState::Parking | ResourceState::Idle)
        });
        is_kept.then(|| Rescue {
            lease,
            is_kept,
            until: sandbox.and_then(|it| time(it.idle_expire_time)),
        })
    }
}

impl Rescue {
    /// Says until when the work is safe, and which commands bring it home. `pull` is what follows
    /// the lease in `leasehold pull`: the directory, and any flags.
    pub fn instructions(&self, pull: &[&str]) -> String {
        let quote = |words: &[&str]| shlex::try_join(words.iter().copied()).unwrap_or_default();
        let Lease { id, environment, reuse_key, tenant, .. } = &self.lease;
        let until = self.until.map(|time| humantime::format_rfc3339_seconds(time).to_string());
        let until = until.unwrap_or_else(|| "its time runs out".into());
        let (place, lease, resume) = if self.is_kept {
            let mut acquire = vec![environment.as_str(), "--reuse-key", reuse_key];
            acquire.extend(["--tenant", tenant].iter().filter(|_| tenant != "default"));
            let resume = format!("  lease=$(leasehold lease acquire {})\n", quote(&acquire));
            (format!("under the reuse key {reuse_key}"), "$lease", resume)
        } else {
            (format!("under the lease {id}"), id.as_str(), String::new())
        };
        let keep = if reuse_key.is_empty() || *reuse_key == format!("unpulled-{id}") {
            ""
        } else {
            " --keep"
        };
        format!(
            "The sandbox is kept {place} until {until}. This gets the work, and lets the sandbox go \
             if all of it came:\n{resume}  leasehold pull {lease} {} &&\n  leasehold lease release {lease}{keep}",
            quote(pull)
        )
    }
}

fn time(timestamp: Option<Timestamp>) -> Option<SystemTime> {
    timestamp?.try_into().ok()
}

fn time_until(timestamp: Option<Timestamp>) -> Option<Duration> {
    time(timestamp)?.duration_since(SystemTime::now()).ok()
}
