//! Starts a command in a session of its own, with pipes or a terminal.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::{Errno, FdFlags};
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};

use super::signals;
use crate::user::User;

/// The size of a command's pipe for standard output, and the most that is read from one at once.
pub const CHUNK_BYTES: usize = 256 << 10;

/// The command's three standard streams, and their far ends.
type Streams = ([OwnedFd; 3], Vec<OwnedFd>);

/// A command to start. It holds secrets, so it has no `Debug`.
#[derive(Default)]
pub struct Job {
    /// Looked up in the PATH of `env`.
    pub program: String,
    /// Its arguments.
    pub args: Vec<String>,
    /// The directory to start in.
    pub cwd: PathBuf,
    /// All of its variables.
    pub env: BTreeMap<OsString, OsString>,
    /// Rows and columns.
    pub terminal: Option<(u32, u32)>,
    /// Whom to run it as, if not this process's user.
    pub user: Option<User>,
}

/// Why a command did not start, in words for its caller.
#[derive(Debug)]
pub enum NotStarted {
    /// There is no such program.
    Missing(String),
    /// The program is there, but cannot be run.
    NotExecutable(String),
    /// Another part of the job is at fault.
    BadRequest(String),
    /// The sandbox lacks something for now, such as memory.
    Failed(String),
}

impl From<io::Error> for NotStarted {
    fn from(error: io::Error) -> Self {
        Self::Failed(format!("cannot start the command: {error}"))
    }
}

/// Returns the command's id, and the far ends of its streams: its input, its output and, unless it
/// has a terminal, its errors.
pub fn spawn(job: &Job) -> Result<(Pid, Vec<OwnedFd>), NotStarted> {
    let Job { program, cwd, .. } = job;
    env::set_current_dir(cwd)
        .map_err(|error| NotStarted::BadRequest(format!("cannot start in {cwd:?}: {error}")))?;
    let (streams, far_ends) = job.terminal.map_or_else(pipes, terminal)?;
    #[cfg(target_os = "linux")]
    if let Some(command) = without_fork(job, &streams) {
        return Ok((command, far_ends));
    }
    let command = by_fork(job, streams).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE) => error.into(),
        Some(Errno::TOOBIG) => NotStarted::BadRequest("argv or env is too long".into()),
        // The error cannot tell, since a directory in PATH may be closed or an interpreter missing.
        _ if job.program_exists() => {
            NotStarted::NotExecutable(format!("cannot run {program:?} in the sandbox: {error}"))
        }
        _ => NotStarted::Missing(format!("the sandbox has no program {program:?}")),
    })?;
    Ok((command, far_ends))
}

impl Job {
    fn program_exists(&self) -> bool {
        if self.program.contains('/') {
            return self.cwd.join(&self.program).exists();
        }
        let mut path = self.env.get(&OsString::from("PATH")).into_iter().flat_map(env::split_paths);
        path.any(|dir| dir.join(&self.program).is_file())
    }
}

/// Sets a terminal's rows and columns.
pub fn resize(terminal: impl AsFd, (rows, columns): (u32, u32)) -> io::Result<()> {
    let fit = |length| u16::try_from(length).unwrap_or(u16::MAX);
    let size = Winsize { ws_row: fit(rows), ws_col: fit(columns), ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

fn by_fork(job: &Job, streams: [OwnedFd; 3]) -> io::Result<Pid> {
    let user = job.user.clone();
    if let Some(User { id, group, .. }) = user {
        // So that it can open them again, as `/dev/stdout` or `/dev/tty`.
        for stream in &streams {
            _ = rustix::fs::fchown(stream, Some(Uid::from_raw(id)), Some(Gid::from_raw(group)));
        }
    }
    let (mut command, [stdin, stdout, stderr]) = (Command::new(&job.program), streams);
    command.args(&job.args).env_clear().envs(&job.env).stdin(stdin).stdout(stdout).stderr(stderr);
    let has_terminal = job.terminal.is_some();
    // SAFETY: the caller has one thread, and the closure makes only system calls.
    unsafe {
        command.pre_exec(move || {
            rustix::process::setsid()?;
            if has_terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            signals::unblock_all();
            user.as_ref().map_or(Ok(()), User::assume)
        });
    }
    Ok(Pid::from_child(&command.spawn()?))
}

/// Avoids a fork, which takes as long as half a typical command's start. `None` if nothing was
/// started: a terminal, another user, a script without `#!` and every failure are left to [`by_fork`].
#[cfg(target_os = "linux")]
fn without_fork(job: &Job, streams: &[OwnedFd; 3]) -> Option<Pid> {
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::{iter, mem, ptr};

    if job.terminal.is_some() || job.user.is_some() {
        return None;
    }
    let argv = iter::once(&job.program).chain(&job.args).map(|it| CString::new(&**it).ok());
    let env = job.env.iter().map(|(name, value)| {
        CString::new([name.as_encoded_bytes(), value.as_encoded_bytes()].join(&b'=')).ok()
    });
    let texts: [Vec<_>; 2] = [argv.collect::<Option<_>>()?, env.collect::<Option<_>>()?];
    let [argv, env] = texts.each_ref().map(|texts| {
        Vec::from_iter(texts.iter().map(|it| it.as_ptr().cast_mut()).chain([ptr::null_mut()]))
    });
    let flags = libc::POSIX_SPAWN_SETSID as i32
        | libc::POSIX_SPAWN_SETSIGMASK
        | libc::POSIX_SPAWN_SETSIGDEF;
    // SAFETY: the caller has one thread. Each structure is initialized before it is read, and `argv` and
    // `env` end in null and point into `texts`.
    unsafe {
        // The program is looked up in the caller's PATH, not in `env`.
        env::set_var("PATH", job.env.get(&OsString::from("PATH"))?);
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
        libc::posix_spawn_file_actions_destroy(&mut actions);
        libc::posix_spawnattr_destroy(&mut attributes);
        Pid::from_raw(id).filter(|_| started)
    }
}

fn pipes() -> io::Result<Streams> {
    let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
    // A larger pipe means fewer wake-ups. A user who has used up their share keeps the small one.
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(&stdout.0, CHUNK_BYTES);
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
    resize(&master, size)?;
    Ok((
        [terminal.try_clone()?, terminal.try_clone()?, terminal],
        vec![master.try_clone()?, master],
    ))
}
