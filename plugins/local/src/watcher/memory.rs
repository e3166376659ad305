//! A sandbox's memory and processes: reads them from its cgroup, or without one, measures them and
//! kills its largest process when it has too much.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::disk::pause_for;
use super::processes;
use crate::cgroup::{Cgroup, Limits};
use crate::control::{Blueprint, Stats};

/// Stands in for the cgroup that a sandbox sees, so that its agent can tell which limit was hit.
pub(crate) const EVENTS: &str = "work/events";

pub(super) struct Memory {
    keeper: Pid,
    limits: Limits,
    cgroup: Option<Cgroup>,
    kills: u64,
    /// How many looks have found it with all the processes that it may have.
    times_full: u64,
}

impl Memory {
    pub(super) fn new(keeper: Pid, Blueprint { limits, cgroup, .. }: &Blueprint) -> Self {
        Self { keeper, limits: *limits, cgroup: cgroup.clone(), kills: 0, times_full: 0 }
    }

    /// Only for a sandbox without a cgroup. Returns how long it may be left alone.
    pub(super) fn enforce(&mut self) -> Duration {
        let (began, all) = (Instant::now(), processes::under(self.keeper));
        let (count, most) = (threads(&all), u64::from(self.limits.processes));
        // RLIMIT_NPROC counts each user apart, and root in an image can be many.
        if count > 2 * most {
            processes::kill_commands(self.keeper);
        }
        if count >= most {
            self.times_full += 1;
            publish("pids.events", "max", self.times_full);
        }
        let limit = self.limits.memory.map_or(u64::MAX, |it| it.0);
        let total = |sizes: &[(u64, Pid)]| sizes.iter().map(|(bytes, _)| bytes).sum::<u64>();
        // This is quick, but counts the pages that forks share for each of them.
        let mut sizes = sizes(&all, "status", &["RssAnon", "VmSwap"], "RssShmem");
        if total(&sizes) > limit {
            sizes = proportional_sizes(&all);
        }
        let used = total(&sizes);
        sizes.retain(|(_, process)| *process != self.keeper);
        sizes.sort_by_key(|(bytes, _)| *bytes);
        let mut excess = used.saturating_sub(limit);
        while excess > 0
            && let Some((bytes, largest)) = sizes.pop()
        {
            self.kills += 1;
            publish("memory.events", "oom_kill", self.kills);
            _ = kill_process(largest, Signal::KILL);
            excess = excess.saturating_sub(bytes);
        }
        // Processes take memory faster than they write files.
        pause_for(limit.saturating_sub(used) / 2).max(began.elapsed())
    }

    pub(super) fn report(&mut self, stats: &mut Stats) {
        let hits = match &self.cgroup {
            Some(cgroup) => {
                (stats.memory_bytes, stats.processes) = (cgroup.memory_bytes(), cgroup.processes());
                stats.cpu_time = cgroup.cpu_time();
                [cgroup.ran_out_of_memory(), cgroup.ran_out_of_processes()]
            }
            None => {
                self.enforce();
                let all = processes::under(self.keeper);
                stats.memory_bytes = proportional_sizes(&all).iter().map(|(bytes, _)| bytes).sum();
                stats.processes = threads(&all);
                [self.kills > 0, self.times_full > 0]
            }
        };
        let hit = ["memory", "processes"].into_iter().zip(hits).filter(|(_, is_hit)| *is_hit);
        stats.limits_hit.extend(hit.map(|(name, _)| name.into()));
    }
}

/// Replaces the file in one step, since the agent may be reading it.
fn publish(file: &str, key: &str, count: u64) {
    let draft = format!("{EVENTS}.new");
    _ = fs::write(&draft, format!("{key} {count}\n"))
        .and_then(|()| fs::rename(draft, format!("{EVENTS}/{file}")));
}

fn threads(all: &[Pid]) -> u64 {
    all.iter().filter_map(|process| processes::sum(*process, "status", &["Threads"])).sum()
}

fn proportional_sizes(all: &[Pid]) -> Vec<(u64, Pid)> {
    sizes(all, "smaps_rollup", &["Pss_Anon", "SwapPss"], "Pss_Shmem")
}

/// Each process's own memory, and the shared memory that it has mapped or merely open.
fn sizes(all: &[Pid], file: &str, own: &[&str], shared: &str) -> Vec<(u64, Pid)> {
    let mut seen = HashSet::new();
    let size = |process: &Pid| {
        let [own, mapped] = [own, &[shared]].map(|keys| processes::sum(*process, file, keys));
        let open = processes::nameless_files(*process, true, &mut seen);
        Some(((own? << 10) + open.max(mapped? << 10), *process))
    };
    all.iter().filter_map(size).collect()
}
