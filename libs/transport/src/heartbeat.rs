//! Heartbeat messages keep a quiet stream open through proxies, whose idle timeouts ignore HTTP/2
//! pings. They also let the reader tell a quiet stream from a dead connection.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use tonic::metadata::MetadataMap;
use tonic::{Response, Status, Streaming};

/// In a response, the longest silence on its stream, in milliseconds. In a request, asks for that.
pub const HEADER: &str = "leasehold-heartbeat-ms";
/// How many missed heartbeats mean that the connection is dead.
const MAX_MISSED: u32 = 3;

/// The interval that the header gives.
pub fn interval(metadata: &MetadataMap) -> Option<Duration> {
    let millis = metadata.get(HEADER)?.to_str().ok()?.parse().ok();
    millis.filter(|millis| *millis > 0).map(Duration::from_millis)
}

/// Writes the header.
pub fn announce(metadata: &mut MetadataMap, interval: Duration) {
    metadata.insert(HEADER, (interval.as_millis() as u64).into());
}

/// Answers with `replies`, and with a `heartbeat` whenever they have been silent for `interval`.
pub fn respond<T: Send + 'static>(
    replies: BoxStream<'static, Result<T, Status>>,
    interval: Duration,
    heartbeat: fn() -> T,
) -> Response<BoxStream<'static, Result<T, Status>>> {
    let stream = futures::stream::unfold(replies, move |mut replies| async move {
        let next = tokio::time::timeout(interval, replies.next()).await;
        Some((next.unwrap_or_else(|_| Some(Ok(heartbeat())))?, replies))
    });
    let mut response = Response::new(stream.fuse().boxed());
    announce(response.metadata_mut(), interval);
    response
}

/// A stream that fails once it has been silent for longer than its server said it would be.
#[derive(Debug)]
pub struct Watched<T> {
    /// The stream itself.
    pub stream: Streaming<T>,
    longest_silence: Duration,
}

impl<T> Watched<T> {
    /// A server that announced no heartbeats may be silent for ever.
    pub fn new(response: Response<Streaming<T>>) -> Self {
        let interval = interval(response.metadata()).unwrap_or(Duration::MAX);
        Self { stream: response.into_inner(), longest_silence: interval.saturating_mul(MAX_MISSED) }
    }

    /// The next message, heartbeats included.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        let silent = |_| Status::unavailable("the connection has gone silent");
        tokio::time::timeout(self.longest_silence, self.stream.message()).await.map_err(silent)?
    }
}
