//! One command's stream to and from a worker.

use std::time::Duration;

use futures::StreamExt;
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::{self as pb, ErrorReason};
use leasehold_transport::Exclusive;
use leasehold_transport::heartbeat::{self, Watched};
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status};

use super::credentials::Purpose;
use super::{CallError, Endpoint, Workers};
use crate::store::locator::Locator;

/// Shorter values of variables are no secrets, and hiding them would garble every message.
const SHORTEST_SECRET: usize = 4;
const MAX_GRACE_BYTES: usize = 256 << 20;

type Received = Result<Option<pb::ExecResponse>, Status>;

/// The output of a command that has started. Dropping it before the result kills the command.
pub(crate) struct Outputs {
    stream: Watched<pb::ExecResponse>,
    provider: String,
    secrets: Vec<String>,
    grace: Option<Grace>,
    connection: Exclusive,
}

/// What a worker is still allowed once a command's timeout has passed. A slow reader uses up none of it.
struct Grace {
    begins_at: Instant,
    /// How long it may keep us waiting, in all.
    wait: Duration,
    /// How much more it may send. This is far more than all the buffers on the way can hold.
    bytes: usize,
}

impl Grace {
    /// `None` once it is used up.
    async fn next(&mut self, stream: &mut Watched<pb::ExecResponse>) -> Option<Received> {
        let waiting_since = self.begins_at.max(Instant::now());
        let received = timeout_at(waiting_since + self.wait, stream.message()).await.ok()?;
        if let (Some(waited), Ok(Some(message))) =
            (Instant::now().checked_duration_since(waiting_since), &received)
        {
            self.wait = self.wait.checked_sub(waited)?;
            self.bytes = self.bytes.checked_sub(message.encoded_len() + 1)?;
        }
        Some(received)
    }
}

impl Workers {
    /// Starts a command, and returns once the worker says that it runs.
    pub(crate) async fn exec(
        &self,
        resource: Locator<'_>,
        start: &pb::ExecStart,
    ) -> Result<(mpsc::Sender<Input>, Outputs), CallError> {
        let call_timeout = self.settings.call_timeout;
        let timeout = start.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        let send = |endpoint: Endpoint, scope: pb::Scope| async move {
            let variables = start.env.values().filter(|value| value.len() >= SHORTEST_SECRET);
            let secrets: Vec<_> = variables.chain(scope.secrets.values()).cloned().collect();
            let (mut client, connection) = endpoint.stream_client();

            let start =
                pb::ExecStart { scope: Some(scope), sandbox: resource.to_ref(), ..start.clone() };
            let (inputs, later) = mpsc::channel(1);
            let requests = futures::stream::iter([Input::Start(start)])
                .chain(ReceiverStream::new(later))
                .map(|input| pb::ExecRequest { input: Some(input) });
            let mut requests = Request::new(requests);
            heartbeat::announce(requests.metadata_mut(), self.settings.heartbeat_interval);
            let started = async {
                let mut stream = Watched::new(client.exec(requests).await?);
                loop {
                    match stream.message().await?.and_then(|it| it.output) {
                        Some(Output::Started(_)) => return Ok(stream),
                        Some(output) if is_heartbeat(&output) => {}
                        _ => {
                            return Err(Status::unknown("its worker did not begin with `started`"));
                        }
                    }
                }
            };
            // The variables are unknown to `scoped`, so the error is scrubbed here.
            let stream = match started.await {
                Ok(stream) => stream,
                Err(status) => return Err(scrubbed(status, &secrets)),
            };
            let grace = timeout.map(|timeout| Grace {
                begins_at: Instant::now() + timeout,
                wait: call_timeout,
                bytes: MAX_GRACE_BYTES,
            });
            Ok((
                inputs,
                Outputs { stream, provider: endpoint.provider, secrets, grace, connection },
            ))
        };
        self.scoped(resource, Purpose::Use, call_timeout, send).await
    }
}

fn is_heartbeat(output: &Output) -> bool {
    matches!(output, Output::Stdout(bytes) if bytes.is_empty())
}

/// An error of the transport has a source and no words of the worker's, so it stays whole.
fn scrubbed(status: Status, secrets: &[String]) -> Status {
    if std::error::Error::source(&status).is_some() {
        return status;
    }
    let message = super::error::scrub(status.message(), secrets);
    Status::with_details(status.code(), message, status.details().to_vec().into())
}

impl Outputs {
    /// Call it after the result, so that the connection can carry another command.
    pub(crate) fn finish(self) {
        self.connection.finish(self.stream.stream);
    }

    /// The next chunk, or the result. It must not be called again after the result.
    pub(crate) async fn next(&mut self) -> Result<Output, CallError> {
        loop {
            let output = self.receive().await?;
            if !is_heartbeat(&output) {
                return Ok(output);
            }
        }
    }

    async fn receive(&mut self) -> Result<Output, CallError> {
        let cut = |message| CallError::new(ErrorReason::Transient, &self.provider, message);
        let message = match &mut self.grace {
            None => self.stream.message().await,
            Some(grace) => (grace.next(&mut self.stream).await)
                .ok_or_else(|| cut("its worker did not end the command at its timeout"))?,
        };
        match message
            .map_err(|status| CallError::from_status(&self.provider, &status, &self.secrets))?
        {
            None => Err(cut("the command's stream ended without a result")),
            Some(pb::ExecResponse { output: Some(output) }) => match &output {
                Output::Stdout(_) | Output::Stderr(_) => Ok(output),
                Output::Result(result) if result.status.is_some() => Ok(output),
                _ => Err(CallError::invalid_response(
                    &self.provider,
                    "a message out of place in a command's stream",
                )),
            },
            // A newer worker's kind of message means nothing to us.
            Some(_) => Ok(Output::Stdout(bytes::Bytes::new())),
        }
    }
}
