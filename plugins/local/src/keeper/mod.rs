//! The keeper: the process that owns all of one sandbox's processes, with or without a worker.
//!
//! It forks a monitor for each exec, adopts orphans, and ends them all when it is told to, when the
//! hard deadline passes, or when the sandbox's directory is removed. It has one thread and no
//! runtime, which makes forking safe and cheap. Only [`handle`] runs in the worker.

#[cfg(target_os = "linux")]
mod confine;
pub(crate) mod handle;
mod monitor;
mod processes;
#[cfg(target_os = "linux")]
mod rootfs;
mod signals;
mod spawn;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, SystemTime};
use std::{env, process};

use rustix::fs::{FlockOperation, Mode};
use rustix::process::{Signal, WaitOptions};

use self::signals::Wakeups;
use crate::control::{self, Charter};
use crate::failure::{Context, if_present};

/// The `argv[0]` that makes the binary a keeper.
const PROGRAM_NAME: &str = "leasehold-sandbox";
/// How soon a keeper notices that the clock has jumped or its directory is gone.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Becomes a sandbox's keeper and never returns, if the worker started this process for that.
///
/// The worker runs its own binary again for each sandbox. So call this first in `main`, before any
/// thread is started or file opened.
pub fn run_helper_if_asked() {
    if env::args_os().next().is_some_and(|name| name == PROGRAM_NAME) {
        process::exit(keep().is_err().into());
    }
}

fn keep() -> io::Result<()> {
    processes::close_inherited_files()?;
    let worker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let keeper = Keeper::set_up(&control::receive(&worker)?);
    // If the worker has died this fails, so no sandbox comes up behind its successor's back.
    control::send(&worker, &keeper.as_ref().map(|_| ()).map_err(ToString::to_string))?;
    drop(worker);

    let keeper = keeper?;
    let stopped_by = keeper.serve();
    processes::kill_descendants();
    // In this order, so that whoever asked for the stop finds the keeper gone.
    drop(keeper);
    stopped_by.map(drop)
}

struct Keeper {
    lifeline: File,
    listener: UnixListener,
    wakeups: Wakeups,
    hard_deadline: Option<SystemTime>,
}

impl Keeper {
    fn set_up(charter: &Charter) -> io::Result<Self> {
        rustix::process::setsid()?;
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        env::set_current_dir(&charter.dir).doing("enter the sandbox's directory")?;
        #[cfg(target_os = "linux")]
        if let Some(confinement) = &charter.confinement {
            confine::enter_namespaces(confinement)?;
        }
        // The child is not the worker's to reap, and is the first process of any new namespace.
        if processes::fork()?.is_some() {
            processes::exit(0);
        }
        processes::adopt_orphans()?;

        let lifeline = File::create(control::LIFELINE)?;
        rustix::fs::fcntl_lock(&lifeline, FlockOperation::NonBlockingLockExclusive)
            .doing("become the sandbox's only keeper")?;
        if_present(fs::remove_file(control::SOCKET))?;
        let listener = UnixListener::bind(control::SOCKET).doing("make the keeper's socket")?;
        #[cfg(target_os = "linux")]
        {
            rustix::thread::set_name(c"leasehold")?;
            if let Some(confinement) = &charter.confinement {
                rootfs::enter(&charter.dir, confinement, &charter.shell)?;
                confine::drop_privileges(confinement)?;
            }
        }
        signals::reset();
        let wakeups = Wakeups::install()?;
        Ok(Self { lifeline, listener, wakeups, hard_deadline: charter.hard_deadline })
    }

    /// Runs until the sandbox must end, and returns the connection that asked for that, if any.
    fn serve(&self) -> io::Result<Option<UnixStream>> {
        let mut monitors = Vec::new();
        loop {
            let time_left = (self.hard_deadline)
                .map_or(Ok(CHECK_INTERVAL), |end| end.duration_since(SystemTime::now()));
            let Ok(time_left) = time_left else { return Ok(None) };
            if signals::asked_to_terminate() || self.lifeline.metadata()?.nlink() == 0 {
                return Ok(None);
            }
            let patience = Some(time_left.min(CHECK_INTERVAL));
            let called = self.wakeups.wait(&[self.listener.as_fd()], patience)?;
            reap(&mut monitors);
            if !called {
                continue;
            }
            let worker = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?.0,
            };
            match greeting(&worker) {
                Ok(control::STOP) => return Ok(Some(worker)),
                Ok(control::EXEC) => match processes::fork() {
                    Ok(Some(monitor)) => monitors.push(monitor),
                    Ok(None) => {
                        // A monitor must not keep a dead keeper's socket answering.
                        _ = processes::close_in_child(self.listener.as_fd());
                        processes::exit(monitor::run(worker).is_err().into());
                    }
                    Err(error) => _ = monitor::refuse(&worker, &spawn::failed(error)),
                },
                _ => {}
            }
        }
    }
}

fn greeting(mut worker: &UnixStream) -> io::Result<u8> {
    let mut byte = [0];
    worker.set_read_timeout(Some(GREETING_TIMEOUT))?;
    worker.read_exact(&mut byte)?;
    worker.set_read_timeout(None)?;
    Ok(byte[0])
}

/// Reaps orphans and monitors. A command gains nothing by attacking its monitor: a paused one is
/// resumed, and since a killed one's charges cannot be told from the rest, all are killed.
fn reap(monitors: &mut Vec<rustix::process::Pid>) {
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
    while let Ok(Some((child, status))) = rustix::process::wait(options) {
        let Some(index) = monitors.iter().position(|monitor| *monitor == child) else { continue };
        if status.stopped() {
            _ = rustix::process::kill_process(child, Signal::CONT);
        } else if status.signaled() {
            processes::kill_descendants();
            monitors.clear();
        } else {
            monitors.swap_remove(index);
        }
    }
}
