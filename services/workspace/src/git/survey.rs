//! Asks a sandbox what its repository holds. The answer is untrusted.

use std::collections::BTreeMap;

use base64::Engine;

use super::repo::paths_below;
use crate::{Error, RelPath, Result};

/// A script for `sh -c`, in the work directory. Its arguments are options for `git ls-files`.
pub const SURVEY_SCRIPT: &str = r#"
command -v git >/dev/null || { echo no-git; exit; }
[ -f .git/HEAD ] || { echo no-repository; exit; }
export GIT_DIR=.git GIT_WORK_TREE=.
{
    echo "$(git symbolic-ref --quiet HEAD)" &&
    echo "HEAD $(git rev-parse --quiet --verify HEAD)" &&
    git for-each-ref --format='%(refname) %(objectname)' refs/heads refs/tags refs/stash &&
    printf '\0' &&
    git ls-files -z --cached --ignored --exclude-standard "$@" &&
    printf '\0end'
} | base64
"#;

/// What [`SURVEY_SCRIPT`] found.
#[derive(Debug)]
pub enum Survey {
    /// Git is not installed.
    NoGit,
    /// The work directory is not a repository.
    NoRepository,
    /// It is one.
    Repository(Sandbox),
}

/// A sandbox's repository.
#[derive(Debug)]
pub struct Sandbox {
    /// The full ref of its branch, or nothing if `HEAD` is detached.
    pub(super) branch: String,
    /// Its branches, tags, stash and `HEAD`, each with a well-formed id.
    pub(super) refs: BTreeMap<String, String>,
    tracked_but_ignored: Vec<u8>,
}

impl Survey {
    /// Reads the script's output.
    pub fn parse(output: &[u8]) -> Result<Self> {
        match output.trim_ascii() {
            b"no-git" => Ok(Self::NoGit),
            b"no-repository" => Ok(Self::NoRepository),
            _ => Sandbox::parse(output).map(Self::Repository).ok_or_else(|| {
                Error::Failed("git cannot read the repository in the sandbox".into())
            }),
        }
    }
}

impl Sandbox {
    fn parse(output: &[u8]) -> Option<Self> {
        let packed: Vec<_> = output.iter().copied().filter(|c| !c.is_ascii_whitespace()).collect();
        let bytes = base64::engine::general_purpose::STANDARD.decode(packed).ok()?;
        let mut parts = bytes.strip_suffix(b"\0end")?.splitn(2, |&byte| byte == 0);
        let text = String::from_utf8_lossy(parts.next()?);
        let mut lines = text.lines();
        let branch = lines.next()?.to_owned();
        let mut refs = BTreeMap::new();
        for line in lines.filter(|line| *line != "HEAD ") {
            let (name, id) = line.split_once(' ')?;
            let is_id = matches!(id.len(), 40 | 64) && id.bytes().all(|c| c.is_ascii_hexdigit());
            let is_name = name == "HEAD" || name.starts_with("refs/");
            if !is_id || !is_name || name.contains(char::is_control) {
                return None;
            }
            refs.insert(name.to_owned(), id.to_owned());
        }
        Some(Self { branch, refs, tracked_but_ignored: parts.next()?.into() })
    }

    /// The files below `prefix` that it tracks, though an ignore file or a default would drop them.
    pub fn tracked_but_ignored(&self, prefix: &RelPath) -> Vec<RelPath> {
        paths_below(&self.tracked_but_ignored, prefix)
    }
}
