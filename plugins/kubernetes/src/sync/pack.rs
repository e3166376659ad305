//! Files out of a pod.

use futures::stream;
use leasehold_sdk::{ArchiveOutput, Hash, Input, RelPath, Result};
use leasehold_workspace::archive::Joiner;
use leasehold_workspace::by_script::{SCRIPT, packing};
use tokio::sync::Mutex;

use super::verdict;
use crate::exec::{self, Chunk, Job, Remarks, Sink};
use crate::objects::Objects;

pub(crate) async fn pack(
    pod: &Objects,
    directory: &RelPath,
    paths: Vec<RelPath>,
    output: ArchiveOutput,
) -> Result<Hash> {
    let inputs = stream::iter([Input::Stdin(packing(directory, paths).into()), Input::CloseStdin]);
    let script = Script { output, joiner: Mutex::default(), complaints: Remarks::default() };
    let exit = exec::run(pod, &Job::script(SCRIPT, "pack"), inputs, &script).await?;
    verdict(exit, &script.complaints.text())?;
    let (end, digest) = script.joiner.into_inner().finish()?;
    script.output.send(end.into()).await?;
    Ok(digest)
}

struct Script {
    output: ArchiveOutput,
    joiner: Mutex<Joiner>,
    complaints: Remarks,
}

impl Sink for Script {
    async fn output(&self, chunk: Chunk) -> Result<()> {
        let Chunk::Stdout(bytes) = chunk else { return self.complaints.output(chunk).await };
        let bytes = self.joiner.lock().await.write(&bytes)?;
        Ok(self.output.send(bytes.into()).await?)
    }
}
