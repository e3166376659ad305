//! What the fake holds, how it is told to misbehave, and what happens as time passes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use uuid::Uuid;

use super::http::{Exchange, Fault};
use super::machine::Machine;
use super::sessions::Sessions;
use super::terminals::Terminals;

pub(in crate::daytona) const KEY: &str = "dtn_the_key_of_the_worker";
pub(in crate::daytona) const ORGANIZATION: &str = "acme";
pub(in crate::daytona) const RIGHTS: &[&str] =
    &["write:sandboxes", "delete:sandboxes", "write:snapshots", "delete:snapshots"];
pub(super) const MINUTE: Duration = Duration::from_secs(60);
/// How long any change takes.
const DELAY: Duration = Duration::from_millis(30);

pub(super) type Shared = Arc<Mutex<World>>;

#[derive(Clone)]
pub(super) struct Key {
    pub(super) organization: &'static str,
    pub(super) rights: &'static [&'static str],
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::daytona) enum Capture {
    #[default]
    Works,
    FailsSilently,
    NoRoute,
    NoRegistry,
}

#[derive(Default)]
pub(in crate::daytona) struct World {
    /// Like 0.190: it has no TTL, and does not say which organization a key is of.
    pub(in crate::daytona) is_old: bool,
    /// Of a low tier, whose sandboxes cannot have network rules of their own.
    pub(in crate::daytona) is_restricted: bool,
    /// No change that has begun comes to its end.
    pub(in crate::daytona) is_held: bool,
    /// How many sandboxes may exist.
    pub(in crate::daytona) quota: Option<usize>,
    /// The next create answers 400, and leaves its sandbox with this reason and `recoverable`.
    pub(in crate::daytona) next_create_fails: Option<(&'static str, bool)>,
    pub(in crate::daytona) recoveries_fail: bool,
    pub(in crate::daytona) deletes_fail: bool,
    pub(in crate::daytona) capture: Capture,
    /// How long a TTL of one minute really lasts.
    pub(in crate::daytona) shortest_ttl: Option<Duration>,
    pub(in crate::daytona) toolbox_url: String,
    /// The image's.
    pub(in crate::daytona) work_dir: Option<&'static str>,
    /// The image has busybox in place of this machine's tools, and so no bash.
    pub(in crate::daytona) is_busybox: bool,
    /// The most bytes in a frame of a log, if not 1024.
    pub(in crate::daytona) frame_size: Option<usize>,
    /// A log's connection breaks once it has got this much further than the last.
    pub(in crate::daytona) log_breaks_after: Option<usize>,
    /// Downloads end after this many bytes, as if that were all.
    pub(in crate::daytona) downloads_end_after: Option<usize>,
    /// A terminal drops each of its connections after this many bytes.
    pub(in crate::daytona) terminals_break_after: Option<usize>,
    /// Uploads answer 200, and write nothing.
    pub(in crate::daytona) uploads_are_ignored: bool,

    pub(in crate::daytona) sandboxes: Vec<Sandbox>,
    pub(in crate::daytona) snapshots: Vec<Snapshot>,
    pub(in crate::daytona) traffic: Vec<Exchange>,
    pub(super) keys: HashMap<&'static str, Key>,
    pub(super) faults: Vec<Fault>,
    /// What the listing shows instead of the present.
    pub(super) stale_listing: Option<Vec<Value>>,
    dir: PathBuf,
    skew: Duration,
}

pub(in crate::daytona) struct Sandbox {
    pub(in crate::daytona) id: String,
    pub(in crate::daytona) state: &'static str,
    pub(in crate::daytona) desired: &'static str,
    pub(in crate::daytona) ssh_token: Option<String>,
    pub(in crate::daytona) root: PathBuf,
    pub(super) organization: &'static str,
    pub(super) name: String,
    /// The body of its create, with later changes.
    pub(in crate::daytona) spec: Value,
    pub(super) error: Option<(&'static str, bool)>,
    pub(super) next: Option<(SystemTime, Step)>,
    pub(super) destroy_at: Option<SystemTime>,
    pub(super) active_at: SystemTime,
    pub(super) created_at: SystemTime,
    /// It is booted on first use.
    pub(super) daemon: Option<Arc<Daemon>>,
}

/// What Daytona's daemon in a running sandbox holds.
pub(super) struct Daemon {
    pub(super) machine: Machine,
    pub(super) sessions: Sessions,
    pub(super) terminals: Terminals,
}

pub(super) enum Step {
    Become(&'static str),
    Recover,
    Capture { name: String, then: &'static str },
    Vanish,
}

pub(in crate::daytona) struct Snapshot {
    pub(in crate::daytona) state: &'static str,
    pub(super) id: String,
    pub(super) name: String,
    pub(super) organization: &'static str,
    pub(super) source: String,
    pub(super) root: PathBuf,
    /// It cannot be seen before this, and a change of its state ends at this.
    pub(super) due: SystemTime,
    pub(super) is_visible: bool,
}

pub(super) fn stamp(time: SystemTime) -> String {
    OffsetDateTime::from(time).format(&Rfc3339).unwrap()
}

pub(super) fn copy(from: &Path, to: &Path) {
    // Files may come and go meanwhile, as nothing is frozen.
    Command::new("cp").arg("-aT").args([from, to]).output().unwrap();
}

fn remove(dir: &Path) {
    if dir.exists() && fs::remove_dir_all(dir).is_err() {
        Command::new("chmod").args(["-R", "u+rwx"]).arg(dir).output().unwrap();
        fs::remove_dir_all(dir).ok();
    }
}

impl World {
    pub(super) fn new(origin: &str, dir: &Path) -> Self {
        let toolbox_url = format!("{origin}/toolbox");
        let mut world = Self { toolbox_url, dir: dir.into(), ..Self::default() };
        world.add_key(KEY, ORGANIZATION, RIGHTS);
        world
    }

    pub(in crate::daytona) fn add_key(
        &mut self,
        key: &'static str,
        organization: &'static str,
        rights: &'static [&'static str],
    ) {
        self.keys.insert(key, Key { organization, rights });
    }

    pub(super) fn now(&self) -> SystemTime {
        SystemTime::now() + self.skew
    }

    pub(in crate::daytona) fn pass_minutes(&mut self, minutes: u32) {
        self.skew += MINUTE * minutes;
        self.advance();
    }

    pub(in crate::daytona) fn freeze_listing(&mut self, is_frozen: bool) {
        self.stale_listing = is_frozen.then(|| self.listing());
    }

    pub(in crate::daytona) fn forget_faults(&mut self) {
        self.faults.clear();
    }

    pub(super) fn listing(&self) -> Vec<Value> {
        self.sandboxes.iter().map(|it| self.show(it)).collect()
    }

    /// By Leasehold's id, the newest.
    pub(in crate::daytona) fn sandbox(&mut self, id: &str) -> &mut Sandbox {
        let mut all = self.sandboxes.iter_mut();
        all.rfind(|it| it.spec["labels"]["leasehold/sandbox"] == id).unwrap()
    }

    /// How many sandboxes and snapshots take up room.
    pub(in crate::daytona) fn holds(&self) -> usize {
        self.sandboxes.iter().filter(|it| it.root.exists()).count() + self.snapshots.len()
    }

    /// One that is `creating`.
    pub(in crate::daytona) fn add(
        &mut self,
        organization: &'static str,
        spec: Value,
    ) -> &mut Sandbox {
        let (id, now) = (Uuid::new_v4().to_string(), self.now());
        let root = self.dir.join(&id);
        fs::create_dir(&root).unwrap();
        let mut sandbox = Sandbox {
            name: spec["name"].as_str().unwrap_or(&id).into(),
            state: "creating",
            desired: "started",
            ssh_token: None,
            error: None,
            next: None,
            destroy_at: self.expiry(spec["ttlMinutes"].as_u64().unwrap_or(0)),
            active_at: now,
            created_at: now,
            daemon: None,
            id,
            root,
            organization,
            spec,
        };
        sandbox.begin("creating", "started", Step::Become("started"));
        self.sandboxes.push(sandbox);
        self.sandboxes.last_mut().unwrap()
    }

    pub(super) fn expiry(&self, minutes: u64) -> Option<SystemTime> {
        let ttl = self.shortest_ttl.filter(|_| minutes == 1).unwrap_or(MINUTE * minutes as u32);
        (minutes > 0 && !self.is_old).then(|| self.now() + ttl)
    }

    pub(super) fn show(&self, sandbox: &Sandbox) -> Value {
        let Sandbox { id, name, organization, state, desired, spec, .. } = sandbox;
        let mut shown = json!({
            "id": id, "organizationId": organization, "name": name, "state": state,
            "desiredState": desired, "toolboxProxyUrl": self.toolbox_url,
            "createdAt": stamp(sandbox.created_at), "lastActivityAt": stamp(sandbox.active_at),
            "user": "daytona", "env": {"REGISTRY_TOKEN": "a-variable-in-clear"}, "labels": {},
            "public": false, "networkBlockAll": false, "target": "us", "kvm": false,
            "cpu": 1, "gpu": 0, "memory": 1, "disk": 3,
            "autoStopInterval": 15, "autoArchiveInterval": 10080, "autoDeleteInterval": -1,
        });
        for (field, value) in shown.as_object_mut().unwrap() {
            if field != "name" && !spec[field].is_null() {
                *value = spec[field].clone();
            }
        }
        for list in
            ["networkAllowList", "domainAllowList"].into_iter().filter(|it| !spec[it].is_null())
        {
            shown[list] = spec[list].clone();
        }
        if let Some((reason, recoverable)) = sandbox.error {
            (shown["errorReason"], shown["recoverable"]) = (reason.into(), recoverable.into());
        }
        if let Some(time) = sandbox.destroy_at {
            shown["autoDestroyAt"] = stamp(time).into();
        }
        shown
    }

    pub(super) fn advance(&mut self) {
        if self.is_held {
            return;
        }
        let (real, mut sandboxes) = (SystemTime::now(), std::mem::take(&mut self.sandboxes));
        sandboxes.retain_mut(|sandbox| match sandbox.next.take_if(|(due, _)| *due <= real) {
            Some((_, step)) => self.finish(sandbox, step),
            None => {
                sandbox.run_timers(self.now());
                true
            }
        });
        self.sandboxes = sandboxes;
        self.snapshots.retain_mut(|snapshot| {
            snapshot.is_visible |= snapshot.due <= real;
            match snapshot.state {
                _ if snapshot.due > real => {}
                "pending" => snapshot.state = "active",
                "removing" => remove(&snapshot.root),
                _ => {}
            }
            snapshot.root.exists()
        });
    }

    /// False if nothing is left of the sandbox.
    fn finish(&mut self, sandbox: &mut Sandbox, step: Step) -> bool {
        sandbox.active_at = self.now();
        match step {
            Step::Become("stopped") if sandbox.spec["autoDeleteInterval"] == 0 => sandbox.delete(),
            Step::Become(state) => sandbox.put_in(state, state),
            Step::Recover if self.recoveries_fail => sandbox.fail("the disk is still full", false),
            Step::Recover => sandbox.put_in("started", "started"),
            Step::Vanish if self.deletes_fail => sandbox.fail("the runner is unreachable", false),
            Step::Vanish => {
                sandbox.erase();
                return false;
            }
            // The sandbox shows no trace of a failure, and is back before the snapshot is there.
            Step::Capture { name, then } => {
                sandbox.state = then;
                if self.capture == Capture::Works && self.snapshots.iter().all(|it| it.name != name)
                {
                    let id = Uuid::new_v4().to_string();
                    let (root, source) = (self.dir.join(&id), sandbox.id.clone());
                    copy(&sandbox.root, &root);
                    let (due, organization) = (SystemTime::now() + DELAY * 4, sandbox.organization);
                    let (state, is_visible) = ("active", false);
                    self.snapshots.push(Snapshot {
                        state,
                        id,
                        name,
                        organization,
                        source,
                        root,
                        due,
                        is_visible,
                    });
                }
            }
        }
        true
    }
}

impl Sandbox {
    pub(super) fn begin(&mut self, state: &'static str, desired: &'static str, step: Step) {
        (self.state, self.desired) = (state, desired);
        self.next = Some((SystemTime::now() + DELAY, step));
    }

