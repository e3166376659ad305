//! Tells a quiet command from a connection that has gone silent.

use std::time::Duration;

use leasehold_proto::v1::HEARTBEAT_HEADER;
use tonic::{Response, Status, Streaming};

/// How many of the server's heartbeats may fail to come.
const MISSED_HEARTBEATS: u32 = 3;

/// A stream that fails once it has been silent for longer than its server said it would be.
#[derive(Debug)]
pub(crate) struct Watched<T> {
    pub(crate) stream: Streaming<T>,
    longest_silence: Duration,
}

impl<T> Watched<T> {
    pub(crate) fn new(response: Response<Streaming<T>>) -> Self {
        let header = response.metadata().get(HEARTBEAT_HEADER);
        let interval = header.and_then(|millis| millis.to_str().ok()?.parse().ok());
        let longest_silence =
            interval.map_or(Duration::MAX, Duration::from_millis).saturating_mul(MISSED_HEARTBEATS);
        Self { stream: response.into_inner(), longest_silence }
    }

    pub(crate) async fn message(&mut self) -> Result<Option<T>, Status> {
        let silent = |_| Status::unavailable("the connection to Leasehold has gone silent");
        tokio::time::timeout(self.longest_silence, self.stream.message()).await.map_err(silent)?
    }
}
