//! The calls on trees. `leasehold-workspace` does the work, as it does on the host.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;

use leasehold_proto::agent::v1 as agent;
use leasehold_proto::v1::sync_in_request::Part;
use leasehold_proto::v1::*;
use leasehold_workspace::limits::{Budget, ENTRIES_PER_MESSAGE};
use leasehold_workspace::{
    self as workspace, Buckets, Change, Dir, Entry, HashCache, Node, Packer, RelPath, Rules, Stage,
    Staging, Tree, record,
};
use sha2::{Digest, Sha256};

use crate::error::{Context, Result};
use crate::files::make_dirs;
use crate::os::processes;
use crate::session::Session;

fn open_root(session: &Session, root: &str) -> Result<Dir> {
    let path = session.resolve(root);
    // For its typed error.
    fs::read_dir(&path).context(format_args!("open {path:?}"))?;
    Ok(Dir::open(&path)?)
}

/// What a caller sends after `start`.
#[derive(Default)]
struct Transfer {
    deletions: Vec<RelPath>,
    changes: Vec<Change>,
}

impl Transfer {
    /// Receives all of it, and unpacks its archive into `stage`.
    fn receive(session: &mut Session, stage: &mut Stage) -> Result<Self> {
        let (mut transfer, mut budget) = (Self::default(), Budget::default());
        loop {
            match session.channel.receive_request::<SyncInRequest>()?.part {
                Some(Part::Archive(bytes)) => stage.write(&bytes)?,
                Some(Part::Deletions(Deletions { paths })) => {
                    for path in paths {
                        let path = RelPath::parse_entry(&path)?;
                        budget.spend(&path, 0, &[])?;
                        transfer.deletions.push(path);
                    }
                }
                Some(Part::Changes(FileChanges { changes })) => {
                    for change in changes {
                        let change = Change::try_from(change)?;
                        change.spend(&mut budget)?;
                        transfer.changes.push(change);
                    }
                }
                Some(Part::Sha256(digest)) => {
                    return Ok(stage.verify(&digest).map(|()| transfer)?);
                }
                Some(Part::Start(_)) | None => return Err(workspace::Error::Incomplete.into()),
            }
        }
    }
}

pub(crate) fn unpack(session: &mut Session, start: &SyncInStart) -> Result<()> {
    if !start.root.is_empty() {
        let made = make_dirs(&session.resolve(&start.root));
        made.context(format_args!("make the directory {:?}", start.root))?;
    }
    let (root, directory) = (open_root(session, &start.root)?, RelPath::parse(&start.directory)?);
    let target = root.create_all(&directory)?;
    if !start.conditional {
        let mut stage = Stage::new(&target)?;
        session.channel.send(&agent::Staging::default())?;
        let Transfer { deletions, .. } = Transfer::receive(session, &mut stage)?;
        if !start.root.is_empty() {
            stage.check_directories()?;
        }
        session.channel.while_busy(|| stage.commit(&deletions))?;
        return session.channel.answer(&SyncInResponse::default());
    }

    let mut staging = Staging::new(&target)?;
    let path = directory.join(staging.path()?.as_bytes())?;
    session.channel.send(&agent::Staging { directory: path.as_bytes().to_vec().into() })?;
    let Transfer { changes, .. } = Transfer::receive(session, staging.stage())?;
    let conflicts = session.channel.while_busy(|| {
        let conflicts = staging.commit(&changes)?;
        if start.record {
            let made =
                (0..).zip(&changes).filter(|(index, _)| conflicts.binary_search(index).is_err());
            record::update(&root, &directory, made.map(|(_, change)| change))?;
        }
        Ok::<_, workspace::Error>(conflicts)
    })?;
    hash_ahead(session, &target, &directory, changes);
    session.channel.answer(&SyncInResponse { conflicts })
}

/// Hashes the new files in the background, so that the next scan need not.
fn hash_ahead(session: &Session, target: &Dir, directory: &RelPath, changes: Vec<Change>) {
    let is_new_file =
        |it: &Change| it.before != it.after && matches!(it.after, Some(Node::File { .. }));
    let paths = Vec::from_iter(changes.into_iter().filter(is_new_file).map(|change| change.path));
    if !paths.is_empty()
        && let Ok(None) = processes::fork()
    {
        _ = processes::close_in_child(session.channel.as_fd());
        let (mut hashes, file) =
            (workspace::hash_ahead(target, &paths), CacheFile::of(session, directory));
        hashes.absorb(file.load());
        file.save(&hashes);
        processes::exit(0);
    }
}

