//! Acquires leases, renews them in the background, and releases them on drop.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use leasehold_proto::v1::{
    AcquireLeaseRequest, ErrorReason, ForkLeaseRequest, GetSandboxRequest, KeepMode, Lease,
    LeaseState, ReleaseLeaseRequest, RenewLeaseRequest, ResourceState, WaitLeaseRequest,
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{Client, Error, Result};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer, since a release may wait for the sandbox's cleanup.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_QUEUE: Duration = Duration::from_hours(24);
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(1);

/// An active lease that is renewed for as long as this lives, and released when it is dropped.
///
/// A drop can only start the release. If the process may exit, call [`release`](Self::release) or
/// [`Client::finish_releases`]; failing those, the lease expires.
#[derive(Debug)]
pub struct LeaseGuard {
    pub(crate) client: Client,
    lease: Lease,
    renewal: Renewal,
    release_on_drop: bool,
}

/// Renews a lease until it is dropped.
#[derive(Debug)]
pub struct Renewal {
    refusal: watch::Receiver<Option<Error>>,
    _task: AbortOnDropHandle<()>,
}

/// An acquire whose lease nobody has been given. Dropping it releases that lease.
struct Unclaimed(Client, Option<AcquireLeaseRequest>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let (Some(request), Ok(runtime)) = (self.1.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let (client, request) = (self.0.clone(), AcquireLeaseRequest { queue: None, ..request });
        let release = async move {
            // A call that was cancelled may still commit, and only a repeat is sure to meet it.
            let repeat = || async {
                client.leases().acquire_lease(with_timeout(CALL_TIMEOUT, request.clone())).await
            };
            let Lease { id: lease_id, on_expiry: keep, .. } =
                required(client.retry(repeat).await?.lease)?;
            client.release(ReleaseLeaseRequest { lease_id, keep, ..Default::default() }).await
        };
        self.0.releases.spawn_on(release, &runtime);
    }
}

/// Fails if the server has ignored a request's settings, as one from before there were any does.
pub fn check_settings(request: &AcquireLeaseRequest, lease: &Lease) -> Result<()> {
    let AcquireLeaseRequest { image, cpu, memory, disk, egress, .. } = request;
    let has_any =
        *cpu != 0.0 || !egress.is_empty() || [image, memory, disk].iter().any(|it| !it.is_empty());
    if has_any && lease.settings.is_empty() {
        let message =
            format!("the server gave the lease {} none of its settings; upgrade it", lease.id);
        return Err(tonic::Status::unimplemented(message).into());
    }
    Ok(())
}

impl Client {
    /// Acquires a lease and waits until it is active. If the future is dropped, the lease is
    /// released, and its sandbox is kept if expiry would keep it.
    ///
    /// A request without a `request_id` is given one, so that it can be repeated through a brief
    /// outage. `no_wait` is ignored.
    pub async fn acquire(&self, mut request: AcquireLeaseRequest) -> Result<LeaseGuard> {
        if request.request_id.is_empty() {
            request.request_id = uuid::Uuid::new_v4().to_string();
        }
        request.no_wait = true;
        let queue = request.queue.and_then(|it| Duration::try_from(it).ok()).unwrap_or_default();
        let timeout = CALL_TIMEOUT + queue.min(LONGEST_QUEUE);
        let mut unclaimed = Unclaimed(self.clone(), Some(request.clone()));
        // Most acquires are one call. If that is cut or slow, a repeat gets the lease's id, to wait by.
        // One with a reuse key gets the id first. If that call fails, it is not repeated to release the lease:
        // the repeat might resume the kept sandbox, which the release would then destroy.
        let has_key = !request.reuse_key.is_empty();
        let (no_wait, is_in_doubt) = (AtomicBool::new(has_key), AtomicBool::new(false));
        let acquire = || async {
            let request =
                AcquireLeaseRequest { no_wait: no_wait.swap(true, Relaxed), ..request.clone() };
            self.leases().acquire_lease(with_timeout(timeout, request)).await
        };
        let is_worth_retrying = |error: &Error| {
            is_in_doubt.fetch_or(!error.had_no_effect(), Relaxed);
            error.is_outage()
        };
        let recorded = self.retry_if(is_worth_retrying, acquire).await.inspect_err(|error| {
            let is_refusal = !error.is_outage() && error.reason() != Some(ErrorReason::Internal);
            unclaimed.1.take_if(|_| is_refusal || has_key || !is_in_doubt.load(Relaxed));
        });
        let mut lease = match recorded {
            // It ended between two tries, and a wait says why.
            Err(error)
                if error.reason() == Some(ErrorReason::LeaseEnded) && is_in_doubt.load(Relaxed) =>
            {
                self.wait_until_active(error.metadata("lease_id").ok_or(error)?).await?
            }
            recorded => required(recorded?.lease)?,
        };
        check_settings(&request, &lease)?;
        if lease.state() != LeaseState::Active {
            lease = self.wait_until_active(lease.id).await?;
        }
        unclaimed.1 = None;
        Ok(self.guard(lease))
    }

