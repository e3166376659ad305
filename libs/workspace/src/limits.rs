//! The bounds on one tree or one archive. They are far above real use, and keep a hostile one from
//! exhausting memory or disk.

use crate::{Error, RelPath, Result};

/// Files, directories and symlinks.
pub const MAX_ENTRIES: u64 = 1_000_000;
/// The sizes of all files, added up.
pub const MAX_BYTES: u64 = 20 << 30;
/// The lengths of all paths and link targets, added up.
pub const MAX_NAME_BYTES: u64 = 128 << 20;
/// The length of one path or link target.
pub(crate) const MAX_PATH_BYTES: usize = 4000;
/// With the longest paths and targets, this many entries are still under 1 MiB.
pub const ENTRIES_PER_MESSAGE: usize = 128;
/// The length of one ignore file.
pub const MAX_IGNORE_FILE_BYTES: u64 = 256 << 10;
/// The patterns of all ignore files and rules.
pub(crate) const MAX_PATTERNS: usize = 50_000;
/// The repositories in one workspace.
pub(crate) const MAX_REPOSITORIES: usize = 1000;

/// Counts entries against the limits.
#[derive(Debug, Default)]
pub struct Budget {
    entries: u64,
    bytes: u64,
    name_bytes: u64,
}

impl Budget {
    /// Counts one entry: a file of `size` bytes, or a link to `target`.
    pub fn spend(&mut self, path: &RelPath, size: u64, target: &[u8]) -> Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(size);
        self.name_bytes += (path.as_bytes().len() + target.len()) as u64;
        let passed = if self.entries > MAX_ENTRIES {
            format!("{MAX_ENTRIES} entries")
        } else if self.bytes > MAX_BYTES {
            format!("{} GiB", MAX_BYTES >> 30)
        } else if self.name_bytes > MAX_NAME_BYTES {
            format!("{} MiB of names", MAX_NAME_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Error::Limit(format!("the tree passes the limit of {passed} at `{path}`")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_past_each_limit_is_refused() {
        let path = RelPath::parse(b"a").unwrap();
        let target = [b'x'; 1023];
        let cases = [(0, &[][..], MAX_ENTRIES), (1 << 30, &[], 20), (0, &target, 128 << 10)];
        for (size, target, allowed) in cases {
            let mut budget = Budget::default();
            (0..allowed).for_each(|_| budget.spend(&path, size, target).unwrap());
            assert!(matches!(budget.spend(&path, size, target), Err(Error::Limit(_))));
        }
    }
}
