//! The push record: what pushes have put in a sandbox, kept in its work directory.
//!
//! It stands in for the baseline of a directory that has none. Losing it is safe: whatever differs
//! is then a conflict.

use std::io::{self, BufWriter, Read, Write};

use foldhash::HashMap;
use prost::Message;

use crate::dir::Cursor;
use crate::error::Context;
use crate::limits::MAX_NAME_BYTES;
use crate::{Change, Dir, Entry, Node, RelPath, Result, Tree};

const FOLDER: &[u8] = b".leasehold";
const NAME: &[u8] = b"pushed";
const DRAFT: &[u8] = b"pushed.new";
/// Where it is, from the work directory.
pub const PATH: &str = ".leasehold/pushed";
/// Beside the record: a random mark that a directory writes before it first replaces or deletes
/// what another has pushed.
pub const TAKEOVER: &str = ".leasehold/takeover";
/// The first line of the file. Entries follow, each after its length, with paths from the work directory.
const MAGIC: &[u8] = b"leasehold push record 1\n";
const MAX_BYTES: u64 = 2 * MAX_NAME_BYTES;

/// What is on record below `directory`. A record that is missing or damaged is empty.
pub fn read(work_dir: &Dir, directory: &RelPath) -> Tree {
    let tree = work_dir.child(FOLDER).ok().and_then(|folder| load(&folder)).unwrap_or_default();
    let within = |(path, node): (RelPath, _)| Some((path.strip_prefix(directory)?, node));
    tree.into_iter().filter_map(within).filter(|(path, _)| !path.is_root()).collect()
}

/// The recorded paths that are not in the work directory now, from there.
pub fn missing(work_dir: &Dir) -> Vec<RelPath> {
    let mut cursor = Cursor::new(work_dir);
    let is_missing = |path: &RelPath| {
        !matches!(cursor.parent_of(path).and_then(|dir| dir.stat(path.name())), Ok(Some(_)))
    };
    read(work_dir, &RelPath::default()).into_keys().filter(is_missing).collect()
}

/// Adds changes that were made below `directory`.
pub fn update<'a>(
    work_dir: &Dir,
    directory: &RelPath,
    changes: impl Iterator<Item = &'a Change>,
) -> Result<()> {
    let folder = work_dir.child_creating(FOLDER).context("write", PATH)?;
    folder.lock().context("lock", PATH)?;
    // For a repository that is made in the sandbox later.
    if let Ok(mut ignore_file) = folder.create_file(crate::IGNORE_FILE, 0o644) {
        ignore_file.write_all(b"*\n").context("write", PATH)?;
    }
    let within = |it: &'a Change| Ok((directory.join(it.path.as_bytes())?, it.after.as_ref()));
    let changes = changes.map(within).collect::<Result<_>>()?;
    // An outdated record would let a later push undo these changes unseen.
    save(&folder, &changes).inspect_err(|_| _ = folder.remove(NAME)).context("write", PATH)
}

fn read_file(folder: &Dir) -> Option<Vec<u8>> {
    let (file, stat) = folder.open_file(NAME).ok()?;
    let mut bytes = Vec::with_capacity(MAX_BYTES.min(stat.st_size as u64) as usize);
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// The entries of a record, each with its bytes. `None` if it is damaged.
fn entries(file: &[u8]) -> Option<Vec<(RelPath, Node, &[u8])>> {
    let mut rest = file.strip_prefix(MAGIC)?;
    let next = || {
        let from = Some(rest).filter(|it| !it.is_empty())?;
        let entry = Entry::decode_length_delimited(&mut rest).ok().and_then(|it| it.parse().ok());
        Some(entry.map(|(path, node)| (path, node, &from[..from.len() - rest.len()])))
    };
    std::iter::from_fn(next).collect()
}

fn load(folder: &Dir) -> Option<Tree> {
    Some(entries(&read_file(folder)?)?.into_iter().map(|(path, node, _)| (path, node)).collect())
}

/// The other entries are copied as they are, since most pushes change few of them.
fn save(folder: &Dir, changes: &HashMap<RelPath, Option<&Node>>) -> io::Result<()> {
    let old = read_file(folder).unwrap_or_default();
    let kept = entries(&old).into_iter().flatten().filter(|(path, ..)| !changes.contains_key(path));
    let kept = kept.map(|(.., bytes)| bytes);
    folder.remove(DRAFT)?;
    let mut file = BufWriter::with_capacity(256 << 10, folder.create_file(DRAFT, 0o644)?);
    [MAGIC].into_iter().chain(kept).try_for_each(|bytes| file.write_all(bytes))?;
    for (path, node) in changes.iter().filter_map(|(path, node)| Some((path, (*node)?))) {
        file.write_all(&Entry::new(path, node).encode_length_delimited_to_vec())?;
    }
    file.flush()?;
    // A rename over the old one would make ext4 write the new one out first.
    folder.remove(NAME)?;
    Ok(folder.rename(DRAFT, folder, NAME)?)
}
