//! The host's repository, and the one way in which git is run on it.
//!
//! A sandbox can write any working file, and a repository's config may point hooks or filters at
//! those. So git runs here without hooks or monitors, checks nothing out, and never starts below the top of
//! the working tree, where a planted directory could pass for a repository.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::Position;
use crate::error::Doing;
use crate::exclude::descend;
use crate::{Error, RelPath, Result};

/// These would point git at another repository, as they do within a hook.
const REDIRECTIONS: &[&str] = &[
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
];

/// The repository that a workspace is, or is part of.
#[derive(Clone, Debug)]
pub struct Repo {
    top: PathBuf,
    pub(super) prefix: RelPath,
}

impl Repo {
    /// Finds the repository of the canonical path `workspace`. A directory in which git tracks
    /// nothing is not part of the repository around it.
    pub fn discover(workspace: &Path) -> Result<Option<Self>> {
        let is_top = |dir: &&Path| dir.join(".git").is_file() || dir.join(".git/objects").is_dir();
        let Some(top) = workspace.ancestors().find(is_top) else {
            return Ok(None);
        };
        let prefix = workspace.strip_prefix(top).unwrap_or(workspace).as_os_str().as_bytes();
        let repo = Self { top: top.to_owned(), prefix: RelPath::parse(prefix)? };
        if repo.prefix.is_root() {
            // Git may be missing, or may distrust the repository's owner.
            return repo.text(&["rev-parse"]).map(|_| Some(repo));
        }
        Ok((!repo.ls_files(&[])?.is_empty()).then_some(repo))
    }

    /// Where the workspace is, from the top of the working tree.
    pub fn prefix(&self) -> &RelPath {
        &self.prefix
    }

    /// The tracked files of the workspace that an ignore file or one of `defaults` would drop.
    pub fn tracked_but_ignored(&self, defaults: &[&str]) -> Result<Vec<RelPath>> {
        let mut args = vec!["--cached", "--ignored", "--exclude-standard", "--recurse-submodules"];
        args.extend(defaults.iter().flat_map(|pattern| ["--exclude", pattern]));
        Ok(paths_below(&self.ls_files(&args)?, &self.prefix))
    }

    /// What git ignores in the workspace by rules that are kept outside it, weakest first.
    pub fn inherited_patterns(&self) -> Vec<String> {
        let mut patterns = self.private_patterns();
        let mut dir = self.top.clone();
        for name in self.prefix.names() {
            patterns.extend(read_lines(&dir.join(".gitignore")));
            patterns = patterns.iter().flat_map(|pattern| descend(pattern, name)).collect();
            dir.push(OsStr::from_bytes(name));
        }
        patterns
    }

    /// The patterns of the user's own ignore file and of `info/exclude`.
    fn private_patterns(&self) -> Vec<String> {
        let configured = self.text(&["config", "--path", "core.excludesFile"]).ok();
        let config_home = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let config_home = config_home.or_else(|| Some(env::home_dir()?.join(".config")));
        let global =
            configured.map(PathBuf::from).or_else(|| Some(config_home?.join("git/ignore")));
        let files = [global, self.git_path("info/exclude").ok()];
        files.iter().flatten().flat_map(|file| read_lines(&self.top.join(file))).collect()
    }

    fn ls_files(&self, args: &[&str]) -> Result<Vec<u8>> {
        let mut command = self.git(&["ls-files", "-z"]);
        command.args(args).arg("--").arg(Path::new(".").join(self.prefix.as_path()));
        run(command)
    }

    /// Where its `HEAD` stands.
    pub fn position(&self) -> Result<Position> {
        let head = self.text(&["rev-parse", "--quiet", "--verify", "HEAD^{commit}"]);
        match (head, self.text(&["symbolic-ref", "--quiet", "HEAD"])) {
            (Err(error), Err(_)) => Err(error),
            (head, branch) => {
                Ok(Position { head: head.unwrap_or_default(), branch: branch.unwrap_or_default() })
            }
        }
    }

    /// The refs that `git for-each-ref` selects with `args`, and what they point at.
    pub(super) fn refs(&self, args: &[&str]) -> Result<BTreeMap<String, String>> {
        let args = [&["for-each-ref", "--format=%(refname) %(objectname)"], args].concat();
        let text = self.text(&args)?;
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Ok(pairs.map(|(name, id)| (name.to_owned(), id.to_owned())).collect())
    }

    /// Those of `ids` that this repository has.
    pub(super) fn known<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
    ) -> Result<HashSet<String>> {
        let input: String = ids.map(|id| format!("{id}\n")).collect();
        let command = self.git(&["cat-file", "--batch-check=%(objectname)"]);
        let output = String::from_utf8_lossy(&run_with(command, &input)?).into_owned();
        Ok(output.lines().filter(|line| !line.contains(' ')).map(Into::into).collect())
    }

    pub(super) fn is_ancestor(&self, old: &str, new: &str) -> bool {
        self.text(&["merge-base", "--is-ancestor", old, new]).is_ok()
    }

    pub(super) fn git_path(&self, name: &str) -> Result<PathBuf> {
        let path = run(self.git(&["rev-parse", "--git-path", name]))?;
        Ok(self.top.join(OsStr::from_bytes(path.trim_ascii_end())))
    }

    pub(super) fn text(&self, args: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&run(self.git(args))?).trim_end().to_owned())
    }

    pub(super) fn git(&self, args: &[&str]) -> Command {
        let mut command = Command::new("git");
        command.args(["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor="]);
        command.args(["-c", "safe.bareRepository=explicit", "--literal-pathspecs"]);
        command.args(args).current_dir(&self.top).stdin(Stdio::null());
        // A partial clone must not go to its remote for an id that a sandbox named.
        command.env("GIT_NO_LAZY_FETCH", "1");
        for name in REDIRECTIONS {
            command.env_remove(name);
        }
        command
    }
}

pub(super) fn run(mut command: Command) -> Result<Vec<u8>> {
    let output = command
        .output()
        .map_err(|cause| Error::Failed(format!("cannot run git on the host ({cause})")))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    // It may quote a name that a sandbox chose.
    let said = String::from_utf8_lossy(&output.stderr).trim().replace(char::is_control, " ");
    Err(Error::Failed(format!("git failed on the host: {said}")))
}

pub(super) fn run_with(mut command: Command, input: &str) -> Result<Vec<u8>> {
    let spool = || -> io::Result<_> {
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind().map(|()| file)
    };
    command.stdin(spool().doing("write the input of", "git")?);
    run(command)
}

/// The paths of a NUL-separated list that lie below `prefix`, without it.
pub(super) fn paths_below(list: &[u8], prefix: &RelPath) -> Vec<RelPath> {
    let below = |path: &[u8]| {
        let path = Path::new(OsStr::from_bytes(path)).strip_prefix(prefix.as_path()).ok()?;
        RelPath::parse_entry(path.as_os_str().as_bytes()).ok()
    };
    list.split(|&byte| byte == 0).filter_map(below).collect()
}

fn read_lines(path: &Path) -> Vec<String> {
    let text = fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(Into::into).collect()
}
