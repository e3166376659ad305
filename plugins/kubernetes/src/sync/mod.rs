//! Native sync, with the image's own `tar`.
//!
//! The worker reads every archive and writes it anew, in both directions. So the pod's tar meets no
//! hostile path and no `.`, which it could not restore at the root of a volume, and the caller gets
//! one plain archive. Whatever a script does in the pod, it does with the sandbox's own rights.

mod pack;
mod unpack;

use leasehold_sdk::{Error, ErrorReason, Exit, RelPath, Result};
use leasehold_workspace::archive::{self, Event, Member, Reader};

pub(crate) use self::pack::pack;
pub(crate) use self::unpack::unpack;
use crate::exec::quote;

const SCRIPT: &str = include_str!("transfer.sh");
const EXIT_MISSING: i32 = 66;
/// The most bytes of paths in one call of the script, which must fit an argument list.
const MAX_CALL_BYTES: usize = 32 << 10;

/// A path as a word of the script.
fn word(path: &RelPath) -> Vec<u8> {
    if path.is_root() { b".".into() } else { quote([b"./", path.as_bytes()].concat()) }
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

/// Reads the next bytes of an archive, and returns them written anew, each member as `edit` left it.
fn rewrite(
    reader: &mut Reader,
    mut bytes: &[u8],
    mut edit: impl FnMut(&mut Member) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(bytes.len());
    while let Some(event) = reader.next(&mut bytes)? {
        match event {
            Event::Member(mut member) => {
                edit(&mut member)?;
                archive::write_header(&mut out, &member);
            }
            Event::Data(data) => out.extend_from_slice(data),
            Event::EndOfFile(size) => archive::write_padding(&mut out, size),
        }
    }
    Ok(out)
}

fn verdict(exit: Exit, complaint: &str) -> Result<()> {
    let (reason, message) = match exit {
        Exit::Code(0) => return Ok(()),
        Exit::Code(EXIT_MISSING) => {
            let path = complaint.trim_start_matches("./");
            (
                ErrorReason::FileNotFound,
                format!("`{path}` does not exist, or lies behind a symlink"),
            )
        }
        Exit::Code(_) if !complaint.is_empty() => (ErrorReason::FileError, complaint.into()),
        exit => (ErrorReason::FileError, format!("the transfer in the pod ended with {exit:?}")),
    };
    Err(Error::new(reason, message))
}
