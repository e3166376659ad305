//! Files into a pod. They are staged there as they arrive, and the plan that puts them in place is
//! sent only once the archive has proved whole.

use futures::SinkExt;
use futures::channel::mpsc;
use leasehold_sdk::{ArchiveInput, Error, Input, Part, RelPath, Result};
use leasehold_workspace::by_script::{SCRIPT, Unpacking};
use tokio::sync::Notify;

use super::verdict;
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
    let mut unpacking = Unpacking::default();
    let sha256 = loop {
        match input.next().await? {
            // If the script has ended, its exit says why.
            Part::Archive(bytes) => {
                _ = stdin.send(Input::Stdin(unpacking.write(&bytes)?.into())).await
            }
            Part::Deletions(paths) => unpacking.delete(paths),
            Part::Sha256(sha256) => break sha256,
            _ => return Err(Error::unsupported("the transfer has an unknown kind of part")),
        }
    };
    _ = stdin.send(Input::Stdin(unpacking.seal(&sha256, directory)?.into())).await;
    Ok(())
}
