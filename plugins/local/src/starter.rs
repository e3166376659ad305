//! The starter: an idle run of the worker's binary, which forks for each sandbox that is started.
//!
//! The worker has threads and so cannot fork. Running its binary anew would cost each sandbox
//! milliseconds, and megabytes of relocated pages, which forks share.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use leasehold_agent::os::{processes, signals};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::control::{self, KeeperConfig};
use crate::error::Context;
use crate::{helper, keeper};

/// What `ps` shows, before a sandbox's id. All have one length, since a fork overwrites its parent's.
pub(crate) const STARTER: &str = "leasehold-starter";
pub(crate) const WATCHER: &str = "leasehold-watcher";
pub(crate) const KEEPER: &str = "leasehold-sandbox";

/// The worker's end. The process ends when the worker does.
#[derive(Default)]
pub(crate) struct Starter(Mutex<Option<(UnixStream, Child)>>);

impl Starter {
    /// A connection to a new process, which waits for a [`KeeperConfig`].
    pub(crate) fn fork(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let (theirs, mut running) = ([theirs.into()], self.0.lock());
        if let Some((starter, process)) = &mut *running {
            if control::send_streams(starter, &theirs).is_ok() {
                return Ok(ours);
            }
            _ = process.kill().and_then(|()| process.wait());
        }
        control::send_streams(&running.insert(spawn()?).0, &theirs).map(|()| ours)
    }
}

fn spawn() -> io::Result<(UnixStream, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let process = Command::new(helper::own_binary()?)
        .arg0(STARTER)
        .arg(Uuid::nil().to_string())
        .env_clear()
        .current_dir("/")
        .process_group(0)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    Ok((ours, process.context("run the starter")?))
}

pub(crate) fn run() -> io::Result<()> {
    processes::close_inherited_files()?;
    let requests = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    signals::reap_automatically();
    while let Some(worker) = control::receive_streams(&requests)?.pop() {
        if let Ok(None) = processes::fork() {
            drop(requests);
            processes::exit(start_sandbox(worker.into()).is_err().into());
        }
    }
    Ok(())
}

fn start_sandbox(worker: UnixStream) -> io::Result<()> {
    signals::reset();
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::WGRP | rustix::fs::Mode::WOTH);
    let config: KeeperConfig = control::receive(&worker)?;
    #[cfg(target_os = "linux")]
    if let Some(blueprint) = &config.blueprint {
        return crate::watcher::run(worker, &config, blueprint);
    }
    keeper::run(worker, &config, || Ok(Vec::new()))
}

/// Changes what `ps` shows of this process.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(crate) fn set_title(name: &str, id: Uuid) {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" {
            static program_invocation_name: *mut u8;
        }
        let title = format!("{name}\0{id}");
        assert_eq!(name.len(), STARTER.len());
        // SAFETY: it points at the starter's arguments, which are a name of this length and a UUID.
        unsafe { program_invocation_name.copy_from(title.as_ptr(), title.len()) };
        _ = rustix::thread::set_name(c"leasehold");
    }
}
