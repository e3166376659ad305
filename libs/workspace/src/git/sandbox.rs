//! A repository in a sandbox, as `sandbox.sh` reports it. Every answer is untrusted.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use base64::Engine;
use sha2::{Digest, Sha256};

use super::repo_baseline::Position;
use super::status;
use crate::{Error, Node, RelPath, Result, Stage};

const SCRIPT: &str = include_str!("sandbox.sh");

/// In the sandbox: the last commit that was pushed.
pub(super) const PUSHED_REF: &str = "refs/leasehold/host";
/// Copies of other repositories' refs, and git's or our own bookkeeping.
const IGNORED_REFS: &[&str] =
    &["refs/remotes/", "refs/prefetch/", "refs/replace/", "refs/bisect/", "refs/leasehold/"];

/// The calls that git sync makes to a sandbox. Directories are relative to its work directory.
pub trait Remote {
    /// Why a call failed.
    type Error: From<Error>;

    /// Runs a script for `sh -c`, and returns its output. `None` if nothing can be run there.
    fn script(
        &self,
        script: &str,
        arguments: Vec<String>,
        input: &str,
    ) -> Result<Option<Vec<u8>>, Self::Error>;

    /// Sends all that the host's `dir` holds.
    fn upload_all(&self, directory: &RelPath, dir: &Path) -> Result<(), Self::Error>;

    /// Brings `files` to `stage`, and nothing else.
    fn download<'a>(
        &self,
        directory: &RelPath,
        files: impl Iterator<Item = (&'a RelPath, &'a Node)> + Clone,
        stage: &mut Stage,
    ) -> Result<(), Self::Error>;
}

/// Runs `sandbox.sh` in one of a sandbox's repositories.
pub(super) struct SandboxGit<'a, R> {
    pub(super) remote: &'a R,
    pub(super) top: &'a RelPath,
}

impl<R: Remote> SandboxGit<'_, R> {
    /// Runs one of the script's verbs.
    pub(super) fn run(
        &self,
        verb: &str,
        arguments: &[&str],
        input: &str,
    ) -> Result<Vec<u8>, R::Error> {
        let cannot = || Error::Failed("no command can run in the sandbox".into()).into();
        self.try_run(verb, arguments, input)?.ok_or_else(cannot)
    }

    fn try_run(
        &self,
        verb: &str,
        arguments: &[&str],
        input: &str,
    ) -> Result<Option<Vec<u8>>, R::Error> {
        let top = str::from_utf8(self.top.as_bytes()).map_err(|_| {
            Error::Invalid(format!("the repository `{}` needs a name in UTF-8", self.top))
        })?;
        let top = if top.is_empty() { "." } else { top };
        let arguments = [verb, top].iter().chain(arguments).map(ToString::to_string).collect();
        let Some(mut output) = self.remote.script(SCRIPT, arguments, input)? else {
            return Ok(None);
        };
        output.retain(|byte| !byte.is_ascii_whitespace());
        let decoded = base64::engine::general_purpose::STANDARD.decode(output);
        Ok(Some(decoded.map_err(|_| self.unreadable())?))
    }

    /// `options` select the files that are listed, as for `git ls-files`.
    pub(super) fn inspect(&self, options: &[&str]) -> Result<Inspection, R::Error> {
        Ok(match self.try_run("inspect", options, "")?.as_deref() {
            None | Some(b"no-git\n") => Inspection::NoGit,
            Some(b"no-repository\n") => Inspection::NoRepository,
            Some(output) => {
                Inspection::Found(SandboxRepo::parse(output).ok_or_else(|| self.unreadable())?)
            }
        })
    }

    fn unreadable(&self) -> Error {
        Error::Failed(format!("git cannot read the repository `{}` in the sandbox", self.top))
    }
}

#[derive(Debug)]
pub(super) enum Inspection {
    NoGit,
    NoRepository,
    Found(SandboxRepo),
}

