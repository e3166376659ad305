//! Moves a keeper into new namespaces and drops its privileges. `rootfs` sets up its files.
//!
//! Namespaces do the confining because Landlock alone cannot: it does not govern `chmod`, and on
//! most kernels in use neither signals nor connections to Unix sockets, such as that of Postgres.

use std::{fs, io, ptr};

use landlock::{Ruleset, RulesetAttr, Scope};
use rustix::process::{self, DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::error::Context;
use crate::policy::Confinement;

/// Makes the namespaces. The caller's next child is the first process in them.
pub(super) fn enter_namespaces(confinement: &Confinement) -> io::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let mut namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC;
    // Root needs no user namespace, and so works where those are turned off.
    namespaces.set(UnshareFlags::NEWUSER, confinement.run_as.is_none());
    // SAFETY: only unsharing the table of descriptors is unsafe, and that is not asked for.
    unsafe { thread::unshare_unsafe(namespaces) }.context("create namespaces")?;
    if confinement.run_as.is_none() {
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
            .context("set up a user namespace")?;
    }
    Ok(())
}

/// Drops every privilege by which this process or its descendants could leave the sandbox.
pub(super) fn drop_privileges(confinement: &Confinement) -> io::Result<()> {
    if let Some(id) = confinement.run_as {
        let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
        thread::set_thread_groups(&[])
            .and_then(|()| thread::set_thread_res_gid(group, group, group))
            .and_then(|()| thread::set_thread_res_uid(user, user, user))
            .context(format_args!("become user {id}"))?;
    }
    let none = CapabilitySet::empty();
    let no_capabilities = CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, no_capabilities).context("drop capabilities")?;
    thread::set_no_new_privs(true)?;
    // Commands share the keeper's user, and must not reach its memory or files through /proc.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    // Leaves the operator's session keyring. This fails where the kernel has no keyrings.
    // SAFETY: a null name asks for a new, anonymous keyring.
    unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, ptr::null::<u8>())
    };
    // Abstract sockets come with the shared network. On a kernel before 6.12 this does nothing.
    (Ruleset::default().scope(Scope::AbstractUnixSocket))
        .and_then(|rules| rules.create()?.restrict_self())
        .map_err(io::Error::other)
        .context("shut out abstract sockets")?;
    Ok(())
}
