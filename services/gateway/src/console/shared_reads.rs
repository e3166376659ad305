//! Lets pages that show the same thing share one call, so that many open pages cost Postgres what one does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use leasehold_client::v1::GetSessionResponse;
use moka::sync::Cache;
use tokio::sync::OnceCell;

use super::failure::Result;

const MIN_AGE: Duration = Duration::from_millis(1500);
const MAX_AGE: Duration = Duration::from_secs(15);
/// An answer is kept this many times as long as it took, so that a slow read runs for a small share of the time.
const REST: u32 = 10;
const MAX_BYTES: u64 = 64 << 20;
const ENTRY_BYTES: usize = 512;

/// A role and a tenant, which are all that the core's answer depends on, and the call.
type Key = (i32, String, (&'static str, Vec<u8>));
type Cell = Arc<OnceCell<(Result<Bytes>, Instant)>>;

pub(super) struct SharedReads(Cache<Key, Cell>);

impl Default for SharedReads {
    fn default() -> Self {
        let size = |(_, _, (_, request)): &Key, cell: &Cell| {
            (ENTRY_BYTES
                + request.len()
                + cell.get().and_then(|(it, _)| it.as_ref().ok()).map_or(0, Bytes::len))
                as u32
        };
        Self(
            Cache::builder()
                .weigher(size)
                .max_capacity(MAX_BYTES)
                .time_to_live(4 * MAX_AGE)
                .build(),
        )
    }
}

impl SharedReads {
    /// A failure is shared too, unless it is that the first caller's session has ended.
    pub(super) async fn get(
        &self,
        caller: &GetSessionResponse,
        call: (&'static str, Vec<u8>),
        wants_fresh: bool,
        read: impl Future<Output = Result<Bytes>>,
    ) -> Result<Bytes> {
        let key = (caller.role, caller.tenant.clone(), call);
        let is_stale = |cell: &Cell| {
            wants_fresh || cell.get().is_some_and(|(_, until)| *until < Instant::now())
        };
        let entry = self.0.entry_by_ref(&key).or_insert_with_if(Cell::default, is_stale);
        let timed = async || match (Instant::now(), read.await) {
            (_, Err(failure)) if failure.is_about_the_session() => Err(failure),
            (began, answer) => {
                Ok((answer, Instant::now() + (began.elapsed() * REST).clamp(MIN_AGE, MAX_AGE)))
            }
        };
        let (cell, was_empty) = (entry.value(), !entry.value().initialized());
        let (answer, _) = cell.get_or_try_init(timed).await?;
        if was_empty && self.0.get(&key).is_some_and(|it| Arc::ptr_eq(&it, cell)) {
            // So that it is weighed with its answer.
            self.0.insert(key, cell.clone());
        }
        answer.clone()
    }
}
