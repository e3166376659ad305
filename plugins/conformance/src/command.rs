//! One Exec call. Whatever a check does with it, the order and size of its messages are checked.

use futures::{StreamExt, stream};
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::exec_result::Status as Exit;
use leasehold_proto::provider::v1::{self as pb};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::assert::{Checked, Expect, ensure, failed};
use crate::worker::Worker;

pub(crate) const MAX_CHUNK_BYTES: usize = 1 << 20;
/// More than any check asks a worker to send.
pub(crate) const MAX_KEPT_BYTES: usize = 64 << 20;

/// A command that has started, and what it has written so far. Dropping it cancels the call.
pub(crate) struct Command {
    responses: Streaming<pb::ExecResponse>,
    requests: Option<mpsc::UnboundedSender<Input>>,
    worker: Worker,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
}

impl Command {
    pub(crate) async fn start(worker: &Worker, start: pb::ExecStart) -> Result<Self, Status> {
        let (requests, later) = mpsc::unbounded_channel();
        let inputs = stream::iter([Input::Start(start)]).chain(UnboundedReceiverStream::new(later));
        let started = async {
            let messages = inputs.map(|input| pb::ExecRequest { input: Some(input) });
            let mut responses = worker.connect().exec(messages).await?.into_inner();
            match responses.message().await?.and_then(|first| first.output) {
                Some(Output::Started(_)) => Ok(responses),
                _ => Err(Status::unknown("the stream did not begin with `started`")),
            }
        };
        let responses = worker.with_timeout(started).await?;
        let (stdout, stderr) = Default::default();
        Ok(Self { responses, requests: Some(requests), worker: worker.clone(), stdout, stderr })
    }

    /// If the call has ended, the next read says how.
    pub(crate) fn send(&self, input: Input) {
        if let Some(requests) = &self.requests {
            _ = requests.send(input);
        }
    }

    pub(crate) fn write(&self, bytes: impl AsRef<[u8]>) {
        for chunk in bytes.as_ref().chunks(MAX_CHUNK_BYTES / 4) {
            self.send(Input::Stdin(chunk.to_vec().into()));
        }
    }

    pub(crate) fn close_stdin(&self) {
        self.send(Input::CloseStdin(pb::CloseStdin {}));
    }

    pub(crate) fn end_requests(&mut self) {
        self.requests = None;
    }

    /// The next message, unchecked.
    pub(crate) async fn next(&mut self) -> Result<Option<Output>, Status> {
        Ok(self.worker.with_timeout(self.responses.message()).await?.and_then(|it| it.output))
    }

    /// Reads one message, which may be the result.
    pub(crate) async fn read(&mut self) -> Checked<Option<pb::ExecResult>> {
        let (kept, chunk) = match self.next().await.succeeds("Exec")? {
            Some(Output::Stdout(chunk)) => (&mut self.stdout, chunk),
            Some(Output::Stderr(chunk)) => (&mut self.stderr, chunk),
            Some(Output::Result(result)) => {
                let after = self.next().await.succeeds("Exec")?;
                ensure(after.is_none(), "nothing after the result", after)?;
                ensure(result.status.is_some(), "an exit code or a signal", result)?;
                return Ok(Some(result));
            }
            Some(Output::Draining(_)) => return Ok(None),
            Some(Output::Started(_)) => return Err(failed("one `started`", "a second")),
            None => return Err(failed("a result", "the end of the stream")),
        };
        ensure(chunk.len() <= MAX_CHUNK_BYTES, "chunks of at most 1 MiB", chunk.len())?;
        kept.extend_from_slice(&chunk);
        ensure(kept.len() <= MAX_KEPT_BYTES, "no more bytes than were written", kept.len())?;
        Ok(None)
    }

    pub(crate) async fn read_until(&mut self, text: &str) -> Checked {
        while !self.text().contains(text) {
            let ended = self.read().await?.is_some();
            ensure(!ended, format_args!("{text:?} in the output"), self.both_streams())?;
        }
        Ok(())
    }

    pub(crate) async fn finish(&mut self) -> Checked<pb::ExecResult> {
        loop {
            if let Some(result) = self.read().await? {
                return Ok(result);
            }
        }
    }

    pub(crate) async fn exits_with(&mut self, code: i32) -> Checked {
        let result = self.finish().await?;
        let plain = pb::ExecResult { status: Some(Exit::ExitCode(code)), ..Default::default() };
        let happened = (result, String::from_utf8_lossy(&self.stderr));
        ensure(result == plain, format_args!("the exit code {code}"), happened)
    }

    pub(crate) async fn killed_by(&mut self, signal: pb::Signal) -> Checked {
        let (status, number) = (self.finish().await?.status, i32::from(signal));
        let either = [Some(Exit::Signal(number)), Some(Exit::ExitCode(128 + number))];
        ensure(either.contains(&status), format_args!("death by the signal {number}"), status)
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub(crate) fn both_streams(&self) -> [String; 2] {
        [self.text(), String::from_utf8_lossy(&self.stderr).into_owned()]
    }
}
