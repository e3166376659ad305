//! Archives to and from a sandbox's `tar`.
//!
//! Each is read and written anew on its way, so that the sandbox's `tar` sees only what native sync
//! would accept, and the caller gets the same kind of archive whichever `tar` made it.

use std::collections::BTreeMap;

use async_stream::try_stream;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use leasehold_workspace::archive::{self, Joiner, Kind, Reader};
use leasehold_workspace::{self as workspace, Change, Node, RelPath};
use sha2::{Digest, Sha256};

use super::calls::{Calls, argument};
use super::shell::{Shell, garbled};
use crate::error::Result;
use crate::operations::files::{Inbound, Outbound};
use crate::operations::sandbox_calls::Items;

/// Returns the indexes of the changes that were not made.
pub(crate) async fn sync_in(
    shell: Shell,
    directory: RelPath,
    is_conditional: bool,
    mut parts: Items<Inbound>,
) -> Result<Vec<u32>> {
    let archive = try_stream! {
        let (mut reader, mut digest) = (Reader::default(), Sha256::new());
        let (mut deletions, mut changes, mut dir_modes) = (Vec::new(), Vec::new(), BTreeMap::new());
        let files = RelPath::parse(b"files")?;
        let expected = loop {
            match parts.try_next().await?.ok_or(workspace::Error::Incomplete)? {
                Inbound::Archive(bytes) => {
                    digest.update(&bytes);
                    yield Bytes::from(reader.rewrite(&bytes, |member| {
                        if member.kind == Kind::Dir {
                            dir_modes.insert(member.path.clone(), member.mode);
                            member.mode = 0o755;
                        }
                        files.join(member.path.as_bytes()).map(|path| member.path = path)
                    })?);
                }
                Inbound::Deletions(paths) => deletions.extend(paths),
                Inbound::Changes(more) => changes.extend(more),
                Inbound::Sha256(expected) => break expected,
            }
        };
        reader.finish()?;
        if digest.finalize()[..] != expected {
            Err(workspace::Error::Incomplete)?;
        }
        yield last_member(commit(&directory, &deletions, is_conditional.then_some(&changes), &dir_modes))?;
    };
    let conflicts = shell.unpack(archive.boxed()).await?;
    String::from_utf8_lossy(&conflicts)
        .lines()
        .map(|line| line.parse().map_err(|_| garbled()))
        .collect()
}

/// The calls that put the files in place. The script changes nothing until it has them all.
fn commit(
    directory: &RelPath,
    deletions: &[RelPath],
    changes: Option<&[Change]>,
    dir_modes: &BTreeMap<RelPath, u32>,
) -> Calls {
    let mut calls = Calls::default();
    calls.add("create", [directory]);
    for siblings in deletions.chunk_by(|a, b| a.parent() == b.parent()) {
        calls.add([&b"delete"[..], &argument(&siblings[0].parent())].concat(), siblings);
    }
    match changes {
        None => calls.0.extend(b"move\n"),
        Some(changes) => {
            for (index, change) in
                changes.iter().enumerate().filter(|(_, it)| it.before != it.after)
            {
                let (before, after) = (state(change.before.as_ref()), state(change.after.as_ref()));
                calls.add(format!("change {index} {before} {after}"), [&change.path]);
            }
        }
    }
    // Innermost first, as a mode may shut the script out.
    let dir_modes: Vec<_> = dir_modes.iter().rev().collect();
    for alike in dir_modes.chunk_by(|a, b| a.1 == b.1) {
        calls.add(format!("set_mode {:o}", alike[0].1), alike.iter().map(|(path, _)| *path));
    }
    calls.0.extend(b"# end\n");
    calls
}

/// What `state` in the script prints of a path.
fn state(node: Option<&Node>) -> String {
    match node {
        None => "none".into(),
        Some(Node::Dir { .. }) => "dir".into(),
        Some(Node::File { hash, .. }) => hex::encode(hash),
        Some(Node::Symlink { target }) => {
            format!("link-{}", BASE64_STANDARD.encode([target, &b"\n"[..]].concat()))
        }
        Some(Node::Skipped(_)) => "unknown".into(),
    }
}

fn last_member(Calls(calls): Calls) -> Result<Bytes> {
    let mut out = Vec::new();
    archive::write_file(&mut out, RelPath::parse(b"calls")?, 0o600, &calls);
    out.extend(archive::END);
    Ok(out.into())
}

pub(crate) fn sync_out(
    shell: Shell,
    directory: &RelPath,
    paths: &[RelPath],
    only_files: bool,
) -> Items<Outbound> {
    let mut calls = Calls::default();
    calls.add("enter", [directory]);
    calls.add(if only_files { "pack_files" } else { "pack" }, paths);
    Box::pin(try_stream! {
        let mut joiner = Joiner::default();
        for await bytes in shell.stream(calls) {
            yield Outbound::Archive(joiner.write(&bytes?)?.into());
        }
        let (end, digest) = joiner.finish()?;
        yield Outbound::Archive(end.into());
        yield Outbound::Sha256(digest.to_vec().into());
    })
}
