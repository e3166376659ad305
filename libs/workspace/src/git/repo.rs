//! A repository on the host, and the questions that a sync asks of it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::command::Git;
use super::repo_baseline::Position;
use super::status::{self, Entry, Status};
use super::{Config, Location};
use crate::{RelPath, Result};

#[derive(Clone, Debug)]
pub(crate) struct Repo {
    pub(super) top: PathBuf,
    /// Where its objects and refs are. Linked worktrees share one.
    pub(super) git_dir: PathBuf,
    pub(crate) location: Location,
    pub(crate) config: Config,
}

impl Repo {
    /// The top of the working tree that holds the canonical path `dir`, and `dir` from there.
    pub(crate) fn enclosing(dir: &Path) -> Result<Option<(&Path, RelPath)>> {
        let is_top = |dir: &&Path| dir.join(".git").is_file() || dir.join(".git/objects").is_dir();
        let Some(top) = dir.ancestors().find(is_top) else { return Ok(None) };
        let prefix = dir.strip_prefix(top).unwrap_or(dir).as_os_str().as_bytes();
        Ok(Some((top, RelPath::parse(prefix)?)))
    }

    /// Fails if git is missing, or distrusts the repository's owner.
    pub(crate) fn open(top: &Path, location: Location) -> Result<Self> {
        let git_dir = Git::new(top, &[]).args(["rev-parse", "--git-common-dir"]).bytes()?;
        let git_dir = top.join(OsStr::from_bytes(git_dir.trim_ascii_end()));
        Ok(Self { top: top.to_owned(), git_dir, location, config: Config::read(top)? })
    }

    /// A git command that runs no filter and ignores `refs/replace`.
    pub(super) fn git<const N: usize>(&self, args: [&str; N]) -> Git {
        let off = |name| {
            ["clean=", "smudge=", "process=", "required=false"]
                .map(|it| format!("filter.{name}.{it}"))
        };
        let settings = Vec::from_iter(self.config.filters().into_iter().flat_map(off));
        Git::new(&self.top, &settings).args(["--no-replace-objects"]).args(args)
    }

    /// Limits a command to the workspace.
    pub(super) fn in_workspace(&self, git: Git) -> Git {
        git.args(["--"]).args([Path::new(".").join(self.location.prefix.as_path())])
    }

    /// What the user's own `git status` says of the workspace, filters and all.
    pub(super) fn status(&self) -> Result<Status> {
        let git = Git::new(&self.top, &[]).args(status::ARGUMENTS).args(["--untracked-files=all"]);
        Status::parse(&self.in_workspace(git).bytes()?)
    }

    /// Like [`status`](Self::status), but without filters, so reliable only where a file's content
    /// does not matter.
    pub(super) fn index_status(&self, options: &[&str]) -> Result<Status> {
        let git = self.git(status::ARGUMENTS).args(options);
        Status::parse(&self.in_workspace(git).bytes()?)
    }

    /// What git ignores in the workspace, or the ignored directory that holds it.
    pub(crate) fn ignored(&self) -> Result<Vec<RelPath>> {
        let options = ["--ignored=matching", "--untracked-files=all", "--ignore-submodules=all"];
        Ok(self.index_status(&options)?.ignored)
    }

    pub(crate) fn ignore_patterns(&self) -> Vec<String> {
        self.config.ignore_patterns(&self.top, &self.git_dir, &self.location.prefix)
    }

    /// The workspace's tracked paths that `git ls-files` selects with `options`, and whether each
    /// is a submodule.
    pub(crate) fn tracked(&self, options: &[String]) -> Result<Vec<(RelPath, bool)>> {
        let git = self.git(["ls-files", "-z", "--cached", "--stage"]).args(options);
        let listed = self.in_workspace(git).bytes()?;
        let locate =
            |(path, entry): (_, Entry)| Some((self.location.locate(&path)?, entry.is_gitlink()));
        Ok(status::entries(&listed).filter_map(locate).collect())
    }

    /// The paths that the index marks `--skip-worktree`, and those that it marks `--assume-unchanged`.
    pub(super) fn marked(&self) -> Result<[BTreeSet<RelPath>; 2]> {
        let listed = self.in_workspace(self.git(["ls-files", "-z", "-v"])).bytes()?;
        let with = |is_marked: fn(&u8) -> bool| {
            let marked = status::records(&listed).filter(|it| it.first().is_some_and(is_marked));
            marked.filter_map(|record| RelPath::parse_entry(record.get(2..)?).ok()).collect()
        };
        Ok([with(|tag| tag.eq_ignore_ascii_case(&b'S')), with(u8::is_ascii_lowercase)])
    }

    /// The filter that is defined for each path that has one.
    pub(super) fn filters<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a RelPath>,
    ) -> Result<BTreeMap<RelPath, String>> {
        let defined = self.config.filters();
        let paths = status::path_list(paths);
        let listed = self.git(["check-attr", "-z", "--stdin", "filter"]).input(paths).bytes()?;
        let fields = Vec::from_iter(listed.split(|&byte| byte == 0));
        let filters = fields.as_chunks().0.iter().filter_map(|[path, _, name]| {
            let name = defined.get(str::from_utf8(name).ok()?)?;
            Some((RelPath::parse(path).ok()?, name.to_string()))
        });
        Ok(filters.collect())
    }

    pub(super) fn position(&self) -> Result<Position> {
        let head = self.git(["rev-parse", "--quiet", "--verify", "HEAD^{commit}"]).text();
        match (head, self.git(["symbolic-ref", "--quiet", "HEAD"]).text()) {
            (Err(error), Err(_)) => Err(error),
            (head, branch) => {
                Ok(Position { head: head.unwrap_or_default(), branch: branch.unwrap_or_default() })
            }
        }
    }

    /// The refs that `git for-each-ref` selects with `args`, and what they point at.
    pub(super) fn refs(&self, args: &[&str]) -> Result<BTreeMap<String, String>> {
        let git = self.git(["for-each-ref", "--format=%(refname) %(objectname)"]);
        let text = git.args(args).text()?;
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Ok(pairs.map(|(name, id)| (name.to_owned(), id.to_owned())).collect())
    }

    /// Those of `ids` that this repository has.
    pub(super) fn known<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
    ) -> Result<HashSet<String>> {
        let found = self.git(["cat-file", "--batch-check=%(objectname)"]).lines(ids).text()?;
        Ok(found.lines().filter(|line| !line.contains(' ')).map(Into::into).collect())
    }

    pub(super) fn is_ancestor(&self, old: &str, new: &str) -> bool {
        self.git(["merge-base", "--is-ancestor", old, new]).bytes().is_ok()
    }

    /// What to compare a commit with, also on a branch that has none yet.
    pub(super) fn commit_or_empty_tree(&self, head: &str) -> Result<String> {
        match head {
            "" => self.git(["hash-object", "-t", "tree", "--stdin"]).text(),
            _ => Ok(head.to_owned()),
        }
    }
}
