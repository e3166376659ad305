//! What a command's stream is still allowed once its timeout has passed. A slow reader uses up none of it.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::Output;
use crate::error::Result;

/// Far more than all the buffers on the way can hold.
const MAX_BYTES: usize = 256 << 20;

pub(super) struct Grace {
    /// `None` if the command has no timeout.
    begins_at: Option<Instant>,
    /// How long it may keep us waiting, in all.
    wait: Duration,
    /// How much more it may send.
    bytes: usize,
}

impl Grace {
    pub(super) fn new(timeout: Option<Duration>, wait: Duration) -> Self {
        Self { begins_at: timeout.map(|timeout| Instant::now() + timeout), wait, bytes: MAX_BYTES }
    }

    /// Waits for `output`. `None` once the grace is used up.
    pub(super) async fn next(
        &mut self,
        output: impl Future<Output = Result<Option<Output>>>,
    ) -> Option<Result<Option<Output>>> {
        let Some(begins_at) = self.begins_at else { return Some(output.await) };
        let waiting_since = begins_at.max(Instant::now());
        let received = timeout_at(waiting_since + self.wait, output).await.ok()?;
        if let (Some(waited), Ok(output)) =
            (Instant::now().checked_duration_since(waiting_since), &received)
        {
            self.wait = self.wait.checked_sub(waited)?;
            self.bytes =
                self.bytes.checked_sub(output.as_ref().map_or(0, Output::encoded_len) + 1)?;
        }
        Some(received)
    }
}
