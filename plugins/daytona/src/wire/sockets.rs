//! The toolbox's two WebSockets: a command's log, and a terminal.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::http::Request;
use super::{Failure, Kind, Result};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const READ_BUFFER_BYTES: usize = 16 << 10;
const MAX_LINE_BYTES: usize = 64 << 10;
const MAX_TYPED_BYTES: usize = 16 << 10;

type Socket = WebSocketStream<reqwest::Upgraded>;

pub(super) async fn connect(request: Request<'_>) -> Result<Socket> {
    let request = request.with(|it| {
        it.header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key())
    });
    let upgraded = request.send().await?.upgrade().await;
    let upgraded = upgraded.map_err(|error| Failure::no_response("open a WebSocket", error))?;
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    Ok(WebSocketStream::from_raw_socket(upgraded, Role::Client, Some(config)).await)
}

/// The next binary message. Text is Daytona's own, and any end of the connection is a failure.
async fn receive(
    action: &'static str,
    messages: &mut (impl futures::Stream<Item = tungstenite::Result<Message>> + Unpin),
) -> Result<Bytes> {
    let why = loop {
        match messages.next().await {
            Some(Ok(Message::Binary(bytes))) => return Ok(bytes),
            Some(Ok(Message::Close(Some(frame)))) => break format!("Daytona hung up: {frame}"),
            Some(Ok(_)) => {}
            Some(Err(error)) => break error.to_string(),
            None => break "the connection was closed".into(),
        }
    };
    Err(Failure::new(Kind::Unknown, action, why))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// The lines that a session's command writes, each once, however often the connection is made.
#[derive(Default)]
pub(crate) struct Log {
    socket: Option<Socket>,
    /// Frames are cut anywhere, also inside the marker that begins a line.
    pending: BytesMut,
    seen: usize,
    /// Daytona replays the log from its start on every connection.
    to_skip: usize,
}

impl Log {
    const ACTION: &str = "read the command's log";

    pub(super) fn resume(&mut self, socket: Socket) {
        (self.socket, self.to_skip) = (Some(socket), self.seen);
    }

    /// Waits for one frame.
    pub(crate) async fn receive(&mut self, limit: Duration) -> Result<()> {
        let lost = |why| Failure::new(Kind::Unknown, Self::ACTION, why);
        let socket = self.socket.as_mut().ok_or_else(|| lost("it is not connected"))?;
        let frame = timeout(limit, receive(Self::ACTION, socket)).await;
        let frame = frame.map_err(|_| lost("it has fallen silent"))??;
        self.accept(frame);
        Ok(())
    }

    fn accept(&mut self, mut frame: Bytes) {
        let old = self.to_skip.min(frame.len());
        frame.advance(old);
        (self.to_skip, self.seen) = (self.to_skip - old, self.seen + frame.len());
        self.pending.extend_from_slice(&frame);
    }

    /// The next whole line that has been received, without its marker and its newline.
    pub(crate) fn line(&mut self) -> Result<Option<(Stream, Bytes)>> {
        let invalid = |why| Err(Failure::new(Kind::Invalid, Self::ACTION, why));
        let Some(end) = memchr::memchr(b'\n', &self.pending) else {
            return if self.pending.len() > MAX_LINE_BYTES {
                invalid("a line is endless")
            } else {
                Ok(None)
            };
        };
        let line = self.pending.split_to(end + 1).freeze();
        match line[..] {
            [1, 1, 1, ..] => Ok(Some((Stream::Stdout, line.slice(3..end)))),
            [2, 2, 2, ..] => Ok(Some((Stream::Stderr, line.slice(3..end)))),
            _ => invalid("a line does not say which stream it is from"),
        }
    }
}

/// What goes into a terminal.
pub(crate) struct PtyWriter(SplitSink<Socket, Message>);

/// What comes out of a terminal. Daytona replays none of it, and drops a reader that falls behind.
pub(crate) struct PtyReader(SplitStream<Socket>);

pub(super) fn split(socket: Socket) -> (PtyWriter, PtyReader) {
    let (sink, stream) = socket.split();
    (PtyWriter(sink), PtyReader(stream))
}

/// Writes return no errors: the reader reports a failed connection.
impl PtyWriter {
    pub(crate) async fn write(&mut self, keys: &[u8]) {
        for some in keys.chunks(MAX_TYPED_BYTES) {
            _ = self.0.send(Message::binary(some.to_vec())).await;
        }
    }

    /// Keeps proxies from dropping an idle connection.
    pub(crate) async fn ping(&mut self) {
        _ = self.0.send(Message::Ping(Bytes::new())).await;
    }
}

impl PtyReader {
    pub(crate) async fn next(&mut self) -> Result<Bytes> {
        receive("read the terminal", &mut self.0).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_comes_once_wherever_frames_and_connections_are_cut() {
        let whole = b"\x01\x01\x01out\n\x02\x02\x02err\n\x01\x01\x01\n";
        for (size, cut) in (1..6).flat_map(|size| (0..whole.len()).map(move |cut| (size, cut))) {
            let (mut log, mut lines) = (Log::default(), Vec::new());
            for connection in [&whole[..cut], &whole[..cut / 2], whole] {
                log.to_skip = log.seen;
                for frame in connection.chunks(size) {
                    log.accept(Bytes::from_static(frame));
                    lines.extend(std::iter::from_fn(|| log.line().unwrap()));
                }
            }
            let expected = [(Stream::Stdout, "out"), (Stream::Stderr, "err"), (Stream::Stdout, "")];
            assert_eq!(lines, expected.map(|(stream, text)| (stream, Bytes::from(text))));
        }
    }
}