    async fn wait_until_active(&self, lease_id: String) -> Result<Lease> {
        let request = WaitLeaseRequest { lease_id };
        let wait = || async { self.leases().wait_lease(request.clone()).await };
        required(self.retry(wait).await?.lease)
    }

    /// Forks a lease, and takes charge of its children. A request without a `request_id` is given one.
    pub async fn fork(&self, mut request: ForkLeaseRequest) -> Result<Vec<LeaseGuard>> {
        if request.request_id.is_empty() {
            request.request_id = uuid::Uuid::new_v4().to_string();
        }
        let fork = || async { self.leases().fork_lease(request.clone()).await };
        Ok(self.retry(fork).await?.leases.into_iter().map(|child| self.guard(child)).collect())
    }

    /// Takes charge of a lease that was acquired some other way.
    pub fn guard(&self, lease: Lease) -> LeaseGuard {
        LeaseGuard {
            client: self.clone(),
            renewal: self.keep_renewed(&lease),
            lease,
            release_on_drop: true,
        }
    }

    /// Renews a lease three times in each TTL, and never releases it.
    pub fn keep_renewed(&self, lease: &Lease) -> Renewal {
        let (refused, refusal) = watch::channel(None);
        // Renewals would make a trace go on for as long as the lease.
        let (client, lease) = (self.clone().in_trace_of(&Default::default()), lease.clone());
        let task = tokio::spawn(async move {
            drop(refused.send(Some(client.renew_until_refused(lease).await)))
        });
        Renewal { refusal, _task: AbortOnDropHandle::new(task) }
    }

    /// Keeps retrying through an outage, since the core gives leases a fresh TTL after one.
    async fn renew_until_refused(mut self, mut lease: Lease) -> Error {
        let period = |lease: &Lease| {
            lease.ttl.and_then(|ttl| Duration::try_from(ttl).ok()).unwrap_or(CALL_TIMEOUT) / 3
        };
        // The lease may already be near its expiry.
        let expiry = lease.expire_time.and_then(|time| SystemTime::try_from(time).ok());
        let left = expiry.and_then(|time| time.duration_since(SystemTime::now()).ok());
        let mut wait = period(&lease).min(left.unwrap_or_default() / 3);
        loop {
            tokio::time::sleep(wait).await;
            let request = RenewLeaseRequest { lease_id: lease.id.clone(), ttl: None };
            let timeout = period(&lease).clamp(LONGEST_RETRY_WAIT, CALL_TIMEOUT);
            let renewed = self.leases().renew_lease(with_timeout(timeout, request)).await;
            wait = match renewed.map_err(Error::from) {
                Ok(renewed) => {
                    lease = renewed.into_inner().lease.unwrap_or(lease);
                    period(&lease)
                }
                Err(error)
                    if error.is_outage()
                        || matches!(error.reason(), None | Some(ErrorReason::Internal)) =>
                {
                    self.reconnect();
                    period(&lease).min(LONGEST_RETRY_WAIT)
                }
                Err(refusal) => return refusal,
            };
        }
    }

