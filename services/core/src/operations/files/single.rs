//! The calls on single files and directories. The agent makes them, and this checks its answers.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use leasehold_proto::v1::download_file_response::Part;
use leasehold_proto::v1::*;
use leasehold_workspace::RelPath;
use prost::Message;

use super::trees::MAX_LISTED;
use super::{Files, STALL_TIMEOUT};
use crate::error::Result;
use crate::operations::agents::{Request, Writer, failed};
use crate::operations::sandbox_calls::Items;
use crate::store::leases::Lease;

/// How much longer than its size a file may prove to be, as one in `/proc` or a log does.
const MAX_GROWTH_BYTES: u64 = 1 << 30;

impl Files {
    pub(crate) async fn read(
        self: &Arc<Self>,
        lease: &Lease,
        request: ReadFileRequest,
    ) -> Result<ReadFileResponse> {
        let is_plain = request.offset == 0 && request.length == 0 && request.user.is_empty();
        match self.agents.connect(lease).await? {
            Ok(agent) => agent.ask(Request::ReadFile(request)).await,
            Err(_) if is_plain && let Some(path) = in_work_dir(lease, &request.path) => {
                self.read_as_archive(lease, path).await
            }
            Err(absent) => Err(absent.into()),
        }
    }

    pub(crate) async fn write(
        self: &Arc<Self>,
        lease: &Lease,
        request: WriteFileRequest,
    ) -> Result<Option<FileInfo>> {
        let is_plain = !request.append && request.user.is_empty();
        match self.agents.connect(lease).await? {
            Ok(agent) => Ok(checked(agent.ask(Request::WriteFile(request)).await?)),
            Err(_) if is_plain && let Some(path) = in_work_dir(lease, &request.path) => self
                .write_as_archive(lease, path, &request.content, request.mode)
                .await
                .map(|()| None),
            Err(absent) => Err(absent.into()),
        }
    }

    /// `rest` is what follows `start`.
    pub(crate) async fn upload(
        &self,
        lease: &Lease,
        start: WriteFileRequest,
        mut rest: Items<UploadFileRequest>,
    ) -> Result<Option<FileInfo>> {
        let call = self.agents.connect(lease).await??.begin(Request::UploadFile(start)).await?;
        let feed = async move |agent: &mut Writer| {
            while let Some(request) = rest.try_next().await? {
                agent.send(&request).await;
            }
            Ok(())
        };
        Ok(checked(call.feed(feed).await?))
    }

    /// Makes a call whose response is one `FileInfo`, which in each is the first field.
    pub(crate) async fn describe(
        &self,
        lease: &Lease,
        request: Request,
    ) -> Result<Option<FileInfo>> {
        Ok(checked(self.agents.ask(lease, request).await?))
    }

    pub(crate) async fn download(
        &self,
        lease: &Lease,
        request: DownloadFileRequest,
    ) -> Result<Items<DownloadFileResponse>> {
        let mut responses = self.agents.stream(lease, Request::DownloadFile(request)).await?;
        let Some(DownloadFileResponse { part: Some(Part::File(mut file)) }) =
            responses.try_next().await?
        else {
            return Err(failed("did not describe the file"));
        };
        check_time(&mut file);
        let limit = file.size.saturating_add(MAX_GROWTH_BYTES);
        let content = responses.and_then(async |response| match response.part {
            Some(Part::Content(_)) => Ok(response),
            _ => Err(failed("sent something other than content")),
        });
        let first =
            stream::once(async { Ok(DownloadFileResponse { part: Some(Part::File(file)) }) });
        Ok(self.bounded(lease, first.chain(content).boxed(), limit, |it| it.encoded_len() as u64))
    }

    pub(crate) async fn list(
        &self,
        lease: &Lease,
        request: ListFilesRequest,
    ) -> Result<Items<ListFilesResponse>> {
        let responses = self.agents.stream(lease, Request::ListFiles(request)).await?;
        let check = |mut response: ListFilesResponse| {
            response.files.iter_mut().for_each(check_time);
            response
        };
        Ok(self.bounded(lease, responses.map_ok(check).boxed(), MAX_LISTED, |it| {
            it.files.len() as u64
        }))
    }

    pub(crate) async fn watch(
        &self,
        lease: &Lease,
        request: WatchFilesRequest,
    ) -> Result<Items<WatchFilesResponse>> {
        let responses = self.agents.stream(lease, Request::WatchFiles(request)).await?;
        Ok(self.calls.until_lease_end(lease, STALL_TIMEOUT, responses))
    }
}

fn in_work_dir(lease: &Lease, path: &str) -> Option<RelPath> {
    let below = path.strip_prefix(&lease.work_dir).and_then(|rest| rest.strip_prefix('/'));
    RelPath::parse_entry(below.unwrap_or(path).as_bytes()).ok()
}

fn checked(StatFileResponse { mut file }: StatFileResponse) -> Option<FileInfo> {
    file.iter_mut().for_each(check_time);
    file
}

/// A file can have a time that a caller's code could not print.
fn check_time(file: &mut FileInfo) {
    file.modify_time.take_if(|time| crate::timestamps::decode(*time).is_none());
}
