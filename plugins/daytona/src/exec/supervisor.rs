//! The client of one `supervise.sh`: sends it calls, reads its events and output, and reconnects.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use leasehold_sdk::{Error, Result};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::frames::{Decoder, Frame};
use crate::wire::{Failure, Kind, Log, SessionCommand, Stream, Toolbox};

/// More than the script sends without a grant, so that a slow caller holds up no event.
const MAX_QUEUED_BYTES: usize = 8 << 20;
const BYTES_PER_ITEM: usize = 128;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PING_INTERVAL: Duration = Duration::from_secs(20);

/// What the events have said so far.
#[derive(Clone, Default)]
pub(super) struct Progress {
    pub(super) is_ready: bool,
    /// The command's process group.
    pub(super) group: Option<u32>,
    /// The event that says why it cannot start.
    pub(super) refusal: Option<String>,
    pub(super) feeds: u64,
    pub(super) kills: u64,
    pub(super) status: Option<i32>,
}

/// What waits for the caller, in order.
pub(super) enum Item {
    Output(Stream, Bytes),
    /// A stream's output has ended.
    End,
    /// The script may send more once the caller has all before this.
    Spent,
}

pub(super) type Queue = mpsc::UnboundedReceiver<(Item, OwnedSemaphorePermit)>;

pub(super) struct Supervisor<'a> {
    pub(super) toolbox: &'a Toolbox,
    command: SessionCommand,
    window: Duration,
    /// The last call's number. Locked during a call, because two at once would interleave.
    serial: Mutex<u64>,
    pub(super) progress: watch::Sender<Progress>,
    queue: mpsc::UnboundedSender<(Item, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

impl<'a> Supervisor<'a> {
    /// `window` is how long it may be out of reach.
    pub(super) fn new(
        toolbox: &'a Toolbox,
        command: SessionCommand,
        window: Duration,
    ) -> (Self, Queue) {
        let (queue, items) = mpsc::unbounded_channel();
        let (serial, progress) = Default::default();
        let room = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
        (Self { toolbox, command, window, serial, progress, queue, room }, items)
    }

    pub(super) async fn until<T>(&self, found: impl Fn(&Progress) -> Option<T>) -> T {
        let mut changes = self.progress.subscribe();
        loop {
            if let Some(value) = found(&changes.borrow_and_update()) {
                return value;
            }
            _ = changes.changed().await;
        }
    }

    pub(super) async fn call(&self, call: &str) -> Result<()> {
        let mut serial = self.serial.lock().await;
        *serial += 1;
        let mut outage = Outage::new(self.window);
        loop {
            match self.toolbox.send_input(&self.command, format!("{serial} {call}\n")).await {
                Ok(()) => return Ok(()),
                Err(failure) => outage.pause(failure).await?,
            }
        }
    }

    pub(super) async fn call_with(&self, call: &str, bytes: &[u8]) -> Result<()> {
        let text = BASE64_STANDARD.encode(bytes);
        self.call(&format!("{call} {}\n{text}.", text.len() + ".\n".len())).await
    }

    /// Kills the command and its descendants, and waits until they are dead.
    pub(super) async fn kill(&self) -> Result<()> {
        let before = self.progress.borrow().kills;
        self.call("kill").await?;
        self.until(|it| (it.kills > before).then_some(())).await;
        Ok(())
    }

    pub(super) fn ping_interval(&self) -> Duration {
        LONGEST_PING_INTERVAL.min(self.window / 6)
    }

    /// Pings, so that the script knows the worker is alive and the log is never silent for long.
    pub(super) async fn send_heartbeats(&self) -> Result<Infallible> {
        loop {
            sleep(self.ping_interval()).await;
            self.call("ping").await?;
        }
    }

    /// Waits while the queue is full. Once nobody reads it, items are dropped.
    pub(super) async fn enqueue(&self, item: Item) {
        let size = if let Item::Output(_, bytes) = &item { bytes.len() } else { 0 };
        let cost = (size + BYTES_PER_ITEM).min(MAX_QUEUED_BYTES) as u32;
        if let Ok(permit) = self.room.clone().acquire_many_owned(cost).await {
            _ = self.queue.send((item, permit));
        }
    }

    /// Follows the log for as long as it is polled. The script outlasts that, so any end is an error.
    pub(super) async fn listen(&self, end: &str) -> Result<Infallible> {
        let (mut log, mut outage) = (Log::default(), Outage::new(self.window));
        let mut streams = [Stream::Stdout, Stream::Stderr].map(|it| Reader::new(it, end));
        let mut has_ended = false;
        loop {
            if let Err(failure) = self.toolbox.follow(&self.command, &mut log).await {
                outage.pause(failure).await?;
                continue;
            }
            // Each ping gets an answer, so a silent connection is a dead one.
            let lost = loop {
                if let Err(failure) = log.receive(self.ping_interval() * 3).await {
                    break failure;
                }
                while let Some((stream, line)) = log.line()? {
                    streams[stream as usize].read(&line, self).await?;
                    outage.end();
                }
            };
            if has_ended {
                return Err(Error::transient("the shell that watched over it has ended"));
            }
            // If so, one more connection gets the rest of what it said.
            has_ended = self.toolbox.has_ended(&self.command).await.unwrap_or(false);
            tracing::debug!(%lost, "connecting again");
            outage.pause(lost).await?;
        }
    }

    fn record_event(&self, event: &str) {
        self.progress.send_modify(|progress| match event.split_once(' ').unwrap_or((event, "")) {
            ("ready", _) => progress.is_ready = true,
            // To `kill`, the groups 0 and 1 mean many processes.
            ("started", group) => progress.group = group.parse().ok().filter(|it| *it > 1),
            ("lacks" | "no-cwd" | "no-program", _) => progress.refusal = Some(event.into()),
            ("fed", _) => progress.feeds += 1,
            ("killed", _) => progress.kills += 1,
            ("exited", status) => progress.status = status.parse().ok(),
            _ => {}
        });
    }
}

/// One stream of the log.
struct Reader<'a> {
    stream: Stream,
    decoder: Decoder,
    /// None once it has come. What follows is written by children.
    end: Option<&'a str>,
}

