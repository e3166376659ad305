//! The streams of native sync, as a provider sees them. Packing and unpacking are its job.

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use leasehold_proto::provider::v1::sync_in_response::Progress;
use leasehold_proto::provider::v1::{self as wire, sync_in_request, sync_out_response};
use leasehold_workspace::limits::Budget;
use leasehold_workspace::{self as workspace, Entry, RelPath, Rules};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use tracing::Instrument;

use crate::service::{Service, logged, subject};
use crate::{Disconnected, Error, ErrorReason, Provider, Ref, Result, Scope};

const MAX_CHUNK_BYTES: usize = 1 << 20;
const QUEUED_CHUNKS: usize = 2;
/// With the longest paths and targets, this many entries are still under 1 MiB.
const ENTRIES_PER_MESSAGE: usize = 128;

pub(crate) type Responses<T> = BoxStream<'static, Result<T, Status>>;
type Sender<T> = mpsc::Sender<Result<T, Status>>;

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
    /// The next part. The first call tells the caller to begin, so check before it that the sandbox
    /// runs. A stream that ends before [`Part::Sha256`] is an error.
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
pub struct ArchiveOutput(Sender<wire::SyncOutResponse>);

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

impl<P: Provider> Service<P> {
    async fn place(&self, place: Option<wire::Place>) -> Result<(Scope<P::Config>, Place)> {
        let wire::Place { scope, sandbox, directory } = place.unwrap_or_default();
        let scope = self.scope(scope).await?;
        let sandbox = subject("sandbox", sandbox)?;
        Ok((scope, Place { sandbox, directory: RelPath::parse(&directory)? }))
    }

    pub(crate) fn unpack(
        self,
        mut requests: Streaming<wire::SyncInRequest>,
    ) -> Responses<wire::SyncInResponse> {
        respond(|ready| async move {
            let first = requests.message().await.ok().flatten().and_then(|request| request.part);
            let Some(sync_in_request::Part::Start(place)) = first else {
                return Err(Error::invalid_request("a transfer must begin with `start`"));
            };
            let (scope, place) = self.place(Some(place)).await?;
            let input = ArchiveInput { requests, ready: Some(ready), deletions: Budget::default() };
            self.0.sync_in(scope, place, input).await?;
            Ok(wire::SyncInResponse { progress: Some(Progress::Done(wire::SyncInDone {})) })
        })
    }

    pub(crate) fn pack(self, request: wire::SyncOutRequest) -> Responses<wire::SyncOutResponse> {
        respond(|output| async move {
            let (scope, place) = self.place(request.place).await?;
            let paths = parse_paths(&request.paths, RelPath::parse)?;
            let digest = self.0.sync_out(scope, place, paths, ArchiveOutput(output)).await?;
            let part = Some(sync_out_response::Part::Sha256(digest.to_vec().into()));
            Ok(wire::SyncOutResponse { part })
        })
    }

    pub(crate) async fn list_tree(
        &self,
        request: wire::ScanRequest,
    ) -> Result<Responses<wire::ScanResponse>> {
        let (scope, place) = self.place(request.place).await?;
        let wire::ExcludeRules { excludes, includes, use_ignore_files, default_excludes } =
            request.rules.unwrap_or_default();
        let includes = parse_paths(&includes, RelPath::parse_entry)?;
        let rules =
            Rules { excludes, includes, use_ignore_files, default_excludes, ..Rules::default() };
        let entries = self.0.scan(scope, place, rules).await?.into_iter().map(|(path, node)| {
            let Entry { path, kind, mode, size, sha256, target } = Entry::new(&path, &node);
            let (path, sha256, target) = (path.into(), sha256.into(), target.into());
            wire::FileEntry { path, kind, mode, size, sha256, target }
        });
        let messages = stream::iter(entries).chunks(ENTRIES_PER_MESSAGE);
        Ok(messages.map(|entries| Ok(wire::ScanResponse { entries })).boxed())
    }
}

/// Streams what `call` sends, and then what it returns. It is dropped if the caller goes away.
fn respond<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    call: impl FnOnce(Sender<T>) -> F,
) -> Responses<T> {
    let (sender, responses) = mpsc::channel(QUEUED_CHUNKS);
    let call = logged(call(sender.clone())).in_current_span();
    tokio::spawn(async move {
        tokio::select! {
            last = call => drop(sender.send(last).await),
            () = sender.closed() => {}
        }
    });
    ReceiverStream::new(responses).boxed()
}

fn parse_paths(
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
