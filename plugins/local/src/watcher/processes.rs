//! A sandbox's processes, as seen from outside it.

use std::fs;

use rustix::process::Pid;

/// The keeper, and then all that descends from it.
pub(super) fn under(keeper: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (vec![keeper], 0);
    while let Some(parent) = found.get(next) {
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        for children in threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok())
        {
            found.extend(
                children.split_whitespace().filter_map(|it| Pid::from_raw(it.parse().ok()?)),
            );
        }
        next += 1;
    }
    found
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
