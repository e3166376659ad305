//! Listing a sandbox's trees, and packing them.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use leasehold_proto::provider::v1::Capability;
use leasehold_proto::v1::sync_out_response::Part;
use leasehold_proto::v1::*;
use leasehold_workspace::limits::{ENTRIES_PER_MESSAGE, MAX_BYTES, MAX_ENTRIES};
use leasehold_workspace::{Entry, Matcher, RelPath, Rules};

use super::{Files, Outbound, script};
use crate::error::Result;
use crate::operations::agents::Request;
use crate::operations::sandbox_calls::Items;
use crate::store::leases::Lease;
use crate::workers::CallError;

/// Room for the messages that have no entry.
pub(super) const MAX_LISTED: u64 = MAX_ENTRIES + 100;
/// Room for the headers of the largest tree.
const MAX_ARCHIVE_BYTES: u64 = MAX_BYTES + MAX_ENTRIES * 4096;

impl Files {
    /// `directory` and `rules` are the request's.
    pub(crate) async fn scan(
        self: &Arc<Self>,
        lease: &Lease,
        request: ScanRequest,
        directory: RelPath,
        rules: Rules,
    ) -> Result<Items<ScanResponse>> {
        Matcher::new(&rules)?;
        let responses = match self.agents.connect(lease).await? {
            Ok(agent) => agent.stream(Request::Scan(request)).await?,
            Err(_) if self.worker_can(lease, Capability::Scan).await? => {
                let open = || self.workers.scan(lease.sandbox(), &directory, &rules);
                scan_responses(self.native(lease, open).await?)
            }
            Err(_) => {
                let shell = self.shell(lease, Capability::Scan).await?;
                scan_responses(script::scan(shell, directory, rules))
            }
        };
        Ok(self.bounded(lease, responses, MAX_LISTED, |it| it.entries.len() as u64))
    }

    pub(crate) async fn push_record(
        &self,
        lease: &Lease,
        request: ReadPushRecordRequest,
    ) -> Result<Items<ReadPushRecordResponse>> {
        let Ok(agent) = self.agents.connect(lease).await? else {
            return Ok(stream::empty().boxed());
        };
        let responses = agent.stream(Request::ReadPushRecord(request)).await?;
        Ok(self.bounded(lease, responses, MAX_LISTED, |it: &ReadPushRecordResponse| {
            it.entries.len() as u64
        }))
    }

    /// `directory` and `paths` are the request's.
    pub(crate) async fn sync_out(
        self: &Arc<Self>,
        lease: &Lease,
        mut request: SyncOutRequest,
        directory: RelPath,
        paths: Vec<RelPath>,
    ) -> Result<Items<SyncOutResponse>> {
        let (paths, only_files) = (outermost(paths), request.only_files);
        let (is_native, has_root) =
            (self.worker_can(lease, Capability::SyncOut).await?, !request.root.is_empty());
        let agent = match is_native && !has_root && !only_files {
            true => None,
            false => Some(self.agents.connect(lease).await?),
        };
        let responses = match agent {
            Some(Ok(agent)) => {
                request.paths = paths.iter().map(|path| path.as_bytes().to_vec().into()).collect();
                agent.stream(Request::SyncOut(request)).await?
            }
            Some(Err(absent)) if has_root => return Err(absent.into()),
            // Without commands, nothing can remove a file meanwhile.
            _ if is_native && !(only_files && self.worker_can(lease, Capability::Exec).await?) => {
                let open = || self.workers.sync_out(lease.sandbox(), &directory, &paths);
                self.native(lease, open).await?.map_ok(sync_out_response).boxed()
            }
            _ => {
                let shell = self.shell(lease, Capability::SyncOut).await?;
                script::sync_out(shell, &directory, &paths, only_files)
                    .map_ok(sync_out_response)
                    .boxed()
            }
        };
        Ok(self.bounded(lease, responses, MAX_ARCHIVE_BYTES, |it| match &it.part {
            Some(Part::Archive(bytes)) => bytes.len().max(512) as u64,
            _ => 1 << 20,
        }))
    }

    async fn native<T: Send + 'static, F>(
        &self,
        lease: &Lease,
        open: impl Fn() -> F,
    ) -> Result<Items<T>>
    where
        F: Future<Output = Result<BoxStream<'static, Result<T, CallError>>, CallError>>,
    {
        let items = self.calls.while_active(lease, self.calls.call(lease, open)).await?;
        let held = Arc::new((self.calls.clone(), lease.clone()));
        let handle = move |error| {
            let held = held.clone();
            async move { Err(held.0.handle_failure(&held.1, error).await) }
        };
        Ok(items.or_else(handle).boxed())
    }
}

fn scan_responses(batches: Items<Vec<Entry>>) -> Items<ScanResponse> {
    let responses = |batch: Vec<Entry>| {
        let chunks = stream::iter(batch).map(FileEntry::from).chunks(ENTRIES_PER_MESSAGE);
        chunks.map(|entries| Ok(ScanResponse { entries, ..ScanResponse::default() }))
    };
    batches.map_ok(responses).try_flatten().boxed()
}

fn sync_out_response(part: Outbound) -> SyncOutResponse {
    let part = match part {
        Outbound::Archive(bytes) => Part::Archive(bytes),
        Outbound::Sha256(digest) => Part::Sha256(digest),
    };
    SyncOutResponse { part: Some(part) }
}

/// Drops the paths that others cover, so that nothing is packed twice. None at all means the root.
fn outermost(paths: Vec<RelPath>) -> Vec<RelPath> {
    let all = BTreeSet::from_iter(paths);
    if all.first().is_none_or(RelPath::is_root) {
        return vec![RelPath::default()];
    }
    all.iter().filter(|path| !path.ancestors().any(|dir| all.contains(dir))).cloned().collect()
}
