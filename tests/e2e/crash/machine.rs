//! What the local provider's sandboxes hold on this machine, found without asking its worker.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::workers::LocalDir;

fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path())
}

/// The directories and layers in `local`, the ids of the sandboxes that any namespace has mounted, and
/// the processes and cgroups of the `known` sandboxes.
pub(crate) fn leftovers(local: &LocalDir, known: &BTreeSet<String>) -> BTreeSet<String> {
    let (mut leftovers, state) = (local.ids(), local.path().join("state"));
    leftovers.extend(entries(state.join("layers")).map(|it| it.display().to_string()));
    // A sandbox's namespaces last only as long as a process is in them, and each such has its mounts.
    for process in entries("/proc") {
        let read = |name| fs::read_to_string(process.join(name)).unwrap_or_default();
        leftovers
            .extend(read("cmdline").split('\0').filter(|it| known.contains(*it)).map(String::from));
        let sandboxes = format!("{}/sandboxes/", state.display());
        for path in read("mountinfo").split(&sandboxes).skip(1) {
            leftovers.extend(path.split(['/', ' ']).nth(1).map(String::from));
        }
    }
    let mut cgroups = vec![PathBuf::from("/sys/fs/cgroup")];
    while let Some(dir) = cgroups.pop() {
        let id = dir.file_name().and_then(|name| name.to_str()?.strip_prefix("leasehold-"));
        leftovers.extend(id.filter(|id| known.contains(*id)).map(|_| dir.display().to_string()));
        cgroups.extend(entries(dir).filter(|it| it.is_dir() && !it.is_symlink()));
    }
    leftovers
}
