//! Cgroups, v1 or v2: finding one that the worker may make others in, and one sandbox's.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use leasehold_sdk::settings::{Cores, Size};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Context, if_present};

pub(crate) const ROOT: &str = "/sys/fs/cgroup";
/// Where the worker moves under v2, in which a cgroup has either processes or children with limits.
const WORKER_LEAF: &str = "leasehold-worker";
const CPU_PERIOD_MICROS: u64 = 100_000;

/// One cgroup, as its directory for each controller. Under v2 they are all the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    pub(crate) is_v2: bool,
    memory: PathBuf,
    pids: PathBuf,
    cpu: Option<PathBuf>,
    cpuacct: Option<PathBuf>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) cpu: Option<Cores>,
    pub(crate) memory: Option<Size>,
    pub(crate) disk: Option<Size>,
    pub(crate) processes: u32,
}

fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// The words that run a command in a scope that systemd has delegated to it, if it will.
pub(crate) fn systemd_scope() -> Option<Vec<&'static str>> {
    let mut words =
        vec!["systemd-run", "--scope", "--quiet", "--collect", "--property=Delegate=yes"];
    words.extend((!rustix::process::geteuid().is_root()).then_some("--user"));
    words.extend(["--no-ask-password", "--"]);
    let works =
        || Command::new(words[0]).args(&words[1..]).arg("true").stderr(Stdio::null()).status();
    (is_v2() && Path::new("/run/systemd/system").exists() && works().ok()?.success())
        .then_some(words)
}

