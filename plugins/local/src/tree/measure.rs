//! Adds up the space that a tree takes.

use std::collections::HashSet;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, statat};

use super::open_dir;
use crate::room::BLOCK;

/// Each level holds a descriptor.
const MAX_DEPTH: usize = 1000;

/// The bytes of all below `root`, which may be changing. `None` if it is too deep to tell.
pub(crate) fn measure(root: &Path) -> Option<u64> {
    let (mut bytes, mut linked) = (0, HashSet::new());
    let mut open = Vec::from_iter(open_dir(CWD, root).and_then(Dir::new));
    while let Some(dir) = open.last_mut() {
        let Some((Ok(entry), Ok(dir))) = dir.read().zip(Some(dir.fd())) else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        let is_own = matches!(name.to_bytes(), b"." | b"..");
        let Some(stat) = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok().filter(|_| !is_own)
        else {
            continue;
        };
        let is_dir = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if is_dir || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            bytes += BLOCK.max(512 * stat.st_blocks as u64);
        }
        if is_dir && let Ok(child) = open_dir(dir, name).and_then(Dir::new) {
            open.push(child);
        }
        if open.len() > MAX_DEPTH {
            return None;
        }
    }
    Some(bytes)
}
