//! Where a command's output goes: to the caller of an exec, or into a buffer.

use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use leasehold_sdk::{ExecOutput, Result};

const MAX_CAPTURED_BYTES: usize = 4096;

pub(crate) enum Chunk {
    Stdout(Bytes),
    Stderr(Bytes),
}

pub(crate) trait Sink: Sync {
    fn started(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    fn output(&self, chunk: Chunk) -> impl Future<Output = Result<()>> + Send;
}

impl Sink for ExecOutput {
    async fn started(&self) -> Result<()> {
        Ok(ExecOutput::started(self).await?)
    }

    async fn output(&self, chunk: Chunk) -> Result<()> {
        Ok(match chunk {
            Chunk::Stdout(bytes) => self.stdout(bytes).await,
            Chunk::Stderr(bytes) => self.stderr(bytes).await,
        }?)
    }
}

/// Captures the start of the output of one of the worker's own scripts.
#[derive(Default)]
pub(crate) struct OutputBuffer(Mutex<Vec<u8>>);

impl OutputBuffer {
    pub(crate) fn text(self) -> String {
        let bytes = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        printable(&bytes)
    }
}

impl Sink for OutputBuffer {
    async fn output(&self, (Chunk::Stdout(bytes) | Chunk::Stderr(bytes)): Chunk) -> Result<()> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let room = MAX_CAPTURED_BYTES - kept.len();
        kept.extend(bytes.iter().take(room));
        Ok(())
    }
}

pub(super) fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().replace(char::is_control, " ")
}