impl<'a> Reader<'a> {
    fn new(stream: Stream, end: &'a str) -> Self {
        Self { stream, decoder: Decoder::default(), end: Some(end) }
    }

    async fn read(&mut self, line: &[u8], supervisor: &Supervisor<'_>) -> Result<()> {
        match (self.decoder.push(line)?, self.end) {
            (Some(Frame::Event(event)), _) if event == "spent" => {
                supervisor.enqueue(Item::Spent).await
            }
            (Some(Frame::Event(event)), _) => supervisor.record_event(&event),
            // The mark is one write to a pipe, so no read cuts it.
            (Some(Frame::Output(bytes)), Some(end)) => {
                let found = memchr::memmem::find(&bytes, end.as_bytes());
                let output = bytes.slice(..found.unwrap_or(bytes.len()));
                supervisor.enqueue(Item::Output(self.stream, output)).await;
                if found.is_some() {
                    self.end = None;
                    supervisor.enqueue(Item::End).await;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// Consecutive failures. They are retried for as long as the script waits for the worker.
struct Outage {
    window: Duration,
    /// When it began, and the next pause.
    current: Option<(Instant, Duration)>,
}

impl Outage {
    fn new(window: Duration) -> Self {
        Self { window, current: None }
    }

    fn end(&mut self) {
        self.current = None;
    }

    async fn pause(&mut self, failure: Failure) -> Result<()> {
        let (began, pause) = self.current.get_or_insert_with(|| (Instant::now(), FIRST_PAUSE));
        let wait = if let Kind::RateLimited(asked) = failure.kind { asked } else { *pause };
        if !failure.is_retryable() || began.elapsed() + wait > self.window {
            return Err(failure.into());
        }
        *pause = LONGEST_PAUSE.min(*pause * 2);
        sleep(wait).await;
        Ok(())
    }
}
