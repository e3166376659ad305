//! A command that has started: its input, its output, its timeout and its exit.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use futures::{Stream, StreamExt};
use leasehold_sdk::{Error, Exit, Input, Result};
use tokio::time::{sleep, timeout};

use super::job::Job;
use super::output::{Chunk, Sink, printable};
use super::socket::{Reader, Writer};
use super::tail::Tail;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_EVENT_BYTES: usize = 4096;
const END_OF_FILE_KEY: u8 = 0x04;
/// A shell reports death by a signal as this plus the signal's number.
const SIGNALLED: i32 = 128;
const KILLED: i32 = SIGNALLED + 9;

/// The lines that come from `control.sh`.
pub(super) struct Events {
    reader: Reader,
    pending: Vec<u8>,
}

impl Events {
    pub(super) fn new(reader: Reader) -> Self {
        Self { reader, pending: Vec::new() }
    }

    /// It is safe to use in `select!`.
    pub(super) async fn next(&mut self) -> Result<String> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.pending) {
                return Ok(printable(self.pending.drain(..=end).as_slice()));
            }
            if self.pending.len() > MAX_EVENT_BYTES {
                return Err(Error::transient("the pod's shell answered with something unexpected"));
            }
            let (Chunk::Stdout(bytes) | Chunk::Stderr(bytes)) = self.reader.next().await?;
            self.pending.extend_from_slice(&bytes);
        }
    }
}

/// Which side failed before the command ended.
pub(super) enum ExecError {
    Pod(Error),
    Sink(Error),
}

pub(super) struct Running {
    control: Writer,
    data: Writer,
    /// How `control.sh` finds its process group.
    target: String,
    /// What marks the end of its output.
    end: String,
    limit: Option<Duration>,
    is_terminal: bool,
    stdin_closed: AtomicBool,
    timed_out: AtomicBool,
    has_exited: AtomicBool,
    /// A bit for each signal that it was sent.
    signals: AtomicU32,
}

impl Running {
    pub(super) fn new(control: Writer, data: Writer, target: &str, end: String, job: &Job) -> Self {
        let (target, limit, is_terminal) = (target.into(), job.timeout, job.pty.is_some());
        let (stdin_closed, timed_out, has_exited, signals) = Default::default();
        Self {
            control,
            data,
            target,
            end,
            limit,
            is_terminal,
            stdin_closed,
            timed_out,
            has_exited,
            signals,
        }
    }

    /// Moves input and output until the command has ended.
    pub(super) async fn supervise(
        self,
        (events, output): (Events, Reader),
        inputs: impl Stream<Item = Input>,
        sink: &impl Sink,
    ) -> Result<Exit, ExecError> {
        tokio::select! {
            exit = self.follow(events, output, sink) => exit,
            never = self.forward(inputs) => match never {},
            never = self.enforce_limit() => match never {},
            never = self.control.keep_alive() => never,
            never = self.data.keep_alive() => never,
        }
    }

    async fn call(&self, call: &str) {
        self.control.write(format!("{call}\n").as_bytes()).await;
    }

    /// Relays all output, and returns the exit.
    async fn follow(
        &self,
        mut events: Events,
        mut output: Reader,
        sink: &impl Sink,
    ) -> Result<Exit, ExecError> {
        // Separate from the output, so that a slow reader cannot make a command seem to time out.
        let exit = async {
            let exit = self.await_exit(&mut events).await;
            self.has_exited.store(exit.is_ok(), Relaxed);
            let exit = exit.map_err(ExecError::Pod)?;
            self.call("drain").await;
            Ok(exit)
        };
        let relay = async {
            let (mut stdout, mut stderr) = (Tail::new(&self.end), Tail::new(&self.end));
            while !(stdout.is_complete() && (self.is_terminal || stderr.is_complete())) {
                // The mark is written only after `drain`, so until then nothing is held back.
                let chunk = output.next().await.map_err(ExecError::Pod)?;
                let chunk = match (chunk, self.has_exited.load(Relaxed)) {
                    (Chunk::Stdout(bytes), true) => Chunk::Stdout(stdout.push(&bytes)),
                    (Chunk::Stderr(bytes), true) => Chunk::Stderr(stderr.push(&bytes)),
                    (chunk, false) => chunk,
                };
                sink.output(chunk).await.map_err(ExecError::Sink)?;
            }
            Ok(())
        };
        let (exit, ()) = tokio::try_join!(exit, relay)?;
        self.call("release").await;
        // A hang-up could overtake the call, and the command's children would be killed.
        let released =
            async { while events.next().await.is_ok_and(|event| event != "released") {} };
        _ = timeout(RELEASE_TIMEOUT, released).await;
        Ok(exit)
    }

    async fn await_exit(&self, events: &mut Events) -> Result<Exit> {
        loop {
            match events.next().await?.as_str() {
                "fed" if self.stdin_closed.load(Relaxed) => self.call("close_stdin").await,
                "fed" => {}
                event => return self.parse_exit(event),
            }
        }
    }

    fn parse_exit(&self, event: &str) -> Result<Exit> {
        let fields = event.strip_prefix("exited ").and_then(|rest| rest.split_once(' '));
        let Some((Ok(code), memory_kills)) = fields.map(|(code, kills)| (code.parse(), kills))
        else {
            return Err(Error::transient(format!("lost touch with the command: {event}")));
        };
        let was_sent =
            |number| (1..32).contains(&number) && self.signals.load(Relaxed) >> number & 1 == 1;
        Ok(match code {
            _ if self.timed_out.load(Relaxed) => Exit::TimedOut,
            SIGNALLED.. if was_sent(code - SIGNALLED) => Exit::Signal(code - SIGNALLED),
            KILLED if memory_kills != "0" => Exit::OutOfMemory,
            code => Exit::Code(code),
        })
    }

    /// Passes on the caller's input for as long as it is polled.
    async fn forward(&self, inputs: impl Stream<Item = Input>) -> Infallible {
        let (mut inputs, mut mid_line) = (pin!(inputs), false);
        while let Some(input) = inputs.next().await {
            match input {
                Input::Stdin(bytes) => {
                    mid_line = bytes.last().map_or(mid_line, |last| !b"\r\n".contains(last));
                    self.data.write(&bytes).await;
                }
                // In the middle of a line, the first Ctrl-D only flushes that line.
                Input::CloseStdin if self.is_terminal => {
                    self.data.write(&[END_OF_FILE_KEY; 2][..1 + usize::from(mid_line)]).await;
                }
                Input::CloseStdin => {
                    self.stdin_closed.store(true, Relaxed);
                    self.data.close_stdin().await;
                }
                Input::Signal(signal) => {
                    self.signals.fetch_or(1 << signal as u32, Relaxed);
                    self.call(&format!("signal {} {}", signal as u32, self.target)).await;
                }
                Input::Resize(size) if self.is_terminal => self.data.resize(size).await,
                _ => {}
            }
        }
        std::future::pending().await
    }

    async fn enforce_limit(&self) -> Infallible {
        if let Some(limit) = self.limit {
            sleep(limit).await;
            if !self.has_exited.load(Relaxed) {
                self.timed_out.store(true, Relaxed);
                self.call("kill_all").await;
            }
        }
        std::future::pending().await
    }
}
