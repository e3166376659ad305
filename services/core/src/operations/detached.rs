//! Detached commands. All their state is in the sandbox, with its agent, so this only passes calls on
//! and checks the answers.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use leasehold_proto::agent::v1::Start;
use leasehold_proto::v1::attach_exec_response::Output;
use leasehold_proto::v1::*;
use prost::Message;
use sha2::{Digest, Sha256};

use super::agents::{Agents, Request, failed};
use super::exec::checked;
use super::sandbox_calls::{Items, SandboxCalls};
use crate::error::Result;
use crate::store::leases::Lease;
use crate::workers::scrub;

pub(crate) struct DetachedCommands {
    pub(crate) calls: Arc<SandboxCalls>,
    pub(crate) agents: Arc<Agents>,
}

/// Tells a repeated request from another. It is taken before secrets are looked up, so that a new
/// version of one changes nothing.
pub(crate) fn fingerprint(request: &StartExecRequest) -> Vec<u8> {
    let mut request = request.clone();
    // A caller may be in another window by now.
    if let (Some(size), Some(command)) = (&mut request.pty, &mut request.command) {
        *size = TerminalSize::default();
        command.env.remove("TERM");
    }
    Sha256::digest(request.encode_to_vec()).to_vec()
}

impl DetachedCommands {
    pub(crate) async fn start(
        &self,
        lease: &Lease,
        request: StartExecRequest,
        fingerprint: Vec<u8>,
    ) -> Result<DetachedExec> {
        let start = Start { request: Some(request), fingerprint: fingerprint.into() };
        let response: StartExecResponse = self.agents.ask(lease, Request::StartExec(start)).await?;
        Ok(checked_exec(response.exec.unwrap_or_default()))
    }

    pub(crate) async fn get(&self, lease: &Lease, request: GetExecRequest) -> Result<DetachedExec> {
        let response: GetExecResponse = self.agents.ask(lease, Request::GetExec(request)).await?;
        Ok(checked_exec(response.exec.unwrap_or_default()))
    }

    pub(crate) async fn list(&self, lease: &Lease) -> Result<Vec<DetachedExec>> {
        let request = Request::ListExecs(ListExecsRequest::default());
        let ListExecsResponse { execs } = self.agents.ask(lease, request).await?;
        Ok(execs.into_iter().map(checked_exec).collect())
    }

    /// The output from the request's offsets on, and then the result.
    pub(crate) async fn attach(
        &self,
        lease: &Lease,
        request: AttachExecRequest,
    ) -> Result<Items<AttachExecResponse>> {
        let mut responses: Items<AttachExecResponse> =
            self.agents.stream(lease, Request::AttachExec(request)).await?.skip(1).boxed();
        let checked = async_stream::try_stream! {
            loop {
                match responses.try_next().await?.and_then(|response| response.output) {
                    Some(Output::Result(result)) => {
                        // Reading its end lets the connection be used again.
                        responses.try_next().await?;
                        yield AttachExecResponse { output: Some(Output::Result(checked(result))) };
                        break;
                    }
                    None => Err(failed("gave no result"))?,
                    output => yield AttachExecResponse { output },
                }
            }
        };
        Ok(self.calls.until_lease_end(lease, Duration::MAX, checked.boxed()))
    }
}

fn checked_exec(exec: DetachedExec) -> DetachedExec {
    let (state, result) = match exec.state() {
        ExecState::Running => (ExecState::Running, None),
        ExecState::Finished => {
            (ExecState::Finished, Some(checked(exec.result.unwrap_or_default())))
        }
        _ => (ExecState::Lost, Some(checked(ExecResult::default()))),
    };
    DetachedExec {
        id: scrub(&exec.id, &[]),
        program: scrub(&exec.program, &[]),
        lease_id: scrub(&exec.lease_id, &[]),
        state: state.into(),
        result,
        start_time: exec.start_time.filter(|time| crate::timestamps::decode(*time).is_some()),
        ..exec
    }
}