    /// For good, until somebody changes it.
    pub(in crate::daytona) fn put_in(&mut self, state: &'static str, desired: &'static str) {
        (self.state, self.desired, self.next, self.error) = (state, desired, None, None);
        if state != "started" {
            self.halt();
        }
    }

    pub(in crate::daytona) fn fail(&mut self, reason: &'static str, is_recoverable: bool) {
        self.put_in("error", self.desired);
        self.error = Some((reason, is_recoverable));
    }

    pub(super) fn has_failed(&self) -> bool {
        ["error", "build_failed"].contains(&self.state)
    }

    /// Only a listing that asks for it shows it.
    pub(super) fn is_hidden(&self) -> bool {
        self.has_failed() && self.desired == "destroyed"
    }

    pub(in crate::daytona) fn delete(&mut self) {
        let millis = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
        self.name = format!("DESTROYED_{}_{millis}", self.name);
        if self.has_failed() {
            (self.desired, self.next) = ("destroyed", None);
            self.erase();
        } else {
            self.begin("destroying", "destroyed", Step::Vanish);
        }
    }

    fn run_timers(&mut self, now: SystemTime) {
        let idle = now.duration_since(self.active_at).unwrap_or_default();
        let is_due = |timer: &str, default| {
            let minutes = self.spec[timer].as_i64().unwrap_or(default);
            minutes > 0 && idle >= MINUTE * minutes as u32
        };
        match self.state {
            _ if self.desired == "destroyed" => {}
            _ if self.destroy_at.is_some_and(|time| time <= now) => self.delete(),
            "started" if is_due("autoStopInterval", 15) => {
                self.begin("stopping", "stopped", Step::Become("stopped"))
            }
            "stopped" if is_due("autoArchiveInterval", 10080) => {
                self.put_in("archived", "archived")
            }
            "stopped" if is_due("autoDeleteInterval", -1) => self.delete(),
            _ => {}
        }
    }

    fn halt(&mut self) {
        self.daemon.take().inspect(|daemon| daemon.machine.halt());
    }

    pub(super) fn erase(&mut self) {
        self.halt();
        remove(&self.root);
    }
}

impl Snapshot {
    pub(super) fn begin(&mut self, state: &'static str) {
        (self.state, self.due) = (state, SystemTime::now() + DELAY);
    }
}
