//! Chooses the history that goes into a sandbox.
//!
//! Commits and trees go in whole, so that ids are the same on both sides. A blob goes in only if the
//! host has it, and some commit has it at a path that was pushed. Git in the sandbox lives without
//! the rest as a partial clone does.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};

use super::{Repo, RepoBaseline};
use crate::error::Context;
use crate::{Error, Matcher, RelPath, Result};

/// Git reads these from the index if the working file is missing, and fails if the blob is too.
const RULE_FILES: [&[u8]; 3] = [b".gitignore", b".gitattributes", b".gitmodules"];

/// What to pack: all that `tips` reach and `shared` do not.
pub(super) struct Range<'a> {
    pub(super) tips: Vec<&'a String>,
    pub(super) shared: Vec<&'a String>,
}

impl Range<'_> {
    fn revisions(&self) -> impl Iterator<Item = String> {
        let shared = self.shared.iter().map(|id| format!("^{id}"));
        self.tips.iter().map(ToString::to_string).chain(shared)
    }
}

impl Repo {
    /// Writes a pack, and notes in `synced` what it withholds.
    pub(super) fn pack(
        &self,
        range: &Range,
        matcher: &Matcher,
        synced: &mut RepoBaseline,
        to: &Path,
    ) -> Result<()> {
        let pack = self.git(["pack-objects", "--quiet", "--stdout", "--delta-base-offset"]);
        // Unlike `pack-objects`, this passes over the trees that a partial clone lacks.
        let list = self.git(["rev-list", "--objects", "--missing=allow-any", "--stdin"]);
        let list = list.lines(range.revisions());
        let pack = if self.is_whole(synced) {
            synced.blanked.clear();
            match self.config.is_partial() {
                true => pack.input(list.bytes()?),
                false => pack.args(["--revs"]).lines(range.revisions()),
            }
        } else {
            let rest = list.args(["--filter=blob:none"]).text()?;
            let blobs = self.pushed_blobs(range, matcher, synced)?;
            pack.lines(rest.lines().map(String::from).chain(blobs))
        };
        let file = File::create(to).context("write", to.display())?;
        let packed = pack.with(|command| command.stdout(file)).bytes();
        packed.map(drop).map_err(|cause| Error::Failed(format!("cannot write {to:?}: {cause}")))
    }

    /// Whether no path of the repository is kept from the sandbox.
    pub(super) fn is_whole(&self, synced: &RepoBaseline) -> bool {
        self.location.prefix.is_root() && synced.excludes.is_empty()
    }

    /// Whether a path is outside the workspace, or excluded by the caller.
    pub(super) fn withholds(&self, path: &RelPath, is_dir: bool, matcher: &Matcher) -> bool {
        match self.location.locate(path) {
            Some(path) if !path.is_root() => matcher.forbids(&path, is_dir),
            _ => !(is_dir && self.location.prefix.starts_with(path)),
        }
    }

    /// Each with its path, by which `git pack-objects` finds similar ones.
    fn pushed_blobs(
        &self,
        range: &Range,
        matcher: &Matcher,
        synced: &mut RepoBaseline,
    ) -> Result<Vec<String>> {
        let commits = self.git(["rev-list", "--boundary", "--format=%m%T", "--stdin"]);
        let commits = commits.lines(range.revisions()).text()?;
        let trees = |mark| commits.lines().filter_map(move |line| line.strip_prefix(mark));
        let head = self.git(["log", "-1", "--no-show-signature", "--format=%T"]).text()?;

        let mut walk = Walk::new(self, matcher)?;
        // The sandbox has these blobs already.
        let mut held = walk.blobs(trees('-'))?;
        let new = walk.blobs(trees('>'))?;
        held.extend(walk.blobs([&*head].into_iter())?);

        synced.withheld.append(&mut walk.withheld);
        synced.blanked.append(&mut walk.rule_files);
        held.iter().chain(&new).for_each(|(id, _)| _ = synced.blanked.remove(id));
        Ok(new.iter().map(|(id, path)| format!("{id} {path}")).collect())
    }
}

