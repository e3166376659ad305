//! Whom sandboxes run as, and how the ids on disk become theirs.
//!
//! An ordinary user's worker first becomes root of a user namespace of its own. From then on it sets
//! sandboxes up, and reads and removes their files, just as a root worker does.

use std::io;

use serde::{Deserialize, Serialize};

/// How many ids a sandbox with an image has.
pub(crate) const IDS: u32 = 65_536;
/// A root worker's sandbox without an image. Distributions give this id to no account.
const UNPRIVILEGED: u32 = 65_530;
/// What an id that a namespace lacks is shown as.
pub(crate) const OVERFLOW: u32 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Users {
    /// Root's worker. Each running sandbox has ids of the machine that no other has, and id-mapped
    /// mounts turn the ids on disk into those.
    Separate,
    /// Root's worker, on a machine that cannot do that. All sandboxes share one id, and have no image.
    Shared,
    /// An ordinary user's worker. Sandboxes share that user's id, and any subordinate ones.
    Own { ids: u32 },
}

impl Users {
    /// Who owns a sandbox's own directories, as the worker sees them.
    pub(crate) fn on_disk(self, has_image: bool) -> u32 {
        if has_image || matches!(self, Self::Own { .. }) { 0 } else { UNPRIVILEGED }
    }

    /// Who the sandbox's commands see themselves as.
    pub(crate) fn inside(self, has_image: bool) -> u32 {
        match self {
            _ if has_image => 0,
            // Root's files show as this id's. ssh and others accept a file that is their own user's.
            Self::Own { .. } => OVERFLOW,
            _ => UNPRIVILEGED,
        }
    }

    /// How many ids an image's files can have.
    pub(crate) fn ids(self) -> u32 {
        if let Self::Own { ids } = self { ids } else { IDS }
    }

