//! What the local provider's sandboxes hold on this machine, found without asking its worker.

use std::collections::BTreeSet;
use std::fs;

use crate::harness::workers::LocalDir;

/// The ids that have a directory in `local`, those of `known` that a process names, and any mounts.
pub(super) fn leftovers(local: &LocalDir, known: &BTreeSet<String>) -> BTreeSet<String> {
    let mut leftovers = local.ids();
    let state = local.path().join("state");
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        leftovers.extend(line.split('\0').filter(|word| known.contains(*word)).map(String::from));
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    leftovers
        .extend(mounts.lines().filter(|it| it.contains(state.to_str().unwrap())).map(String::from));
    leftovers
}
