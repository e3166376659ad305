//! The one matcher that decides what a sync leaves alone, on either side and in either direction.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::limits::MAX_PATTERNS;
use crate::path::is_git_name;
use crate::{Error, Node, RelPath, Result, STAGE_PREFIX, Skip, Tree};

/// The name of the files from which a tree's own rules are read.
pub(crate) const IGNORE_FILE: &[u8] = b".gitignore";

/// Folders that tools fill by themselves, and that nobody writes source in.
pub const DEPENDENCY_FOLDERS: &[&str] = &[
    "node_modules/",
    ".venv/",
    "__pycache__/",
    ".pytest_cache/",
    ".mypy_cache/",
    ".ruff_cache/",
    ".tox/",
    ".gradle/",
    ".next/",
    ".turbo/",
    ".terraform/",
    ".cache/",
];

/// What a work directory holds that is not part of its workspace: assets and sources, and what
/// comes with the root of a volume.
pub const RESERVED_FOLDERS: &[&str] = &["/.leasehold", "/lost+found"];

/// Folders that usually hold what a build made.
pub const BUILD_FOLDERS: &[&str] = &["build/", "dist/", "target/"];

/// What to leave out, strongest first. Patterns are lines of a `.gitignore` in the root.
///
/// It follows the APIs' `ExcludeRules`, so build it with `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Patterns that win over all the rest.
    pub excludes: Vec<String>,
    /// Paths that git says it ignores. Only the host knows any, so the APIs lack this field.
    pub ignored: Vec<RelPath>,
    /// Paths that are kept, with all below them, whatever the two fields below say.
    pub includes: Vec<RelPath>,
    /// Whether the tree's `.gitignore` files count.
    pub use_ignore_files: bool,
    /// Patterns that apply where no other rule matches.
    pub default_excludes: Vec<String>,
}

impl Rules {
    /// Keeps a path. If it is a directory, that says nothing of what it holds.
    pub fn include(&mut self, path: &RelPath, is_dir: bool) {
        // A scan enters every directory above an included path, and never keeps a `.git`.
        self.includes.extend(if is_dir { path.join(b".git").ok() } else { Some(path.clone()) });
    }
}

/// [`Rules`], compiled for one walk of a tree.
pub struct Matcher {
    excludes: Gitignore,
    ignored: HashSet<RelPath>,
    includes: HashSet<RelPath>,
    above_includes: HashSet<Box<[u8]>>,
    use_ignore_files: bool,
    default_excludes: Gitignore,
    patterns: AtomicUsize,
}

/// What the directories above a path have decided. The default is for the root.
#[derive(Clone, Default)]
pub struct Scope {
    ignore_files: Option<Arc<IgnoreFile>>,
    /// `Some(true)` in an included directory, and `Some(false)` in an ignored one that was entered
    /// only to reach something included.
    kept: Option<bool>,
}

struct IgnoreFile {
    dir: RelPath,
    patterns: Gitignore,
    outer: Option<Arc<IgnoreFile>>,
}

impl Matcher {
    /// Refuses a malformed pattern in `excludes`. Elsewhere one matches nothing, as in git.
    pub fn new(rules: &Rules) -> Result<Self> {
        let patterns = AtomicUsize::new(0);
        let above_includes = rules.includes.iter().flat_map(RelPath::ancestors);
        let compile =
            |lines: &[String], strict| compile(lines.iter().map(String::as_str), strict, &patterns);
        Ok(Self {
            excludes: compile(&rules.excludes, true)?,
            ignored: rules.ignored.iter().cloned().collect(),
            includes: rules.includes.iter().cloned().collect(),
            above_includes: above_includes.map(Into::into).collect(),
            use_ignore_files: rules.use_ignore_files,
            default_excludes: compile(&rules.default_excludes, false)?,
            patterns,
        })
    }

    /// Whether an ignore file in this scope could decide anything.
    pub fn reads_ignore_file(&self, scope: &Scope) -> bool {
        self.use_ignore_files && scope.kept.is_none()
    }

