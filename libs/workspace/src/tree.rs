//! What a tree holds, as a value: no content, times or owners.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use crate::limits::MAX_PATH_BYTES;
use crate::{Error, RelPath, Result};

/// A SHA-256.
pub type Hash = [u8; 32];

/// Everything below a root. Nothing is listed below a [skipped](Node::Skipped) path.
pub type Tree = BTreeMap<RelPath, Node>;

/// The bits of a mode that are carried. Setuid, setgid and sticky are not.
pub(crate) const MODE_BITS: u32 = 0o777;

/// What is at one path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // The fields are what their names say.
pub enum Node {
    /// A regular file.
    File { mode: u32, size: u64, hash: Hash },
    /// A directory.
    Dir { mode: u32 },
    /// A symbolic link, which is never followed.
    Symlink { target: Box<[u8]> },
    /// Something is there, but a sync leaves it alone. That is not the same as missing.
    Skipped(Skip),
}

/// Why a path is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// The exclude rules say so.
    Excluded,
    /// It is a socket, a pipe or a device.
    Special,
    /// It could not be read.
    Unreadable,
}

impl Node {
    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        matches!(self, Self::Dir { .. })
    }

    /// Whether a sync leaves it alone.
    pub fn is_skipped(&self) -> bool {
        matches!(self, Self::Skipped(_))
    }

    /// The size of a file, and otherwise zero.
    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } = self { *size } else { 0 }
    }

    /// The permission bits of a file or a directory.
    pub fn mode(&self) -> Option<u32> {
        if let Self::File { mode, .. } | Self::Dir { mode } = self { Some(*mode) } else { None }
    }

    /// The same with another mode, if both have one.
    pub fn with_mode(mut self, new: Option<u32>) -> Self {
        if let (Self::File { mode, .. } | Self::Dir { mode }, Some(new)) = (&mut self, new) {
            *mode = new;
        }
        self
    }

    /// Whether the two differ in nothing but their modes.
    pub fn same_content(&self, other: &Self) -> bool {
        self.clone().with_mode(other.mode()) == *other
    }
}

/// Whether the scan that made `tree` left out `path` by a rule, or a directory above it.
pub fn is_excluded(tree: &Tree, path: &RelPath) -> bool {
    match tree.get(path) {
        Some(node) => *node == Node::Skipped(Skip::Excluded),
        None => path.ancestors().any(|dir| tree.get(dir) == Some(&Node::Skipped(Skip::Excluded))),
    }
}

/// Each node of `tree`, with what `other` has at its path. Both are sorted, so one pass does it.
pub fn beside<'a>(
    tree: &'a Tree,
    other: &'a Tree,
) -> impl Iterator<Item = (&'a RelPath, &'a Node, Option<&'a Node>)> {
    let mut others = other.iter().peekable();
    tree.iter().map(move |(path, node)| {
        loop {
            match others.peek().map(|(other, _)| other.cmp(&path)) {
                Some(Ordering::Less) => drop(others.next()),
                Some(Ordering::Equal) => return (path, node, others.next().map(|(_, node)| node)),
                Some(Ordering::Greater) | None => return (path, node, None),
            }
        }
    })
}

/// The directories of `tree` that hold a `.git`.
pub(crate) fn repositories(tree: &Tree) -> impl Iterator<Item = RelPath> {
    tree.keys().filter(|path| path.name() == b".git").map(RelPath::parent)
}

/// A path and its node in flat fields, as both APIs' `FileEntry` and the stored baseline have them.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Entry {
    /// The path from the root.
    #[prost(bytes = "vec", tag = 1)]
    pub path: Vec<u8>,
    /// A number of the APIs' `FileKind`.
    #[prost(int32, tag = 2)]
    pub kind: i32,
    /// The permission bits of a file or a directory.
    #[prost(uint32, tag = 3)]
    pub mode: u32,
    /// The size of a file.
    #[prost(uint64, tag = 4)]
    pub size: u64,
    /// The SHA-256 of a file.
    #[prost(bytes = "vec", tag = 5)]
    pub sha256: Vec<u8>,
    /// The target of a symlink.
    #[prost(bytes = "vec", tag = 6)]
    pub target: Vec<u8>,
}

impl Entry {
    /// Flattens a node.
    pub fn new(path: &RelPath, node: &Node) -> Self {
        let mut entry = Self::default();
        entry.set(path, node);
        entry
    }

    /// The same in place, which spares a loop its allocations.
    pub(crate) fn set(&mut self, path: &RelPath, node: &Node) -> &Self {
        let (kind, sha256, target): (_, &[u8], &[u8]) = match node {
            Node::File { hash, .. } => (1, hash, &[]),
            Node::Dir { .. } => (2, &[], &[]),
            Node::Symlink { target } => (3, &[], target),
            Node::Skipped(Skip::Excluded) => (4, &[], &[]),
            Node::Skipped(Skip::Special) => (5, &[], &[]),
            Node::Skipped(Skip::Unreadable) => (6, &[], &[]),
        };
        (self.kind, self.mode, self.size) = (kind, node.mode().unwrap_or(0), node.size());
        path.as_bytes().clone_into(&mut self.path);
        sha256.clone_into(&mut self.sha256);
        target.clone_into(&mut self.target);
        self
    }

    /// Checks an entry from outside. A kind from a later release counts as unreadable.
    pub fn parse(self) -> Result<(RelPath, Node)> {
        let path = RelPath::parse_entry(&self.path)?;
        let mode = self.mode & MODE_BITS;
        let node = match self.kind {
            1 => {
                let no_hash = |_| Error::Invalid(format!("`{path}` is listed without a SHA-256"));
                Node::File { mode, size: self.size, hash: self.sha256.try_into().map_err(no_hash)? }
            }
            2 => Node::Dir { mode },
            3 => Node::Symlink { target: link_target(&path, &self.target)? },
            4 => Node::Skipped(Skip::Excluded),
            5 => Node::Skipped(Skip::Special),
            _ => Node::Skipped(Skip::Unreadable),
        };
        Ok((path, node))
    }
}

pub(crate) fn link_target(path: &RelPath, target: &[u8]) -> Result<Box<[u8]>> {
    if target.is_empty() || target.len() > MAX_PATH_BYTES || target.contains(&0) {
        return Err(Error::Invalid(format!("the symlink `{path}` has an impossible target")));
    }
    Ok(target.into())
}
