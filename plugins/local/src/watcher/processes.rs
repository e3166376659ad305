//! A sandbox's processes, as seen from outside it.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Signal, kill_process};

/// The keeper, and then all that descends from it. Each is named by its latest thread, since one whose
/// first has exited shows no memory and no files.
pub(super) fn under(keeper: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (vec![keeper], 0);
    let parse = |text: &str| Pid::from_raw(text.parse().ok()?);
    while let Some(parent) = found.get(next) {
        for thread in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            found.extend(children.split_whitespace().filter_map(parse));
            found[next] = thread.file_name().to_str().and_then(parse).unwrap_or(found[next]);
        }
        next += 1;
    }
    found
}

/// Kills all but the keeper.
pub(super) fn kill_commands(keeper: Pid) {
    under(keeper)[1..].iter().for_each(|process| _ = kill_process(*process, Signal::KILL));
}

/// The bytes of the files without a name that a process has open, in memory or else on a disk. Those
/// whose inodes are in `seen` are left out.
pub(super) fn nameless_files(process: Pid, in_memory: bool, seen: &mut HashSet<u64>) -> u64 {
    let size = |link: fs::DirEntry| {
        let file = fs::metadata(link.path()).ok().filter(|it| it.is_file() && it.nlink() == 0)?;
        let kind = rustix::fs::statfs(link.path()).ok()?.f_type;
        let counts = in_memory == (kind == libc::TMPFS_MAGIC as rustix::fs::FsWord);
        (counts && seen.insert(file.ino())).then_some(512 * file.blocks())
    };
    fs::read_dir(format!("/proc/{process}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(size)
        .sum()
}

/// The sum of some of the numbers in a process's `status` or `smaps_rollup`. `None` if it has ended.
pub(super) fn sum(process: Pid, file: &str, keys: &[&str]) -> Option<u64> {
    // A process's name can hold any byte.
    let text =
        String::from_utf8_lossy(&fs::read(format!("/proc/{process}/{file}")).ok()?).into_owned();
    let value = |line: &str| {
        let (_, value) = line.split_once(':').filter(|(key, _)| keys.contains(key))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(text.lines().filter_map(value).sum())
}
