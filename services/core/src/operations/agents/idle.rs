//! Connections between calls. Each waits in a task of its own, which notices when it ends.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::connection::Connection;
use crate::ids::LeaseId;

/// Longer than a model takes to choose its next command.
const MAX_IDLE_TIME: Duration = Duration::from_secs(120);
const MAX_FOR_A_LEASE: usize = 8;

/// Asks a task for its connection, and for how long that has been idle.
type Claim = oneshot::Sender<oneshot::Sender<(Connection, Duration)>>;

pub(super) struct Idle {
    capacity: usize,
    /// The oldest first. Dropping a claim closes its connection.
    claims: Mutex<VecDeque<(LeaseId, Claim)>>,
}

impl Idle {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, claims: Mutex::default() }
    }

    pub(super) fn put(&self, lease: LeaseId, mut connection: Connection) {
        let (claim, claimed): (Claim, _) = oneshot::channel();
        let mut claims = self.claims.lock();
        claims.retain(|(_, claim)| !claim.is_closed());
        if claims.iter().filter(|(id, _)| *id == lease).count() >= MAX_FOR_A_LEASE {
            return;
        }
        if claims.len() >= self.capacity {
            claims.pop_front();
        }
        claims.push_back((lease, claim));
        let since = Instant::now();
        tokio::spawn(async move {
            let taker = tokio::select! {
                biased;
                () = connection.reader.disturbed() => return,
                () = tokio::time::sleep(MAX_IDLE_TIME) => return,
                taker = claimed => taker,
            };
            if let Ok(taker) = taker {
                _ = taker.send((connection, since.elapsed()));
            }
        });
    }

    pub(super) async fn take(&self, lease: LeaseId) -> Option<(Connection, Duration)> {
        loop {
            let (taker, taken) = oneshot::channel();
            _ = self.claim(lease)?.send(taker);
            if let Ok(connection) = taken.await {
                return Some(connection);
            }
        }
    }

    fn claim(&self, lease: LeaseId) -> Option<Claim> {
        let mut claims = self.claims.lock();
        let index = claims.iter().rposition(|(id, _)| *id == lease)?;
        claims.remove(index).map(|(_, claim)| claim)
    }
}
