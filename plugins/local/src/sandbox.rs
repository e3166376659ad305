//! The life of a sandbox: create, inspect, start, stop, destroy. Every function here blocks.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use leasehold_sdk::{Command, Error, NotAfter, Result, Sandbox, SandboxState, Started};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use crate::control::{self, Job, KeeperConfig};
use crate::error::{Context, if_present};
use crate::keeper::handle as keeper;
use crate::policy::{Policy, own_paths};
use crate::store::{Contents, Entry, HOME, LOCK_TIMEOUT, Lock, TMP, WORKSPACE};
use crate::template;

const INTERRUPTED: &str = "its creation or removal was cut short";

#[derive(Serialize, Deserialize)]
struct Record {
    confined: bool,
    shell: String,
    hard_deadline: Option<SystemTime>,
}

impl Record {
    fn is_overdue(&self) -> bool {
        self.hard_deadline.is_some_and(|deadline| deadline <= SystemTime::now())
    }

    /// A sandbox's paths depend on how it was made, and a worker must not run what it would refuse.
    fn check_confinement(&self, policy: &Policy) -> Result<()> {
        if self.confined == policy.confinement.is_some() {
            return Ok(());
        }
        let how = if self.confined { "without" } else { "with" };
        Err(Error::transient(format!(
            "this sandbox was made {how} --unconfined; restart the worker that way, or destroy it"
        )))
    }
}

/// Makes the sandbox, or returns the one that an earlier request made. `lock` is its entry's.
pub(crate) fn create(
    entry: &Entry,
    lock: &Lock,
    policy: &Policy,
    template: Option<&Entry>,
    hard_deadline: Option<SystemTime>,
) -> Result<Sandbox> {
    if let Some(record) = entry.record()? {
        run(entry, &record, policy)?;
        return describe(entry, &record);
    }
    let confined = policy.confinement.is_some();
    let record = Record { confined, shell: policy.shell.clone(), hard_deadline };
    (keeper::stop(&entry.path).and_then(|()| entry.clear(lock)))
        .or_fail("clear what an earlier attempt left")?;
    let empty_dirs: &[_] = match template {
        Some(template) => template::unpack(template, entry, policy.owner()).map(|()| &[TMP])?,
        None => &[WORKSPACE, HOME, TMP],
    };
    for dir in empty_dirs.iter().map(|name| entry.path.join(name)) {
        fs::create_dir(&dir).or_fail("make the sandbox's directories")?;
        if let Some(id) = policy.owner() {
            chown(&dir, Some(id), Some(id)).or_fail(format_args!("give files to user {id}"))?;
        }
    }
    launch(entry, &record, policy)?;
    entry.write_record(&record).or_fail("write the sandbox's record")?;
    describe(entry, &record)
}

pub(crate) fn inspect(entry: &Entry) -> Result<Option<Sandbox>> {
    let (state, reason) = match entry.contents()? {
        Contents::Absent => return Ok(None),
        Contents::Complete(record) => return describe(entry, &record).map(Some),
        Contents::Changing => (SandboxState::InTransition, ""),
        Contents::Interrupted => (SandboxState::Unrecoverable, INTERRUPTED),
    };
    let mut sandbox = Sandbox::new(entry.id, state);
    sandbox.reason = reason.into();
    Ok(Some(sandbox))
}

fn describe(entry: &Entry, record: &Record) -> Result<Sandbox> {
    let (state, reason) = state(entry, record)?;
    let [work_dir, ..] = own_paths(&entry.path, record.confined);
    let mut sandbox = Sandbox::new(entry.id, state);
    sandbox.reason = reason.into();
    sandbox.work_dir = work_dir;
    sandbox.shell = record.shell.clone();
    sandbox.hard_deadline = record.hard_deadline;
    Ok(sandbox)
}

fn state(entry: &Entry, record: &Record) -> Result<(SandboxState, &'static str)> {
    let has = |name| entry.path.join(name).try_exists().or_fail("look at the sandbox's files");
    Ok(if record.is_overdue() {
        (SandboxState::Unrecoverable, "its hard deadline has passed")
    } else if !(has(WORKSPACE)? && has(HOME)? && has(TMP)?) {
        (SandboxState::Unrecoverable, "its files are gone")
    } else if keeper::is_running(&entry.path).or_fail("look for the sandbox's keeper")? {
        (SandboxState::Running, "")
    } else if has(control::SOCKET)? {
        (SandboxState::Recoverable, "its processes were killed, or the machine restarted")
    } else {
        (SandboxState::Stopped, "")
    })
}

/// Takes the sandbox's exclusive lock, and reads its record.
fn lock_for_change(entry: &Entry) -> Result<(Lock, Record)> {
    let lock =
        entry.lock(LOCK_TIMEOUT).or_fail("lock the sandbox")?.ok_or_else(|| entry.not_found())?;
    Ok((lock, entry.record()?.ok_or_else(|| Error::unrecoverable(INTERRUPTED))?))
}