pub(crate) fn pack(session: &mut Session, request: &SyncOutRequest) -> Result<()> {
    let dir = open_root(session, &request.root)?.descend(&RelPath::parse(&request.directory)?)?;
    let response = |part| SyncOutResponse { part: Some(part) };
    let mut sink = |chunk: Vec<u8>| {
        let sent = session.channel.send(&response(sync_out_response::Part::Archive(chunk.into())));
        sent.or(Err(workspace::Error::Incomplete))
    };
    let mut packer = Packer::new(&dir, &mut sink);
    for path in &request.paths {
        let add = if request.only_files { Packer::add_if_file } else { Packer::add_tree };
        add(&mut packer, &RelPath::parse(path)?)?;
    }
    let digest = packer.finish()?.to_vec();
    session.channel.answer(&response(sync_out_response::Part::Sha256(digest.into())))
}

pub(crate) fn scan(session: &mut Session, request: ScanRequest) -> Result<()> {
    let (directory, expected) =
        (RelPath::parse(&request.directory)?, Buckets::parse(&request.expected)?);
    let rules = Rules::try_from(request.rules.unwrap_or_default())?;
    let (dir, file) =
        (open_root(session, "")?.descend(&directory)?, CacheFile::of(session, &directory));
    let mut tree = session.channel.while_busy(|| {
        let known = file.load();
        let mut hashes = known.clone();
        let tree = workspace::scan(&dir, &rules, &mut hashes);
        if tree.is_ok() && hashes != known {
            file.save(&hashes);
        }
        tree
    })?;
    let mut unchanged_buckets = expected.remove_unchanged(&mut tree);

    let top = session.state.work_dir.join(directory.as_path());
    let Session { channel, state, .. } = session;
    let dirs = tree.iter().filter(|(_, node)| request.mark_pristine && node.is_dir());
    let moved = dirs.map(|(path, _)| path).filter(|dir| state.was_moved(&top.join(dir.as_path())));
    let moved = BTreeSet::from_iter(moved.map(RelPath::as_bytes));
    let is_pristine = |path: &RelPath| {
        request.mark_pristine
            && !path.ancestors().any(|dir| moved.contains(dir))
            && state.is_pristine(&top.join(path.as_path()))
    };
    for entries in batches(&tree, is_pristine) {
        let unchanged_buckets = std::mem::take(&mut unchanged_buckets);
        channel.send(&ScanResponse { entries, unchanged_buckets })?;
    }
    channel.answer(&ScanResponse { entries: Vec::new(), unchanged_buckets })
}

pub(crate) fn read_record(session: &mut Session, request: &ReadPushRecordRequest) -> Result<()> {
    let directory = RelPath::parse(&request.directory)?;
    let mut tree = record::read(&open_root(session, "")?, &directory);
    let pristine = session.state.is_pristine(&session.resolve(record::PATH));
    for path in session.state.never_had().iter().filter(|_| pristine) {
        path.strip_prefix(&directory).and_then(|path| tree.remove(&path));
    }
    batches(&tree, |_| false)
        .try_for_each(|entries| session.channel.send(&ReadPushRecordResponse { entries, pristine }))
}

fn batches(
    tree: &Tree,
    is_pristine: impl Fn(&RelPath) -> bool,
) -> impl Iterator<Item = Vec<FileEntry>> {
    let mut entries = tree.iter().map(move |(path, node)| FileEntry {
        pristine: is_pristine(path),
        ..Entry::new(path, node).into()
    });
    std::iter::repeat_with(move || Vec::from_iter(entries.by_ref().take(ENTRIES_PER_MESSAGE)))
        .take_while(|batch| !batch.is_empty())
}

/// The hashes of one directory's files. Losing them costs only time.
struct CacheFile(PathBuf);

impl CacheFile {
    fn of(session: &Session, directory: &RelPath) -> Self {
        let name = hex::encode(&Sha256::digest(directory.as_bytes())[..8]);
        Self(session.state.dir.join(format!("hashes-{name}")))
    }

    fn load(&self) -> HashCache {
        HashCache::from_bytes(&fs::read(&self.0).unwrap_or_default())
    }

    fn save(&self, hashes: &HashCache) -> Option<()> {
        let mut draft = tempfile::NamedTempFile::new_in(self.0.parent()?).ok()?;
        draft.write_all(&hashes.to_bytes()).ok()?;
        // A rename over the old one would make ext4 write the new one out first.
        _ = fs::remove_file(&self.0);
        draft.persist(&self.0).ok().map(drop)
    }
}
