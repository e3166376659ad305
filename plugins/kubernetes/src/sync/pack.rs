//! Files out of a pod.

use std::collections::BTreeSet;

use futures::stream;
use leasehold_sdk::{ArchiveOutput, Hash, Input, RelPath, Result};
use leasehold_workspace::archive::{END, Reader};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::{SCRIPT, rewrite, verdict, write_calls};
use crate::exec::{self, Chunk, Job, Remarks, Sink};
use crate::objects::Objects;

pub(crate) async fn pack(
    pod: &Objects,
    directory: &RelPath,
    paths: Vec<RelPath>,
    output: ArchiveOutput,
) -> Result<Hash> {
    let paths = BTreeSet::from_iter(paths);
    let is_within_another = |path: &RelPath| {
        !path.is_root() && path.ancestors().chain([&[][..]]).any(|above| paths.contains(above))
    };
    let mut calls = Vec::new();
    write_calls(&mut calls, b"go_to", [directory]);
    write_calls(&mut calls, b"pack", paths.iter().filter(|path| !is_within_another(path)));

    let inputs = stream::iter([Input::Stdin(calls.into()), Input::CloseStdin]);
    let joiner = Joiner { output, state: Mutex::default(), complaints: Remarks::default() };
    let exit = exec::run(pod, &Job::script(SCRIPT, "pack"), inputs, &joiner).await?;
    verdict(exit, &joiner.complaints.text())?;
    let (reader, digest) = joiner.state.into_inner();
    reader.finish()?;
    joiner.output.send(END.to_vec().into()).await?;
    Ok(digest.chain_update(END).finalize().into())
}

/// Makes one archive of the several that the script writes.
struct Joiner {
    output: ArchiveOutput,
    state: Mutex<(Reader, Sha256)>,
    complaints: Remarks,
}

impl Sink for Joiner {
    async fn output(&self, chunk: Chunk) -> Result<()> {
        let Chunk::Stdout(bytes) = chunk else { return self.complaints.output(chunk).await };
        let (reader, digest) = &mut *self.state.lock().await;
        let bytes = rewrite(reader, &bytes, |_| Ok(()))?;
        digest.update(&bytes);
        Ok(self.output.send(bytes.into()).await?)
    }
}
