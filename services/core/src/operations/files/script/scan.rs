//! A scan over exec. The sandbox lists directories and hashes files in batches, and the matcher runs
//! here between batches, so that an excluded directory is never entered.

use std::collections::{HashMap, VecDeque};

use async_stream::try_stream;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use leasehold_workspace::limits::{Budget, MAX_IGNORE_FILE_BYTES};
use leasehold_workspace::{Entry, Matcher, Node, RelPath, Rules, Scope, Skip};

use super::calls::Calls;
use super::shell::{Shell, garbled};
use crate::error::{Reason, Result};
use crate::operations::sandbox_calls::Items;

/// How many directories, or files, one exec takes.
const BATCH: usize = 2000;
/// A listing fails if something in it vanishes meanwhile.
const LISTING_ATTEMPTS: usize = 3;

pub(crate) fn scan(shell: Shell, directory: RelPath, rules: Rules) -> Items<Vec<Entry>> {
    Box::pin(try_stream! {
        let mut walk = Walk {
            shell,
            directory,
            matcher: Matcher::new(&rules)?,
            budget: Budget::default(),
            dirs: [(RelPath::default(), 0, Scope::default())].into(),
            unread: Vec::new(),
        };
        // All is listed before any is hashed, so that a tree past a limit is refused quickly.
        while !walk.dirs.is_empty() {
            yield walk.list().await?;
        }
        while !walk.unread.is_empty() {
            yield walk.read().await?;
        }
    })
}

struct Walk {
    shell: Shell,
    directory: RelPath,
    matcher: Matcher,
    budget: Budget,
    /// Directories that are still to be listed, with their modes.
    dirs: VecDeque<(RelPath, u32, Scope)>,
    /// Files with their modes and sizes, and symlinks with none.
    unread: Vec<(RelPath, Option<(u32, u64)>)>,
}

impl Walk {
    async fn list(&mut self) -> Result<Vec<Entry>> {
        let batch = self.dirs.drain(..self.dirs.len().min(BATCH));
        let mut dirs: HashMap<_, _> =
            batch.map(|(path, mode, scope)| (path, (mode, scope))).collect();
        let mut calls = self.calls();
        let with_rules =
            dirs.iter().filter(|(_, (_, scope))| self.matcher.reads_ignore_file(scope));
        calls.add("rules", with_rules.map(|(path, _)| path));
        calls.add("list", dirs.keys());
        let mut output = self.shell.collect(&calls).await;
        for _ in 1..LISTING_ATTEMPTS {
            if output.as_ref().is_err_and(|error| error.reason == Reason::FileError) {
                output = self.shell.collect(&calls).await;
            }
        }

        let mut entries = Vec::new();
        for record in records(&output?) {
            let (kind, value, path) = record?;
            match kind {
                "rules" => {
                    let text = STANDARD.decode(value).map_err(|_| garbled())?;
                    let (_, scope) = dirs.get_mut(&path).ok_or_else(garbled)?;
                    if text.len() as u64 <= MAX_IGNORE_FILE_BYTES {
                        self.matcher.add_ignore_file(scope, &path, &text)?;
                    }
                }
                "unreadable" if path.is_root() => Err(garbled())?,
                "unreadable" => {
                    dirs.remove(&path).ok_or_else(garbled)?;
                    entries.push(Entry::new(&path, &Node::Skipped(Skip::Unreadable)));
                }
                _ => {
                    let (_, scope) = dirs.get(&path.parent()).ok_or_else(garbled)?;
                    let mode = u32::from_str_radix(kind, 16).map_err(|_| garbled())?;
                    entries.extend(self.found(
                        path,
                        scope,
                        mode,
                        value.parse().map_err(|_| garbled())?,
                    )?);
                }
            }
        }
        let listed = dirs.iter().filter(|(path, _)| !path.is_root());
        entries
            .extend(listed.map(|(path, (mode, _))| Entry::new(path, &Node::Dir { mode: *mode })));
        Ok(entries)
    }

