//! Keeps a quiet command's stream alive through proxies that close what carries no data. They do not
//! count HTTP/2 pings. It also lets a caller tell a quiet command from a dead connection.

use std::time::Duration;

use futures::StreamExt;
use leasehold_proto::v1::HEARTBEAT_HEADER;
use tonic::Response;

use super::{Replies, Reply};

/// Answers with `replies`, and with `heartbeat` whenever they have been silent for `interval`.
pub(super) fn with_heartbeats<T: Clone + Send + 'static>(
    mut replies: Replies<T>,
    interval: Duration,
    heartbeat: T,
) -> Reply<Replies<T>> {
    let stream = async_stream::stream! {
        loop {
            match tokio::time::timeout(interval, replies.next()).await {
                Ok(Some(reply)) => yield reply,
                Ok(None) => break,
                Err(_) => yield Ok(heartbeat.clone()),
            }
        }
    };
    let mut response = Response::new(stream.boxed());
    response.metadata_mut().insert(HEARTBEAT_HEADER, (interval.as_millis() as u64).into());
    Ok(response)
}
