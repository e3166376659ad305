//! What the local provider's sandboxes hold on this machine, found without asking its worker.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path())
}

/// The ids that have a directory in `state`, those of `known` that a process names, and any mounts.
pub(super) fn traces(state: &Path, known: &BTreeSet<String>) -> BTreeSet<String> {
    let shelves = ["sandboxes", "templates"].map(|it| state.join(it));
    let directories = shelves.iter().flat_map(|it| entries(it)).flat_map(|it| entries(&it));
    let mut traces: BTreeSet<_> =
        directories.map(|it| it.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    for process in entries(Path::new("/proc")) {
        let line = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        traces.extend(line.split('\0').filter(|word| known.contains(*word)).map(String::from));
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    traces
        .extend(mounts.lines().filter(|it| it.contains(state.to_str().unwrap())).map(String::from));
    traces
}