/// Visits each version of each pushed path once.
struct Walk<'a> {
    repo: &'a Repo,
    matcher: &'a Matcher,
    reader: Reader,
    /// In a partial clone, the objects that are there. To ask for another makes some gits die.
    present: Option<HashSet<String>>,
    seen: HashSet<(RelPath, String)>,
    withheld: BTreeSet<RelPath>,
    rule_files: BTreeSet<String>,
}

impl<'a> Walk<'a> {
    fn new(repo: &'a Repo, matcher: &'a Matcher) -> Result<Self> {
        let list = repo.git(["cat-file", "--batch-all-objects", "--batch-check=%(objectname)"]);
        let present = repo.config.is_partial().then(|| list.text()).transpose()?;
        let present = present.map(|ids| ids.lines().map(Into::into).collect());
        let (seen, withheld, rule_files) = Default::default();
        Ok(Self { repo, matcher, reader: Reader::new(repo)?, present, seen, withheld, rule_files })
    }

    fn has(&self, id: &str) -> bool {
        self.present.as_ref().is_none_or(|present| present.contains(id))
    }

    /// The pushed blobs in these root trees that were not seen before.
    fn blobs<'t>(
        &mut self,
        roots: impl Iterator<Item = &'t str>,
    ) -> Result<Vec<(String, RelPath)>> {
        let roots = roots.filter(|id| self.has(id)).map(|id| (id.to_owned(), RelPath::default()));
        let (mut pending, mut blobs) = (Vec::from_iter(roots), Vec::new());
        while let Some((tree, dir)) = pending.pop() {
            let content = self.reader.read(&tree).context("read git's tree", &tree)?;
            for (mode, name, id) in tree_entries(&content, tree.len() / 2) {
                let (path, id, is_dir) = (dir.join(name)?, hex::encode(id), mode == b"40000");
                if !self.seen.insert((path.clone(), id.clone())) {
                    continue;
                }
                if self.repo.withholds(&path, is_dir, self.matcher) {
                    self.rule_files.extend((!is_dir && RULE_FILES.contains(&name)).then_some(id));
                    self.withheld.insert(path);
                } else if mode != b"160000" && self.has(&id) {
                    if is_dir { &mut pending } else { &mut blobs }.push((id, path));
                }
            }
        }
        Ok(blobs)
    }
}

/// The mode, name and raw id of each entry of a tree object.
fn tree_entries(mut rest: &[u8], id_bytes: usize) -> impl Iterator<Item = (&[u8], &[u8], &[u8])> {
    std::iter::from_fn(move || {
        let space = rest.iter().position(|&byte| byte == b' ')?;
        let end = rest.iter().position(|&byte| byte == 0)?;
        let (entry, after) = rest.split_at_checked(end + 1 + id_bytes)?;
        rest = after;
        let mode = &entry[..space.min(end)];
        // Some tools have written a directory's mode with a leading zero.
        Some((
            mode.strip_prefix(b"0").unwrap_or(mode),
            entry.get(space + 1..end)?,
            &entry[end + 1..],
        ))
    })
}

/// Reads objects one at a time, from one `git cat-file`.
pub(super) struct Reader {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Reader {
    pub(super) fn new(repo: &Repo) -> Result<Self> {
        let git = repo.git(["cat-file", "--batch=%(objectsize)"]);
        let mut child = git.with(|command| command.stderr(Stdio::null())).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (requests, answers) =
            pipes.ok_or(io::ErrorKind::BrokenPipe).context("talk to", "git")?;
        Ok(Self { child, requests, answers: BufReader::new(answers) })
    }

    pub(super) fn read(&mut self, id: &str) -> io::Result<Vec<u8>> {
        self.requests.write_all(format!("{id}\n").as_bytes())?;
        let mut header = String::new();
        self.answers.read_line(&mut header)?;
        let size: usize = header.trim_end().parse().or(Err(io::ErrorKind::NotFound))?;
        // A newline follows the content.
        let mut content = vec![0; size + 1];
        self.answers.read_exact(&mut content)?;
        content.pop();
        Ok(content)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