    /// Adds the ignore file of `dir` to that directory's scope.
    pub fn add_ignore_file(&self, scope: &mut Scope, dir: &RelPath, text: &[u8]) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let text = decode_ignore_file(text);
        let patterns = compile(text.lines(), false, &self.patterns)?;
        if !patterns.is_empty() {
            let outer = scope.ignore_files.take();
            scope.ignore_files = Some(Arc::new(IgnoreFile { dir: dir.clone(), patterns, outer }));
        }
        Ok(())
    }

    /// `None` if `path` is excluded, and otherwise the scope of what it holds. `scope` is that of
    /// its directory.
    pub fn admit(&self, scope: &Scope, path: &RelPath, is_dir: bool) -> Option<Scope> {
        let stated = self.excludes.matched(path.as_path(), is_dir);
        if is_reserved(path) || stated.is_ignore() || self.git_ignores(path, is_dir) {
            return None;
        }
        let kept = match scope.kept {
            Some(true) => Some(true),
            _ if self.includes.contains(path) => Some(true),
            None if stated.is_whitelist() || !self.is_ignored(scope, path, is_dir) => None,
            _ if self.above_includes.contains(path.as_bytes()) => Some(false),
            _ => return None,
        };
        Some(Scope { ignore_files: scope.ignore_files.clone(), kept })
    }

    fn git_ignores(&self, path: &RelPath, is_dir: bool) -> bool {
        self.ignored.contains(path)
            && !self.above_includes.contains(path.as_bytes())
            && !self.excludes.matched_path_or_any_parents(path.as_path(), is_dir).is_whitelist()
    }

    fn is_ignored(&self, scope: &Scope, path: &RelPath, is_dir: bool) -> bool {
        let mut files =
            std::iter::successors(scope.ignore_files.as_ref(), |file| file.outer.as_ref());
        let nearest = files.find_map(|file| {
            let within = path.as_path().strip_prefix(file.dir.as_path()).ok()?;
            Some(file.patterns.matched(within, is_dir)).filter(|verdict| !verdict.is_none())
        });
        nearest.unwrap_or_else(|| self.default_excludes.matched(path.as_path(), is_dir)).is_ignore()
    }

    /// Whether `path`, or a directory above it, is out whatever any ignore file says.
    pub fn forbids(&self, path: &RelPath, is_dir: bool) -> bool {
        let mut dirs = path.as_path().ancestors().skip(1).filter(|dir| dir.file_name().is_some());
        is_reserved(path)
            || self.excludes.matched(path.as_path(), is_dir).is_ignore()
            || dirs.any(|dir| self.excludes.matched(dir, true).is_ignore())
    }

    /// Makes an untrusted listing safe. Even if its sender ignored the rules, the result has nothing
    /// that `excludes` or the reserved names rule out, and nothing below a link.
    pub fn sanitize(&self, mut tree: Tree) -> Result<Tree> {
        let mut skipped = HashSet::new();
        for (path, node) in &mut tree {
            if is_reserved(path) || self.excludes.matched(path.as_path(), node.is_dir()).is_ignore()
            {
                *node = Node::Skipped(Skip::Excluded);
            }
            if node.is_skipped() {
                skipped.insert(path.clone());
            }
        }
        if !skipped.is_empty() {
            tree.retain(|path, _| !path.ancestors().any(|dir| skipped.contains(dir)));
        }
        // Neighbours mostly share their directory, which is then looked up once.
        let mut checked = None;
        for path in tree.keys() {
            let parent = path.ancestors().last();
            if parent != checked && parent.is_some_and(|it| !tree.get(it).is_some_and(Node::is_dir))
            {
                return Err(Error::Invalid(format!(
                    "refused `{path}`, which is listed below something that is not a directory"
                )));
            }
            checked = parent;
        }
        Ok(tree)
    }
}

/// Repositories never move as files, and unfinished transfers never move at all.
fn is_reserved(path: &RelPath) -> bool {
    is_git_name(path.name()) || path.name().starts_with(STAGE_PREFIX.as_bytes())
}

/// Git skips a UTF-8 byte order mark, and knows no other encoding.
pub(crate) fn decode_ignore_file(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode_with_bom_removal(bytes).0
}

pub(crate) fn compile<'a>(
    lines: impl Iterator<Item = &'a str>,
    strict: bool,
    count: &AtomicUsize,
) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(".");
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if count.fetch_add(1, Ordering::Relaxed) >= MAX_PATTERNS {
            return Err(Error::Limit(format!("there are over {MAX_PATTERNS} exclude patterns")));
        }
        // To git, braces are ordinary characters.
        let literal = line.replace(r"\{", "{").replace(r"\}", "}");
        let added = builder.add_line(None, &literal.replace('{', r"\{").replace('}', r"\}"));
        if let (Err(fault), true) = (added, strict) {
            return Err(Error::Invalid(format!("the exclude pattern {line:?} is wrong: {fault}")));
        }
    }
    builder.build().map_err(|fault| Error::Limit(format!("the patterns are too complex: {fault}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_cannot_smuggle_in_git_or_excluded_paths_or_paths_through_a_link() {
        let path = |text: &str| RelPath::parse(text.as_bytes()).unwrap();
        let (dir, out) = (Node::Dir { mode: 0o755 }, Node::Skipped(Skip::Excluded));
        let matcher = Matcher::new(&Rules { excludes: vec!["keys".into()], ..Rules::default() });
        let matcher = matcher.unwrap();
        let listing = [".GIT", ".GIT/hooks", ".GIT/hooks/x", "keys", "keys/x"];
        let sanitized =
            matcher.sanitize(listing.map(|name| (path(name), dir.clone())).into()).unwrap();
        assert_eq!(sanitized, [(path(".GIT"), out.clone()), (path("keys"), out)].into());

        let link = Node::Symlink { target: b"/tmp"[..].into() };
        assert!(matcher.sanitize([(path("a"), link), (path("a/b"), dir)].into()).is_err());
    }
}
