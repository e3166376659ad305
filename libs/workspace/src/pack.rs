//! Turns parts of a tree into an archive, one chunk at a time.

use std::fs::File;
use std::io::Read;
use std::mem;

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::archive::{self, Kind, Member};
use crate::dir::{self, Cursor, not_found_or_failed};
use crate::error::Context;
use crate::hashes::Stamp;
use crate::limits::Budget;
use crate::{Dir, Error, Hash, HashCache, Node, RelPath, Result};

const CHUNK_BYTES: usize = 256 << 10;

/// Writes an archive to a sink. After an error, what the sink got is of no use.
pub struct Packer<'a> {
    cursor: Cursor,
    sink: &'a mut dyn FnMut(Vec<u8>) -> Result<()>,
    chunk: Vec<u8>,
    digest: Sha256,
    budget: Budget,
}

impl<'a> Packer<'a> {
    /// Begins an archive of things below `root`.
    pub fn new(root: &Dir, sink: &'a mut dyn FnMut(Vec<u8>) -> Result<()>) -> Self {
        let (digest, budget) = Default::default();
        Self { cursor: Cursor::new(root), sink, chunk: Vec::new(), digest, budget }
    }

    /// Adds a node that a scan found, and returns it as it was sent: a file may have changed since.
    pub fn add_node(&mut self, path: &RelPath, node: &Node, cache: &HashCache) -> Result<Node> {
        match node {
            Node::File { mode, .. } => {
                let (size, hash) = self.add_file(path, *mode, Some(cache))?;
                return Ok(Node::File { mode: *mode, size, hash });
            }
            Node::Dir { mode } => self.add_header(path, *mode, Kind::Dir)?,
            Node::Symlink { target } => {
                self.add_header(path, 0o777, Kind::Symlink(target.clone()))?
            }
            Node::Skipped(_) => {}
        }
        Ok(node.clone())
    }

    /// Adds what is at `top` and all below it, but for sockets, pipes and devices.
    pub fn add_tree(&mut self, top: &RelPath) -> Result<()> {
        let mut pending = vec![top.clone()];
        // Paths are counted as they are found, which bounds `pending`.
        let mut found = Budget::default();
        while let Some(path) = pending.pop() {
            let missing = |errno| not_found_or_failed(errno, &path);
            let parent = self.cursor.parent_of(&path).map_err(missing)?.clone();
            let name = if path.is_root() { b"." } else { path.name() };
            let stat = parent.stat(name).map_err(missing)?;
            let stat = stat.ok_or_else(|| Error::NotFound(path.clone()))?;
            let mode = dir::mode(&stat);
            match dir::kind(&stat) {
                FileType::RegularFile => _ = self.add_file(&path, mode, None)?,
                FileType::Symlink => {
                    let target = parent.read_link(name).context("read", &path)?;
                    self.add_header(&path, 0o777, Kind::Symlink(target))?;
                }
                FileType::Directory => {
                    if !path.is_root() {
                        self.add_header(&path, mode, Kind::Dir)?;
                    }
                    for name in parent.child(name).and_then(|dir| dir.names()).map_err(missing)? {
                        let child = path.join(&name.context("list", &path)?)?;
                        found.spend(&child, 0, &[])?;
                        pending.push(child);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds what is at `path` if that is a regular file, and otherwise nothing.
    pub fn add_if_file(&mut self, path: &RelPath) -> Result<()> {
        let opened = self.cursor.parent_of(path).and_then(|dir| dir.open_file(path.name()));
        let (file, stat) = match opened {
            Err(errno) if dir::is_absent(errno) || errno == Errno::INVAL => return Ok(()),
            opened => opened.context("open", path)?,
        };
        if Stamp::of(&stat).size() > CHUNK_BYTES as u64 {
            return self.add_open_file(path, (file, stat), dir::mode(&stat), None).map(drop);
        }
        // Read before its header is written, so that it may shrink meanwhile.
        let mut content = Vec::new();
        file.take(Stamp::of(&stat).size()).read_to_end(&mut content).context("read", path)?;
        self.budget.spend(path, content.len() as u64, &[])?;
        archive::write_file(&mut self.chunk, path.clone(), dir::mode(&stat), &content);
        self.flush_if_full()
    }

    /// Ends the archive, and returns its SHA-256.
    pub fn finish(mut self) -> Result<Hash> {
        self.chunk.extend_from_slice(&archive::END);
        self.flush()?;
        Ok(self.digest.finalize().into())
    }

    /// Returns the size that was sent, and with a `cache` the hash too.
    fn add_file(
        &mut self,
        path: &RelPath,
        mode: u32,
        cache: Option<&HashCache>,
    ) -> Result<(u64, Hash)> {
        let opened = self.cursor.parent_of(path).and_then(|dir| dir.open_file(path.name()));
        let opened = opened.map_err(|errno| not_found_or_failed(errno, path))?;
        self.add_open_file(path, opened, mode, cache)
    }

    fn add_open_file(
        &mut self,
        path: &RelPath,
        (file, stat): (File, Stat),
        mode: u32,
        cache: Option<&HashCache>,
    ) -> Result<(u64, Hash)> {
        let stamp = Stamp::of(&stat);
        let known = cache.and_then(|cache| cache.get(stamp));
        let mut hasher = (cache.is_some() && known.is_none()).then(Sha256::new);
        let changed = || Error::Failed(format!("`{path}` changed while it was read; try again"));

        self.add_header(path, mode, Kind::File(stamp.size()))?;
        let mut left = stamp.size();
        while left > 0 {
            let (start, wanted) = (self.chunk.len(), left.min(CHUNK_BYTES as u64));
            self.chunk.reserve(wanted as usize);
            let count = (&file).take(wanted).read_to_end(&mut self.chunk).context("read", path)?;
            if count == 0 {
                return Err(changed());
            }
            if let Some(hasher) = &mut hasher {
                hasher.update(&self.chunk[start..]);
            }
            left -= count as u64;
            self.flush_if_full()?;
        }
        archive::write_padding(&mut self.chunk, stamp.size());
        if known.is_some()
            && Stamp::of(&rustix::fs::fstat(&file).context("examine", path)?) != stamp
        {
            return Err(changed());
        }
        let hash = known.or(hasher.map(|hasher| hasher.finalize().into()));
        Ok((stamp.size(), hash.unwrap_or_default()))
    }

    fn add_header(&mut self, path: &RelPath, mode: u32, kind: Kind) -> Result<()> {
        self.budget.spend(path, if let Kind::File(size) = kind { size } else { 0 }, &[])?;
        archive::write_header(&mut self.chunk, &Member { path: path.clone(), mode, kind });
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> Result<()> {
        if self.chunk.len() >= CHUNK_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.digest.update(&self.chunk);
        (self.sink)(mem::take(&mut self.chunk))
    }
}
