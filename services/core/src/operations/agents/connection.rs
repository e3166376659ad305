//! Frames to and from one agent, inside one `Exec` call to its worker.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use leasehold_agent::wire::{Frame, Framing, Kind};
use leasehold_proto::provider::v1::ExecResult;
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_response::Output;
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::workers::CallError;
use crate::workers::exec::Outputs;

/// A multiple of three, so that only the last piece of a frame is padded in base64.
const CHUNK_BYTES: usize = 384 << 10;
const MAX_STDERR_BYTES: usize = 500;
const MAX_SYSTEM_BYTES: usize = 200;

pub(super) struct Connection {
    pub(super) writer: Writer,
    pub(super) reader: Reader,
}

/// Why a connection is of no more use.
pub(super) enum Broken {
    Worker(CallError),
    /// The command that carried it has ended.
    Ended(ExecResult),
    Silent,
    Garbled,
}

impl From<std::io::Error> for Broken {
    fn from(_: std::io::Error) -> Self {
        Self::Garbled
    }
}

impl Connection {
    pub(super) fn new((input, outputs): (mpsc::Sender<Input>, Outputs), framing: Framing) -> Self {
        let writer = Writer { input, framing, compress: false, is_mid_frame: false };
        let (line, bytes, stderr) = Default::default();
        let outputs = Some(outputs);
        Self {
            writer,
            reader: Reader { outputs, framing, line, bytes, stderr, is_draining: false },
        }
    }

    /// Whether it can carry another call, once the last has ended.
    pub(super) fn is_reusable(&self) -> bool {
        !self.writer.is_mid_frame && !self.reader.is_draining && self.reader.bytes.is_empty()
    }
}

/// Writes return no errors: the reader reports a failed connection.
pub(crate) struct Writer {
    input: mpsc::Sender<Input>,
    framing: Framing,
    pub(super) compress: bool,
    is_mid_frame: bool,
}

impl Writer {
    /// Sends the next request of the current call.
    pub(crate) async fn send(&mut self, request: &impl Message) {
        self.send_frame(Kind::Message, request).await;
    }

    pub(super) async fn send_frame(&mut self, kind: Kind, message: &impl Message) {
        let mut frame = Vec::new();
        Frame::encode(kind, message, self.compress, &mut frame);
        self.is_mid_frame = true;
        self.send_bytes(frame.into()).await;
        self.is_mid_frame = false;
    }

    pub(super) async fn send_bytes(&self, bytes: Bytes) {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            _ = self.input.send(Input::Stdin(self.framing.encode(bytes.slice_ref(chunk)))).await;
        }
    }

    pub(super) async fn close(&self) {
        _ = self.input.send(Input::CloseStdin(Default::default())).await;
    }
}

pub(super) struct Reader {
    /// `None` once the command has ended.
    outputs: Option<Outputs>,
    framing: Framing,
    /// Text that is not yet a whole line.
    line: Vec<u8>,
    /// Bytes that are not yet a whole frame.
    bytes: BytesMut,
    /// The start of the command's standard error.
    pub(super) stderr: Vec<u8>,
    is_draining: bool,
}

impl Reader {
    /// The next frame, which may be a heartbeat. It fails after a `silence`.
    pub(super) async fn frame(&mut self, silence: Duration) -> Result<Frame, Broken> {
        let mut deadline = Instant::now() + silence;
        loop {
            let size = Frame::size(&self.bytes)?;
            if self.bytes.len() >= size {
                return Ok(Frame::parse(self.bytes.split_to(size).freeze())?);
            }
            let arrived = timeout_at(deadline, self.stdout()).await.or(Err(Broken::Silent))??;
            if !arrived.is_empty() {
                deadline = Instant::now() + silence;
            }
            let arrived = self.framing.decode(arrived, &mut self.line)?;
            // Most of a command's output comes a frame at a time, and needs no copy.
            if self.bytes.is_empty() && Frame::size(&arrived)? == arrived.len() {
                return Ok(Frame::parse(arrived)?);
            }
            self.bytes.extend_from_slice(&arrived);
        }
    }

    /// The line with which the start script begins.
    pub(super) async fn system(&mut self) -> Result<String, Broken> {
        let mut text = Vec::new();
        while text.len() <= MAX_SYSTEM_BYTES {
            text.extend_from_slice(&self.stdout().await?);
            if let Some(end) = text.iter().position(|byte| *byte == b'\n') {
                let rest = Bytes::from(text.split_off(end + 1));
                self.bytes.extend_from_slice(&self.framing.decode(rest, &mut self.line)?);
                return Ok(String::from_utf8_lossy(&text).into());
            }
        }
        Err(Broken::Garbled)
    }

    /// Skips the rest of the command's output.
    pub(super) async fn end(&mut self) -> Broken {
        loop {
            if let Err(broken) = self.stdout().await {
                return broken;
            }
        }
    }

    /// Completes once an idle connection should be dropped.
    pub(super) async fn disturbed(&mut self) {
        self.bytes = BytesMut::new();
        _ = self.stdout().await;
    }

    /// It is empty if something else came.
    async fn stdout(&mut self) -> Result<Bytes, Broken> {
        let outputs = self.outputs.as_mut().ok_or(Broken::Garbled)?;
        match outputs.next().await.map_err(Broken::Worker)? {
            Output::Stdout(bytes) => return Ok(bytes),
            Output::Stderr(bytes) => {
                self.stderr.extend(bytes.iter().take(MAX_STDERR_BYTES - self.stderr.len()));
            }
            Output::Draining(_) => self.is_draining = true,
            Output::Started(_) => {}
            Output::Result(result) => {
                self.outputs.take().into_iter().for_each(Outputs::finish);
                return Err(Broken::Ended(result));
            }
        }
        Ok(Bytes::new())
    }
}