impl Cgroup {
    /// The one that is `named`, or else the worker's own, if it can have children with limits.
    pub(crate) fn find(named: Option<&Path>) -> io::Result<Self> {
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let dir = |controller: &str| {
            let own = own.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|it| it == controller).then_some(Path::new(path))
            })?;
            let mount = Path::new(ROOT).join(controller);
            // Where a CPU's two controllers are mounted together, both names lead to one directory.
            let dir =
                mount.join(named.unwrap_or(own).strip_prefix("/").ok()?).canonicalize().ok()?;
            rustix::fs::access(&dir, rustix::fs::Access::WRITE_OK).ok().map(|()| dir)
        };
        let closed = || io::Error::other("the worker may not write to its cgroup");
        if !is_v2() {
            let (memory, pids) = dir("memory").zip(dir("pids")).ok_or_else(closed)?;
            return Ok(Self {
                is_v2: false,
                memory,
                pids,
                cpu: dir("cpu"),
                cpuacct: dir("cpuacct"),
            });
        }

        let mut dir = dir("").ok_or_else(closed)?;
        if dir.ends_with(WORKER_LEAF) {
            dir.pop();
        } else if fs::read_to_string(dir.join("cgroup.procs"))?.trim()
            == std::process::id().to_string()
        {
            fs::create_dir_all(dir.join(WORKER_LEAF))?;
            fs::write(dir.join(WORKER_LEAF).join("cgroup.procs"), "0")?;
        }
        let enable = |controllers| fs::write(dir.join("cgroup.subtree_control"), controllers);
        enable("+memory +pids")
            .context(format_args!("turn on controllers in {}", dir.display()))?;
        let cpu = enable("+cpu").ok().map(|()| dir.clone());
        Ok(Self { is_v2: true, memory: dir.clone(), pids: dir.clone(), cpu, cpuacct: Some(dir) })
    }

    pub(crate) fn limits_cpu(&self) -> bool {
        self.cpu.is_some()
    }

    /// A sandbox's, which need not exist.
    pub(crate) fn child(&self, id: Uuid) -> Self {
        let child = |dir: &PathBuf| dir.join(format!("leasehold-{id}"));
        let (cpu, cpuacct) = (self.cpu.as_ref().map(child), self.cpuacct.as_ref().map(child));
        Self {
            is_v2: self.is_v2,
            memory: child(&self.memory),
            pids: child(&self.pids),
            cpu,
            cpuacct,
        }
    }

    /// Each directory, with its name below [`ROOT`].
    pub(crate) fn by_controller(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let Self { memory, pids, cpu, cpuacct, .. } = self;
        let all = match self.is_v2 {
            true => vec![("", Some(memory))],
            false => vec![
                ("memory", Some(memory)),
                ("pids", Some(pids)),
                ("cpu", cpu.as_ref()),
                ("cpuacct", cpuacct.as_ref()),
            ],
        };
        all.into_iter().filter_map(|(name, dir)| Some((name, dir?.as_path())))
    }

    pub(crate) fn create(&self, limits: Limits) -> io::Result<()> {
        for (_, dir) in self.by_controller() {
            fs::create_dir_all(dir).context(format_args!("make the cgroup {}", dir.display()))?;
        }
        let set = |dir: &Path, name: &str, value: &dyn ToString| {
            // Opened without O_CREAT, so that a file which this kernel lacks is "not found".
            let file = fs::File::options().write(true).open(dir.join(name));
            let written =
                file.and_then(|mut it| io::Write::write_all(&mut it, value.to_string().as_bytes()));
            written.context(format_args!("set {name}"))
        };
        set(&self.pids, "pids.max", &limits.processes)?;
        if let Some(Size(bytes)) = limits.memory {
            let (limit, swap) = match self.is_v2 {
                true => ("memory.max", ("memory.swap.max", 0)),
                false => ("memory.limit_in_bytes", ("memory.memsw.limit_in_bytes", bytes)),
            };
            set(&self.memory, limit, &bytes)?;
            if_present(set(&self.memory, swap.0, &swap.1))?;
        }
        let Some((dir, Cores(thousandths))) = self.cpu.as_ref().zip(limits.cpu) else {
            return Ok(());
        };
        let quota = u64::from(thousandths) * CPU_PERIOD_MICROS / 1000;
        match set(dir, if self.is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }, &quota) {
            // v1 refuses more than a parent has, and that is then the limit.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && !self.is_v2 => Ok(()),
            other => other,
        }
    }

    /// Moves this process in. It must have one thread.
    pub(crate) fn enter(&self) -> io::Result<()> {
        // Moving a thread spares the kernel the global lock that moving a process takes.
        let file = if self.is_v2 { "cgroup.procs" } else { "tasks" };
        self.by_controller()
            .try_for_each(|(_, dir)| fs::write(dir.join(file), "0"))
            .context("enter its cgroup")
    }

    /// Fails with `ResourceBusy` while it has a process.
    pub(crate) fn remove(&self) -> io::Result<()> {
        self.by_controller().try_for_each(|(_, dir)| if_present(fs::remove_dir(dir)).map(drop))
    }

    /// Without the page cache, which the kernel takes back before it kills.
    pub(crate) fn memory_bytes(&self) -> u64 {
        let anonymous = if self.is_v2 { "anon " } else { "rss " };
        [anonymous, "shmem "]
            .into_iter()
            .filter_map(|key| read(&self.memory, "memory.stat", key))
            .sum()
    }

    pub(crate) fn processes(&self) -> u64 {
        read(&self.pids, "pids.current", "").unwrap_or(0)
    }

    pub(crate) fn cpu_time(&self) -> Option<Duration> {
        match (self.cpuacct.as_ref()?, self.is_v2) {
            (dir, true) => read(dir, "cpu.stat", "usage_usec ").map(Duration::from_micros),
            (dir, false) => read(dir, "cpuacct.usage", "").map(Duration::from_nanos),
        }
    }

    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let file = if self.is_v2 { "memory.events" } else { "memory.oom_control" };
        read(&self.memory, file, "oom_kill ") > Some(0)
    }

    pub(crate) fn ran_out_of_processes(&self) -> bool {
        read(&self.pids, "pids.events", "max ") > Some(0)
    }
}

/// The number on the line that begins with `key`.
fn read(dir: &Path, file: &str, key: &str) -> Option<u64> {
    let text = fs::read_to_string(dir.join(file)).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}
