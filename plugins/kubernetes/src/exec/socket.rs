//! One `exec` connection to a pod, in the API server's WebSocket protocol.
//!
//! kube's own wrapper stops reading while it writes, which deadlocks a command such as `cat` once
//! the buffers are full. Here the two directions are independent.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Sink, SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::AttachParams;
use kube::core::{Request, Status};
use leasehold_sdk::{Error, ErrorReason, Result, TerminalSize};
use serde_json::json;
use tokio::sync::Mutex;
use tokio_tungstenite::tungstenite::{self, Message};

use super::output::Chunk;
use crate::error::call;
use crate::manifests::CONTAINER;
use crate::objects::Objects;

// Each message begins with the number of its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// Load balancers drop a connection that has been idle for a minute.
const PING_INTERVAL: Duration = Duration::from_secs(20);

pub(super) struct Reader {
    messages: BoxStream<'static, tungstenite::Result<Message>>,
    unread: Option<Chunk>,
}

pub(super) struct Writer(Mutex<Box<dyn Sink<Message, Error = tungstenite::Error> + Send + Unpin>>);

pub(super) async fn open(pod: &Objects, argv: &[&str], tty: bool) -> Result<(Writer, Reader)> {
    let streams = AttachParams::default().container(CONTAINER).stdin(true).stderr(!tty).tty(tty);
    let request = Request::new(Pod::url_path(&(), Some(&pod.namespace)))
        .exec(&pod.identity.name(), argv.iter().copied(), &streams)
        .map_err(|error| Error::transient(error.to_string()))?;
    let connection = call("run a command", pod.client.connect(request)).await.map_err(|error| {
        // The pod has ended or gone since it was seen running.
        let has_gone = error.reason() == ErrorReason::BadConfig;
        if has_gone { Error::transient(error.to_string()) } else { error }
    })?;
    if !connection.supports_stream_close() {
        return Err(Error::unsupported(
            "commands need Kubernetes 1.30 or later, to end their input",
        ));
    }
    let (sink, stream) = connection.into_stream().split();
    Ok((Writer(Mutex::new(Box::new(sink))), Reader { messages: stream.boxed(), unread: None }))
}

impl Reader {
    pub(super) fn put_back(&mut self, chunk: Option<Chunk>) {
        self.unread = chunk;
    }

    /// The next output. Our scripts outlast the connection, so any end of it is an error.
    pub(super) async fn next(&mut self) -> Result<Chunk> {
        if let Some(chunk) = self.unread.take() {
            return Ok(chunk);
        }
        let why = loop {
            let message = match self.messages.next().await {
                Some(Ok(Message::Binary(message))) if message.len() > 1 => message,
                Some(Ok(_)) => continue,
                Some(Err(error)) => break error.to_string(),
                None => break "the connection was closed".into(),
            };
            match (message[0], message.slice(1..)) {
                (STDOUT, bytes) => return Ok(Chunk::Stdout(bytes)),
                (STDERR, bytes) => return Ok(Chunk::Stderr(bytes)),
                (STATUS, status) => match serde_json::from_slice::<Status>(&status) {
                    Ok(status) if !status.message.is_empty() => break status.message,
                    _ => break "the shell that watched over it has ended".into(),
                },
                _ => {}
            }
        };
        Err(Error::transient(format!("lost touch with the command: {why}")))
    }
}

/// Writes return no errors: the reader reports a failed connection.
impl Writer {
    pub(super) async fn write(&self, bytes: &[u8]) {
        for chunk in bytes.chunks(MAX_MESSAGE_BYTES) {
            self.send(STDIN, chunk).await;
        }
    }

    pub(super) async fn close_stdin(&self) {
        self.send(CLOSE, &[STDIN]).await;
    }

    pub(super) async fn resize(&self, TerminalSize { rows, columns }: TerminalSize) {
        let [rows, columns] = [rows, columns].map(|count| count.min(u16::MAX.into()));
        self.send(RESIZE, json!({"Height": rows, "Width": columns}).to_string().as_bytes()).await;
    }

    pub(super) async fn keep_alive<T>(&self) -> T {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            _ = self.0.lock().await.send(Message::Ping(Bytes::new())).await;
        }
    }

    async fn send(&self, channel: u8, payload: &[u8]) {
        _ = self.0.lock().await.send(Message::binary([&[channel], payload].concat())).await;
    }
}
