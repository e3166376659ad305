//! Builds the file system that a confined sandbox sees, and moves the keeper into it.
//!
//! It is an image under the sandbox's changes, or else what the operator shows of the machine,
//! read-only. Nothing is ever mounted on a path that an image or a sandbox could have made a link of.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use leasehold_containers::EXTRAS;
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MoveMountFlags, UnmountFlags};
use rustix::process::pivot_root;

use super::mounts::{self, Overlay, Upper};
use crate::confinement::{MOUNT_POINTS, OWN_MOUNTS, View, network_files};
use crate::control::{Blueprint, KeeperConfig};
use crate::error::{Context, if_present};
use crate::policy::{USER_NAME, own_paths};
use crate::store::{HOME, ROOT, WORK, WORKSPACE};
use crate::tree::{self, Fidelity};
use crate::users::{UserNamespace, Users};
use crate::{cgroup, watcher};

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "/dev/pts/ptmx"),
];
const CPUS: &str = "/sys/devices/system/cpu";

pub(super) fn enter(
    KeeperConfig { dir, shell, .. }: &KeeperConfig,
    blueprint: &Blueprint,
    users: Option<&UserNamespace>,
) -> io::Result<()> {
    mounts::make_private()?;
    if let (Users::Separate, Some(users)) = (blueprint.users, users) {
        map_ids(&blueprint.stores, users).context("map the ids of the state directory")?;
    }
    // The new root covers the sandbox's directory, which relative paths still reach.
    env::set_current_dir(dir)?;
    let root = NewRoot { dir, blueprint };
    match &blueprint.view {
        Some(view) => root.show_machine(view, shell)?,
        None => root.mount_image()?,
    }
    root.add_system_files()?;
    match blueprint.view {
        Some(_) => mounts::make_read_only(dir)?,
        None => ["/dev", "/sys"].iter().try_for_each(|it| mounts::make_read_only(&root.at(it)))?,
    }

    for (name, at) in root.volumes() {
        root.mount_volume(name, &at).context(format_args!("mount {at}"))?;
    }
    // Shared memory outlives its processes, so it must not be able to take all of the sandbox's.
    let size = blueprint.limits.memory.map_or("50%".into(), |it| (it.0 / 2).to_string());
    root.mount_new("/dev/shm", "tmpfs", &format!("mode=1777,size={size}"))?;
    root.mount_new("/dev/pts", "devpts", "newinstance,ptmxmode=0666,mode=0620,max=256")?;
    root.mount_new("/proc", "proc", "")?;
    env::set_current_dir(dir)?;
    pivot_root(".", ".").context("change the root")?;
    mount::unmount(".", UnmountFlags::DETACH).context("let go of the old root")?;
    env::set_current_dir("/")?;
    // In an image, a named user's home is a plain directory.
    fs::create_dir_all(&root.own_paths()[0]).context("make the work directory")
}

