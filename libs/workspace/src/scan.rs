//! Reads a directory into a [`Tree`], on several threads.
//!
//! All of it is listed before any of it is hashed, so that a tree past a limit is refused quickly.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::dir::{self, Cursor};
use crate::error::Context;
use crate::hashes::{Stamp, TICK, hash_file, will_show_writes};
use crate::limits::{Budget, MAX_IGNORE_FILE_BYTES};
use crate::{
    Dir, Error, HashCache, IGNORE_FILE, Matcher, Node, RelPath, Result, Rules, Scope, Skip, Tree,
};

const MAX_THREADS: usize = 8;
const UNREADABLE: Node = Node::Skipped(Skip::Unreadable);

/// The text of ignore files by their directories, to be read in place of those on disk.
pub(crate) type Overlay = BTreeMap<RelPath, Vec<u8>>;

/// Lists and hashes all below `root`, and leaves in `cache` what will speed up the next scan.
pub fn scan(root: &Dir, rules: &Rules, cache: &mut HashCache) -> Result<Tree> {
    let Listing { mut nodes, files, .. } = list_all(root, rules, &Overlay::new())?;
    let (mut unknown, mut fresh) = (Vec::new(), HashCache::default());
    fresh.0.reserve(files.len());
    nodes.reserve(files.len());
    for (path, mode, stamp) in files {
        let Some(hash) = cache.get(stamp) else {
            unknown.push(path);
            continue;
        };
        fresh.0.insert(stamp, hash);
        nodes.push((path, Node::File { mode, size: stamp.size(), hash }));
    }
    let hashed = in_parallel(root, &unknown, |cursor, path| Ok(read_file(cursor, path)))?;
    for (path, found) in unknown.into_iter().zip(hashed) {
        let Some((node, stamp)) = found else { continue };
        if let (Node::File { hash, .. }, Some(stamp)) = (&node, stamp) {
            fresh.0.insert(stamp, *hash);
        }
        nodes.push((path, node));
    }
    *cache = fresh;
    Ok(nodes.into_iter().collect())
}

/// The files and links that a scan would keep, if the ignore files were those of `overlay`.
pub(crate) fn would_keep(root: &Dir, rules: &Rules, overlay: &Overlay) -> Result<Vec<RelPath>> {
    let Listing { nodes, files, .. } = list_all(root, rules, overlay)?;
    let links = nodes.into_iter().filter(|(_, node)| matches!(node, Node::Symlink { .. }));
    Ok(links.map(|(path, _)| path).chain(files.into_iter().map(|(path, ..)| path)).collect())
}

fn list_all(root: &Dir, rules: &Rules, overlay: &Overlay) -> Result<Listing> {
    let lister = Lister { matcher: Matcher::new(rules)?, overlay, budget: Mutex::default() };
    let mut all = Listing::default();
    let mut level = vec![(RelPath::default(), 0, Scope::default())];
    while !level.is_empty() {
        let listings = in_parallel(root, &level, |cursor, (path, mode, scope)| {
            lister.list(cursor, path, *mode, scope.clone())
        })?;
        level.clear();
        for listing in listings {
            all.nodes.extend(listing.nodes);
            all.files.extend(listing.files);
            level.extend(listing.dirs);
        }
    }
    Ok(all)
}

/// Hashes files that were just written, so that the next scan need not. It first waits until any
/// further write would show in their times.
pub fn hash_ahead(root: &Dir, paths: &[RelPath]) -> HashCache {
    thread::sleep(TICK);
    let mut cursor = Cursor::new(root);
    let known = paths.iter().filter_map(|path| match read_file(&mut cursor, path)? {
        (Node::File { hash, .. }, Some(stamp)) => Some((stamp, hash)),
        _ => None,
    });
    HashCache(known.collect())
}

struct Lister<'a> {
    matcher: Matcher,
    overlay: &'a Overlay,
    budget: Mutex<Budget>,
}

/// One directory. Its files and subdirectories come with their modes, and are not yet nodes.
#[derive(Default)]
struct Listing {
    nodes: Vec<(RelPath, Node)>,
    files: Vec<(RelPath, u32, Stamp)>,
    dirs: Vec<(RelPath, u32, Scope)>,
}

