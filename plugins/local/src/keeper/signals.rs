//! Signals in the keeper and its monitors: turns the two that matter into wake-ups of a poll.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use libc::c_int;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

static WAKE_FD: AtomicI32 = AtomicI32::new(-1);
static TERMINATE: AtomicBool = AtomicBool::new(false);

/// Wakes a waiting process when a child changes state, or on SIGTERM.
pub(super) struct Wakeups(UnixStream);

impl Wakeups {
    /// Takes over from any that this process inherited.
    pub(super) fn install() -> io::Result<Self> {
        let (receiver, sender) = UnixStream::pair()?;
        receiver.set_nonblocking(true)?;
        sender.set_nonblocking(true)?;
        WAKE_FD.store(sender.into_raw_fd(), Relaxed);
        for signal in [libc::SIGCHLD, libc::SIGTERM] {
            // SAFETY: zeros are a valid `sigaction`, and the handler is async-signal-safe.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = on_signal as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
        Ok(Self(receiver))
    }

    /// Waits for a signal, for `timeout` to pass or for input, and says whether there is input.
    pub(super) fn wait(
        &self,
        inputs: &[BorrowedFd<'_>],
        timeout: Option<Duration>,
    ) -> io::Result<bool> {
        let mut watched = vec![PollFd::new(&self.0, PollFlags::IN)];
        watched.extend(inputs.iter().map(|input| PollFd::new(input, PollFlags::IN)));
        match poll(&mut watched, timeout.and_then(|it| it.try_into().ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => _ = (&self.0).read(&mut [0; 256]),
            Err(error) => return Err(error.into()),
        }
        Ok(watched[1..].iter().any(|input| !input.revents().is_empty()))
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // A confined keeper ignores SIGTERM from inside the sandbox. A sender outside has the id 0.
    // SAFETY: the kernel passes a valid `info`, which for SIGTERM names the sender.
    if signal == libc::SIGTERM && (std::process::id() != 1 || unsafe { (*info).si_pid() } == 0) {
        TERMINATE.store(true, Relaxed);
    }
    // SAFETY: the descriptor was stored before the handler was installed, and is never closed.
    _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(WAKE_FD.load(Relaxed)) }, &[0]);
}

pub(super) fn asked_to_terminate() -> bool {
    TERMINATE.load(Relaxed)
}

/// Undoes what `nohup` or a shell's `&` did to the worker, which commands would inherit.
pub(super) fn reset() {
    for signal in (1..32).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    unblock_all();
}

/// Blocks all blockable signals except SIGCHLD, in case a command signals every process.
pub(super) fn block_all_but_sigchld() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes the set before the other calls read it.
    unsafe {
        libc::sigfillset(set.as_mut_ptr());
        libc::sigdelset(set.as_mut_ptr(), libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
    }
}

pub(super) fn unblock_all() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set before `sigprocmask` reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
    }
}
