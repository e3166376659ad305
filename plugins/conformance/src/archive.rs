//! The three sync calls, and the archives that they carry. The `tar` crate reads and writes those,
//! so that the suite shares no archive code with the SDK that it tests.

use std::collections::BTreeMap;
use std::io::{self, Read};

use bytes::Bytes;
use futures::{StreamExt, stream};
use leasehold_proto::provider::v1::sync_in_request::Part;
use leasehold_proto::provider::v1::sync_in_response::Progress;
use leasehold_proto::provider::v1::{self as pb, sync_out_response};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tokio::sync::oneshot;
use tonic::Status;

use crate::assert::{Checked, Expect, ensure, failed};
use crate::command::{MAX_CHUNK_BYTES, MAX_KEPT_BYTES};
use crate::sandbox::Sandbox;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Member {
    File(u32, Bytes),
    Dir(u32),
    Symlink(Bytes),
}

/// Members by path.
pub(crate) type Tree = BTreeMap<Bytes, Member>;

pub(crate) fn file(content: &'static str) -> Member {
    Member::File(0o644, content.into())
}

pub(crate) fn tree<const N: usize>(members: [(&'static str, Member); N]) -> Tree {
    members.into_iter().map(|(path, member)| (path.into(), member)).collect()
}

/// Writes the paths as they are, so that an archive can be a hostile one.
pub(crate) fn pack(tree: &Tree) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let mut append = |kind, name: &[u8], mode, target: &[u8], content: &[u8]| {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        fields.name.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        fields.linkname.iter_mut().zip(target).for_each(|(to, from)| *to = *from);
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content).expect("a vector takes every write");
    };
    for (path, member) in tree {
        if path.len() >= 100 {
            append(EntryType::GNULongName, b"././@LongLink", 0, b"", &[path, &b"\0"[..]].concat());
        }
        match member {
            Member::File(mode, content) => append(EntryType::Regular, path, *mode, b"", content),
            Member::Dir(mode) => append(EntryType::Directory, path, *mode, b"", b""),
            Member::Symlink(target) => append(EntryType::Symlink, path, 0o777, target, b""),
        }
    }
    builder.into_inner().expect("a vector takes every write")
}

fn unpack(archive: &[u8]) -> io::Result<Tree> {
    let mut tree = Tree::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = entry.path_bytes().into_owned();
        let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let path = names.collect::<Vec<_>>().join(&b'/');
        let mode = entry.header().mode()? & 0o777;
        let member = match entry.header().entry_type() {
            EntryType::Directory if path.is_empty() => continue,
            EntryType::Directory => Member::Dir(mode),
            EntryType::Symlink => {
                Member::Symlink(entry.link_name_bytes().unwrap_or_default().to_vec().into())
            }
            EntryType::Regular => {
                let mut content = Vec::new();
                entry.read_to_end(&mut content)?;
                Member::File(mode, content.into())
            }
            kind => return Err(io::Error::other(format!("a member of the kind {kind:?}"))),
        };
        tree.insert(path.into(), member);
    }
    Ok(tree)
}

pub(crate) fn sha256(bytes: &[u8]) -> Bytes {
    Sha256::digest(bytes).to_vec().into()
}

/// The messages of a whole transfer. Their size is deliberately not a multiple of tar's block.
pub(crate) fn parts(tree: &Tree, deletions: &[&'static str]) -> Vec<Part> {
    let archive = pack(tree);
    let chunks = archive.chunks(100_003).map(|chunk| Part::Archive(chunk.to_vec().into()));
    let paths = deletions.iter().map(|path| Bytes::from(*path)).collect();
    let ending = [Part::Deletions(pb::Deletions { paths }), Part::Sha256(sha256(&archive))];
    chunks.chain(ending).collect()
}

impl Sandbox {
    pub(crate) async fn sync_in(&self, below: &str, parts: Vec<Part>) -> Result<(), Status> {
        let (go, ready) = oneshot::channel();
        let later = stream::once(ready).flat_map(|parts| stream::iter(parts.unwrap_or_default()));
        let start = Part::Start(self.place(below).unwrap_or_default());
        let requests = stream::iter([start]).chain(later);
        let transfer = async {
            let requests = requests.map(|part| pb::SyncInRequest { part: Some(part) });
            let mut responses = self.worker.connect().sync_in(requests).await?.into_inner();
            let mut next = async || responses.message().await.map(|it| it?.progress);
            if !matches!(next().await?, Some(Progress::Ready(_))) {
                return Err(Status::unknown("the stream did not begin with `ready`"));
            }
            _ = go.send(parts);
            if !matches!(next().await?, Some(Progress::Done(_))) {
                return Err(Status::unknown("the stream did not end with `done`"));
            }
            Ok(())
        };
        self.worker.with_timeout(transfer).await
    }

    pub(crate) async fn sync_out(
        &self,
        below: &str,
        paths: &[&'static str],
    ) -> Result<Vec<sync_out_response::Part>, Status> {
        let paths = paths.iter().map(|path| Bytes::from(*path)).collect();
        let transfer = async {
            let request = pb::SyncOutRequest { place: self.place(below), paths };
            let mut responses = self.worker.connect().sync_out(request).await?.into_inner();
            let (mut parts, mut bytes) = (Vec::new(), 0);
            while let Some(pb::SyncOutResponse { part }) = responses.message().await? {
                if let Some(sync_out_response::Part::Archive(chunk)) = &part {
                    bytes += chunk.len();
                }
                if bytes > MAX_KEPT_BYTES {
                    return Err(Status::unknown("the archive is far larger than its files"));
                }
                parts.extend(part);
            }
            Ok(parts)
        };
        self.worker.with_timeout(transfer).await
    }

    /// What a SyncOut that must succeed has packed.
    pub(crate) async fn fetch(&self, below: &str, paths: &[&'static str]) -> Checked<Tree> {
        use sync_out_response::Part::{Archive, Sha256};
        let mut parts = self.sync_out(below, paths).await.succeeds("SyncOut")?;
        let (last, mut archive) = (parts.pop(), Vec::new());
        for part in parts {
            let Archive(chunk) = part else { return Err(failed("one `sha256`", "another")) };
            ensure(chunk.len() <= MAX_CHUNK_BYTES, "chunks of at most 1 MiB", chunk.len())?;
            archive.extend_from_slice(&chunk);
        }
        ensure(last == Some(Sha256(sha256(&archive))), "the archive's SHA-256 last", last)?;
        unpack(&archive).map_err(|error| failed("a tar of files, directories and links", error))
    }

    pub(crate) async fn scan(
        &self,
        below: &str,
        rules: pb::ExcludeRules,
    ) -> Result<Vec<pb::FileEntry>, Status> {
        let listing = async {
            let request = pb::ScanRequest { place: self.place(below), rules: Some(rules) };
            let mut responses = self.worker.connect().scan(request).await?.into_inner();
            let mut entries = Vec::new();
            while let Some(response) = responses.message().await? {
                entries.extend(response.entries);
            }
            entries.sort_by(|a, b| a.path.cmp(&b.path));
            Ok(entries)
        };
        self.worker.with_timeout(listing).await
    }
}
