//! Follows a detached command's output, and reconnects after restarts of the core or the worker.

use leasehold_proto::v1::attach_exec_response::Output as Sent;
use leasehold_proto::v1::{AttachExecRequest, AttachExecResponse, ErrorReason};
use leasehold_transport::heartbeat::Watched;

use crate::reconnect::Reconnection;
use crate::{Client, Error, Output, Result};

/// A detached command's output, each byte once. Dropping it leaves the command alone.
#[derive(Debug)]
pub struct Attachment {
    client: Client,
    /// Its offsets advance as output arrives.
    position: AttachExecRequest,
    responses: Option<Watched<AttachExecResponse>>,
}

impl Client {
    /// Attaches at the request's offsets. After a disconnect, it resumes where it left off.
    pub async fn attach(&self, request: AttachExecRequest) -> Result<Attachment> {
        let responses = Watched::new(self.execs().attach_exec(request.clone()).await?);
        Ok(Attachment { client: self.clone(), position: request, responses: Some(responses) })
    }
}

impl Attachment {
    /// The next chunk, gap or result. It fails if the server stays away for two minutes.
    pub async fn next(&mut self) -> Result<Output> {
        let mut reconnection = Reconnection::new();
        loop {
            let error = match self.receive().await {
                Ok(output) => return Ok(output),
                Err(error) => error,
            };
            self.responses = None;
            let is_worker_down = matches!(
                error.reason(),
                Some(ErrorReason::WorkerNotReady | ErrorReason::ProviderUnavailable)
            );
            if !(error.is_outage() || is_worker_down) {
                return Err(error);
            }
            reconnection.pause(error).await?;
        }
    }

    /// The request that would carry on from here.
    pub fn position(&self) -> &AttachExecRequest {
        &self.position
    }

    async fn receive(&mut self) -> Result<Output> {
        let responses = match &mut self.responses {
            Some(responses) => responses,
            none => {
                self.client.reconnect();
                none.insert(Watched::new(
                    self.client.execs().attach_exec(self.position.clone()).await?,
                ))
            }
        };
        loop {
            let response =
                responses.message().await?.ok_or_else(|| Error::protocol("no result"))?;
            let AttachExecRequest { stdout_offset, stderr_offset, .. } = &mut self.position;
            let (offset, size, output) = match response.output {
                Some(Sent::Stdout(heartbeat)) if heartbeat.is_empty() => continue,
                Some(Sent::Stdout(bytes)) => {
                    (stdout_offset, bytes.len() as u64, Output::Stdout(bytes))
                }
                Some(Sent::Stderr(bytes)) => {
                    (stderr_offset, bytes.len() as u64, Output::Stderr(bytes))
                }
                Some(Sent::StdoutGap(size)) => (stdout_offset, size, Output::StdoutGap(size)),
                Some(Sent::StderrGap(size)) => (stderr_offset, size, Output::StderrGap(size)),
                Some(Sent::Result(result)) => return Ok(Output::Result(result)),
                None => continue,
            };
            *offset = offset.saturating_add(size);
            return Ok(output);
        }
    }
}
