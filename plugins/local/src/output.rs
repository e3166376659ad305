//! Reads one of a command's output streams: small writes at once, and bursts in large chunks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use leasehold_agent::os::spawn::CHUNK_BYTES;
use leasehold_sdk::{Disconnected, Result};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::error::Context;

/// A chunk this large means that more is probably being written.
const BURST_BYTES: usize = 4096;
/// During a burst: how long to wait for the pipe to fill, and how many times for one chunk.
const PAUSE: Duration = Duration::from_micros(50);
const MAX_PAUSES: usize = 8;
/// More than a terminal can hold beyond what it reports as readable.
const TERMINAL_BACKLOG_BYTES: u64 = 128 * 1024;

/// Sends on what the command writes to `stream`. Once the command has ended it sends what is left,
/// but does not wait for children that hold the stream open or go on writing to it.
pub(crate) async fn relay<F: Future<Output = Result<(), Disconnected>>>(
    stream: Option<&Arc<OwnedFd>>,
    mut ended: watch::Receiver<bool>,
    send: impl Fn(Vec<u8>) -> F,
) -> Result<()> {
    let Some(stream) = stream else { return Ok(()) };
    let mut is_burst = false;
    while !*ended.borrow() {
        let chunk = if is_burst {
            let stream = stream.clone();
            let gathering = tokio::task::spawn_blocking(move || gather(&stream));
            gathering.await.or_fail("read the command's output")?
        } else {
            let chunk = tokio::select! {
                biased;
                _ = ended.wait_for(|ended| *ended) => break,
                chunk = wait_for_chunk(stream) => chunk.or_fail("read the command's output")?,
            };
            if chunk.is_empty() {
                return Ok(());
            }
            chunk
        };
        is_burst = chunk.len() >= BURST_BYTES;
        send(chunk).await?;
    }
    let mut allowance = rustix::io::ioctl_fionread(stream).unwrap_or(0) + TERMINAL_BACKLOG_BYTES;
    while allowance > 0
        && let Ok(chunk) = read_chunk(stream)
        && !chunk.is_empty()
    {
        allowance = allowance.saturating_sub(chunk.len() as u64);
        send(chunk).await?;
    }
    Ok(())
}

/// Registers the stream only while waiting: each write to a registered pipe wakes the runtime.
async fn wait_for_chunk(stream: &OwnedFd) -> io::Result<Vec<u8>> {
    // SAFETY: a borrowed descriptor stays open, and the same, for as long as it is borrowed.
    let watched = unsafe { AsyncFd::register(stream.as_fd()) }?;
    watched.async_io(Interest::READABLE, |_| read_chunk(stream)).await
}

/// An empty chunk is the end of the stream.
fn read_chunk(stream: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    match rustix::io::read(stream, spare_capacity(&mut chunk)) {
        // EIO is how a terminal says that nobody has it open.
        Ok(_) | Err(Errno::IO) => Ok(chunk),
        Err(error) => Err(error.into()),
    }
}

/// Reads for as long as more keeps coming. It blocks, as its pauses are too short for the runtime's
/// timer. An error or the end of the stream is left for the next read to find.
fn gather(stream: &OwnedFd) -> Vec<u8> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    for pauses in 0..MAX_PAUSES {
        let count = rustix::io::read(stream, spare_capacity(&mut chunk)).unwrap_or(0);
        if chunk.len() > CHUNK_BYTES / 2 || (count == 0 && pauses > 0) {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    chunk
}
