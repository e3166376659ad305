//! Reads what git says of a working tree, an index or a diff, on either side.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Error, RelPath, Result};

/// Rename detection is off, since it would read blobs that a partial clone lacks.
pub(super) const ARGUMENTS: [&str; 4] = ["status", "--porcelain=v2", "-z", "--no-renames"];

/// What a tree or an index has at a path. Both fields are all zeros if that is nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) mode: String,
    pub(super) id: String,
}

impl Entry {
    fn new(mode: &[u8], id: &[u8]) -> Self {
        Self { mode: String::from_utf8_lossy(mode).into(), id: String::from_utf8_lossy(id).into() }
    }

    pub(super) fn exists(&self) -> bool {
        self.mode != "000000"
    }

    pub(super) fn is_file(&self) -> bool {
        self.mode.starts_with("100")
    }

    pub(super) fn is_gitlink(&self) -> bool {
        self.mode == "160000"
    }

    /// As `git update-index -z --index-info` reads it.
    pub(super) fn index_info(&self, path: &RelPath) -> Vec<u8> {
        [format!("{} {}\t", self.mode, self.id).as_bytes(), path.as_bytes(), b"\0"].concat()
    }
}

#[derive(Debug, Default)]
pub(super) struct Status {
    /// The index's entries that differ from `HEAD`.
    pub(super) staged: BTreeMap<RelPath, Entry>,
    /// The index's entries that differ from the working files.
    pub(super) unstaged: BTreeMap<RelPath, Entry>,
    /// Every path that is not clean: those above, and the unmerged and the untracked.
    pub(super) changed: BTreeSet<RelPath>,
    pub(super) untracked: Vec<RelPath>,
    pub(super) ignored: Vec<RelPath>,
    pub(super) has_unmerged: bool,
}

impl Status {
    pub(super) fn parse(output: &[u8]) -> Result<Self> {
        let mut status = Self::default();
        for record in records(output) {
            let count = match record[0] {
                b'1' => 9,
                b'u' => 11,
                b'?' | b'!' => 2,
                _ => continue,
            };
            let fields = Vec::from_iter(record.splitn(count, |&byte| byte == b' '));
            let malformed = || Error::Failed("git's status cannot be read".into());
            let path = RelPath::parse(fields.get(count - 1).ok_or_else(malformed)?)?;
            match fields[..] {
                [b"!", _] => {
                    status.ignored.push(path);
                    continue;
                }
                [b"?", _] => status.untracked.push(path.clone()),
                [b"1", [index, file], _, _, mode, _, _, id, _] => {
                    for (letter, list) in
                        [(index, &mut status.staged), (file, &mut status.unstaged)]
                    {
                        list.extend(
                            (*letter != b'.').then(|| (path.clone(), Entry::new(mode, id))),
                        );
                    }
                }
                _ => status.has_unmerged = true,
            }
            status.changed.insert(path);
        }
        Ok(status)
    }

    /// Whether anything at or below `dir` is not clean.
    pub(super) fn has_changes_in(&self, dir: &RelPath) -> bool {
        let mut alike = self
            .changed
            .range(dir.clone()..)
            .take_while(|it| it.as_bytes().starts_with(dir.as_bytes()));
        alike.any(|path| path.starts_with(dir))
    }
}

pub(super) fn records(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

pub(super) fn paths(list: &[u8]) -> impl Iterator<Item = RelPath> {
    records(list).filter_map(|path| RelPath::parse_entry(path).ok())
}

pub(super) fn path_list<'a>(paths: impl IntoIterator<Item = &'a RelPath>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_bytes(), b"\0"].concat()).collect()
}

/// The output of `git ls-files --stage -z` or of `git ls-tree -z`.
pub(super) fn entries(list: &[u8]) -> impl Iterator<Item = (RelPath, Entry)> {
    records(list).filter_map(|record| {
        let tab = record.iter().position(|&byte| byte == b'\t')?;
        let mut fields = record[..tab].split(|&byte| byte == b' ');
        let entry = Entry::new(fields.next()?, fields.find(|field| field.len() >= 40)?);
        Some((RelPath::parse_entry(&record[tab + 1..]).ok()?, entry))
    })
}

/// What a commit does to one path.
#[derive(Debug)]
pub(super) struct Change {
    pub(super) path: RelPath,
    pub(super) is_new: bool,
    pub(super) entry: Entry,
}

/// The output of `git diff-tree -r -z`. A merge has a colon, a mode and an id more for each parent.
pub(super) fn changes(list: &[u8]) -> Result<Vec<Change>> {
    let records = Vec::from_iter(records(list));
    let change = |[sides, path]: &[&[u8]; 2]| {
        let fields = Vec::from_iter(sides.split(|&byte| byte == b' '));
        let [modes @ .., mode] = &fields[..fields.len() / 2] else {
            return Err(Error::Failed("git's diff cannot be read".into()));
        };
        Ok(Change {
            path: RelPath::parse_entry(path)?,
            is_new: modes.iter().all(|mode| mode.ends_with(b"000000")),
            entry: Entry::new(mode, fields[fields.len() - 2]),
        })
    };
    records.as_chunks().0.iter().map(change).collect()
}
