//! The life of a sandbox: create, inspect, start, stop, destroy. Every function here blocks.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use leasehold_sdk::settings::Egress;
use leasehold_sdk::{Command, Error, NotAfter, Result, Sandbox, SandboxState, Settings, Started};
use secrecy::ExposeSecret;

use crate::control::{self, Job, KeeperConfig};
use crate::error::{Context, if_present};
use crate::keeper::handle as keeper;
use crate::lock::{self, Lock};
use crate::policy::{Policy, own_paths};
use crate::record::{Base, ImageLayers, Record};
use crate::store::{Contents, Entry, Kind, Store, TMP, WORK, WORKSPACE};
use crate::{agent_home, sweep, template, tree};

const INTERRUPTED: &str = "its creation or removal was cut short";

/// What a sandbox starts from.
pub(crate) enum Source {
    /// The machine's own tools.
    Machine,
    Image(ImageLayers),
    Template(Entry),
}

/// A sandbox's paths depend on how it was made, and a worker must not run what it would refuse.
fn check_confinement(record: &Record, policy: &Policy) -> Result<()> {
    if record.confined == policy.confinement.is_some() {
        return Ok(());
    }
    let how = if record.confined { "without" } else { "with" };
    Err(Error::transient(format!(
        "this sandbox was made {how} --unconfined; restart the worker that way, or destroy it"
    )))
}

/// The sandbox that an earlier request made, if one did. The caller has its entry's lock.
pub(crate) fn existing(entry: &Entry, policy: &Policy) -> Result<Option<Sandbox>> {
    let Some(mut record) = entry.record()? else { return Ok(None) };
    run(entry, &mut record, policy)?;
    describe(entry, &record).map(Some)
}

/// `lock` is the entry's.
pub(crate) fn create(
    entry: &Entry,
    lock: &Lock,
    policy: &Policy,
    source: Source,
    settings: Settings,
    hard_deadline: Option<SystemTime>,
    user: Option<String>,
) -> Result<Sandbox> {
    (keeper::stop(&entry.path).and_then(|()| entry.clear(lock)))
        .or_fail("clear what an earlier attempt left")?;
    let is_from_image = matches!(source, Source::Image(_));
    let (base, _held) = match source {
        Source::Machine => Default::default(),
        Source::Image(image) => (Base { image: Some(image), ..Base::default() }, Vec::new()),
        Source::Template(template) => template::take(&template, entry, policy)?,
    };
    if !base.layers.is_empty() && policy.confinement.as_ref().is_none_or(|it| !it.has_layers) {
        return Err(Error::bad_config("the template has layers, and this worker cannot mount any"));
    }
    for name in base.volumes().into_iter().chain([TMP]) {
        let (dir, owner) = (entry.path.join(name), policy.owner(&base));
        let mode = if name == TMP && base.image.is_some() { 0o1777 } else { 0o755 };
        fs::create_dir_all(&dir)
            .and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(mode)))
            .and_then(|()| chown(&dir, owner, owner))
            .or_fail("make the sandbox's directories")?;
    }
    let shell = if base.image.is_some() { "/bin/bash".into() } else { policy.shell.clone() };
    let (confined, settings) = (policy.confinement.is_some(), Some(settings));
    let mut record = Record {
        confined,
        shell,
        user,
        hard_deadline,
        settings,
        setup_env: policy.setup_env(),
        base,
    };
    record.shell = launch(entry, &record, policy, is_from_image)?;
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
    let [work_dir, ..] = own_paths(&entry.path, record.confined, record.user.as_deref());
    let mut sandbox = Sandbox::new(entry.id, state);
    sandbox.reason = reason.into();
    sandbox.work_dir = work_dir;
    sandbox.shell = record.shell.clone();
    sandbox.hard_deadline = record.hard_deadline;
    sandbox.settings = record.settings.clone().unwrap_or_default();
    Ok(sandbox)
}

