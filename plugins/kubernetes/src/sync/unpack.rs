//! Files into a pod. They are staged there as they arrive, and the plan that puts them in place is
//! sent only once the archive has proved whole.

use std::collections::BTreeMap;

use futures::SinkExt;
use futures::channel::mpsc;
use leasehold_sdk::{ArchiveInput, Error, Input, Part, RelPath, Result};
use leasehold_workspace::archive::{self, Kind, Member, Reader};
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::{SCRIPT, rewrite, verdict, word, write_calls};
use crate::exec::{self, Chunk, Job, Remarks, Sink};
use crate::objects::Objects;

pub(crate) async fn unpack(pod: &Objects, directory: &RelPath, input: ArchiveInput) -> Result<()> {
    let (mut stdin, inputs) = mpsc::channel(0);
    let (job, script) = (Job::script(SCRIPT, "unpack"), Script::default());
    let mut fed = Ok(());
    let feed = async {
        // The caller is told to begin only once it is known that the sandbox runs.
        script.has_started.notified().await;
        fed = feed(directory, input, &mut stdin).await;
        // Also after a failure, so that the script lives to remove its stage.
        _ = stdin.send(Input::CloseStdin).await;
        std::future::pending().await
    };
    let exit = tokio::select! {
        exit = exec::run(pod, &job, inputs, &script) => exit,
        never = feed => never,
    };
    fed.and_then(|()| verdict(exit?, &script.complaints.text()))
}

#[derive(Default)]
struct Script {
    has_started: Notify,
    complaints: Remarks,
}

impl Sink for Script {
    async fn started(&self) -> Result<()> {
        self.has_started.notify_one();
        Ok(())
    }

    async fn output(&self, chunk: Chunk) -> Result<()> {
        self.complaints.output(chunk).await
    }
}

async fn feed(
    directory: &RelPath,
    mut input: ArchiveInput,
    stdin: &mut mpsc::Sender<Input>,
) -> Result<()> {
    let (mut reader, mut digest, mut plan) = (Reader::default(), Sha256::new(), Plan::default());
    let tree = RelPath::parse(b"tree")?;
    loop {
        let bytes = match input.next().await? {
            Part::Archive(bytes) => {
                digest.update(&bytes);
                rewrite(&mut reader, &bytes, |member| {
                    if member.kind == Kind::Dir {
                        // Nothing could be moved out of a read-only directory.
                        let mode = std::mem::replace(&mut member.mode, 0o700);
                        plan.modes.insert(member.path.clone(), mode);
                    }
                    member.path = tree.join(member.path.as_bytes())?;
                    Ok(())
                })?
            }
            Part::Deletions(paths) => {
                plan.deletions.extend(paths);
                continue;
            }
            Part::Sha256(expected) if digest.clone().finalize()[..] == expected => break,
            Part::Sha256(_) => return Err(leasehold_workspace::Error::Incomplete.into()),
            _ => return Err(Error::unsupported("the transfer has an unknown kind of part")),
        };
        // If the script has ended, its exit says why.
        _ = stdin.send(Input::Stdin(bytes.into())).await;
    }
    reader.finish()?;
    _ = stdin.send(Input::Stdin(plan.seal(directory)?.into())).await;
    Ok(())
}

#[derive(Default)]
struct Plan {
    deletions: Vec<RelPath>,
    /// Those of the archive's directories.
    modes: BTreeMap<RelPath, u32>,
}

impl Plan {
    /// The end of the archive for the pod.
    fn seal(self, directory: &RelPath) -> Result<Vec<u8>> {
        let mut calls = Vec::new();
        write_calls(&mut calls, b"make_and_go_to", [directory]);
        for siblings in self.deletions.chunk_by(|a, b| a.parent() == b.parent()) {
            write_calls(
                &mut calls,
                &[b"delete ", &word(&siblings[0].parent())[..]].concat(),
                siblings,
            );
        }
        calls.extend(b"within . merge .\n");
        // Innermost first, as a mode may shut us out.
        let modes: Vec<_> = self.modes.into_iter().rev().collect();
        for alike in modes.chunk_by(|a, b| a.1 == b.1) {
            let call = format!("chmod {:o}", alike[0].1);
            write_calls(&mut calls, call.as_bytes(), alike.iter().map(|(path, _)| path));
        }

        let mut out = Vec::new();
        for (name, content) in [("plan", &calls[..]), ("sealed", &[])] {
            let (path, size) = (RelPath::parse(name.as_bytes())?, content.len() as u64);
            archive::write_header(&mut out, &Member { path, mode: 0o600, kind: Kind::File(size) });
            out.extend(content);
            archive::write_padding(&mut out, size);
        }
        out.extend(archive::END);
        Ok(out)
    }
}
