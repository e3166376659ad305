//! Starts a command in a session of its own, with pipes or a terminal. For a monitor only.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};

use super::signals;
use crate::control::{self, Job, Outcome};

/// The command's three standard streams, and their far ends.
type Streams = ([OwnedFd; 3], Vec<OwnedFd>);

pub(super) fn failed(error: io::Error) -> Outcome {
    Outcome::Failed(format!("cannot start the command: {error}"))
}

/// Returns the command's id, and the far ends of its streams.
pub(super) fn spawn(job: &Job) -> Result<(Pid, Vec<OwnedFd>), Outcome> {
    std::env::set_current_dir(&job.cwd)
        .map_err(|error| Outcome::BadRequest(format!("cannot start in {:?}: {error}", job.cwd)))?;
    let (streams, far_ends) = job.terminal.map_or_else(pipes, terminal).map_err(failed)?;
    #[cfg(target_os = "linux")]
    if let Some(command) = without_fork(job, &streams) {
        return Ok((command, far_ends));
    }
    let command = by_fork(job, streams).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE) => failed(error),
        Some(Errno::TOOBIG) => Outcome::BadRequest("argv or env is too long".into()),
        _ => Outcome::NoProgram(format!("cannot run {:?} in the sandbox: {error}", job.program)),
    })?;
    Ok((command, far_ends))
}

fn by_fork(job: &Job, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<Pid> {
    let mut command = Command::new(&job.program);
    command.args(&job.args).env_clear().envs(&job.env).stdin(stdin).stdout(stdout).stderr(stderr);
    let has_terminal = job.terminal.is_some();
    // SAFETY: a monitor has one thread, and the closure makes only system calls.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            if has_terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            signals::unblock_all();
            Ok(())
        });
    }
    Ok(Pid::from_child(&command.spawn()?))
}

/// Avoids a fork, which takes as long as half a typical command's start. `None` if nothing was
/// started: a terminal, a script without `#!` and every failure are left to [`by_fork`].
#[cfg(target_os = "linux")]
fn without_fork(job: &Job, streams: &[OwnedFd; 3]) -> Option<Pid> {
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::{iter, mem, ptr};

    if job.terminal.is_some() {
        return None;
    }
    let argv = iter::once(&job.program).chain(&job.args).map(|it| CString::new(&**it).ok());
    let env = job.env.iter().map(|(name, value)| CString::new(format!("{name}={value}")).ok());
    let texts: [Vec<_>; 2] = [argv.collect::<Option<_>>()?, env.collect::<Option<_>>()?];
    let [argv, env] = texts.each_ref().map(|texts| {
        Vec::from_iter(texts.iter().map(|it| it.as_ptr().cast_mut()).chain([ptr::null_mut()]))
    });
    let flags = libc::POSIX_SPAWN_SETSID as i32
        | libc::POSIX_SPAWN_SETSIGMASK
        | libc::POSIX_SPAWN_SETSIGDEF;
    // SAFETY: a monitor has one thread. Each structure is initialized before it is read, and `argv` and
    // `env` end in null and point into `texts`. What the calls allocate goes with this process.
    unsafe {
        // The program is looked up in the caller's PATH, not in `env`.
        std::env::set_var("PATH", job.env.get("PATH")?);
        let (mut actions, mut attributes, mut signals, mut id) = mem::zeroed();
        let mut failed = libc::posix_spawn_file_actions_init(&mut actions)
            | libc::posix_spawnattr_init(&mut attributes);
        for (stream, number) in streams.iter().zip(0..) {
            failed |=
                libc::posix_spawn_file_actions_adddup2(&mut actions, stream.as_raw_fd(), number);
        }
        failed |= libc::sigemptyset(&mut signals)
            | libc::posix_spawnattr_setsigmask(&mut attributes, &signals)
            | libc::sigaddset(&mut signals, libc::SIGPIPE)
            | libc::posix_spawnattr_setsigdefault(&mut attributes, &signals)
            | libc::posix_spawnattr_setflags(&mut attributes, flags as libc::c_short);
        let started = failed == 0
            && libc::posix_spawnp(
                &mut id,
                argv[0],
                &actions,
                &attributes,
                argv.as_ptr(),
                env.as_ptr(),
            ) == 0;
        Pid::from_raw(id).filter(|_| started)
    }
}

fn pipes() -> io::Result<Streams> {
    let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
    // A larger pipe means fewer wake-ups. A user who has used up their share keeps the small one.
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(&stdout.0, crate::output::CHUNK_BYTES);
    let far_ends = vec![stdin.1.into(), stdout.0.into(), stderr.0.into()];
    Ok(([stdin.0.into(), stdout.1.into(), stderr.1.into()], far_ends))
}

fn terminal(size: (u32, u32)) -> io::Result<Streams> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&master, FdFlags::CLOEXEC)?;
    pty::grantpt(&master)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(pty::ptsname(&master, [])?, flags, Mode::empty())?;
    control::resize(&master, size)?;
    Ok((
        [terminal.try_clone()?, terminal.try_clone()?, terminal],
        vec![master.try_clone()?, master],
    ))
}
