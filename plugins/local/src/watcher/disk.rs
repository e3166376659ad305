//! Holds a sandbox to its disk without quotas: by measuring it, and refusing its writes once it is full.
//!
//! A sandbox is *held* by a limit of zero on the size of the files that its processes write. They can
//! still read and remove files. One that grows all the same has its processes killed.
//!
//! Measuring is slow, and asking how much of the disk is free is quick. So a sandbox is measured when
//! the disk has lost enough for it to be full, and otherwise only now and then.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use super::processes;
use crate::cgroup::{Cgroup, Limits};
use crate::control::{Blueprint, Stats};
use crate::room::Room;
use crate::tree;

pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How fast a sandbox is taken to be able to write.
const BYTES_PER_SECOND: f64 = 2e9;
/// Others' removals can hide a sandbox's writes, so it is measured at least this often.
const MEASURE_INTERVAL: Duration = Duration::from_secs(10);
/// How much a held sandbox may still grow, as by new directories or writes to a mapping.
const GRACE_BYTES: u64 = 64 << 20;
/// A disk up to this size could be overrun between two looks, so no file may be larger than it.
/// Above it, there is no such limit: some runtimes, such as .NET, make huge sparse files.
const SMALL_DISK_BYTES: u64 = 2 << 30;

/// The limit on a file's size in a sandbox that is not held. `own` is the worker's.
pub(crate) fn largest_file(limits: &Limits, own: Rlimit) -> Option<u64> {
    let small = limits.disk.map(|it| it.0).filter(|bytes| *bytes <= SMALL_DISK_BYTES);
    small.into_iter().chain(own.current).min()
}

/// How long it takes at least to use up `bytes`, within bounds.
pub(super) fn pause_for(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

pub(super) struct Disk {
    keeper: Pid,
    limits: Limits,
    room: Room,
    cgroup: Option<Cgroup>,
    last: Option<Measurement>,
    /// What the disk had to spare at the last look, and what it has lost since the last measurement.
    spare: u64,
    lost: u64,
    /// What the sandbox used when its hold began, and when that was.
    held_at: Option<(u64, Instant)>,
}

struct Measurement {
    bytes: u64,
    is_too_deep: bool,
    time: Instant,
    took: Duration,
    cpu_time: Option<Duration>,
}

impl Disk {
    pub(super) fn new(keeper: Pid, Blueprint { limits, room, cgroup, .. }: &Blueprint) -> Self {
        let (limits, room, cgroup) = (*limits, room.clone(), cgroup.clone());
        Self { keeper, limits, room, cgroup, last: None, spare: 0, lost: 0, held_at: None }
    }

    /// Returns how long the sandbox may be left alone.
    pub(super) fn enforce(&mut self) -> Duration {
        let spare = self.room.spare().unwrap_or(self.spare);
        self.lost = self.lost.saturating_add(self.spare.saturating_sub(spare));
        self.spare = spare;
        let (limit, before) = (self.limits.disk.map_or(u64::MAX, |it| it.0), self.used());
        if self.is_due(limit) {
            self.measure();
        }

        let used = self.used();
        if used < limit && spare > 0 {
            if self.held_at.take().is_some() {
                self.limit_files(largest_file(&self.limits, getrlimit(Resource::Fsize)));
            }
            return pause_for((limit - used).saturating_sub(self.lost).min(spare));
        }
        // Each time, since a process may have been forked meanwhile, or have raised its own limit.
        let has_raised = self.limit_files(Some(0));
        let (held_at, since) = *self.held_at.get_or_insert((used, Instant::now()));
        let has_grown = used > before && used.saturating_sub(held_at) > GRACE_BYTES;
        // Where growth does not show, or there is no room for any, lifting the hold is enough.
        let is_blind = spare == 0 || self.last.as_ref().is_some_and(|last| last.is_too_deep);
        if has_grown || is_blind && has_raised && since.elapsed() > 4 * SHORTEST_PAUSE {
            processes::kill_commands(self.keeper);
        }
        SHORTEST_PAUSE
    }

    pub(super) fn report(&mut self, stats: &mut Stats) {
        if self.last.as_ref().is_none_or(|last| last.took < LONGEST_PAUSE / 10) {
            self.measure();
            self.enforce();
        }
        stats.disk_bytes = self.used();
        stats.limits_hit.extend(self.held_at.map(|_| "disk".into()));
    }

    fn used(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.bytes)
    }

    fn is_due(&self, limit: u64) -> bool {
        let Some(last) = &self.last else { return true };
        let has_run = last.cpu_time.is_none() || last.cpu_time != self.cpu_time();
        let may_be_full = self.held_at.is_some() || last.bytes.saturating_add(self.lost) >= limit;
        let interval = if may_be_full { last.took } else { MEASURE_INTERVAL.max(100 * last.took) };
        has_run && last.time.elapsed() >= interval
    }

    fn cpu_time(&self) -> Option<Duration> {
        self.cgroup.as_ref()?.cpu_time()
    }

    fn measure(&mut self) {
        let (began, cpu_time) = (Instant::now(), self.cpu_time());
        let (named, mut seen) = (tree::measure(".".as_ref()), HashSet::new());
        let nameless = |process| processes::nameless_files(process, false, &mut seen);
        // What cannot be measured counts as full.
        let bytes = named.or(self.limits.disk.map(|it| it.0)).unwrap_or(0)
            + processes::under(self.keeper).into_iter().map(nameless).sum::<u64>();
        let (time, took, is_too_deep) = (Instant::now(), began.elapsed(), named.is_none());
        (self.last, self.lost) =
            (Some(Measurement { bytes, is_too_deep, time, took, cpu_time }), 0);
    }

    /// Returns whether any process had another limit.
    fn limit_files(&self, current: Option<u64>) -> bool {
        let limit = Rlimit { current, ..getrlimit(Resource::Fsize) };
        let set = |process| prlimit(Some(process), Resource::Fsize, limit).ok();
        processes::under(self.keeper)
            .into_iter()
            .filter_map(set)
            .filter(|it| it.current != current)
            .count()
            > 0
    }
}
