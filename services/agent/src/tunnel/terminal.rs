//! The sandbox's end of a tunnel: joins this process's terminal to a listener.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions};

use super::Tunnel;
use crate::channel::HEARTBEAT;
use crate::os;

/// Returns once the terminal is closed, or its other end has been silent for `timeout`.
pub fn run(socket: &Path, timeout: Duration) -> io::Result<()> {
    let mut agent = Some(os::connect(socket)?);
    agent.iter().try_for_each(|agent| agent.set_nonblocking(true))?;
    let mut mode = termios::tcgetattr(stdin())?;
    mode.make_raw();
    termios::tcsetattr(stdin(), OptionalActions::Now, &mode)?;

    let (mut tunnel, mut buffer) = (Tunnel::default(), vec![0; 64 << 10]);
    let (mut heard, mut beat) = (Instant::now(), Instant::now());
    tunnel.beat();
    while heard.elapsed() < timeout {
        if beat.elapsed() >= HEARTBEAT {
            beat = Instant::now();
            tunnel.beat();
        }
        // The backend always drains a terminal, so this does not wait for long.
        while let Some(packet) = tunnel.transmit() {
            write_all(&packet)?;
        }
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, tunnel.has_room());
        wanted.set(PollFlags::OUT, !tunnel.arrived().is_empty());
        let (terminal, mut watched) = (stdin(), Vec::new());
        watched.push(PollFd::new(&terminal, PollFlags::IN));
        watched
            .extend(agent.iter().filter(|_| !wanted.is_empty()).map(|it| PollFd::new(it, wanted)));
        os::poll(&mut watched, Some(HEARTBEAT))?;

        if !watched[0].revents().is_empty() {
            let length @ 1.. = rustix::io::read(stdin(), &mut buffer)? else { break };
            if tunnel.receive(&buffer[..length]) {
                heard = Instant::now();
            }
        }
        if agent.as_ref().is_some_and(|agent| exchange(agent, &mut tunnel, &mut buffer).is_err()) {
            agent = None;
            tunnel.close();
        }
    }
    Ok(())
}

/// Moves what it can in each direction without waiting. It fails once the agent has hung up.
fn exchange(
    mut agent: impl Read + Write,
    tunnel: &mut Tunnel,
    buffer: &mut [u8],
) -> io::Result<()> {
    if !tunnel.arrived().is_empty() {
        match agent.write(tunnel.arrived()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // After a failure, what the agent said last is still to be read.
            written => tunnel.deliver(written.unwrap_or(tunnel.arrived().len())),
        }
    }
    if tunnel.has_room() {
        match agent.read(buffer) {
            Ok(length @ 1..) => tunnel.write(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return Err(ErrorKind::UnexpectedEof.into()),
        }
    }
    Ok(())
}

/// Unbuffered, unlike `io::stdout`.
fn write_all(mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(stdout(), bytes) {
            Err(Errno::INTR) => {}
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