/// From now on, this process sees and makes the files in `stores` with the sandbox's ids.
fn map_ids(stores: &[PathBuf], users: &UserNamespace) -> io::Result<()> {
    let mut stores = Vec::from_iter(stores.iter().filter_map(|dir| dir.canonicalize().ok()));
    // The second may lie in the first, whose new mount would cover it, and yet be a mount of its own.
    stores.sort();
    let trees = stores.iter().map(|dir| mounts::with_ids(dir, users.file.as_fd()));
    for (tree, dir) in trees.collect::<io::Result<Vec<_>>>()?.iter().zip(&stores) {
        mount::move_mount(tree, c"", CWD, dir, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    let Some(root) = users.root else { return Ok(()) };
    let capabilities = rustix::thread::capabilities(None)?;
    // SAFETY: neither call has preconditions.
    unsafe { (libc::setfsgid(root), libc::setfsuid(root)) };
    // That has cleared those that are about files.
    Ok(rustix::thread::set_capabilities(None, capabilities)?)
}

struct NewRoot<'a> {
    dir: &'a Path,
    blueprint: &'a Blueprint,
}

impl NewRoot<'_> {
    /// Where a path of the sandbox is, until the root has been changed.
    fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.dir.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    fn own_paths(&self) -> [String; 4] {
        own_paths(self.dir, true, self.blueprint.user.as_deref())
    }

    /// The sandbox's own directories that it sees, and where.
    fn volumes(&self) -> Vec<(&'static str, String)> {
        let [_, home, ..] = self.own_paths();
        let place = |(name, at): (_, &str)| match name {
            HOME => (!self.blueprint.has_image()).then(|| (name, home.clone())),
            _ => Some((name, at.into())),
        };
        OWN_MOUNTS.into_iter().filter_map(place).collect()
    }

    fn show_machine(&self, view: &View, shell: &str) -> io::Result<()> {
        let hidden: Vec<_> = view.hidden_now().collect();
        self.mount_new("/", "tmpfs", "mode=0755")?;
        let mut exposed: Vec<&Path> = view.readable.values().map(PathBuf::as_path).collect();
        exposed
            .retain(|path| path.exists() && !hidden.iter().any(|hidden| path.starts_with(hidden)));
        exposed.sort();
        exposed.dedup_by(|inner, outer| inner.starts_with(outer));
        exposed.into_iter().try_for_each(|path| self.bind(path, path))?;
        for path in hidden {
            self.hide(&path).context(format_args!("hide {}", path.display()))?;
        }
        let aliases = view.readable.iter().filter(|(named, real)| named != real);
        let aliases = aliases.map(|(named, real)| (named.as_path(), real.as_path()));
        for (link, target) in aliases.chain([("/var/tmp".as_ref(), "/tmp".as_ref())]) {
            self.link(link, target)?;
        }

        // Tools such as ssh and git look their user up, and must find the sandbox's own home.
        let (id, [_, home, ..]) = (self.blueprint.users.inside(false), self.own_paths());
        let name = self.blueprint.user.as_deref().unwrap_or(USER_NAME);
        let passwd = format!(
            "root:x:0:0::/root:{shell}\n{name}:x:{id}:{id}::{home}:{shell}\n\
             nobody:x:65534:65534::/:/bin/false\n"
        );
        let groups = format!("root:x:0:\n{name}:x:{id}:\nnogroup:x:65534:\n");
        let accounts = [("/etc/passwd", &*passwd), ("/etc/group", &*groups)];
        let network = network_files();
        let network = network.iter().map(|(path, text)| (*path, &**text));
        for (path, text) in accounts.into_iter().chain(network) {
            self.replace(path, text).context(format_args!("write the sandbox's {path}"))?;
        }
        self.bind(&self.blueprint.setup.join(&EXTRAS[1..]), EXTRAS)?;
        let mount_points = self.volumes().into_iter().map(|(_, at)| at).chain(["/proc".into()]);
        mount_points.into_iter().try_for_each(|path| fs::create_dir_all(self.at(path)))
    }

    fn mount_image(&self) -> io::Result<()> {
        let Blueprint { setup, volumes, users, .. } = self.blueprint;
        let lower = Vec::from_iter([setup].into_iter().chain(&volumes[ROOT]).cloned());
        // Only the worker's self-test has no layers, and nothing of it needs to reach the disk.
        let is_volatile = volumes[ROOT].is_empty();
        let upper = Upper { dir: ROOT.as_ref(), work: &Path::new(WORK).join(ROOT), is_volatile };
        Overlay { lower: &lower, upper: Some(upper), users: *users }.mount(self.dir)?;
        if let Some(path) = MOUNT_POINTS.into_iter().find(|path| self.at(path).is_symlink()) {
            return Err(io::Error::other(format!("the sandbox has made a link of {path}")));
        }
        if self.blueprint.copies_workspace && fs::read_dir(self.at(WORKSPACE))?.next().is_some() {
            let (fidelity, mut room) =
                (Fidelity::Layer { users: *users, has_image: true }, self.blueprint.room.clone());
            tree::copy(&self.at(WORKSPACE), WORKSPACE.as_ref(), fidelity, &mut room)?;
        }
        ["/dev", "/sys"].iter().try_for_each(|path| self.mount_new(path, "tmpfs", "mode=0755"))
    }

    /// Devices, and what runtimes and the agent read to learn the sandbox's limits.
    fn add_system_files(&self) -> io::Result<()> {
        let cpus = Some(CPUS).filter(|path| Path::new(path).exists() && !self.at(path).exists());
        DEVICES.into_iter().chain(cpus).try_for_each(|path| self.bind(path.as_ref(), path))?;
        DEVICE_LINKS
            .into_iter()
            .try_for_each(|(link, to)| self.link(link.as_ref(), to.as_ref()))?;
        ["/dev/pts", "/dev/shm"].into_iter().try_for_each(|path| fs::create_dir(self.at(path)))?;
        let Some(cgroup) = &self.blueprint.cgroup else {
            return self.bind(watcher::EVENTS.as_ref(), cgroup::ROOT);
        };
        cgroup
            .by_controller()
            .try_for_each(|(name, dir)| self.bind(dir, Path::new(cgroup::ROOT).join(name)))
    }

    fn mount_volume(&self, name: &str, at: &str) -> io::Result<()> {
        let Some(lower) = self.blueprint.volumes.get(name).filter(|lower| !lower.is_empty()) else {
            return Ok(mount::mount_bind(name, self.at(at))?);
        };
        let upper =
            Upper { dir: name.as_ref(), work: &Path::new(WORK).join(name), is_volatile: false };
        Overlay { lower, upper: Some(upper), users: self.blueprint.users }.mount(&self.at(at))
    }

    fn with_parents(&self, path: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(self.at(path.parent().unwrap_or(path)))?;
        Ok(self.at(path))
    }

    fn mount_new(&self, at: impl AsRef<Path>, kind: &str, options: &str) -> io::Result<()> {
        mount::mount(kind, self.at(&at), kind, MountFlags::NOSUID, &*CString::new(options)?)
            .context(format_args!("mount {kind} on {}", at.as_ref().display()))
    }

    fn bind(&self, source: &Path, at: impl AsRef<Path>) -> io::Result<()> {
        let bind = || {
            let target = self.with_parents(at.as_ref())?;
            if source.is_dir() { fs::create_dir(&target) } else { fs::write(&target, "") }?;
            io::Result::Ok(mount::mount_bind_recursive(source, target)?)
        };
        bind().context(format_args!("mount {}", at.as_ref().display()))
    }

    /// Makes a symlink, unless a bind mount already provides the path.
    fn link(&self, link: &Path, target: &Path) -> io::Result<()> {
        if link.ancestors().any(|path| self.at(path).is_symlink()) || self.at(link).exists() {
            return Ok(());
        }
        symlink(target, self.with_parents(link)?).context(format_args!("link {}", link.display()))
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        match if_present(fs::symlink_metadata(self.at(path)))? {
            Some(found) if found.is_dir() => self.mount_new(path, "tmpfs", "mode=0755"),
            Some(_) => Ok(mount::mount_bind("/dev/null", self.at(path))?),
            None => Ok(()),
        }
    }

    /// Covers one of the machine's files with another text, if the sandbox sees that file.
    fn replace(&self, path: &str, text: &str) -> io::Result<()> {
        let Some(theirs) = if_present(fs::canonicalize(path))?.map(|real| self.at(real)) else {
            return Ok(());
        };
        if theirs.is_file() {
            let ours = self.at(".new");
            fs::write(&ours, text)?;
            mount::mount_bind(&ours, theirs)?;
            fs::remove_file(ours)?;
        }
        Ok(())
    }
}