/// A sandbox's repository.
#[derive(Debug, Default)]
pub(super) struct SandboxRepo {
    /// Where its objects are, from the work directory. `None` if they are outside that.
    git_dir: Option<RelPath>,
    /// Whether it is another repository's linked worktree.
    pub(super) is_linked: bool,
    pub(super) is_partial: bool,
    /// Whether a merge, a rebase or the like is under way.
    pub(super) is_busy: bool,
    /// The unpublished commits of submodules that are no longer checked out.
    pub(super) removed_submodule_tips: Vec<String>,
    pub(super) shallow: Vec<String>,
    /// The full ref of its branch, or nothing if `HEAD` is detached.
    pub(super) branch: String,
    /// `HEAD`, and every ref that may hold work, each with a well-formed id.
    pub(super) refs: BTreeMap<String, String>,
    /// The last commit that was pushed to it.
    pub(super) pushed: Option<String>,
    /// The files that the inspection selected, and whether each is a directory.
    pub(super) files: Vec<(RelPath, bool)>,
}

impl SandboxRepo {
    /// The repository that a push is about to make at `top`.
    pub(super) fn new_at(top: &RelPath) -> Self {
        Self { git_dir: top.join(b".git").ok(), ..Self::default() }
    }

    fn parse(output: &[u8]) -> Option<Self> {
        let mut sandbox = Self::default();
        let end = output.iter().position(|&byte| byte == 0)?;
        for line in String::from_utf8_lossy(&output[..end]).lines() {
            match line.split_once(' ').filter(|_| !line.contains(char::is_control))? {
                ("git-dir", path) => sandbox.git_dir = RelPath::parse(path.as_bytes()).ok(),
                ("linked", _) => sandbox.is_linked = true,
                ("partial", _) => sandbox.is_partial = true,
                ("busy", _) => sandbox.is_busy = true,
                ("removed_submodule", id) if is_id(id) => {
                    sandbox.removed_submodule_tips.push(id.into())
                }
                ("shallow", id) if is_id(id) => sandbox.shallow.push(id.into()),
                ("branch", name) if name.starts_with("refs/heads/") => sandbox.branch = name.into(),
                ("ref", pair) => {
                    let (name, id) = pair.split_once(' ').filter(|(_, id)| is_id(id))?;
                    if name == PUSHED_REF {
                        sandbox.pushed = Some(id.into());
                    }
                    let is_ref = name == "HEAD" || name.starts_with("refs/");
                    if is_ref && !IGNORED_REFS.iter().any(|prefix| name.starts_with(prefix)) {
                        sandbox.refs.insert(name.into(), id.into());
                    }
                }
                _ => return None,
            }
        }
        // An empty record separates the tracked files from the others.
        let lists = &output[end..];
        let (tracked, others) = lists.split_at(lists.windows(2).position(|pair| pair == [0, 0])?);
        sandbox.files.extend(status::entries(tracked).map(|(path, it)| (path, it.is_gitlink())));
        for other in status::records(others) {
            sandbox.files.push((RelPath::parse_entry(other).ok()?, other.ends_with(b"/")));
        }
        Some(sandbox)
    }

    pub(super) fn git_dir(&self) -> Result<&RelPath> {
        let outside = "the sandbox keeps the repository's objects outside its work directory";
        self.git_dir.as_ref().ok_or_else(|| Error::Failed(outside.into()))
    }

    pub(super) fn position(&self) -> Position {
        Position {
            head: self.refs.get("HEAD").cloned().unwrap_or_default(),
            branch: self.branch.clone(),
        }
    }

    /// Whether resetting it onto `branch` would drop something that is not among the `shared`
    /// objects.
    pub(super) fn would_lose_work(&self, branch: &str, shared: &HashSet<String>) -> bool {
        let at_stake = ["HEAD", branch, "refs/index"].map(|name| self.refs.get(name));
        self.is_busy || at_stake.into_iter().flatten().any(|id| !shared.contains(id))
    }

    /// Whether it has no commit but the one that both sides agreed on, and tags.
    pub(super) fn has_no_commits_since(&self, synced: &Position) -> bool {
        self.refs.iter().all(|(name, id)| name.starts_with("refs/tags/") || *id == synced.head)
    }

    /// Changes whenever it gains a commit.
    pub(super) fn digest(&self) -> Vec<u8> {
        let lines = self.refs.iter().map(|(name, id)| format!("{name} {id}\n"));
        Sha256::digest(lines.collect::<String>()).to_vec()
    }
}

pub(super) fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
