//! A worker's own stream to the agent.

use leasehold_agent::wire::{Frame, Kind};
use leasehold_proto::agent::v1::call::Kind as Request;
use leasehold_proto::agent::v1::{Call, Hello};
use leasehold_proto::provider::v1::ExecStart;
use leasehold_proto::v1::{ReadFileRequest, WriteFileRequest};

use crate::assert::{Checked, ensure, failed};
use crate::command::Command;
use crate::sandbox::Sandbox;
use crate::worker::new_id;

super::table::requirements! {
    "agent.stream" [Agent] InSandbox(stream):
        "With `agent`, Exec reaches the agent, and carries every byte to it and back.";
}

async fn stream(sandbox: &Sandbox) -> Checked {
    let start = sandbox.program(&[]);
    let sandbox_id = start.sandbox.as_ref().map(|it| it.id.clone()).unwrap_or_default();
    let hello =
        Hello { sandbox_id, lease_id: new_id(), work_dir: start.cwd.clone(), ..Hello::default() };
    let mut agent = sandbox.spawn(ExecStart { agent: true, ..start }).await?;
    call(&mut agent, Request::Hello(hello)).await?;

    let (path, content) = (String::from("bytes"), Vec::from_iter((0..=255).cycle().take(1 << 20)));
    let write = WriteFileRequest {
        path: path.clone(),
        content: content.clone().into(),
        ..Default::default()
    };
    call(&mut agent, Request::WriteFile(write)).await?;
    let read =
        call(&mut agent, Request::ReadFile(ReadFileRequest { path, ..Default::default() })).await?;
    // The content is the response's first field.
    let is_same = read.and_then(|frame| frame.decode::<Vec<u8>>().ok()) == Some(content);
    ensure(is_same, "the bytes that were written", "others")
}

/// The last response, if the call has any.
async fn call(agent: &mut Command, request: Request) -> Checked<Option<Frame>> {
    let (mut frame, mut response) = (Vec::new(), None);
    Frame::encode(Kind::Call, &Call { kind: Some(request) }, false, &mut frame);
    agent.write(frame);
    loop {
        let malformed = |error: std::io::Error| failed("the agent's frames", error);
        let size = Frame::size(&agent.stdout).map_err(malformed)?;
        if agent.stdout.len() < size {
            let result = agent.read().await?;
            ensure(result.is_none(), "the agent's answer", result)?;
            continue;
        }
        let frame = Frame::parse(agent.stdout.drain(..size).collect()).map_err(malformed)?;
        match frame.kind {
            Kind::Message => response = Some(frame),
            Kind::Heartbeat => {}
            Kind::End => return Ok(response),
            Kind::Call | Kind::Failure => {
                return Err(failed("the agent's answer", format!("{frame:?}")));
            }
        }
    }
}
