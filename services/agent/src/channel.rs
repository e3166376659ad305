//! The agent's end of a connection: frames, heartbeats, and the check that its lease still has the
//! sandbox.
//!
//! It never reads past a frame, so a forked child can take over for one call and then hand back.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use prost::Message;
use rustix::event::{PollFd, PollFlags};

use crate::error::{Error, Reason, Result};
use crate::os::poll;
use crate::state::Fence;
use crate::wire::{Frame, Kind};

/// The longest silence in a call, and so also the longest wait for anything.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

const PEER_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Channel {
    socket: UnixStream,
    pub(crate) fence: Option<Fence>,
    pub(crate) compress: bool,
    /// The start of a frame.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    written: usize,
    last_sent: Instant,
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn closed(_: io::Error) -> Error {
    Error::Closed
}

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> Result<Self> {
        socket.set_nonblocking(true).map_err(closed)?;
        let (incoming, outgoing, last_sent) = (Vec::new(), Vec::new(), Instant::now());
        Ok(Self { socket, fence: None, compress: false, incoming, outgoing, written: 0, last_sent })
    }

    /// The next frame, if all of it has arrived.
    pub(crate) fn try_receive(&mut self) -> Result<Option<Frame>> {
        loop {
            let missing = Frame::size(&self.incoming).map_err(closed)? - self.incoming.len();
            if missing == 0 {
                self.check_fence()?;
                let frame = Frame::parse(std::mem::take(&mut self.incoming).into());
                return frame.map(Some).map_err(closed);
            }
            self.incoming.reserve(missing);
            match (&self.socket).take(missing as u64).read_to_end(&mut self.incoming) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Ok(1..) => {}
                _ => return Err(Error::Closed),
            }
        }
    }

    /// Waits for the next frame, between calls.
    pub(crate) fn receive(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.try_receive()? {
                self.last_sent = Instant::now();
                return Ok(frame);
            }
            poll(&mut [PollFd::new(self, PollFlags::IN)], None).map_err(closed)?;
        }
    }

    /// Waits for a frame from another process of the agent, which may have been frozen.
    pub(crate) fn receive_soon(&mut self) -> Result<Frame> {
        let began = Instant::now();
        while began.elapsed() < PEER_TIMEOUT {
            match self.try_receive()? {
                Some(frame) => return Ok(frame),
                None => self.wait(PollFlags::IN)?,
            }
        }
        Err(Error::Closed)
    }

    /// Waits for the next request of the current call.
    pub(crate) fn receive_request<T: Message + Default>(&mut self) -> Result<T> {
        loop {
            self.flush()?;
            match self.try_receive()? {
                Some(frame) if frame.kind == Kind::Message => {
                    return frame.decode().map_err(closed);
                }
                Some(_) => return Err(Error::Closed),
                None => self.wait(PollFlags::IN)?,
            }
        }
    }

    /// Adds a frame to those that the next flush sends.
    pub(crate) fn queue(&mut self, kind: Kind, message: &impl Message) {
        Frame::encode(kind, message, self.compress, &mut self.outgoing);
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Sends what it can without waiting, and a heartbeat if one is due.
    pub(crate) fn try_flush(&mut self) -> Result<()> {
        if self.is_flushed() && self.last_sent.elapsed() < HEARTBEAT {
            return Ok(());
        }
        self.check_fence()?;
        if self.is_flushed() {
            self.queue(Kind::Heartbeat, &());
        }
        while self.written < self.outgoing.len() {
            match self.socket.write(&self.outgoing[self.written..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                written => self.written += written.map_err(closed)?,
            }
        }
        self.outgoing.clear();
        (self.written, self.last_sent) = (0, Instant::now());
        Ok(())
    }

    /// Sends all that is queued, or a heartbeat if one is due.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.try_flush()?;
        while !self.is_flushed() {
            self.wait(PollFlags::OUT)?;
            self.try_flush()?;
        }
        Ok(())
    }

    /// Sends a response of the current call.
    pub(crate) fn send(&mut self, response: &impl Message) -> Result<()> {
        self.queue(Kind::Message, response);
        self.flush()
    }

    /// Queues the last response of the current call, to go with its end.
    pub(crate) fn answer(&mut self, response: &impl Message) -> Result<()> {
        self.queue(Kind::Message, response);
        Ok(())
    }

    /// Ends the current call. It fails only if the connection is closed.
    pub(crate) fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) => self.queue(Kind::End, &()),
            Err(Error::Failed(failure)) => self.queue(Kind::Failure, &failure),
            Err(Error::Closed) => return Err(Error::Closed),
        }
        self.flush()
    }

    /// Sends heartbeats while `work` blocks.
    pub(crate) fn while_busy<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let _until_done = working;
            let beat = move || {
                let is_busy = || done.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout);
                while is_busy() && self.flush().is_ok() {}
            };
            // Without the thread, only a long piece of work fails.
            _ = thread::Builder::new().spawn_scoped(scope, beat);
            work()
        })
    }

    /// Waits for `events`, or until a heartbeat is due.
    fn wait(&self, events: PollFlags) -> Result<()> {
        poll(&mut [PollFd::new(self, events)], Some(HEARTBEAT)).map_err(closed)
    }

    /// Once a later lease has the sandbox, says so and closes the connection.
    fn check_fence(&mut self) -> Result<()> {
        if self.fence.as_ref().is_none_or(Fence::holds) {
            return Ok(());
        }
        self.fence = None;
        if self.written == 0 {
            self.outgoing.clear();
            let message = "the lease has ended, and a later one has its sandbox; acquire a new one";
            if let Error::Failed(failure) = Error::new(Reason::LeaseEnded, message) {
                self.queue(Kind::Failure, &failure);
                _ = self.try_flush();
            }
        }
        self.close();
        Err(Error::Closed)
    }

    pub(crate) fn into_socket(self) -> UnixStream {
        self.socket
    }

    /// Closes it for every process that has it.
    pub(crate) fn close(&self) {
        _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}