fn state(entry: &Entry, record: &Record) -> Result<(SandboxState, &'static str)> {
    let has = |name| entry.path.join(name).try_exists().or_fail("look at the sandbox's files");
    Ok(if record.is_overdue() {
        (SandboxState::Unrecoverable, "its hard deadline has passed")
    } else if !(has(WORKSPACE)? && has(record.base.volumes()[1])? && has(TMP)?) {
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
        entry.lock(lock::TIMEOUT).or_fail("lock the sandbox")?.ok_or_else(|| entry.not_found())?;
    Ok((lock, entry.record()?.ok_or_else(|| Error::unrecoverable(INTERRUPTED))?))
}

pub(crate) fn start(entry: &Entry, policy: &Policy) -> Result<Started> {
    // A running sandbox needs only a shared lock, so it does not wait for a capture to end.
    if let Some(_lock) = entry.lock_shared().or_fail("lock the sandbox")?
        && let Some(record) = entry.record()?
        && state(entry, &record)?.0 == SandboxState::Running
    {
        check_confinement(&record, policy)?;
        return keeper::thaw(&entry.path).map(|()| Started::Intact).or_fail("thaw the sandbox");
    }
    let (_lock, mut record) = lock_for_change(entry)?;
    run(entry, &mut record, policy)
}

pub(crate) fn set_egress(entry: &Entry, policy: &Policy, egress: Egress) -> Result<()> {
    // Most resumes change nothing, and need not wait for a capture to end.
    let is_same =
        |record: Record| record.settings.is_some_and(|it| it.egress.as_ref() == Some(&egress));
    if entry.record()?.is_some_and(is_same) {
        return Ok(());
    }
    let (_lock, mut record) = lock_for_change(entry)?;
    check_confinement(&record, policy)?;
    record.settings = Some(Settings { egress: Some(egress), ..policy.settings_of(&record) });
    let Some((_, exit)) = policy.blueprint(entry, &record) else {
        return Err(Error::unsupported("an unconfined sandbox has no egress of its own"));
    };
    if state(entry, &record)?.0 == SandboxState::Running
        && !keeper::set_exit(&entry.path, &exit).or_fail("change the sandbox's egress")?
    {
        let why =
            "it was started before sandboxes had a network of their own; keep it stopped once";
        return Err(Error::unsupported(format!("the sandbox's egress cannot be set, as {why}")));
    }
    entry.write_record(&record).or_fail("write the sandbox's record")
}

fn run(entry: &Entry, record: &mut Record, policy: &Policy) -> Result<Started> {
    let (state, reason) = state(entry, record)?;
    if state == SandboxState::Unrecoverable {
        return Err(Error::unrecoverable(reason));
    }
    check_confinement(record, policy)?;
    if state != SandboxState::Running {
        (keeper::stop(&entry.path).and_then(|()| tree::remove(&entry.path.join(WORK))))
            .or_fail("clear what its last run left")?;
        if record.setup_env != policy.setup_env() {
            record.setup_env = policy.setup_env();
            entry.write_record(record).or_fail("write the sandbox's record")?;
        }
        launch(entry, record, policy, false)?;
    }
    Ok(if state == SandboxState::Recoverable { Started::Recovered } else { Started::Intact })
}

/// Returns the sandbox's shell.
fn launch(entry: &Entry, record: &Record, policy: &Policy, is_from_image: bool) -> Result<String> {
    agent_home::make(entry, policy.owner(&record.base)).or_fail("make the agent's directory")?;
    let (mut blueprint, exit) = policy.blueprint(entry, record).unzip();
    blueprint.iter_mut().for_each(|it| it.copies_workspace = is_from_image);
    let (id, dir, shell) = (entry.id, entry.path.clone(), record.shell.clone());
    let config = KeeperConfig { id, dir, hard_deadline: record.hard_deadline, blueprint, shell };
    keeper::start(&policy.starter, &config, exit.as_ref())
        .map_err(|error| Error::transient(error.to_string()))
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

pub(crate) fn freeze(entry: &Entry, not_after: NotAfter) -> Result<()> {
    let (_lock, record) = lock_for_change(entry)?;
    not_after.check()?;
    match state(entry, &record)? {
        (SandboxState::Unrecoverable, reason) => Err(Error::unrecoverable(reason)),
        (SandboxState::Running, _) => match keeper::freeze(&entry.path).or_fail("freeze it")? {
            true => Ok(()),
            false => Err(Error::unsupported("the sandbox's keeper cannot freeze it")),
        },
        _ => Ok(()),
    }
}

/// Fails with `WouldBlock` if another change holds the sandbox for longer than `timeout`.
pub(crate) fn destroy(store: &Store, entry: &Entry, timeout: Duration) -> io::Result<()> {
    let Some(lock) = entry.lock(timeout)? else {
        return if store.has_sandbox(entry.id)? { Ok(()) } else { keeper::stop_stray(entry.id) };
    };
    let top = entry.record::<Base>().ok().flatten().and_then(|it| it.layers.first()?.parse().ok());
    keeper::stop(&entry.path)?;
    entry.remove(lock)?;
    // It may have been the last use of a deleted template's layers.
    if top.is_some_and(|id| !store.entry(Kind::Template, entry.deployment, id).path.exists()) {
        sweep::collect_template_layers(store)?;
    }
    Ok(())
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
    check_confinement(&record, policy).map(|()| record)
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
    let record = running(entry, policy)?;
    let mut keeper =
        control::connect(&entry.path, control::SOCKET).or_fail("reach the sandbox's keeper")?;
    keeper.write_all(&[control::AGENT]).map_err(|_| not_running(entry))?;
    // If the keeper has hung up, the first read says so.
    _ = control::send_streams(&keeper, binary.as_slice())
        .and_then(|()| control::send(&keeper, &policy.environment(&entry.path, &record)));
    Ok(keeper)
}

/// Opens an exec with the sandbox's keeper, and says what to ask of it.
pub(crate) fn begin_exec(
    entry: &Entry,
    policy: &Policy,
    mut command: Command,
) -> Result<(UnixStream, Job)> {
    let record = running(entry, policy)?;
    let mut keeper =
        control::connect(&entry.path, control::SOCKET).or_fail("reach the sandbox's keeper")?;
    keeper.write_all(&[control::EXEC]).map_err(|_| not_running(entry))?;

    let [work_dir, ..] = own_paths(&entry.path, record.confined, record.user.as_deref());
    let mut env = policy.environment(&entry.path, &record);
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
