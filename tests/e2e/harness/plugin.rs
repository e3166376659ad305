//! Helpers for tests that call a worker's plugin API directly, with no core.

use futures::{Stream, StreamExt};
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::worker_service_client::WorkerServiceClient;
use leasehold_proto::provider::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use super::WAIT_TIMEOUT;

pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

pub(crate) fn by_id(id: &str) -> Option<Ref> {
    Some(Ref { id: id.into(), handle: String::new() })
}

pub(crate) fn exited(code: i32) -> Option<exec_result::Status> {
    Some(exec_result::Status::ExitCode(code))
}

/// A command that has started, and what it has written so far.
#[derive(Debug)]
pub(crate) struct Exec {
    input: Option<mpsc::UnboundedSender<Input>>,
    output: Streaming<ExecResponse>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
}

impl Exec {
    /// Starts a command whose request stream ends with `inputs`.
    pub(crate) async fn start(
        mut worker: WorkerServiceClient<Channel>,
        start: ExecStart,
        inputs: impl Stream<Item = Input> + Send + 'static,
    ) -> Result<Self, Status> {
        let inputs = futures::stream::iter([Input::Start(start)]).chain(inputs);
        let requests = inputs.map(|input| ExecRequest { input: Some(input) });
        let mut output = worker.exec(requests).await?.into_inner();
        let first = output.message().await?.unwrap().output;
        assert!(matches!(first, Some(Output::Started(_))), "{first:?}");
        Ok(Self { input: None, output, stdout: Vec::new(), stderr: Vec::new() })
    }

    /// Starts a command whose request stream stays open for [`send`](Self::send).
    pub(crate) async fn interactive(
        worker: WorkerServiceClient<Channel>,
        start: ExecStart,
    ) -> Result<Self, Status> {
        let (input, inputs) = mpsc::unbounded_channel();
        let exec = Self::start(worker, start, UnboundedReceiverStream::new(inputs)).await?;
        Ok(Self { input: Some(input), ..exec })
    }

    pub(crate) fn send(&self, input: Input) {
        self.input.as_ref().unwrap().send(input).unwrap();
    }

    /// The output of a command that must succeed. `script` is for the failure's message.
    pub(crate) async fn ok(mut self, script: &str) -> String {
        let status = self.finish().await.unwrap().status;
        assert_eq!(status, exited(0), "{script}: {}", String::from_utf8_lossy(&self.stderr));
        self.text()
    }

    /// Reads one message, which may be the result.
    pub(crate) async fn read(&mut self) -> Result<Option<ExecResult>, Status> {
        let message = tokio::time::timeout(WAIT_TIMEOUT, self.output.message()).await.unwrap()?;
        match message.expect("a result").output.unwrap() {
            Output::Stdout(bytes) => self.stdout.extend_from_slice(&bytes),
            Output::Stderr(bytes) => self.stderr.extend_from_slice(&bytes),
            Output::Result(result) => {
                assert!(self.output.message().await?.is_none(), "the result must be last");
                return Ok(Some(result));
            }
            Output::Draining(_) => {}
            Output::Started(_) => panic!("started twice"),
        }
        Ok(None)
    }

    pub(crate) async fn read_until(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert_eq!(self.read().await.unwrap(), None, "no {text:?} in {:?}", self.text());
        }
    }

    pub(crate) async fn finish(&mut self) -> Result<ExecResult, Status> {
        loop {
            if let Some(result) = self.read().await? {
                return Ok(result);
            }
        }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}
