//! One caller of the crash test: how it retries a call, and the records that all callers keep.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, SystemTime};

use leasehold_client::v1::{ErrorReason, Lease};
use leasehold_client::{Client, Error};
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tonic::{Response, Status};

use crate::harness::WAIT_TIMEOUT;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Callers start nothing new while a call is older than this, and so the faults pause too. On a busy
/// machine, the load alone can make each step outlast its short claim, and a fork the gap between faults.
const OVERDUE: Duration = Duration::from_secs(15);

/// A time for which a caller was promised a sandbox.
#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) lease: Lease,
    /// What the caller asked for: its tenant, environment and reuse key.
    pub(super) owner: (&'static str, String, String),
    /// When it was told that the lease is active.
    pub(super) from: SystemTime,
    /// The last expiry that it was told of, or when it first asked for the lease to end.
    pub(super) until: SystemTime,
}

#[derive(Default)]
pub(super) struct Records {
    pub(super) grants: Mutex<Vec<Grant>>,
    /// When the delete of each environment was first asked for.
    pub(super) deletes: Mutex<HashMap<String, SystemTime>>,
    /// What callers found wrong in their sandboxes.
    pub(super) violations: Mutex<Vec<String>>,
    pub(super) jobs: AtomicUsize,
    pub(super) syncs: AtomicUsize,
    pub(super) captures: AtomicUsize,
    pub(super) children: AtomicUsize,
    /// Each overdue call holds a clone.
    pub(super) overdue: Arc<()>,
}

pub(super) struct Caller {
    pub(super) tenant: &'static str,
    /// An admin's client of each core.
    pub(super) clients: Vec<Client>,
    /// Whether the sandboxes are real, so that there is work to do in them.
    pub(super) works: bool,
    pub(super) records: Arc<Records>,
    pub(super) rng: StdRng,
}

macro_rules! call {
    ($caller:ident, $service:ident.$method:ident($request:ident)) => {{
        let send = |client: Client| {
            let request = $request.clone();
            async move { client.$service().$method(request).await }
        };
        $caller.call(send).await
    }};
}
pub(super) use call;

impl Caller {
    /// Retries a call through random cores, until one gives a definite answer.
    pub(super) async fn call<T, F>(&mut self, send: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let records = self.records.clone();
        let hold_others = async {
            tokio::time::sleep(OVERDUE).await;
            let _held = records.overdue.clone();
            std::future::pending().await
        };
        tokio::select! { answer = self.retry(send) => answer, never = hold_others => never }
    }

    async fn retry<T, F>(&mut self, send: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (began, granted) = (SystemTime::now(), self.records.grants.lock().len());
        loop {
            let client = self.any_client();
            // The timeout doubles. On a busy machine, a call that is always cancelled never commits, and
            // each repeat of an unfinished fork takes a snapshot of its own.
            let spent = began.elapsed().unwrap_or_default();
            let timeout = (CALL_TIMEOUT + spent).min(WAIT_TIMEOUT.saturating_sub(spent));
            let answer = tokio::time::timeout(timeout, send(client)).await;
            let error = match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")))
            {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => Error::from(status),
            };
            match error.reason() {
                Some(ErrorReason::Internal) => panic!("{error}"),
                None
                | Some(
                    ErrorReason::DatabaseUnavailable
                    | ErrorReason::Conflict
                    | ErrorReason::ShuttingDown,
                ) => {}
                Some(_) => return Err(error),
            }
            let call = std::any::type_name::<T>();
            assert!(
                began.elapsed().unwrap_or_default() < WAIT_TIMEOUT,
                "no {call} for a minute, in which others had {} leases: {error}",
                self.records.grants.lock().len() - granted
            );
            self.pause(10..40).await;
        }
    }

    pub(super) fn any_client(&mut self) -> Client {
        self.clients.choose(&mut self.rng).unwrap().clone()
    }

    pub(super) async fn pause(&mut self, millis: std::ops::Range<u64>) {
        tokio::time::sleep(Duration::from_millis(self.rng.random_range(millis))).await;
    }
}
