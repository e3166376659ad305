//! Builds the file system that a confined sandbox sees, and moves the keeper into it.
//!
//! It starts empty. What the policy allows is added read-only, then the sandbox's own directories.
//! Nothing is ever mounted on a path that a sandbox could have written.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{getegid, geteuid, pivot_root};

use crate::error::Context;
use crate::policy::{Confinement, OWN_MOUNTS, USER_NAME, own_paths};

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const LINKS: [(&str, &str); 6] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "/dev/pts/ptmx"),
    ("/var/tmp", "/tmp"),
];
/// File systems of which each sandbox gets a new instance: where, of what type, with what options.
const INSTANCES: [(&str, &str, &CStr); 3] = [
    ("/proc", "proc", c""),
    ("/dev/pts", "devpts", c"newinstance,ptmxmode=0666,mode=0620"),
    ("/dev/shm", "tmpfs", c"mode=1777"),
];

/// `dir` is the sandbox's directory, and must be the current one.
pub(super) fn enter(dir: &Path, confinement: &Confinement, shell: &str) -> io::Result<()> {
    let hidden: Vec<_> = confinement.hidden_now().collect();
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("make mounts private")?;
    // The new root covers the sandbox's directory, which relative paths still reach.
    let root = NewRoot(dir);
    root.mount_new("/", "tmpfs", c"mode=0755")?;

    let mut exposed: Vec<&Path> = confinement.readable.values().map(PathBuf::as_path).collect();
    exposed.retain(|path| path.exists() && !hidden.iter().any(|hidden| path.starts_with(hidden)));
    exposed.sort();
    exposed.dedup_by(|inner, outer| inner.starts_with(outer));
    for path in exposed.into_iter().chain(DEVICES.map(Path::new)) {
        root.bind(path).context(format_args!("mount {}", path.display()))?;
    }
    for path in hidden {
        root.hide(&path).context(format_args!("hide {}", path.display()))?;
    }
    let aliases = confinement.readable.iter().filter(|(named, real)| named != real);
    let aliases = aliases.map(|(named, real)| (named.as_path(), real.as_path()));
    for (link, target) in aliases.chain(LINKS.map(|(link, to)| (link.as_ref(), to.as_ref()))) {
        root.link(link, target).context(format_args!("link {}", link.display()))?;
    }
    root.write_passwd(confinement, shell).context("write the sandbox's /etc/passwd")?;
    for path in OWN_MOUNTS.map(|(_, at)| at).into_iter().chain(INSTANCES.map(|(at, ..)| at)) {
        fs::create_dir_all(root.at(path))?;
    }
    make_read_only(dir).context("make mounts read-only, which needs Linux 5.12")?;

    for (name, at) in OWN_MOUNTS {
        mount::mount_bind(name, root.at(at)).context(format_args!("mount {at}"))?;
    }
    for (at, kind, options) in INSTANCES {
        root.mount_new(at, kind, options)?;
    }
    env::set_current_dir(dir)?;
    pivot_root(".", ".").context("change the root")?;
    mount::unmount(".", UnmountFlags::DETACH).context("let go of the old root")?;
    env::set_current_dir("/")
}

struct NewRoot<'a>(&'a Path);

impl NewRoot<'_> {
    /// Where a path of the sandbox is, until the root has been changed.
    fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    fn with_parents(&self, path: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(self.at(path.parent().unwrap_or(path)))?;
        Ok(self.at(path))
    }

    fn mount_new(&self, at: impl AsRef<Path>, kind: &str, options: &CStr) -> io::Result<()> {
        mount::mount(kind, self.at(&at), kind, MountFlags::NOSUID, options)
            .context(format_args!("mount {kind} on {}", at.as_ref().display()))
    }

    fn bind(&self, path: &Path) -> io::Result<()> {
        let target = self.with_parents(path)?;
        if path.is_dir() { fs::create_dir(&target) } else { fs::write(&target, "") }?;
        Ok(mount::mount_bind_recursive(path, target)?)
    }

    /// Makes a symlink, unless a bind mount already provides the path.
    fn link(&self, link: &Path, target: &Path) -> io::Result<()> {
        if link.ancestors().any(|path| self.at(path).is_symlink()) || self.at(link).exists() {
            return Ok(());
        }
        symlink(target, self.with_parents(link)?)
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(self.at(path)) {
            Ok(found) if found.is_dir() => self.mount_new(path, "tmpfs", c"mode=0755"),
            Ok(_) => Ok(mount::mount_bind("/dev/null", self.at(path))?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Tools such as ssh and git look their user up, and must find the sandbox's own home.
    fn write_passwd(&self, confinement: &Confinement, shell: &str) -> io::Result<()> {
        let own_ids = (geteuid().as_raw(), getegid().as_raw());
        let (user, group) = confinement.run_as.map_or(own_ids, |id| (id, id));
        let [_, home, _] = own_paths(self.0, true);
        let passwd = format!(
            "root:x:0:0::/root:{shell}\n{USER_NAME}:x:{user}:{group}::{home}:{shell}\n\
             nobody:x:65534:65534::/:/bin/false\n"
        );
        let groups = format!("root:x:0:\n{USER_NAME}:x:{group}:\nnogroup:x:65534:\n");
        for (name, text) in [("passwd", passwd), ("group", groups)] {
            let (ours, theirs) = (self.at(format!(".{name}")), self.at("etc").join(name));
            if fs::symlink_metadata(&theirs).is_ok_and(|file| file.is_file()) {
                fs::write(&ours, text)?;
                mount::mount_bind(&ours, theirs)?;
                fs::remove_file(ours)?;
            }
        }
        Ok(())
    }
}

/// Covers the mounts below `path` too, which a remount would not.
fn make_read_only(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attr_set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (from, flags, size) = (libc::AT_FDCWD, libc::AT_RECURSIVE, size_of_val(&change));
    // SAFETY: both pointers are valid for the call, and `size` is that of `change`.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, from, path.as_ptr(), flags, &change, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