    /// How overlayfs's attributes begin. Only root can write the trusted ones.
    pub(crate) fn overlay_prefix(self) -> &'static str {
        if let Self::Own { .. } = self { "user.overlay." } else { "trusted.overlay." }
    }

    pub(crate) fn describe(self) -> String {
        match self {
            Self::Separate => format!("{IDS} ids of its own for each sandbox"),
            Self::Shared => format!("all sandboxes share the id {UNPRIVILEGED}"),
            Self::Own { ids: 1 } => "all sandboxes share the worker's id".into(),
            Self::Own { .. } => {
                "all sandboxes share the worker's id and its subordinate ones".into()
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn become_root_of_own() -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(target_os = "linux")]
pub(crate) use linux::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::process::{Command, Stdio};

    use leasehold_agent::os::processes;
    use rustix::process::{
        Pid, Signal, WaitOptions, getegid, geteuid, getpid, kill_process, waitpid,
    };
    use rustix::thread::UnshareFlags;

    use super::*;
    use crate::error::Context;

    /// Above the subordinate ids that `useradd` gives out.
    const FIRST_SEPARATE_ID: u32 = 1 << 30;
    const RANGES: u32 = 12_000;
    /// A lock on its nth byte reserves the nth range, among all of the machine's workers.
    const RANGE_LOCKS: &str = "/run/leasehold-ids.lock";

    /// Moves this process, which has one thread, into a user namespace whose root is its user. Returns
    /// how many ids that has.
    pub(crate) fn become_root_of_own() -> io::Result<u32> {
        let (own, user, group) = (getpid(), geteuid().as_raw(), getegid().as_raw());
        let (mut parent, mut child) = UnixStream::pair()?;
        // Only a process that stays outside can map more than one id.
        let Some(mapper) = processes::fork()? else {
            drop(parent);
            let is_mapped = child.read_exact(&mut [0]).is_ok() && map_subordinates(own).is_some();
            processes::exit((!is_mapped).into());
        };
        // SAFETY: only unsharing the table of descriptors is unsafe, and that is not asked for.
        let unshared = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) };
        let told = unshared.context("create namespaces").and_then(|()| parent.write_all(&[0]));
        drop(parent);
        let status = waitpid(Some(mapper), WaitOptions::empty());
        told?;
        if status?.is_some_and(|(_, status)| status.exit_status() == Some(0)) {
            return Ok(IDS);
        }
        // The ids of users may have been mapped, and only those of groups refused.
        _ = fs::write("/proc/self/uid_map", format!("0 {user} 1"));
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {group} 1")))
            .context("set up a user namespace")?;
        Ok(1)
    }

    fn map_subordinates(process: Pid) -> Option<()> {
        let (user, group) = (geteuid().as_raw().to_string(), getegid().as_raw().to_string());
        let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
        let name = passwd.lines().find(|line| line.split(':').nth(2) == Some(&user));
        let names = [Some(&*user), name.and_then(|line| line.split(':').next())];
        let first_in = |file| {
            fs::read_to_string(file).ok()?.lines().find_map(|line| {
                let [owner, first, count] = Vec::from_iter(line.split(':'))[..] else {
                    return None;
                };
                let is_enough = count.trim().parse().is_ok_and(|count: u32| count >= IDS - 1);
                (names.contains(&Some(owner)) && is_enough).then(|| first.to_owned())
            })
        };
        let (users, groups) = (first_in("/etc/subuid")?, first_in("/etc/subgid")?);
        for (program, own, first) in [("newuidmap", &user, users), ("newgidmap", &group, groups)] {
            let mut command = Command::new(program);
            command.arg(process.to_string()).args([
                "0",
                own,
                "1",
                "1",
                &first,
                &(IDS - 1).to_string(),
            ]);
            command.stderr(Stdio::null()).status().ok().filter(|status| status.success())?;
        }
        Some(())
    }

    /// A sandbox's user namespace.
    pub(crate) struct UserNamespace {
        pub(crate) file: File,
        /// The id of the machine that its root has, if it is not the worker's own.
        pub(crate) root: Option<u32>,
        _reserved: Option<File>,
    }

    impl Users {
        /// Makes a sandbox's namespace, if it is to have one. The caller has one thread.
        pub(crate) fn namespace(self, has_image: bool) -> io::Result<Option<UserNamespace>> {
            let (map, root, _reserved) = match self {
                Self::Shared => return Ok(None),
                Self::Own { ids } if has_image => {
                    // A line may not span two of the parent's.
                    let others = (ids > 1).then(|| format!("1 1 {}", ids - 1));
                    (format!("0 0 1\n{}", others.unwrap_or_default()), None, None)
                }
                Self::Own { .. } => (format!("{OVERFLOW} 0 1"), None, None),
                Self::Separate => {
                    let (first, lock) = reserve_range().context("reserve user ids")?;
                    // Without an image, the machine's files keep their owners. That includes root,
                    // whom no process there can become.
                    let map = match has_image {
                        true => format!("0 {first} {IDS}"),
                        false => format!("0 0 {UNPRIVILEGED}\n{UNPRIVILEGED} {first} 1"),
                    };
                    (map, has_image.then_some(first), Some(lock))
                }
            };
            let file = with_map(&map).context("create a user namespace")?;
            Ok(Some(UserNamespace { file, root, _reserved }))
        }
    }

    /// Returns the range's first id, and the file whose closing frees it.
    fn reserve_range() -> io::Result<(u32, File)> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::OpenOptionsExt;

        let file = File::options().append(true).create(true).mode(0o600).open(RANGE_LOCKS)?;
        let is_locked = |range: &u32| {
            // SAFETY: `flock` is plain integers, and is what F_SETLK reads.
            unsafe {
                let mut lock: libc::flock = std::mem::zeroed();
                (lock.l_type, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, *range as _, 1);
                libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const lock) == 0
            }
        };
        let start = rand::random_range(0..RANGES);
        let range = (start..RANGES).chain(0..start).find(is_locked);
        Ok((FIRST_SEPARATE_ID + IDS * range.ok_or(io::Error::other("all are in use"))?, file))
    }

    fn with_map(map: &str) -> io::Result<File> {
        // A namespace needs a process in it, until it is open.
        let Some(holder) = clone(libc::CLONE_NEWUSER)? else {
            _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
            std::thread::sleep(std::time::Duration::from_secs(60));
            processes::exit(0);
        };
        let opened = fs::write(format!("/proc/{holder}/uid_map"), map)
            .and_then(|()| fs::write(format!("/proc/{holder}/gid_map"), map))
            .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
        kill_process(holder, Signal::KILL)?;
        waitpid(Some(holder), WaitOptions::empty())?;
        opened
    }

    /// Forks into new namespaces. Returns the child's id in the parent, and `None` in the child.
    pub(crate) fn clone(namespaces: libc::c_int) -> io::Result<Option<Pid>> {
        // SAFETY: without a stack this is a fork, and the caller has one thread.
        match unsafe { libc::syscall(libc::SYS_clone, namespaces | libc::SIGCHLD, 0, 0, 0, 0) } {
            -1 => Err(io::Error::last_os_error()),
            id => Ok(Pid::from_raw(id as i32)),
        }
    }
}
