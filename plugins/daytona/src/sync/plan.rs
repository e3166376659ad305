//! What `transfer.sh` is told to do, as calls of its functions.

use std::collections::{BTreeMap, BTreeSet};

use leasehold_sdk::{RelPath, Result};
use leasehold_workspace::archive::{self, Kind, Member};

use crate::shell::quote_bytes;

/// The paths of one call must fit an argument list.
const MAX_LINE_BYTES: usize = 32 << 10;

/// Lines of calls. Paths in a row for the same call share a line.
#[derive(Default)]
struct Calls {
    text: Vec<u8>,
    call: Vec<u8>,
    line_start: usize,
}

impl Calls {
    fn add(&mut self, call: impl AsRef<[u8]>, path: &RelPath) {
        if self.call != call.as_ref() || self.text.len() - self.line_start > MAX_LINE_BYTES {
            (self.call, self.line_start) = (call.as_ref().into(), self.text.len());
            self.text.push(b'\n');
            self.text.extend(&self.call);
        }
        self.text.push(b' ');
        self.text.extend(word(path));
    }
}

fn word(path: &RelPath) -> Vec<u8> {
    quote_bytes(&[if path.is_root() { &b"."[..] } else { b"./" }, path.as_bytes()].concat())
}

/// The calls that pack each of `paths` once, even if it lies within another.
pub(super) fn packing(directory: &RelPath, paths: Vec<RelPath>) -> Vec<u8> {
    let (mut calls, paths) = (Calls::default(), BTreeSet::from_iter(paths));
    calls.add("go_to", directory);
    match paths.first().filter(|first| first.is_root()) {
        Some(all) => calls.add("pack", all),
        None => (paths.iter().filter(|path| !path.ancestors().any(|above| paths.contains(above))))
            .for_each(|path| calls.add("pack", path)),
    }
    calls.text
}

/// What to do once an archive has been unpacked beside the work directory's files.
#[derive(Default)]
pub(super) struct Plan {
    deletions: Vec<RelPath>,
    directory_modes: BTreeMap<RelPath, u32>,
}

impl Plan {
    pub(super) fn delete(&mut self, paths: Vec<RelPath>) {
        self.deletions.extend(paths);
    }

    /// A member as the script is to unpack it: under `tree`, and with no directory that is shut.
    pub(super) fn stage(&mut self, Member { path, mut mode, kind }: Member) -> Result<Member> {
        let staged = RelPath::parse(b"tree")?.join(path.as_bytes())?;
        if kind == Kind::Dir {
            self.directory_modes.insert(path, std::mem::replace(&mut mode, 0o700));
        }
        Ok(Member { path: staged, mode, kind })
    }

    /// The archive's last members, without which the script changes nothing.
    pub(super) fn seal(self, directory: &RelPath) -> Result<Vec<u8>> {
        let mut calls = Calls::default();
        calls.add("make_and_go_to", directory);
        for path in &self.deletions {
            calls.add([&b"delete "[..], &word(&path.parent())].concat(), path);
        }
        calls.add("within . merge", &RelPath::parse(b"")?);
        // From the inside out, since a mode may shut the way in.
        for (path, mode) in self.directory_modes.iter().rev() {
            calls.add(format!("chmod {mode:o}"), path);
        }
        Ok([file("plan", &calls.text)?, file("sealed", b"")?, archive::END.to_vec()].concat())
    }
}

fn file(name: &str, content: &[u8]) -> Result<Vec<u8>> {
    let (mut bytes, size) = (Vec::new(), content.len() as u64);
    let member =
        Member { path: RelPath::parse(name.as_bytes())?, mode: 0o600, kind: Kind::File(size) };
    archive::write_header(&mut bytes, &member);
    bytes.extend(content);
    archive::write_padding(&mut bytes, size);
    Ok(bytes)
}
