//! A repository on the host, and the one way in which git is run there.
//!
//! A sandbox can write any working file, and a repository's config may point hooks or filters at
//! those. So git runs without hooks or monitors, and without filters but for the status that a push
//! takes. It writes no working file, reaches no remote, and never starts below the top of the working
//! tree, where a planted directory could pass for a repository.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::agreement::Position;
use super::status::{self, Entry, Status};
use super::{Config, Place};
use crate::limits::MAX_NAME_BYTES;
use crate::{Error, RelPath, Result};

const MAX_COMPLAINT_BYTES: u64 = 2000;
const MAX_MEMORY_BYTES: u64 = 512 << 20;

/// These would point git at another repository, as they do within a hook, or clash with ours.
const REDIRECTIONS: &[&str] = &[
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_GLOB_PATHSPECS",
    "GIT_ICASE_PATHSPECS",
];

#[derive(Clone, Debug)]
pub(crate) struct Repo {
    pub(super) top: PathBuf,
    /// Where its objects and refs are. Linked worktrees share one.
    pub(super) git_dir: PathBuf,
    pub(crate) place: Place,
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
    pub(crate) fn open(top: &Path, place: Place) -> Result<Self> {
        let git_dir = Git::new(top, &[]).args(["rev-parse", "--git-common-dir"]).bytes()?;
        let git_dir = top.join(OsStr::from_bytes(git_dir.trim_ascii_end()));
        Ok(Self { top: top.to_owned(), git_dir, place, config: Config::read(top)? })
    }

    /// Git, with every filter turned off, and with objects as they are and not as they are replaced.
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
        git.args(["--"]).args([Path::new(".").join(self.place.prefix.as_path())])
    }

    /// What the user's own `git status` says of the workspace, filters and all.
    pub(super) fn status(&self) -> Result<Status> {
        let git = Git::new(&self.top, &[]).args(status::ARGUMENTS).args(["--untracked-files=all"]);
        Status::parse(&self.in_workspace(git).bytes()?)
    }

    /// As [`status`](Self::status), but right only in what does not depend on a file's content.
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
        self.config.ignore_patterns(&self.top, &self.git_dir, &self.place.prefix)
    }

    /// The workspace's tracked paths that `git ls-files` selects with `options`, and whether each
    /// is a submodule.
    pub(crate) fn tracked(&self, options: &[String]) -> Result<Vec<(RelPath, bool)>> {
        let git = self.git(["ls-files", "-z", "--cached", "--stage"]).args(options);
        let listed = self.in_workspace(git).bytes()?;
        let locate =
            |(path, entry): (_, Entry)| Some((self.place.locate(&path)?, entry.is_gitlink()));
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

/// One run of git on the host.
pub(super) struct Git {
    command: Command,
    input: Vec<u8>,
    max_output: u64,
}

impl Git {
    pub(super) fn new(top: &Path, settings: &[String]) -> Self {
        let mut command = Command::new("git");
        let safe = ["core.hooksPath=/dev/null", "core.fsmonitor=", "safe.bareRepository=explicit"];
        for setting in safe.into_iter().chain(settings.iter().map(String::as_str)) {
            command.args(["-c", setting]);
        }
        command.args(["--literal-pathspecs", "--no-optional-locks"]);
        command.current_dir(top).env("GIT_CEILING_DIRECTORIES", top.parent().unwrap_or(top));
        // A partial clone would go to its remote for what it lacks. Older gits know only the second.
        command.env("GIT_NO_LAZY_FETCH", "1").env("GIT_ALLOW_PROTOCOL", "");
        for name in REDIRECTIONS {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, input: Vec::new(), max_output: u64::MAX }
    }

    pub(super) fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// For work whose size a sandbox decides: a few small trees can stand for any number of paths.
    pub(super) fn bounded(mut self) -> Self {
        let memory =
            Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: getrlimit(Resource::Data).maximum };
        // SAFETY: the closure makes one system call, and neither allocates nor locks. It fails only
        // where the limit is lower already.
        unsafe { self.command.pre_exec(move || Ok(_ = setrlimit(Resource::Data, memory))) };
        Self { max_output: MAX_NAME_BYTES, ..self }
    }

    pub(super) fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    pub(super) fn lines(self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.input(lines.into_iter().map(|line| format!("{}\n", line.as_ref())).collect::<String>())
    }

    pub(super) fn spawn(&mut self) -> Result<Child> {
        self.command.spawn().map_err(cannot_run)
    }

    pub(super) fn bytes(mut self) -> Result<Vec<u8>> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take().filter(|_| !self.input.is_empty());
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (output, complaint) = thread::scope(|scope| {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its exit status tells why.
                scope.spawn(move || stdin.write_all(&self.input));
            }
            let complaint = scope.spawn(|| read(stderr, MAX_COMPLAINT_BYTES, true));
            (read(stdout, self.max_output, false), complaint.join().unwrap_or_default())
        });
        let status = child.wait().map_err(cannot_run)?;
        if output.len() as u64 == self.max_output {
            return Err(Error::Failed("they change too many paths".into()));
        } else if status.success() {
            return Ok(output);
        }
        // It may quote a name that a sandbox chose.
        let said = String::from_utf8_lossy(&complaint).trim().replace(char::is_control, " ");
        Err(Error::Failed(format!("git failed on the host: {said}")))
    }

    pub(super) fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes()?).trim_end().to_owned())
    }
}

/// Up to `most` bytes. Unless it `drains` the rest, closing the pipe then stops git.
fn read(pipe: Option<impl Read>, most: u64, drains: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        let _ = pipe.by_ref().take(most).read_to_end(&mut bytes);
        let _ = drains.then(|| io::copy(&mut pipe, &mut io::sink()));
    }
    bytes
}

fn cannot_run(cause: io::Error) -> Error {
    Error::Failed(format!("cannot run git on the host ({cause})"))
}
