//! One small file, read or written as an archive of one member.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use leasehold_workspace::archive::{self, Event, Kind, Member, Reader};
use leasehold_workspace::{self as workspace, RelPath};
use sha2::{Digest, Sha256};

use super::{Files, Inbound, Outbound};
use crate::error::{Error, Reason, Result};
use crate::store::leases::Lease;

const MAX_FILE_BYTES: u64 = 2 << 20;
const CHUNK_BYTES: usize = 1 << 20;

impl Files {
    /// Its content and its mode.
    pub(crate) async fn read_file(
        self: &Arc<Self>,
        lease: &Lease,
        path: RelPath,
    ) -> Result<(Bytes, u32)> {
        let mut parts = self.sync_out(lease, RelPath::default(), vec![path.clone()]).await?;
        let (mut reader, mut digest) = (Reader::default(), Sha256::new());
        let (mut content, mut mode) = (Vec::new(), None);
        let expected = loop {
            let bytes = match parts.try_next().await?.ok_or(workspace::Error::Incomplete)? {
                Outbound::Archive(bytes) => bytes,
                Outbound::Sha256(expected) => break expected,
            };
            digest.update(&bytes);
            let mut bytes = &bytes[..];
            while let Some(event) = reader.next(&mut bytes)? {
                match event {
                    Event::Member(Member { kind: Kind::File(size), mode: its, .. })
                        if mode.is_none() =>
                    {
                        check_size(size, "SyncOut")?;
                        mode = Some(its);
                    }
                    Event::Member(_) => return Err(not_a_file(&path)),
                    Event::Data(data) => content.extend_from_slice(data),
                    Event::EndOfFile(_) => {}
                }
            }
        };
        if digest.finalize()[..] != expected {
            return Err(workspace::Error::Incomplete.into());
        }
        Ok((content.into(), mode.ok_or_else(|| not_a_file(&path))?))
    }

    pub(crate) async fn write_file(
        self: &Arc<Self>,
        lease: &Lease,
        path: RelPath,
        content: &[u8],
        mode: u32,
    ) -> Result<()> {
        check_size(content.len() as u64, "SyncIn")?;
        let mut out = Vec::new();
        archive::write_file(&mut out, RelPath::parse_entry(path.name())?, mode, content);
        out.extend(archive::END);
        let chunks = out.chunks(CHUNK_BYTES).map(|it| Inbound::Archive(Bytes::copy_from_slice(it)));
        let parts: Vec<_> =
            chunks.chain([Inbound::Sha256(Sha256::digest(&out).to_vec().into())]).collect();
        self.sync_in(lease, path.parent(), stream::iter(parts).map(Ok).boxed(), Vec::new()).await
    }
}

fn check_size(size: u64, instead: &str) -> Result<()> {
    if size > MAX_FILE_BYTES {
        let message =
            format!("the file has {size} bytes, and this call takes 2 MiB; use {instead}");
        return Err(Error::new(Reason::SyncLimitExceeded, message));
    }
    Ok(())
}

fn not_a_file(path: &RelPath) -> Error {
    Error::invalid("path", format!("`{path}` is not a regular file; use SyncOut"))
}
