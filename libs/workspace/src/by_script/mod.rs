//! Transfers that a shell script carries out with the sandbox's own `tar`, for a worker that cannot
//! reach the files itself. Running the script and carrying its input and output are the worker's job.
//!
//! Every archive is re-encoded on its way, so that `tar` sees no hostile path and no `.`, which it
//! could not restore at the root of a volume.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use crate::archive::{self, Kind, Reader};
use crate::{Error, RelPath, Result};

/// For `sh -c`, in the work directory. With the argument `pack` it reads [`packing`], and writes
/// archives for a [`Joiner`](archive::Joiner). With `unpack` it reads what an [`Unpacking`] gives.
pub const SCRIPT: &str = include_str!("transfer.sh");
/// The script's exit code if the path on its standard error is missing.
pub const EXIT_MISSING: i32 = 66;

/// The most bytes of paths in one call of the script, which must fit an argument list.
const MAX_CALL_BYTES: usize = 32 << 10;

/// The input that packs each of `paths` once, even if it lies within another.
pub fn packing(directory: &RelPath, paths: Vec<RelPath>) -> Vec<u8> {
    let paths = BTreeSet::from_iter(paths);
    let is_within_another = |path: &RelPath| {
        !path.is_root() && path.ancestors().chain([&[][..]]).any(|above| paths.contains(above))
    };
    let mut calls = Vec::new();
    write_calls(&mut calls, b"go_to", [directory]);
    write_calls(&mut calls, b"pack", paths.iter().filter(|path| !is_within_another(path)));
    calls
}

/// Turns a transfer into the script's input, which stages the files and changes nothing until its end.
#[derive(Default)]
pub struct Unpacking {
    reader: Reader,
    digest: Sha256,
    deletions: Vec<RelPath>,
    /// The modes of the archive's directories.
    modes: BTreeMap<RelPath, u32>,
}

impl Unpacking {
    /// The input for the next bytes of the archive.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.digest.update(bytes);
        let tree = RelPath::parse(b"tree")?;
        self.reader.rewrite(bytes, |member| {
            if member.kind == Kind::Dir {
                // Nothing could be moved out of a read-only directory.
                self.modes.insert(member.path.clone(), std::mem::replace(&mut member.mode, 0o700));
            }
            member.path = tree.join(member.path.as_bytes())?;
            Ok(())
        })
    }

    /// Adds paths to remove.
    pub fn delete(&mut self, paths: Vec<RelPath>) {
        self.deletions.extend(paths);
    }

    /// Checks the archive against its sender's SHA-256, and gives the end of the input.
    pub fn seal(self, sha256: &[u8], directory: &RelPath) -> Result<Vec<u8>> {
        if self.digest.finalize()[..] != *sha256 {
            return Err(Error::Incomplete);
        }
        self.reader.finish()?;

        let mut calls = Vec::new();
        write_calls(&mut calls, b"make_and_go_to", [directory]);
        for siblings in self.deletions.chunk_by(|a, b| a.parent() == b.parent()) {
            let call = [b"delete ", &word(&siblings[0].parent())[..]].concat();
            write_calls(&mut calls, &call, siblings);
        }
        calls.extend(b"within . merge .\n");
        // Innermost first, since a directory's mode may deny the script access.
        let modes: Vec<_> = self.modes.into_iter().rev().collect();
        for alike in modes.chunk_by(|a, b| a.1 == b.1) {
            let call = format!("chmod {:o}", alike[0].1);
            write_calls(&mut calls, call.as_bytes(), alike.iter().map(|(path, _)| path));
        }

        let mut out = Vec::new();
        archive::write_file(&mut out, RelPath::parse(b"plan")?, 0o600, &calls);
        archive::write_file(&mut out, RelPath::parse(b"sealed")?, 0o600, &[]);
        out.extend(archive::END);
        Ok(out)
    }
}

/// Appends as many lines of `call PATH...` as it takes.
fn write_calls<'a>(out: &mut Vec<u8>, call: &[u8], paths: impl IntoIterator<Item = &'a RelPath>) {
    let mut paths = paths.into_iter().peekable();
    while paths.peek().is_some() {
        out.extend(call);
        let limit = out.len() + MAX_CALL_BYTES;
        while let Some(path) = paths.next_if(|_| out.len() < limit) {
            out.push(b' ');
            out.extend(word(path));
        }
        out.push(b'\n');
    }
}

/// A path as a word of the script.
fn word(path: &RelPath) -> Vec<u8> {
    if path.is_root() {
        return b".".into();
    }
    let unquoted: Vec<_> = path.as_bytes().split(|byte| *byte == b'\'').collect();
    [&b"'./"[..], &unquoted.join(&br"'\''"[..]), b"'"].concat()
}
