//! A command that has started: its input and output, its timeout and its exit.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use leasehold_sdk::{ExecInput, ExecOutput, Exit, Input, Result, Signal};
use tokio::time::{sleep, timeout};

use super::Job;
use super::frames::Scanner;
use super::supervisor::{Item, Queue, Supervisor};
use crate::wire::{PtyReader, PtyWriter, Stream};

const MAX_FEED_BYTES: usize = 512 << 10;
const CTRL_D: u8 = 4;
/// A shell gives this plus the number of the signal that killed a command.
const SIGNALLED: i32 = 128;

pub(super) struct Running<'a> {
    pub(super) supervisor: &'a Supervisor<'a>,
    pub(super) job: &'a Job,
    pub(super) group: u32,
    pub(super) terminal: Option<(PtyWriter, PtyReader)>,
    /// A bit for each signal that it was sent.
    pub(super) signals: AtomicU64,
}

impl Running<'_> {
    pub(super) async fn finish(
        mut self,
        queue: Queue,
        input: ExecInput,
        output: &ExecOutput,
    ) -> Result<Exit> {
        let (writer, reader) = self.terminal.take().unzip();
        let ended = async { Ok(tokio::try_join!(self.await_exit(), self.relay(queue, output))?.0) };
        tokio::select! {
            exit = ended => exit,
            Err(error) = self.forward(input, writer) => Err(error),
            Err(error) = self.watch(reader) => Err(error),
        }
    }

    /// Separate from the output, so that a slow reader cannot make a command seem to time out.
    async fn await_exit(&self) -> Result<Exit> {
        let exited = self.supervisor.until(|it| it.status);
        let status = match self.job.command.timeout {
            Some(limit) => timeout(limit, exited).await.ok(),
            None => Some(exited.await),
        };
        let Some(status) = status else {
            return self.supervisor.kill().await.map(|()| Exit::TimedOut);
        };
        let signal = status.saturating_sub(SIGNALLED);
        let was_sent = (1..64).contains(&signal) && self.signals.load(Relaxed) & (1 << signal) != 0;
        Ok(if was_sent { Exit::Signal(signal) } else { Exit::Code(status) })
    }

    /// Hands all output to the caller.
    async fn relay(&self, mut queue: Queue, output: &ExecOutput) -> Result<()> {
        let mut open_streams = if self.job.command.pty.is_some() { 1 } else { 2 };
        while let Some((item, _room)) = queue.recv().await {
            match item {
                Item::Output(Stream::Stdout, bytes) => output.stdout(bytes).await?,
                Item::Output(Stream::Stderr, bytes) => output.stderr(bytes).await?,
                Item::Spent => self.supervisor.call("grant").await?,
                Item::End if open_streams == 1 => break,
                Item::End => open_streams -= 1,
            }
        }
        Ok(())
    }

    /// Queues what a terminal shows between the launcher's two marks.
    async fn watch(&self, reader: Option<PtyReader>) -> Result<Infallible> {
        let Some(mut reader) = reader else { return pending().await };
        let mut scanner = Scanner::new(&self.job.end);
        for is_output in [false, true] {
            loop {
                let (bytes, is_marked) = scanner.take();
                if is_output {
                    self.supervisor.enqueue(Item::Output(Stream::Stdout, bytes)).await;
                }
                if is_marked {
                    break;
                }
                scanner.push(&reader.next().await?);
            }
        }
        self.supervisor.enqueue(Item::End).await;
        pending().await
    }

    async fn forward(&self, mut input: ExecInput, writer: Option<PtyWriter>) -> Result<Infallible> {
        if let Some(writer) = writer {
            return self.type_in(input, writer).await;
        }
        while let Some(next) = input.next().await {
            match next {
                Input::Stdin(bytes) => self.feed(&bytes).await?,
                Input::CloseStdin => self.supervisor.call("close").await?,
                Input::Signal(signal) => self.signal(signal).await?,
                _ => {}
            }
        }
        pending().await
    }

    /// One piece at a time, so that the supervisor always has room for the next call.
    async fn feed(&self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MAX_FEED_BYTES) {
            let before = self.supervisor.progress.borrow().feeds;
            self.supervisor.call_with("feed", piece).await?;
            self.supervisor.until(|it| (it.feeds > before).then_some(())).await;
        }
        Ok(())
    }

    async fn type_in(&self, mut input: ExecInput, mut writer: PtyWriter) -> Result<Infallible> {
        let (toolbox, idle) = (self.supervisor.toolbox, self.supervisor.ping_interval());
        let mut is_mid_line = false;
        loop {
            match timeout(idle, input.next()).await {
                Ok(Some(Input::Stdin(keys))) => {
                    is_mid_line =
                        keys.last().map_or(is_mid_line, |key| !matches!(key, b'\r' | b'\n'));
                    writer.write(&keys).await;
                }
                // One Ctrl-D flushes an unfinished line, and a second ends the input.
                Ok(Some(Input::CloseStdin)) if is_mid_line => writer.write(&[CTRL_D; 2]).await,
                Ok(Some(Input::CloseStdin)) => writer.write(&[CTRL_D]).await,
                Ok(Some(Input::Signal(signal))) => self.signal(signal).await?,
                // A wrong size is no reason to end the command.
                Ok(Some(Input::Resize(size))) => _ = toolbox.resize(&self.job.name, size).await,
                Ok(Some(_)) => {}
                Ok(None) => {
                    writer.ping().await;
                    sleep(idle).await;
                }
                Err(_) => writer.ping().await,
            }
        }
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.signals.fetch_or(1 << signal as u32, Relaxed);
        // On a terminal the group includes the launcher, which must live to report.
        if signal == Signal::Kill && self.job.command.pty.is_some() {
            return self.supervisor.kill().await;
        }
        self.supervisor.call(&format!("signal {} {}", signal as u32, self.group)).await
    }
}
