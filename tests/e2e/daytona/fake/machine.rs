//! A running sandbox: namespaces with a `/home`, a `/tmp` and a `/var/tmp` of their own, and no network or powers.
//!
//! Its first process reads a pipe from the test. However that ends, all its processes end too.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio_util::sync::CancellationToken;

pub(super) const HOME: &str = "/home/daytona";
const BUSYBOX: &str = "/home/busybox";
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// Only the tests of ports need the loopback, and they need Python or busybox anyway.
const INIT: &str = r#"{ ip link set lo up || busybox ip link set lo up ||
    python3 -c 'import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b"lo".ljust(16, b"\0") + b"A".ljust(24, b"\0"))'
    } 2>/dev/null
    mount --bind home /home && mount --bind tmp /tmp && mount --bind var/tmp /var/tmp && echo up && cat; exit"#;

pub(super) struct Machine {
    root: PathBuf,
    is_busybox: bool,
    unshare: Mutex<Child>,
    pub(super) halted: CancellationToken,
}

impl Machine {
    pub(super) fn boot(root: &Path, is_busybox: bool) -> Self {
        for dir in [HOME, BUSYBOX, "/tmp", "/var/tmp"] {
            fs::create_dir_all(root.join(&dir[1..])).unwrap();
        }
        if is_busybox {
            let mut install = Command::new("busybox");
            assert!(
                install
                    .args(["--install", "-s"])
                    .arg(root.join(&BUSYBOX[1..]))
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let mut unshare = Command::new("unshare");
        unshare.args(["--user", "--map-user=1000", "--map-group=1000", "--keep-caps"]);
        unshare.args(["--mount", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", INIT]);
        unshare.env_clear().env("PATH", SYSTEM_PATH).current_dir(root);
        let mut unshare = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(unshare.stdout.take().unwrap()).lines().next();
        assert!(said.is_some(), "the fake needs user namespaces, and util-linux 2.35 or later");
        Self { root: root.into(), is_busybox, unshare: unshare.into(), halted: Default::default() }
    }

    pub(super) fn halt(&self) {
        self.halted.cancel();
        // This closes the pipe first.
        self.unshare.lock().wait().unwrap();
    }

    /// The daemon's shell, in a session of its own. `setsid` are the options for that.
    pub(super) fn shell(&self, setsid: &[&str], cwd: &str) -> tokio::process::Command {
        let namespaces = format!("/proc/{}/ns", self.unshare.lock().id());
        let mut shell = tokio::process::Command::new("nsenter");
        for (kind, file) in
            [("user", "user"), ("mount", "mnt"), ("net", "net"), ("pid", "pid_for_children")]
        {
            shell.arg(format!("--{kind}={namespaces}/{file}"));
        }
        shell.args(["--preserve-credentials", "setsid"]).args(setsid);
        shell.args(["env", "--default-signal", "--chdir", cwd]);
        match self.is_busybox {
            true => shell.arg(format!("PATH={BUSYBOX}")).arg("sh"),
            false => shell.arg("bash"),
        };
        shell.env_clear().envs([("PATH", SYSTEM_PATH), ("HOME", HOME)]).kill_on_drop(true);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell
    }

    /// Where a path of the sandbox is on this machine, if it is the sandbox's own.
    pub(super) fn outside(&self, path: &str) -> Option<PathBuf> {
        let path = Path::new(HOME).join(path);
        let is_own = path.starts_with("/home") || path.starts_with("/tmp");
        (is_own && path.iter().all(|name| name != ".."))
            .then(|| self.root.join(path.strip_prefix("/").unwrap()))
    }
}

/// Parents first. Of what [`Machine::shell`] starts, the first is the shell.
pub(super) fn descendants(parent: u32) -> Vec<Pid> {
    let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"));
    let children = children.unwrap_or_default();
    let family = |child: &str| {
        let pid = Pid::from_raw(child.parse().unwrap());
        pid.into_iter().chain(descendants(child.parse().unwrap()))
    };
    children.split_whitespace().flat_map(family).collect()
}
