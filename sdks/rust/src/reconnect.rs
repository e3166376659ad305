//! When to reopen a broken stream, and when to give up.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, Result};

/// How long to keep retrying. A connection that lasted this long resets the deadline.
const TIMEOUT: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Reconnection {
    tried_at: Instant,
    deadline: Option<Instant>,
}

impl Reconnection {
    pub(crate) fn new() -> Self {
        Self { tried_at: Instant::now(), deadline: None }
    }

    /// Waits until the next try, or returns `error` if the deadline has passed.
    pub(crate) async fn pause(&mut self, error: Error) -> Result<()> {
        if self.tried_at.elapsed() > TIMEOUT {
            self.deadline = None;
        }
        if Instant::now() > *self.deadline.get_or_insert(Instant::now() + TIMEOUT) {
            return Err(error);
        }
        tokio::time::sleep(PAUSE).await;
        self.tried_at = Instant::now();
        Ok(())
    }
}
