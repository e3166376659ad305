//! The streams of native sync, as a provider sees them. Packing and unpacking are its job.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use leasehold_proto::provider::v1::sync_in_response::Progress;
use leasehold_proto::provider::v1::{self as wire, sync_in_request, sync_out_response};
use leasehold_workspace::limits::{Budget, ENTRIES_PER_MESSAGE};
use leasehold_workspace::{self as workspace, Entry, RelPath, Rules, Tree};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use crate::{Disconnected, Error, ErrorReason, Ref, Result};

const MAX_CHUNK_BYTES: usize = 1 << 20;

pub(crate) type Sender<T> = mpsc::Sender<Result<T, Status>>;

/// A directory in a sandbox.
#[derive(Debug)]
#[non_exhaustive]
pub struct Place {
    /// The sandbox.
    pub sandbox: Ref,
    /// The path from its work directory.
    pub directory: RelPath,
}

/// One thing that the caller sent in a transfer. Refuse a kind that you do not know as unsupported.
#[non_exhaustive]
pub enum Part {
    /// The next bytes of the archive.
    Archive(Bytes),
    /// More paths to remove.
    Deletions(Vec<RelPath>),
    /// What the archive's SHA-256 must be. Nothing follows.
    Sha256(Bytes),
}

/// What the caller sends into a sandbox.
pub struct ArchiveInput {
    requests: Streaming<wire::SyncInRequest>,
    ready: Option<Sender<wire::SyncInResponse>>,
    deletions: Budget,
}

impl ArchiveInput {
    pub(crate) fn new(
        requests: Streaming<wire::SyncInRequest>,
        ready: Sender<wire::SyncInResponse>,
    ) -> Self {
        Self { requests, ready: Some(ready), deletions: Budget::default() }
    }

    /// The next part. The first call tells the caller to start sending, so first check that the
    /// sandbox runs. A stream that ends before [`Part::Sha256`] is an error.
    pub async fn next(&mut self) -> Result<Part> {
        use sync_in_request::Part as Wire;
        if let Some(ready) = self.ready.take() {
            let progress = Some(Progress::Ready(wire::SyncInReady {}));
            ready.send(Ok(wire::SyncInResponse { progress })).await.or(Err(Disconnected))?;
        }
        let request = self.requests.message().await.ok().flatten();
        match request.ok_or(workspace::Error::Incomplete)?.part {
            Some(Wire::Archive(bytes)) => Ok(Part::Archive(bytes)),
            Some(Wire::Sha256(digest)) => Ok(Part::Sha256(digest)),
            Some(Wire::Deletions(wire::Deletions { paths })) => {
                let paths = parse_paths(&paths, RelPath::parse_entry)?;
                paths.iter().try_for_each(|path| self.deletions.spend(path, 0, &[]))?;
                Ok(Part::Deletions(paths))
            }
            Some(Wire::Start(_)) | None => Err(Error::invalid_request("a part is out of place")),
        }
    }
}

/// Where an archive from a sandbox goes.
#[derive(Debug)]
pub struct ArchiveOutput(pub(crate) Sender<wire::SyncOutResponse>);

impl ArchiveOutput {
    /// Sends the next bytes, and waits while the caller is behind.
    pub async fn send(&self, mut bytes: Bytes) -> Result<(), Disconnected> {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(MAX_CHUNK_BYTES));
            let part = Some(sync_out_response::Part::Archive(chunk));
            self.0.send(Ok(wire::SyncOutResponse { part })).await.or(Err(Disconnected))?;
        }
        Ok(())
    }
}

pub(crate) fn parse_rules(rules: wire::ExcludeRules) -> Result<Rules> {
    let wire::ExcludeRules { excludes, includes, use_ignore_files, default_excludes } = rules;
    let includes = parse_paths(&includes, RelPath::parse_entry)?;
    Ok(Rules { excludes, includes, use_ignore_files, default_excludes, ..Rules::default() })
}

pub(crate) fn scan_responses(tree: Tree) -> impl Stream<Item = wire::ScanResponse> {
    let entries = tree.into_iter().map(|(path, node)| {
        let Entry { path, kind, mode, size, sha256, target } = Entry::new(&path, &node);
        let (path, sha256, target) = (path.into(), sha256.into(), target.into());
        wire::FileEntry { path, kind, mode, size, sha256, target }
    });
    stream::iter(entries).chunks(ENTRIES_PER_MESSAGE).map(|entries| wire::ScanResponse { entries })
}

pub(crate) fn parse_paths(
    paths: &[Bytes],
    parse: fn(&[u8]) -> workspace::Result<RelPath>,
) -> workspace::Result<Vec<RelPath>> {
    paths.iter().map(|path| parse(path)).collect()
}

impl From<workspace::Error> for Error {
    fn from(error: workspace::Error) -> Self {
        let reason = match error {
            workspace::Error::Invalid(_) => ErrorReason::InvalidRequest,
            workspace::Error::Limit(_) => ErrorReason::LimitExceeded,
            workspace::Error::NotFound(_) => ErrorReason::FileNotFound,
            workspace::Error::Incomplete => ErrorReason::DigestMismatch,
            _ => ErrorReason::FileError,
        };
        Self::new(reason, error.to_string())
    }
}
