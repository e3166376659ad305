//! The monitor: the process that starts one command and supervises its descendants.
//!
//! It hands the command's streams to the worker, so no output passes through it. It kills the
//! descendants at the timeout, or if the worker hangs up early, whether by choice or by dying.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use leasehold_agent::os::processes;
use leasehold_agent::os::signals::{self, Wakeups};
use leasehold_agent::os::spawn::{self, NotStarted, spawn};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group};

use crate::control::{self, Job, Outcome};

pub(super) fn run(worker: UnixStream) -> io::Result<()> {
    signals::block_all_but_sigchld();
    processes::adopt_orphans(true)?;
    let wakeups = Wakeups::install()?;
    let Job { program, args, cwd, env, timeout, terminal } = control::receive(&worker)?;
    let env = env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let job = spawn::Job { program, args, cwd: cwd.into(), env, terminal, user: None };
    let (command, mut streams) = match spawn(&job) {
        Ok(started) => started,
        Err(why) => return refuse(&worker, why),
    };
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let sent = control::send_streams(&worker, &streams);
    // Held open until CLOSE_STDIN, so that a worker's crash does not look like the end of input.
    let mut stdin = Some(streams.remove(0));
    let released = sent.and_then(|()| supervise(&worker, &wakeups, command, deadline, &mut stdin));
    drop(worker);
    match released {
        Ok(()) => {
            drop(stdin);
            drain_output(streams, &wakeups)
        }
        Err(error) => {
            processes::kill_descendants();
            Err(error)
        }
    }
}

pub(super) fn refuse(worker: &UnixStream, why: NotStarted) -> io::Result<()> {
    let outcome = match why {
        NotStarted::Missing(why) | NotStarted::NotExecutable(why) => Outcome::NoProgram(why),
        NotStarted::BadRequest(why) => Outcome::BadRequest(why),
        NotStarted::Failed(why) => Outcome::Failed(why),
    };
    control::send_streams(worker, &[])?;
    control::send(worker, &outcome)
}

/// Relays signals and reports the outcome. It succeeds once the worker has released the exec.
fn supervise(
    mut worker: &UnixStream,
    wakeups: &Wakeups,
    command: Pid,
    deadline: Option<Instant>,
    stdin: &mut Option<OwnedFd>,
) -> io::Result<()> {
    let mut running = true;
    loop {
        let time_left = (deadline.filter(|_| running))
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut outcome = reap(command);
        if outcome.is_none() && time_left.is_some_and(|left| left.is_zero()) {
            _ = kill_process_group(command, Signal::KILL);
            processes::kill_descendants();
            outcome = Some(Outcome::TimedOut);
        }
        if let Some(outcome) = outcome.filter(|_| running) {
            running = false;
            control::send(worker, &outcome)?;
        } else if wakeups.wait(&[worker.as_fd()], time_left)? {
            let mut byte = [0];
            worker.read_exact(&mut byte)?;
            match (byte[0], Signal::from_named_raw(byte[0].into())) {
                (control::RELEASE, _) => return Ok(()),
                (control::CLOSE_STDIN, _) => *stdin = None,
                (_, Some(signal)) if running => _ = kill_process_group(command, signal),
                _ => {}
            }
        }
    }
}

/// Reaps whatever has ended, and says how the command did if it is among them.
fn reap(command: Pid) -> Option<Outcome> {
    let mut outcome = None;
    while let Ok(Some((child, status))) = rustix::process::wait(WaitOptions::NOHANG) {
        if child == command {
            let killed = status.terminating_signal().map(Outcome::Killed);
            outcome = status.exit_status().map(Outcome::Exited).or(killed);
        }
    }
    outcome
}

/// Keeps reading, so that SIGPIPE does not kill children that still write to the command's output.
fn drain_output(mut streams: Vec<OwnedFd>, wakeups: &Wakeups) -> io::Result<()> {
    let mut buffer = [0; 16 * 1024];
    loop {
        // The worker has made them non-blocking.
        streams
            .retain(|it| matches!(rustix::io::read(it, &mut buffer), Ok(1..) | Err(Errno::AGAIN)));
        if streams.is_empty() {
            return Ok(());
        }
        processes::has_children();
        wakeups.wait(&streams.iter().map(AsFd::as_fd).collect::<Vec<_>>(), None)?;
    }
}
