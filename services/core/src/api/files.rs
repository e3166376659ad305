//! `FileService`.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use leasehold_proto::v1::file_service_server::FileService;
use leasehold_proto::v1::*;
use leasehold_workspace::limits::Budget;
use leasehold_workspace::{self as workspace, Entry, RelPath, Rules};
use tonic::{Request, Status, Streaming};

use super::call::Call;
use super::{Api, Replies, Reply, reply};
use crate::error::{Error, Result};
use crate::operations::files::{Inbound, Items, Outbound, STALL_TIMEOUT};

const MAX_CHUNK_BYTES: usize = 1 << 20;
const MAX_COMMANDS: usize = 100;
/// With the longest paths and targets, this many entries are still under 1 MiB.
const ENTRIES_PER_MESSAGE: usize = 128;

#[tonic::async_trait]
impl FileService for Api {
    type SyncOutStream = Replies<SyncOutResponse>;
    type ScanStream = Replies<ScanResponse>;

    async fn sync_in(&self, request: Request<Streaming<SyncInRequest>>) -> Reply<SyncInResponse> {
        let (call, mut requests) = Call::split(request)?;
        let Ok(sync_in_request::Part::Start(start)) = next_part(&mut requests).await else {
            return Err(Error::invalid("start", "must be the first message").into());
        };
        let directory = path("directory", &start.directory, RelPath::parse)?;
        if start.commands.len() > MAX_COMMANDS {
            return Err(
                Error::invalid("commands", format!("must be at most {MAX_COMMANDS}")).into()
            );
        }
        let lease = self.active_lease(&call, &start.lease_id).await?;
        let mut commands = Vec::new();
        for mut command in start.commands {
            if command.cwd.is_empty() {
                let not_text =
                    |_| Error::invalid("directory", "must be UTF-8 for commands to start in it");
                command.cwd = str::from_utf8(directory.as_bytes()).map_err(not_text)?.to_owned();
            }
            commands.push(self.command(&call, &start.lease_id, Some(command)).await?.1);
        }
        self.files.sync_in(&lease, directory, inbound(requests), commands).await?;
        reply(SyncInResponse {})
    }

    async fn sync_out(&self, request: Request<SyncOutRequest>) -> Reply<Self::SyncOutStream> {
        let (call, request) = Call::split(request)?;
        let directory = path("directory", &request.directory, RelPath::parse)?;
        let paths = paths("paths", &request.paths, RelPath::parse)?;
        let lease = self.active_lease(&call, &request.lease_id).await?;
        let response = |part| SyncOutResponse {
            part: Some(match part {
                Outbound::Archive(bytes) => sync_out_response::Part::Archive(bytes),
                Outbound::Sha256(digest) => sync_out_response::Part::Sha256(digest),
            }),
        };
        let parts = self.files.sync_out(&lease, directory, paths).await?;
        reply(parts.map_ok(response).map_err(Status::from).boxed())
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Reply<Self::ScanStream> {
        let (call, request) = Call::split(request)?;
        let directory = path("directory", &request.directory, RelPath::parse)?;
        let ExcludeRules { excludes, includes, use_ignore_files, default_excludes } =
            request.rules.unwrap_or_default();
        let includes = paths("includes", &includes, RelPath::parse_entry)?;
        let rules =
            Rules { excludes, includes, use_ignore_files, default_excludes, ..Rules::default() };
        let lease = self.active_lease(&call, &request.lease_id).await?;
        let responses = |batch: Vec<Entry>| {
            let chunks = stream::iter(batch).map(file_entry).chunks(ENTRIES_PER_MESSAGE);
            chunks.map(|entries| Ok(ScanResponse { entries }))
        };
        let batches = self.files.scan(&lease, directory, rules).await?;
        reply(batches.map_err(Status::from).map_ok(responses).try_flatten().boxed())
    }

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Reply<ReadFileResponse> {
        let (call, request) = Call::split(request)?;
        let path = path("path", request.path.as_bytes(), RelPath::parse_entry)?;
        let lease = self.active_lease(&call, &request.lease_id).await?;
        let (content, mode) = self.files.read_file(&lease, path).await?;
        reply(ReadFileResponse { content, mode })
    }

    async fn write_file(&self, request: Request<WriteFileRequest>) -> Reply<WriteFileResponse> {
        let (call, request) = Call::split(request)?;
        let path = path("path", request.path.as_bytes(), RelPath::parse_entry)?;
        let mode = match request.mode {
            0 => 0o644,
            mode @ ..=0o777 => mode,
            _ => return Err(Error::invalid("mode", "must be at most 0777, which is 511").into()),
        };
        let lease = self.active_lease(&call, &request.lease_id).await?;
        self.files.write_file(&lease, path, &request.content, mode).await?;
        reply(WriteFileResponse {})
    }
}

/// A caller that ends, breaks or stalls its stream has cut the transfer.
async fn next_part(requests: &mut Streaming<SyncInRequest>) -> Result<sync_in_request::Part> {
    match tokio::time::timeout(STALL_TIMEOUT, requests.message()).await {
        Ok(Ok(Some(SyncInRequest { part: Some(part) }))) => Ok(part),
        _ => Err(workspace::Error::Incomplete.into()),
    }
}

fn inbound(mut requests: Streaming<SyncInRequest>) -> Items<Inbound> {
    use sync_in_request::Part;
    Box::pin(async_stream::try_stream! {
        let mut budget = Budget::default();
        let digest = loop {
            match next_part(&mut requests).await? {
                Part::Start(_) => Err(Error::invalid("start", "can be sent only once"))?,
                Part::Archive(bytes) if bytes.len() > MAX_CHUNK_BYTES => {
                    Err(Error::invalid("archive", "must come in chunks of at most 1 MiB"))?;
                }
                Part::Archive(bytes) => yield Inbound::Archive(bytes),
                Part::Deletions(deletions) => {
                    let deletions = paths("deletions", &deletions.paths, RelPath::parse_entry)?;
                    deletions.iter().try_for_each(|path| budget.spend(path, 0, &[]))?;
                    yield Inbound::Deletions(deletions);
                }
                Part::Sha256(digest) => break digest,
            }
        };
        yield Inbound::Sha256(digest);
    })
}

type Parser = fn(&[u8]) -> workspace::Result<RelPath>;

fn path(field: &str, bytes: &[u8], parse: Parser) -> Result<RelPath> {
    let problem = |error| format!("must be relative to the lease's work_dir: {error}");
    parse(bytes).map_err(|error| Error::invalid(field, problem(error)))
}

fn paths(field: &str, all: &[Bytes], parse: Parser) -> Result<Vec<RelPath>> {
    all.iter().map(|bytes| path(field, bytes, parse)).collect()
}

fn file_entry(Entry { path, kind, mode, size, sha256, target }: Entry) -> FileEntry {
    FileEntry { path: path.into(), sha256: sha256.into(), target: target.into(), kind, mode, size }
}
