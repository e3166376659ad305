//! Turns the two signals that matter, SIGCHLD and SIGTERM, into wake-ups of a poll.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use libc::c_int;
use rustix::event::{PollFd, PollFlags};

static WAKE_FD: AtomicI32 = AtomicI32::new(-1);
static TERMINATE: AtomicBool = AtomicBool::new(false);

/// Wakes a waiting process when a child changes state, or on SIGTERM.
pub struct Wakeups(UnixStream);

impl Wakeups {
    /// Takes over from any that this process inherited.
    pub fn install() -> io::Result<Self> {
        let (receiver, sender) = UnixStream::pair()?;
        receiver.set_nonblocking(true)?;
        sender.set_nonblocking(true)?;
        let inherited = WAKE_FD.swap(sender.into_raw_fd(), Relaxed);
        if inherited >= 0 {
            // SAFETY: only the handler used it, and that now has the new one.
            unsafe { rustix::io::close(inherited) };
        }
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
    pub fn wait(&self, inputs: &[BorrowedFd<'_>], timeout: Option<Duration>) -> io::Result<bool> {
        let inputs = inputs.iter().map(|input| PollFd::new(input, PollFlags::IN)).collect();
        Ok(self.poll(inputs, timeout)?.iter().any(|events| !events.is_empty()))
    }

    /// The same for any events. It returns those of each file.
    pub(crate) fn poll<'a>(
        &'a self,
        mut watched: Vec<PollFd<'a>>,
        timeout: Option<Duration>,
    ) -> io::Result<Vec<PollFlags>> {
        watched.push(PollFd::new(&self.0, PollFlags::IN));
        super::poll(&mut watched, timeout)?;
        if watched.pop().is_some_and(|own| !own.revents().is_empty()) {
            _ = (&self.0).read(&mut [0; 256]);
        }
        Ok(watched.iter().map(PollFd::revents).collect())
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // A confined keeper ignores SIGTERM from inside the sandbox. A sender outside has the id 0.
    // SAFETY: the kernel passes a valid `info`, which for SIGTERM names the sender.
    if signal == libc::SIGTERM && (std::process::id() != 1 || unsafe { (*info).si_pid() } == 0) {
        TERMINATE.store(true, Relaxed);
    }
    // SAFETY: the descriptor was stored before the handler was installed, and is open while it is stored.
    _ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(WAKE_FD.load(Relaxed)) }, &[0]);
}

/// Whether SIGTERM has come.
pub fn asked_to_terminate() -> bool {
    TERMINATE.load(Relaxed)
}

/// Undoes what `nohup` or a shell's `&` did to this process, which commands would inherit.
pub fn reset() {
    for signal in (1..32).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    unblock_all();
}

/// Blocks all blockable signals except SIGCHLD, in case a command signals every process.
pub fn block_all_but_sigchld() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes the set before the other calls read it.
    unsafe {
        libc::sigfillset(set.as_mut_ptr());
        libc::sigdelset(set.as_mut_ptr(), libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
    }
}

/// Leaves no zombies, for a process that never waits for its children.
pub fn reap_automatically() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

pub(crate) fn unblock_all() {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set before `sigprocmask` reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
    }
}
