//! Takes the host's commits to a sandbox, after its files.

use std::fs::{self, File};

use tempfile::TempDir;

use super::repo::{paths_below, run, run_with};
use super::{Position, Repo, Sandbox};
use crate::error::Doing;
use crate::{Matcher, RESERVED_FOLDERS, Result, STAGE_PREFIX};

/// Where a [`Parcel`]'s files go, from the work directory.
pub const PARCEL_DIR: &str = ".git/leasehold-parcel";

/// A script for `sh -c`, in the work directory, with a [`Parcel`]'s arguments. It changes no
/// working file.
pub const INSTALL_SCRIPT: &str = r#"
set -e
format=$1 head=$2 branch=$3 move=$4 name=$5 email=$6 parcel=.git/leasehold-parcel
trap 'rm -rf "$parcel"' EXIT
[ -f .git/HEAD ] || GIT_DEFAULT_HASH=$format git init --quiet --template=
# The root of a volume belongs to another user, which git finds suspect.
git rev-parse 2>/dev/null || git config --global --add safe.directory "$PWD" || true
export GIT_DIR=.git GIT_WORK_TREE=.
git config user.name >/dev/null || git config user.name "$name"
git config user.email >/dev/null || git config user.email "$email"
mkdir -p .git/info
mv "$parcel/exclude" .git/info/exclude
if [ -s "$parcel/shallow" ]; then
    [ ! -f .git/shallow ] || cat .git/shallow >>"$parcel/shallow"
    sort -u "$parcel/shallow" >.git/shallow
fi
[ ! -f "$parcel/pack" ] || git index-pack --stdin <"$parcel/pack" >/dev/null
git update-ref --stdin <"$parcel/refs"
[ "$move" = true ] || exit 0
[ -z "$head" ] || git update-ref -m 'leasehold push' --no-deref "${branch:-HEAD}" "$head"
[ -z "$branch" ] || git symbolic-ref HEAD "$branch"
git read-tree "${head:---empty}"
git update-index -z --skip-worktree --stdin <"$parcel/absent"
git update-index -q --refresh >/dev/null || true
"#;

/// What a sandbox needs to stand where the host does.
#[derive(Debug)]
pub struct Parcel {
    /// Holds the files to put in [`PARCEL_DIR`].
    pub files: TempDir,
    /// The arguments of [`INSTALL_SCRIPT`].
    pub arguments: Vec<String>,
    /// Where the host stands.
    pub position: Position,
    /// If false, the sandbox has commits that the host lacks. Its branch then stays, and the host's
    /// commit arrives as `refs/leasehold/host`.
    pub moves_head: bool,
}

impl Repo {
    /// A first push moves the sandbox's `HEAD` whatever it holds. `matcher` says which tracked files
    /// the sandbox does not get, so that git there does not take them for deleted.
    pub fn parcel(
        &self,
        sandbox: Option<&Sandbox>,
        is_first: bool,
        matcher: &Matcher,
    ) -> Result<Parcel> {
        let position = self.position()?;
        let theirs = sandbox.map(|sandbox| sandbox.refs.clone()).unwrap_or_default();
        let shared = self.known(theirs.values())?;
        let is_shared = |name: &str| theirs.get(name).is_none_or(|id| shared.contains(id));
        let moves_head = is_first || (is_shared("HEAD") && is_shared(&position.branch));

        let files = tempfile::tempdir().doing("create", "a temporary directory")?;
        let write =
            |name, bytes: &[u8]| fs::write(files.path().join(name), bytes).doing("write", name);
        let (mut refs, mut absent) = (String::new(), Vec::new());
        if !position.head.is_empty() {
            let mut tips = self.refs(&["--merged", &position.head, "refs/tags"])?;
            tips.retain(|name, _| !theirs.contains_key(name));
            tips.insert("refs/leasehold/host".into(), position.head.clone());
            refs.extend(tips.iter().map(|(name, id)| format!("update {name} {id}\n")));

            let mut revisions: String = tips.values().map(|id| format!("{id}\n")).collect();
            revisions.extend(shared.iter().map(|id| format!("^{id}\n")));
            let mut pack = self.git(&["pack-objects", "--revs", "--stdout", "--delta-base-offset"]);
            pack.env_remove("GIT_NO_LAZY_FETCH");
            pack.stdout(File::create(files.path().join("pack")).doing("write", "pack")?);
            run_with(pack, &revisions)?;

            let tracked = run(self.git(&["ls-tree", "-r", "-z", "--name-only", &position.head]))?;
            for path in tracked.split_inclusive(|&byte| byte == 0) {
                if paths_below(path, &self.prefix).iter().all(|path| matcher.forbids(path)) {
                    absent.extend_from_slice(path);
                }
            }
        }
        write("refs", refs.as_bytes())?;
        write("absent", &absent)?;
        write("shallow", &fs::read(self.git_path("shallow")?).unwrap_or_default())?;
        write("exclude", self.patterns_for_sandbox().as_bytes())?;

        let setting = |key, default: &str| self.text(&["config", key]).unwrap_or(default.into());
        let arguments = vec![
            setting("extensions.objectFormat", "sha1"),
            position.head.clone(),
            position.branch.clone(),
            moves_head.to_string(),
            setting("user.name", "Leasehold sandbox"),
            setting("user.email", "sandbox@leasehold.invalid"),
        ];
        Ok(Parcel { files, arguments, position, moves_head })
    }

    /// The rules that do not arrive as files, written for the top of the working tree.
    fn patterns_for_sandbox(&self) -> String {
        let prefix = String::from_utf8_lossy(self.prefix.as_bytes());
        let escaped = |c: char| if r"\*?[".contains(c) { format!(r"\{c}") } else { c.into() };
        let prefix: String = prefix.chars().map(escaped).collect();
        let rebased = |pattern: &String| {
            let (negation, glob) = pattern.split_at(pattern.starts_with('!').into());
            match glob.strip_prefix('/') {
                Some(rest) if !prefix.is_empty() => format!("{negation}/{prefix}/{rest}\n"),
                _ => format!("{pattern}\n"),
            }
        };
        let own = format!("{}\n{STAGE_PREFIX}*\n", RESERVED_FOLDERS.join("\n"));
        self.inherited_patterns().iter().map(rebased).chain([own]).collect()
    }
}