pub(crate) fn start(entry: &Entry, policy: &Policy) -> Result<Started> {
    // A running sandbox needs only a shared lock, so it does not wait for a capture to end.
    if let Some(_lock) = entry.lock_shared().or_fail("lock the sandbox")?
        && let Some(record) = entry.record()?
        && state(entry, &record)?.0 == SandboxState::Running
    {
        return record.check_confinement(policy).map(|()| Started::Intact);
    }
    let (_lock, record) = lock_for_change(entry)?;
    run(entry, &record, policy)
}

fn run(entry: &Entry, record: &Record, policy: &Policy) -> Result<Started> {
    let (state, reason) = state(entry, record)?;
    if state == SandboxState::Unrecoverable {
        return Err(Error::unrecoverable(reason));
    }
    record.check_confinement(policy)?;
    if state != SandboxState::Running {
        launch(entry, record, policy)?;
    }
    Ok(if state == SandboxState::Recoverable { Started::Recovered } else { Started::Intact })
}

fn launch(entry: &Entry, record: &Record, policy: &Policy) -> Result<()> {
    let config = KeeperConfig {
        dir: entry.path.clone(),
        hard_deadline: record.hard_deadline,
        confinement: policy.confinement.clone(),
        shell: record.shell.clone(),
    };
    keeper::start(&config).map_err(|error| Error::transient(error.to_string()))
}

pub(crate) fn stop(entry: &Entry, not_after: NotAfter) -> Result<()> {
    let (_lock, record) = lock_for_change(entry)?;
    // Checked under the lock, so that a stop which passes finishes before any later start begins.
    not_after.check()?;
    if let (SandboxState::Unrecoverable, reason) = state(entry, &record)? {
        return Err(Error::unrecoverable(reason));
    }
    keeper::stop(&entry.path)
        .and_then(|()| if_present(fs::remove_file(entry.path.join(control::SOCKET))).map(drop))
        .or_fail("stop the sandbox")
}

/// Fails with `WouldBlock` if another change holds the sandbox for longer than `timeout`.
pub(crate) fn destroy(entry: &Entry, timeout: Duration) -> io::Result<()> {
    let Some(lock) = entry.lock(timeout)? else { return Ok(()) };
    keeper::stop(&entry.path)?;
    entry.remove(lock)
}

pub(crate) fn is_overdue(entry: &Entry) -> bool {
    matches!(entry.record::<Record>(), Ok(Some(record)) if record.is_overdue())
}

fn not_running(entry: &Entry) -> Error {
    Error::not_running(format!("sandbox {} is not running", entry.id))
}

/// The record of a sandbox that this worker can use right now.
fn running(entry: &Entry, policy: &Policy) -> Result<Record> {
    let record = match entry.contents::<Record>()? {
        Contents::Absent => return Err(entry.not_found()),
        Contents::Complete(record) if state(entry, &record)?.0 == SandboxState::Running => record,
        _ => return Err(not_running(entry)),
    };
    record.check_confinement(policy).map(|()| record)
}

/// Where the worker finds a running sandbox's work directory.
pub(crate) fn work_dir(entry: &Entry, policy: &Policy) -> Result<PathBuf> {
    running(entry, policy).map(|_| entry.path.join(WORKSPACE))
}

/// Asks the sandbox's keeper for an agent.
pub(crate) fn begin_agent(
    entry: &Entry,
    policy: &Policy,
    binary: Option<OwnedFd>,
) -> Result<UnixStream> {
    running(entry, policy)?;
    let mut keeper = control::connect(&entry.path).or_fail("reach the sandbox's keeper")?;
    keeper.write_all(&[control::AGENT]).map_err(|_| not_running(entry))?;
    // If the keeper has hung up, the first read says so.
    _ = control::send_streams(&keeper, binary.as_slice())
        .and_then(|()| control::send(&keeper, &policy.environment(&entry.path)));
    Ok(keeper)
}

/// Opens an exec with the sandbox's keeper, and says what to ask of it.
pub(crate) fn begin_exec(
    entry: &Entry,
    policy: &Policy,
    mut command: Command,
) -> Result<(UnixStream, Job)> {
    let record = running(entry, policy)?;
    let mut keeper = control::connect(&entry.path).or_fail("reach the sandbox's keeper")?;
    keeper.write_all(&[control::EXEC]).map_err(|_| not_running(entry))?;

    let [work_dir, ..] = own_paths(&entry.path, record.confined);
    let mut env = policy.environment(&entry.path);
    env.extend(command.pty.map(|_| ("TERM".into(), "xterm-256color".into())));
    env.extend(command.env.into_iter().map(|(name, value)| (name, value.expose_secret().into())));
    let job = Job {
        program: command.argv.remove(0),
        args: command.argv,
        cwd: command.cwd.unwrap_or(work_dir),
        env,
        timeout: command.timeout,
        terminal: command.pty.map(|size| (size.rows, size.columns)),
    };
    Ok((keeper, job))
}
