//! One command's stream to and from a worker.

use std::collections::BTreeMap;

use futures::StreamExt;
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use leasehold_proto::provider::v1::{self as pb, ErrorReason};
use leasehold_transport::Exclusive;
use leasehold_transport::heartbeat::{self, Watched};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status};

use super::credentials::Purpose;
use super::{CallError, Endpoint, Workers};
use crate::store::locator::Locator;

/// Shorter values of variables are no secrets, and hiding them would garble every message.
const SHORTEST_SECRET: usize = 4;

/// The output of a command that has started. Dropping it before the result kills the command.
pub(crate) struct Outputs {
    stream: Watched<pb::ExecResponse>,
    provider: String,
    secrets: Vec<String>,
    connection: Exclusive,
}

impl Workers {
    /// Starts a command, and returns once the worker says that it runs.
    pub(crate) async fn exec(
        &self,
        resource: Locator<'_>,
        start: &pb::ExecStart,
    ) -> Result<(mpsc::Sender<Input>, Outputs), CallError> {
        let call_timeout = self.settings.call_timeout;
        let send = |endpoint: Endpoint, scope: pb::Scope| async move {
            let mut secrets = secrets_in(&start.env);
            secrets.extend(scope.secrets.values().cloned());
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
            Ok((inputs, Outputs { stream, provider: endpoint.provider, secrets, connection }))
        };
        self.scoped(resource, Purpose::Use, call_timeout, send).await
    }
}

/// The values that no message may show.
pub(crate) fn secrets_in(env: &BTreeMap<String, String>) -> Vec<String> {
    env.values().filter(|value| value.len() >= SHORTEST_SECRET).cloned().collect()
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

    /// The next chunk, a warning of a shutdown, or the result. It must not be called again after the result.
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
        match (self.stream.message().await)
            .map_err(|status| CallError::from_status(&self.provider, &status, &self.secrets))?
        {
            None => Err(cut("the command's stream ended without a result")),
            Some(pb::ExecResponse { output: Some(output) }) => match &output {
                Output::Stdout(_) | Output::Stderr(_) | Output::Draining(_) => Ok(output),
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
