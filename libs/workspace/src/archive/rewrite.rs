//! Re-encodes an archive as it is read, so that the receiver gets only what was checked.

use sha2::{Digest, Sha256};

use super::{END, Event, Member, Reader, write_header, write_padding};
use crate::{Hash, Result};

impl Reader {
    /// Reads the next bytes, and returns them re-encoded, with each member as `edit` left it. The end
    /// marker is left out.
    pub fn rewrite(
        &mut self,
        mut bytes: &[u8],
        mut edit: impl FnMut(&mut Member) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(bytes.len());
        while let Some(event) = self.next(&mut bytes)? {
            match event {
                Event::Member(mut member) => {
                    edit(&mut member)?;
                    write_header(&mut out, &member);
                }
                Event::Data(data) => out.extend_from_slice(data),
                Event::EndOfFile(size) => write_padding(&mut out, size),
            }
        }
        Ok(out)
    }
}

/// Makes one plain archive of several in a row.
#[derive(Default)]
pub struct Joiner {
    reader: Reader,
    digest: Sha256,
}

impl Joiner {
    /// What to send for the next bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let out = self.reader.rewrite(bytes, |_| Ok(()))?;
        self.digest.update(&out);
        Ok(out)
    }

    /// The last bytes to send, and the SHA-256 of them all.
    pub fn finish(self) -> Result<(Vec<u8>, Hash)> {
        self.reader.finish()?;
        Ok((END.to_vec(), self.digest.chain_update(END).finalize().into()))
    }
}