    /// Ends a lease, which need not have a guard.
    pub async fn release(&self, request: ReleaseLeaseRequest) -> Result<Lease> {
        let release = || async {
            self.leases().release_lease(with_timeout(RELEASE_TIMEOUT, request.clone())).await
        };
        required(self.retry(release).await?.lease)
    }

    /// Why the sandbox of a lease that has ended is not kept, if it is not. A release is idempotent, so it
    /// succeeds even if the lease had already ended and lost its sandbox.
    pub async fn why_not_kept(&self, lease: &Lease) -> Result<Option<String>> {
        use ResourceState::{Idle, Leased, Parking};
        let request = GetSandboxRequest { sandbox_id: lease.sandbox_id.clone(), with_stats: false };
        let get = || async {
            self.sandboxes().get_sandbox(with_timeout(CALL_TIMEOUT, request.clone())).await
        };
        let sandbox = self.retry(get).await?.sandbox.unwrap_or_default();
        let is_kept = matches!(sandbox.state(), Parking | Idle | Leased);
        Ok((!is_kept).then(|| format!("the sandbox was not kept, as {}", sandbox.state_reason)))
    }

    /// Waits for the releases that dropped guards and acquires have begun.
    pub async fn finish_releases(&self) {
        self.releases.close();
        self.releases.wait().await;
    }
}

impl Renewal {
    /// Resolves when a renewal has been refused, as when the lease has ended.
    pub async fn refused(&self) -> Error {
        let mut refusal = self.refusal.clone();
        let refusal = refusal.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        refusal.unwrap_or_else(|| tonic::Status::cancelled("the renewals have stopped").into())
    }
}

impl LeaseGuard {
    /// Resolves when the lease can no longer be renewed.
    pub async fn lost(&self) -> Error {
        self.renewal.refused().await
    }

    /// Ends the lease. Its sandbox is destroyed in the background.
    pub async fn release(self) -> Result<Lease> {
        self.end(KeepMode::Unspecified, false).await
    }

    /// Ends the lease, and waits until its sandbox is gone.
    pub async fn release_and_wait(self) -> Result<Lease> {
        self.end(KeepMode::Unspecified, true).await
    }

    /// Ends the lease, and keeps its sandbox under its reuse key.
    pub async fn keep(self, mode: KeepMode) -> Result<Lease> {
        self.end(mode, false).await
    }

    /// From now on, a drop only stops the renewals.
    pub fn leave_on_drop(&mut self) {
        self.release_on_drop = false;
    }

    /// Stops renewing, and leaves the lease to be released by someone else or to expire.
    pub fn detach(mut self) -> Lease {
        self.release_on_drop = false;
        std::mem::take(&mut self.lease)
    }

    async fn end(self, keep: KeepMode, wait: bool) -> Result<Lease> {
        let client = self.client.clone();
        let (lease_id, keep) = (self.detach().id, keep.into());
        client.release(ReleaseLeaseRequest { lease_id, keep, wait, ..Default::default() }).await
    }
}

/// The lease as it was when the guard was made.
impl Deref for LeaseGuard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if self.release_on_drop
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let client = self.client.clone();
            let request = ReleaseLeaseRequest { lease_id: self.id.clone(), ..Default::default() };
            self.client.releases.spawn_on(async move { client.release(request).await }, &runtime);
        }
    }
}

pub(crate) fn with_timeout<T>(timeout: Duration, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(timeout);
    request
}

fn required(lease: Option<Lease>) -> Result<Lease> {
    lease.ok_or_else(|| Error::protocol("no lease"))
}