impl Lister<'_> {
    fn list(
        &self,
        cursor: &mut Cursor,
        at: &RelPath,
        mode: u32,
        mut scope: Scope,
    ) -> Result<Listing> {
        let mut listing = Listing::default();
        let opened = cursor.parent_of(at).and_then(|parent| match at.is_root() {
            true => Ok(parent.clone()),
            false => parent.child(at.name()),
        });
        let (names, dir) = match opened.and_then(|dir| Ok((dir.names()?, dir))) {
            Err(Errno::NOENT) if !at.is_root() => return Ok(listing),
            Err(errno) if !at.is_root() && (errno == Errno::ACCESS || dir::is_absent(errno)) => {
                listing.nodes.push((at.clone(), UNREADABLE));
                return Ok(listing);
            }
            opened => opened.context("list", at)?,
        };
        if !at.is_root() {
            listing.nodes.push((at.clone(), Node::Dir { mode }));
        }
        if self.matcher.reads_ignore_file(&scope) {
            let text = match (self.overlay.get(at), dir.open_file(IGNORE_FILE)) {
                (Some(text), _) => text.clone(),
                (None, Ok((file, _))) => read_ignore_file(file, &at.join(IGNORE_FILE)?)?,
                (None, Err(_)) => Vec::new(),
            };
            self.matcher.add_ignore_file(&mut scope, at, &text)?;
        }

        for name in names {
            let name = name.context("list", at)?;
            let path = at.child(&name)?;
            let Some(stat) = dir.stat(&name).context("examine", &path)? else { continue };
            let node =
                match (self.matcher.admit(&scope, &path, dir::is_dir(&stat)), dir::kind(&stat)) {
                    (None, _) => Node::Skipped(Skip::Excluded),
                    (Some(scope), FileType::Directory) => {
                        self.spend(&path, 0, &[])?;
                        listing.dirs.push((path, dir::mode(&stat), scope));
                        continue;
                    }
                    (_, FileType::RegularFile) => {
                        let stamp = Stamp::of(&stat);
                        self.spend(&path, stamp.size(), &[])?;
                        listing.files.push((path, dir::mode(&stat), stamp));
                        continue;
                    }
                    (_, FileType::Symlink) => match read_link(&dir, &name) {
                        Some(link) => link,
                        None => continue,
                    },
                    _ => Node::Skipped(Skip::Special),
                };
            self.spend(&path, 0, if let Node::Symlink { target } = &node { target } else { &[] })?;
            listing.nodes.push((path, node));
        }
        // Here it is done on several threads, and leaves little for the sort of the whole tree.
        listing.files.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        listing.dirs.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(listing)
    }

    fn spend(&self, path: &RelPath, size: u64, target: &[u8]) -> Result<()> {
        self.budget.lock().unwrap_or_else(PoisonError::into_inner).spend(path, size, target)
    }
}

/// A file that is too long is an error: skipping it would send what it ignores.
pub(crate) fn read_ignore_file(file: File, path: &RelPath) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    file.take(MAX_IGNORE_FILE_BYTES + 1).read_to_end(&mut text).context("read", path)?;
    if text.len() as u64 > MAX_IGNORE_FILE_BYTES {
        let most = MAX_IGNORE_FILE_BYTES >> 10;
        return Err(Error::Invalid(format!("`{path}` is longer than {most} KiB; shorten it")));
    }
    Ok(text)
}

/// `None` if it has been removed since it was listed.
fn read_link(dir: &Dir, name: &[u8]) -> Option<Node> {
    match dir.read_link(name) {
        Ok(target) => Some(Node::Symlink { target }),
        Err(errno) => (errno != Errno::NOENT).then_some(UNREADABLE),
    }
}

/// A file's node, and the stamp under which its hash may be remembered. `None` as for a link.
fn read_file(cursor: &mut Cursor, path: &RelPath) -> Option<(Node, Option<Stamp>)> {
    let (file, stat) = match cursor.parent_of(path).and_then(|dir| dir.open_file(path.name())) {
        Ok(opened) => opened,
        Err(errno) => return (errno != Errno::NOENT).then_some((UNREADABLE, None)),
    };
    let stamp = Stamp::of(&stat);
    let settled = (stamp.is_stable() && will_show_writes(&file, stamp)).then_some(stamp);
    let (mode, size) = (dir::mode(&stat), stamp.size().min(crate::limits::MAX_BYTES));
    let hashed = hash_file(file, size).map(|hash| (Node::File { mode, size, hash }, settled));
    Some(hashed.unwrap_or((UNREADABLE, None)))
}

/// What is at one path right now, whatever the rules say.
pub(crate) fn node_at(root: &Dir, path: &RelPath, cache: &HashCache) -> Result<Option<Node>> {
    let dir = match root.walk(&path.parent()) {
        Err(errno) if dir::is_absent(errno) => return Ok(None),
        opened => opened.context("examine", path)?,
    };
    let Some(stat) = dir.stat(path.name()).context("examine", path)? else { return Ok(None) };
    let (mode, stamp) = (dir::mode(&stat), Stamp::of(&stat));
    Ok(match (dir::kind(&stat), cache.get(stamp)) {
        (FileType::RegularFile, Some(hash)) => Some(Node::File { mode, size: stamp.size(), hash }),
        (FileType::RegularFile, None) => read_file(&mut Cursor::new(root), path).map(|it| it.0),
        (FileType::Directory, _) => Some(Node::Dir { mode }),
        (FileType::Symlink, _) => read_link(&dir, path.name()),
        _ => Some(Node::Skipped(Skip::Special)),
    })
}

/// Maps `items` in order, or stops at the first error. The calling thread does its share.
fn in_parallel<T: Sync, U: Send>(
    root: &Dir,
    items: &[T],
    work: impl Fn(&mut Cursor, &T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let share = || -> Result<Vec<(usize, U)>> {
        let (mut cursor, mut done) = (Cursor::new(root), Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return Ok(done) };
            let give_up = |_: &_| next.store(items.len(), Ordering::Relaxed);
            done.push((index, work(&mut cursor, item).inspect_err(give_up)?));
        }
    };
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    let cores = *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from));
    let mut done = thread::scope(|scope| {
        let helpers: Vec<_> = (1..cores.min(MAX_THREADS).min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, share).ok())
            .collect();
        let mut done = share()?;
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Result::<_>::Ok(done)
    })?;
    done.sort_unstable_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
