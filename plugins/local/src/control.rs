//! The protocol between the worker and a sandbox's keeper.
//!
//! A keeper outlives the worker that started it, so a later release must stay compatible. A
//! connection to [`SOCKET`] opens with one byte. After [`STOP`] the keeper hangs up once the
//! sandbox's processes have ended. After [`EXEC`]:
//!
//! 1. The worker sends a [`Job`].
//! 2. The monitor sends one byte, with the command's streams attached if it started.
//! 3. The worker sends signal numbers and [`CLOSE_STDIN`], and the monitor sends one [`Outcome`].
//! 4. The worker sends [`RELEASE`]. If it hangs up before that, the command's descendants die.
//!
//! After [`AGENT`] the worker sends one byte, with the agent's binary attached if it has one, and then
//! the sandbox's variables. The answer is one byte, and the rest is the agent's. A keeper of version 0.1.0 hangs up instead.
//!
//! Each message is a line of JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::policy::Confinement;

/// The `argv[0]` that makes the binary a keeper.
pub(crate) const PROGRAM_NAME: &str = "leasehold-sandbox";
/// The keeper's socket. It is left behind by a keeper that died, and not by one that was stopped.
pub(crate) const SOCKET: &str = "keeper.sock";
/// The keeper locks this file for as long as it lives.
pub(crate) const LOCK_FILE: &str = "keeper.lock";

pub(crate) const STOP: u8 = b'S';
pub(crate) const EXEC: u8 = b'E';
pub(crate) const AGENT: u8 = b'A';
pub(crate) const RELEASE: u8 = 0;
pub(crate) const CLOSE_STDIN: u8 = u8::MAX;

/// What a new keeper is told on its standard input. It answers with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeeperConfig {
    pub(crate) dir: PathBuf,
    pub(crate) hard_deadline: Option<SystemTime>,
    pub(crate) confinement: Option<Confinement>,
    pub(crate) shell: String,
}

/// A command to run. It holds secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) program: String,
    pub(crate) args: Vec<String>,
    pub(crate) cwd: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) timeout: Option<Duration>,
    /// Rows and columns.
    pub(crate) terminal: Option<(u32, u32)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Exited(i32),
    Killed(i32),
    TimedOut,
    NoProgram(String),
    BadRequest(String),
    Failed(String),
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub(crate) fn send(mut peer: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    peer.write_all(&encode(message)?)
}

/// Reads a message after which the peer waits for an answer.
pub(crate) fn receive<T: DeserializeOwned>(peer: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(peer).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Sends a command's streams: its input, its output and, unless it has a terminal, its errors.
pub(crate) fn send_streams(peer: &UnixStream, streams: &[OwnedFd]) -> io::Result<()> {
    let streams: Vec<_> = streams.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !streams.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(&streams));
    }
    sendmsg(peer, &[IoSlice::new(&[0])], &mut attached, SendFlags::empty())?;
    Ok(())
}

pub(crate) fn receive_streams(peer: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(peer, &mut [IoSliceMut::new(&mut [0])], &mut attached, flags)?;
    if received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(io::Error::other("the worker has too many open files; raise its `ulimit -n`"));
    }
    let mut streams = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            streams.extend(descriptors);
        }
    }
    Ok(streams)
}

/// Connects to the keeper of the sandbox in `dir`, through a link: socket paths must be short.
pub(crate) fn connect(dir: &Path) -> io::Result<UnixStream> {
    if cfg!(target_os = "linux") {
        let dir = File::open(dir)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
    } else {
        let link_dir = tempfile::tempdir_in("/tmp")?;
        std::os::unix::fs::symlink(dir, link_dir.path().join("to"))?;
        UnixStream::connect(link_dir.path().join("to").join(SOCKET))
    }
}
