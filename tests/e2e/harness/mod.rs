//! Real deployments for tests: a throwaway Postgres, and cores and workers as processes.
//!
//! Only a provider's [`Backend`] is simulated, to produce faults on demand.

pub(crate) mod backend;
mod backend_service;
mod deployment;
mod link;
pub(crate) mod plugin;
mod process;
mod proxy;
mod wire;
pub(crate) mod workers;

use std::time::{Duration, Instant};

use leasehold_client::v1::{AcquireLeaseRequest, ErrorReason};
use leasehold_transport::{Address, ClientSecurity};
use tonic::transport::Channel;

pub(crate) use self::backend::{Backend, Behavior, Gate, Op};
pub(crate) use self::deployment::Deployment;
pub(crate) use self::link::{Link, socket_of};
pub(crate) use self::process::{Outcome, Process, leasehold, scratch};
pub(crate) use self::wire::Wire;
pub(crate) use self::workers::{Local, Simulated, Worker};

/// How long a condition may take on a machine under heavy load.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Waits until `condition` holds. `what` completes "gave up waiting until ...".
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(15)).await;
    }
}

/// A channel to a server on this machine, which connects on first use.
pub(crate) fn dial(address: &Address) -> Channel {
    address.dialer(&ClientSecurity::default()).unwrap().channel()
}

pub(crate) fn request(environment: &str) -> AcquireLeaseRequest {
    AcquireLeaseRequest { environment: environment.into(), ..Default::default() }
}

pub(crate) fn time(timestamp: Option<prost_types::Timestamp>) -> std::time::SystemTime {
    timestamp.unwrap().try_into().unwrap()
}

/// The reason of a call's failure.
#[track_caller]
pub(crate) fn reason<T: std::fmt::Debug>(
    outcome: Result<T, impl Into<leasehold_client::Error>>,
) -> ErrorReason {
    let error = outcome.map_err(Into::into).expect_err("the call should have failed");
    error.reason().unwrap_or_else(|| panic!("no reason in: {error}"))
}
