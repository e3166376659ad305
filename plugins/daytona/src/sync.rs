//! Native sync: one archive is uploaded or downloaded, and the image's `tar` does the rest.
//!
//! Daytona's file routes carry no modes or links, follow symlinks and overwrite in place, so they
//! move only the archive, through a directory in `/tmp`.

use std::time::Duration;

use futures::channel::mpsc;
use futures::{SinkExt, stream};
use leasehold_sdk::{ArchiveInput, ArchiveOutput, Error, ErrorReason, Hash, Part, RelPath, Result};
use leasehold_workspace::archive::Joiner;
use leasehold_workspace::by_script::{EXIT_MISSING, SCRIPT, Unpacking, packing};
use uuid::Uuid;

use crate::shell::script_line;
use crate::wire::{Failure, Kind, Toolbox, printable};

/// Runs [`SCRIPT`] from the file `in` to the file `out`, and prints the size of that. It also
/// removes what a worker that died has left.
const WRAPPER: &str = r#"script=$1 direction=$2 work_dir=$3 files=$4 size=$5
find /tmp -maxdepth 1 -name '.leasehold-transfer-*' -mmin +1440 -exec rm -rf {} + 2>/dev/null
[ "$(wc -c <"$files/in")" -eq "$size" ] || exit 75
cd "$work_dir" && sh -c "$script" leasehold "$direction" <"$files/in" >"$files/out" 2>"$files/said"
status=$?
[ $status = 0 ] || { head -c 2000 "$files/said"; exit $status; }
wc -c <"$files/out""#;
const EXIT_INCOMPLETE: i32 = 75;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(6 * 60 * 60);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// One transfer. Its files are removed when it is dropped.
pub(crate) struct Transfer {
    toolbox: Toolbox,
    work_dir: String,
    directory: RelPath,
    files: String,
}

impl Transfer {
    pub(crate) fn new(toolbox: Toolbox, work_dir: String, directory: RelPath) -> Self {
        let files = format!("/tmp/.leasehold-transfer-{}", Uuid::new_v4().simple());
        Self { toolbox, work_dir, directory, files }
    }

    pub(crate) async fn unpack(self, input: ArchiveInput) -> Result<()> {
        let (pieces, body) = mpsc::channel(1);
        let path = format!("{}/in", self.files);
        // Even after a bad archive the upload ends cleanly, so that its file can be removed.
        let (size, uploaded) = tokio::join!(
            self.stage(input, pieces),
            self.toolbox.upload(&path, body, UPLOAD_TIMEOUT)
        );
        let size = size?;
        uploaded.map_err(file_error)?;
        self.run("unpack", size).await.map(drop)
    }

    /// Sends the script its archive, and returns the size. The plan is in it only if all was well.
    async fn stage(
        &self,
        mut input: ArchiveInput,
        mut pieces: mpsc::Sender<Vec<u8>>,
    ) -> Result<u64> {
        let (mut unpacking, mut size) = (Unpacking::default(), 0);
        let expected = loop {
            match input.next().await? {
                Part::Sha256(expected) => break expected,
                Part::Deletions(paths) => unpacking.delete(paths),
                Part::Archive(bytes) => {
                    let piece = unpacking.write(&bytes)?;
                    size += piece.len() as u64;
                    // The upload says why it has ended, or else the size will not match.
                    if pieces.send(piece).await.is_err() {
                        return Ok(u64::MAX);
                    }
                }
                _ => return Err(Error::unsupported("the transfer has an unknown kind of part")),
            }
        };
        let seal = unpacking.seal(&expected, &self.directory)?;
        size += seal.len() as u64;
        _ = pieces.send(seal).await;
        Ok(size)
    }

    pub(crate) async fn pack(self, paths: Vec<RelPath>, output: ArchiveOutput) -> Result<Hash> {
        let calls = packing(&self.directory, paths);
        let (path, size) = (format!("{}/in", self.files), calls.len() as u64);
        self.toolbox
            .upload(&path, stream::iter([calls]), UPLOAD_TIMEOUT)
            .await
            .map_err(file_error)?;
        let mut missing = self.run("pack", size).await?;

        let download = self.toolbox.download(&format!("{}/out", self.files)).await;
        // The key has just worked, so a 403 is the file system's.
        let mut download = download.map_err(|failure| match failure.kind {
            Kind::Denied => failure.to_error(ErrorReason::FileError),
            _ => failure.into(),
        })?;
        let mut joiner = Joiner::default();
        let damaged = || Error::transient("the download does not have the archive's size");
        while let Some(bytes) = download.next().await? {
            missing = missing.checked_sub(bytes.len() as u64).ok_or_else(damaged)?;
            output.send(joiner.write(&bytes)?.into()).await?;
        }
        // The file is several archives in a row, so a cut could pass for its end.
        if missing > 0 {
            return Err(damaged());
        }
        let (end, digest) = joiner.finish()?;
        output.send(end.into()).await?;
        Ok(digest)
    }

    /// Runs the script on an upload of `size` bytes, and returns the size of what it wrote.
    async fn run(&self, direction: &str, size: u64) -> Result<u64> {
        let arguments = [SCRIPT, direction, &self.work_dir, &self.files, &size.to_string()];
        let finished =
            self.toolbox.execute(&script_line(WRAPPER, &arguments), SCRIPT_TIMEOUT).await?;
        let said = printable(&finished.output);
        let last_word = finished.output.split_whitespace().next_back().unwrap_or_default();
        Err(match (finished.exit_code, last_word.parse()) {
            (Some(0), Ok(written)) => return Ok(written),
            (Some(EXIT_INCOMPLETE), _) => Error::transient("the upload did not arrive whole"),
            (Some(EXIT_MISSING), _) => {
                let path = said.trim_start_matches("./");
                let message = format!("`{path}` is missing, or lies behind a symlink");
                Error::new(ErrorReason::FileNotFound, message)
            }
            (Some(1..), _) => {
                Error::new(ErrorReason::FileError, format!("the transfer failed: {said}"))
            }
            _ => Error::transient(format!("the sandbox did not run the transfer: {said}")),
        })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let (toolbox, files) = (self.toolbox.clone(), std::mem::take(&mut self.files));
        tokio::spawn(async move {
            if let Err(failure) = toolbox.remove_tree(&files).await {
                tracing::debug!(%failure, "a transfer's files may be left in /tmp");
            }
        });
    }
}

/// Daytona refuses an upload that it cannot write, as on a full disk.
fn file_error(failure: Failure) -> Error {
    if failure.kind == Kind::Invalid {
        failure.to_error(ErrorReason::FileError)
    } else {
        failure.into()
    }
}
