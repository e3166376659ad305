//! Native sync, with the image's own `tar`. The script in the pod has only the sandbox's rights.

use futures::channel::mpsc;
use futures::{SinkExt, stream};
use leasehold_sdk::{
    ArchiveInput, ArchiveOutput, Error, ErrorReason, Exit, Hash, Input, Part, RelPath, Result,
};
use leasehold_workspace::archive::Joiner;
use leasehold_workspace::by_script::{EXIT_MISSING, SCRIPT, Unpacking, packing};
use tokio::sync::{Mutex, Notify};

use crate::exec::{self, Chunk, Job, OutputBuffer, Sink};
use crate::objects::Objects;

/// Copies files out of a pod.
pub(crate) async fn pack(
    pod: &Objects,
    directory: &RelPath,
    paths: Vec<RelPath>,
    output: ArchiveOutput,
) -> Result<Hash> {
    let inputs = stream::iter([Input::Stdin(packing(directory, paths).into()), Input::CloseStdin]);
    let sink = PackSink { output, joiner: Mutex::default(), errors: OutputBuffer::default() };
    let exit = exec::run(pod, &Job::script(SCRIPT, "pack"), inputs, &sink).await?;
    check_exit(exit, &sink.errors.text())?;
    let (end, digest) = sink.joiner.into_inner().finish()?;
    sink.output.send(end.into()).await?;
    Ok(digest)
}

struct PackSink {
    output: ArchiveOutput,
    joiner: Mutex<Joiner>,
    errors: OutputBuffer,
}

impl Sink for PackSink {
    async fn output(&self, chunk: Chunk) -> Result<()> {
        let Chunk::Stdout(bytes) = chunk else { return self.errors.output(chunk).await };
        let bytes = self.joiner.lock().await.write(&bytes)?;
        Ok(self.output.send(bytes.into()).await?)
    }
}

/// Copies files into a pod. They are staged there as they arrive, and the plan that puts them in
/// place is sent only once the archive's digest has matched.
pub(crate) async fn unpack(pod: &Objects, directory: &RelPath, input: ArchiveInput) -> Result<()> {
    let (mut stdin, inputs) = mpsc::channel(0);
    let (job, sink) = (Job::script(SCRIPT, "unpack"), UnpackSink::default());
    let mut fed = Ok(());
    let feed = async {
        // The caller is told to begin only once it is known that the sandbox runs.
        sink.has_started.notified().await;
        fed = feed(directory, input, &mut stdin).await;
        // Also after a failure, so that the script lives to remove its stage.
        _ = stdin.send(Input::CloseStdin).await;
        std::future::pending().await
    };
    let exit = tokio::select! {
        exit = exec::run(pod, &job, inputs, &sink) => exit,
        never = feed => never,
    };
    fed.and_then(|()| check_exit(exit?, &sink.errors.text()))
}

#[derive(Default)]
struct UnpackSink {
    has_started: Notify,
    errors: OutputBuffer,
}

impl Sink for UnpackSink {
    async fn started(&self) -> Result<()> {
        self.has_started.notify_one();
        Ok(())
    }

    async fn output(&self, chunk: Chunk) -> Result<()> {
        self.errors.output(chunk).await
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

fn check_exit(exit: Exit, errors: &str) -> Result<()> {
    let (reason, message) = match exit {
        Exit::Code(0) => return Ok(()),
        Exit::Code(EXIT_MISSING) => {
            let path = errors.trim_start_matches("./");
            (
                ErrorReason::FileNotFound,
                format!("`{path}` does not exist, or lies behind a symlink"),
            )
        }
        Exit::Code(_) if !errors.is_empty() => (ErrorReason::FileError, errors.into()),
        exit => (ErrorReason::FileError, format!("the transfer in the pod ended with {exit:?}")),
    };
    Err(Error::new(reason, message))
}