    /// Takes a line of `stat`, and returns its entry if nothing more need be asked about it.
    fn found(
        &mut self,
        path: RelPath,
        scope: &Scope,
        mode: u32,
        size: u64,
    ) -> Result<Option<Entry>> {
        const DIRECTORY: u32 = 0o04;
        const FILE: u32 = 0o10;
        const SYMLINK: u32 = 0o12;
        let (kind, mode) = (mode >> 12, mode & 0o777);
        let admitted = self.matcher.admit(scope, &path, kind == DIRECTORY);
        let counted = if admitted.is_some() && kind == FILE { size } else { 0 };
        self.budget.spend(&path, counted, &[])?;
        match (admitted, kind) {
            (Some(scope), DIRECTORY) => self.dirs.push_back((path, mode, scope)),
            (Some(_), FILE) => self.unread.push((path, Some((mode, size)))),
            (Some(_), SYMLINK) => self.unread.push((path, None)),
            (Some(_), _) => return Ok(Some(Entry::new(&path, &Node::Skipped(Skip::Special)))),
            (None, _) => return Ok(Some(Entry::new(&path, &Node::Skipped(Skip::Excluded)))),
        }
        Ok(None)
    }

    async fn read(&mut self) -> Result<Vec<Entry>> {
        let batch = self.unread.split_off(self.unread.len().saturating_sub(BATCH));
        let paths =
            |is_file| batch.iter().filter(move |it| it.1.is_some() == is_file).map(|it| &it.0);
        // Some `sha256sum`s escape these in a name, and some do not.
        let is_odd = |path: &&RelPath| path.as_bytes().iter().any(|byte| b"\n\r\\".contains(byte));
        let mut calls = self.calls();
        calls.add("hash_plain", paths(true).filter(|path| !is_odd(path)));
        calls.add("hash_odd", paths(true).filter(is_odd));
        calls.add("links", paths(false));
        let output = self.shell.collect(&calls).await?;
        let answers = records(&output).take(BATCH).map(|it| it.map(|(a, b, path)| (path, (a, b))));
        let answers = answers.collect::<Result<HashMap<_, _>>>()?;

        let node = |path, file| match (answers.get(path)?, file) {
            ((hash, _), Some((mode, size))) => {
                Some(Node::File { mode, size, hash: hex::decode(hash).ok()?.try_into().ok()? })
            }
            ((_, line), None) => Some(Node::Symlink {
                target: STANDARD.decode(line).ok()?.strip_suffix(b"\n")?.into(),
            }),
        };
        let or_unreadable = |node: Option<Node>| node.unwrap_or(Node::Skipped(Skip::Unreadable));
        Ok(batch
            .iter()
            .map(|(path, file)| Entry::new(path, &or_unreadable(node(path, *file))))
            .collect())
    }

    fn calls(&self) -> Calls {
        let mut calls = Calls::default();
        calls.add("enter", [&self.directory]);
        calls
    }
}

/// Reads `A B PATH//` and a newline, again and again.
fn records(mut output: &[u8]) -> impl Iterator<Item = Result<(&str, &str, RelPath)>> {
    fn parse(record: &[u8]) -> Option<(&str, &str, &[u8])> {
        let mut fields = record.splitn(3, |byte| *byte == b' ');
        Some((
            str::from_utf8(fields.next()?).ok()?,
            str::from_utf8(fields.next()?).ok()?,
            fields.next()?,
        ))
    }
    std::iter::from_fn(move || {
        if output.is_empty() {
            return None;
        }
        let end = output.windows(3).position(|window| window == b"//\n");
        let fields = end.and_then(|end| parse(&output[..end]));
        output = end.map_or(&[], |end| &output[end + 3..]);
        Some(fields.ok_or_else(garbled).and_then(|(a, b, path)| Ok((a, b, RelPath::parse(path)?))))
    })
}
