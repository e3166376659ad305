//! Changes in a directory, as a stream or by asking from time to time.

use std::time::Duration;

use leasehold_client::transport::heartbeat::Watched;
use leasehold_client::v1::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::envd::Sandbox;
use super::failure::{Failure, Kind, Result};
use super::{call, connect};
use crate::body::Response;

/// Enough to take all that a watch holds.
const MAX_READS: usize = 33;
/// Past this, the rest waits for the next call.
const MAX_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
pub(super) struct NewWatch {
    #[serde(default)]
    path: String,
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Watcher {
    watcher_id: String,
}

impl Sandbox {
    fn watching(&self, NewWatch { path, recursive }: NewWatch) -> WatchFilesRequest {
        WatchFilesRequest {
            lease_id: self.lease_id.clone(),
            path: self.resolve(&path),
            recursive,
            user: self.user.clone(),
        }
    }

    pub(super) async fn watch(self, new: NewWatch, timeout: Option<Duration>) -> Result<Response> {
        let mut changes = Watched::new(self.client.files().watch_files(self.watching(new)).await?);
        let events = async_stream::try_stream! {
            changes.message().await?;
            yield json!({"start": {}});
            while let Some(response) = changes.message().await? {
                for change in response.events {
                    let event = event(change)?;
                    yield json!({"filesystem": event});
                }
            }
        };
        Ok(connect::stream(events, json!({"keepalive": {}}), timeout))
    }

    pub(super) async fn create_watcher(&self, new: NewWatch) -> Result<Value> {
        let watch_id = format!("e2b-{}", uuid::Uuid::new_v4().simple());
        call!(
            self.client,
            files.create_watch(CreateWatchRequest {
                watch_id: watch_id.clone(),
                watch: Some(self.watching(new))
            })
        )?;
        Ok(json!({"watcherId": watch_id}))
    }

    pub(super) async fn read_watcher(&self, Watcher { watcher_id }: Watcher) -> Result<Value> {
        let (request, mut changes) = (
            ReadWatchRequest { lease_id: self.lease_id.clone(), watch_id: watcher_id },
            Vec::new(),
        );
        for _ in 0..MAX_READS {
            let read = match self.client.files().read_watch(request.clone()).await {
                // What has been taken would be lost. The next call gets the error.
                Err(_) if !changes.is_empty() => break,
                read => read?.into_inner(),
            };
            let is_last = read.events.is_empty();
            changes.extend(read.events);
            let size = |it: &FileEvent| size_of::<FileEvent>() + it.path.len();
            if is_last || changes.iter().map(size).sum::<usize>() > MAX_BYTES {
                break;
            }
        }
        Ok(json!({"events": changes.into_iter().map(event).collect::<Result<Vec<_>>>()?}))
    }

    pub(super) async fn remove_watcher(&self, Watcher { watcher_id }: Watcher) -> Result<Value> {
        let request = RemoveWatchRequest { lease_id: self.lease_id.clone(), watch_id: watcher_id };
        self.client.files().remove_watch(request).await?;
        Ok(json!({}))
    }
}

fn event(change: FileEvent) -> Result<Value> {
    let kind = match change.kind() {
        FileEventKind::Created => "EVENT_TYPE_CREATE",
        FileEventKind::Written => "EVENT_TYPE_WRITE",
        FileEventKind::Removed if change.moved => "EVENT_TYPE_RENAME",
        FileEventKind::Removed => "EVENT_TYPE_REMOVE",
        FileEventKind::Attributes => "EVENT_TYPE_CHMOD",
        FileEventKind::Overflow | FileEventKind::Unspecified => {
            return Err(Failure::new(
                Kind::Internal,
                "changes came faster than they were read, and some are lost; list the directory again",
            ));
        }
    };
    Ok(json!({"name": change.path, "type": kind}))
}
