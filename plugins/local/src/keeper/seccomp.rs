//! The system call filter. It refuses what Docker's default does, and every call that is newer than
//! this file, with one exception: user, PID and network namespaces, of which Chromium makes its own
//! sandbox. Mounts stay refused inside those.

use std::io;

use libc::*;

use crate::control::Blueprint;
use crate::users::Users;

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xC000_00B7;
#[cfg(target_arch = "riscv64")]
const ARCHITECTURE: u32 = 0xC000_00F3;

/// `futex_requeue`. Those after it are about mounts, security modules and attributes, or optional.
const NEWEST: u32 = 456;

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Mounts and namespaces.
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig,
    SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_setns, SYS_open_by_handle_at,
    // The machine as a whole.
    SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load, SYS_kexec_file_load, SYS_reboot,
    SYS_swapon, SYS_swapoff, SYS_acct, SYS_syslog, SYS_settimeofday, SYS_clock_settime, SYS_quotactl,
    SYS_quotactl_fd, SYS_sethostname, SYS_setdomainname, SYS_vhangup, SYS_lookup_dcookie, SYS_nfsservctl,
    // Large parts of the kernel that ordinary tools do without.
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_fanotify_init, SYS_add_key, SYS_request_key,
    SYS_keyctl, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_kcmp, SYS_pidfd_getfd,
    SYS_process_madvise, SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy, SYS_set_mempolicy_home_node,
    SYS_migrate_pages, SYS_move_pages,
];
#[cfg(target_arch = "x86_64")]
const REFUSED_HERE: &[c_long] =
    &[SYS_iopl, SYS_ioperm, SYS_uselib, SYS_ustat, SYS_sysfs, SYS__sysctl];
#[cfg(not(target_arch = "x86_64"))]
const REFUSED_HERE: &[c_long] = &[];

/// The calls that change an owner, and which of their arguments is the user. The group is the next.
#[cfg(target_arch = "x86_64")]
const CHOWNS: &[(c_long, u32)] =
    &[(SYS_fchownat, 2), (SYS_fchown, 1), (SYS_chown, 1), (SYS_lchown, 1)];
#[cfg(not(target_arch = "x86_64"))]
const CHOWNS: &[(c_long, u32)] = &[(SYS_fchownat, 2), (SYS_fchown, 1)];

/// `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE`, which are `fallocate` by other names.
const RESERVE_SPACE: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

type Program = Vec<sock_filter>;

pub(super) fn install(blueprint: &Blueprint) -> io::Result<()> {
    let mut program = program(blueprint.users, blueprint.has_image());
    let filter = sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: `filter` describes `program`, which the kernel copies.
    match unsafe {
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn program(users: Users, has_image: bool) -> Program {
    let (allow, refuse) = (|| vec![statement(BPF_RET, SECCOMP_RET_ALLOW)], || fail(EPERM));
    let on =
        |call: c_long, rules: &[Program]| when(&[call as u32], [rules.concat(), allow()].concat());
    let namespaces = |refused: c_int| [argument(0), test(BPF_JSET, refused as u32, refuse())];
    let closed = CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC;
    let numbers = |numbers: &[c_int]| Vec::from_iter(numbers.iter().map(|it| *it as u32));
    let refused = Vec::from_iter(REFUSED.iter().chain(REFUSED_HERE).map(|it| *it as u32));

    let mut program = vec![
        load(4),
        unless(&[ARCHITECTURE], fail(ENOSYS)),
        load(0),
        // This also covers x32, whose numbers have a high bit.
        test(BPF_JGT, NEWEST, fail(ENOSYS)),
        when(&refused, refuse()),
        // Its flags are out of a filter's reach. The C library falls back on `clone`.
        on(SYS_clone3, &[fail(ENOSYS)]),
        on(SYS_clone, &namespaces(closed)),
        on(SYS_unshare, &namespaces(closed | CLONE_NEWTIME)),
        on(SYS_personality, &[argument(0), unless(&[0, 8, 0x20000, 0x20008, u32::MAX], refuse())]),
        on(
            SYS_socket,
            &[
                argument(0),
                when(&numbers(&[AF_UNIX, AF_INET, AF_INET6]), allow()),
                unless(&numbers(&[AF_NETLINK]), fail(EAFNOSUPPORT)),
                argument(2),
                when(&numbers(&[NETLINK_NETFILTER, NETLINK_XFRM]), fail(EPROTONOSUPPORT)),
            ],
        ),
        // It could take the whole disk between two looks at it. The C library falls back on writing.
        on(
            SYS_fallocate,
            &[argument(1), test(BPF_JSET, FALLOC_FL_PUNCH_HOLE as u32, allow()), fail(EOPNOTSUPP)],
        ),
        on(SYS_ioctl, &[argument(1), when(&RESERVE_SPACE, fail(EOPNOTSUPP))]),
    ];
    if !has_image || users.ids() == 1 {
        // The kernel answers EINVAL for an id that the sandbox lacks. An ordinary user would get EPERM,
        // which fakeroot expects. A root with one id gets success, so that packages install.
        let (own, answer) =
            ([users.inside(has_image), u32::MAX], if has_image { 0 } else { EPERM });
        program.extend(CHOWNS.iter().map(|(call, user)| {
            on(
                *call,
                &[*user, user + 1].map(|id| [argument(id), unless(&own, fail(answer))].concat()),
            )
        }));
    }
    [program.concat(), allow()].concat()
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Reads four bytes of `seccomp_data`.
fn load(offset: u32) -> Program {
    vec![statement(BPF_LD | BPF_W | BPF_ABS, offset)]
}

/// The low half, which is all that these calls read.
fn argument(index: u32) -> Program {
    load(16 + 8 * index)
}

fn fail(errno: c_int) -> Program {
    vec![statement(BPF_RET, SECCOMP_RET_ERRNO | errno as u32)]
}

fn jump(comparison: u32, value: u32, if_true: usize, if_false: usize) -> sock_filter {
    let distance = |steps| u8::try_from(steps).expect("no block is that long");
    sock_filter {
        jt: distance(if_true),
        jf: distance(if_false),
        ..statement(BPF_JMP | comparison, value)
    }
}

fn test(comparison: u32, value: u32, then: Program) -> Program {
    [vec![jump(comparison, value, 0, then.len())], then].concat()
}

/// Runs `then` if what was loaded is one of `values`.
fn when(values: &[u32], then: Program) -> Program {
    let skip = statement(BPF_JMP | BPF_JA, then.len() as u32);
    unless(values, vec![skip]).into_iter().chain(then).collect()
}

/// Runs `then` if it is none of them.
fn unless(values: &[u32], then: Program) -> Program {
    let tests =
        values.iter().rev().zip(then.len()..).map(|(value, rest)| jump(BPF_JEQ, *value, rest, 0));
    Vec::from_iter(tests).into_iter().rev().chain(then).collect()
}
