//! The directory on the host: its repositories, and the rules for what may leave it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::git::{Config, Location, Repo};
use crate::limits::MAX_REPOSITORIES;
use crate::tree::repositories;
use crate::{
    Dir, Error, HashCache, RESERVED_FOLDERS, RelPath, Result, Rules, Tree, is_excluded, patterns,
    scan,
};

/// A directory to push, or to pull into.
pub struct Workspace {
    pub(crate) path: PathBuf,
    /// The directory.
    pub root: Dir,
    /// What a push leaves out. Nothing from a sandbox has a part in these.
    pub rules: Rules,
    /// Git's settings for the directory.
    pub(crate) config: Config,
    /// The repository that it is or is part of, and after a scan those inside it. Outermost first.
    pub(crate) repos: Vec<Repo>,
    /// The dependency folders that are left out.
    pub(crate) folders: Vec<String>,
    /// The caller's own patterns.
    pub(crate) excludes: Vec<String>,
    /// The ignore rules that are kept above the directory, written for its repository's top.
    pub(crate) outer_patterns: Vec<String>,
}

impl Workspace {
    /// Opens the canonical path `path`. Unless it `needs_git`, a repository that git cannot read
    /// counts for its ignore files alone.
    pub fn open(
        path: &Path,
        folders: &[&str],
        excludes: &[String],
        needs_git: bool,
    ) -> Result<Self> {
        let owned = |patterns: &[&str]| Vec::from_iter(patterns.iter().map(ToString::to_string));
        let mut workspace = Self {
            path: path.to_owned(),
            root: Dir::open(path)?,
            rules: Rules {
                excludes: [&owned(RESERVED_FOLDERS), excludes].concat(),
                use_ignore_files: true,
                default_excludes: owned(folders),
                ..Rules::default()
            },
            config: Config::default(),
            repos: Vec::new(),
            folders: owned(folders),
            excludes: excludes.to_vec(),
            outer_patterns: Vec::new(),
        };
        let Some((top, prefix)) = Repo::enclosing(path)? else {
            workspace.config = Config::global();
            workspace.rules.default_excludes.extend(workspace.config.global_ignore_patterns(path));
            return Ok(workspace);
        };
        match Repo::open(top, Location::outermost(prefix.clone())) {
            Ok(repo) => workspace.add_enclosing_repo(repo)?,
            Err(error) if needs_git => {
                return Err(Error::Failed(format!("{error}; --no-git moves only files")));
            }
            Err(_) => {
                workspace.config = Config::global();
                let patterns = workspace.config.ignore_patterns(top, &top.join(".git"), &prefix);
                workspace.inherit_patterns(patterns, &prefix);
            }
        }
        Ok(workspace)
    }

    /// Adds the repository that contains the directory, and its ignore rules.
    fn add_enclosing_repo(&mut self, repo: Repo) -> Result<()> {
        let (prefix, ignored) = (repo.location.prefix.clone(), repo.ignored()?);
        let is_ignored = ignored.iter().any(|path| prefix.starts_with(path));
        // A directory in which git tracks nothing is not part of the repository around it.
        let is_part = prefix.is_root() || !repo.tracked(&[])?.is_empty();
        let mut patterns = repo.ignore_patterns();
        if is_ignored && !is_part {
            // The user named an ignored directory, so drop the patterns that ignore it and keep the
            // others.
            patterns.retain(|pattern| !patterns::matches_above(pattern, &prefix));
        }
        self.config = repo.config.clone();
        self.inherit_patterns(patterns, &prefix);
        self.rules.ignored.extend(ignored.iter().filter_map(|path| repo.location.locate(path)));
        if is_part {
            let folders = self.folders.iter().map(|pattern| format!("--exclude={pattern}"));
            let options = ["--ignored", "--exclude-standard"].map(String::from);
            for (path, is_dir) in
                repo.tracked(&Vec::from_iter(options.into_iter().chain(folders)))?
            {
                self.rules.include(&path, is_dir);
            }
            self.repos.push(repo);
        }
        Ok(())
    }

    fn inherit_patterns(&mut self, patterns: Vec<String>, prefix: &RelPath) {
        self.rules
            .default_excludes
            .extend(patterns.iter().flat_map(|it| patterns::to_subdir(it, prefix)));
        self.outer_patterns = patterns;
    }

    /// Where the directory is in its repository, if it is part of one.
    pub fn prefix(&self) -> Option<&RelPath> {
        self.repos.first().filter(|repo| !repo.location.is_nested).map(|repo| &repo.location.prefix)
    }

    /// Scans what a push may send. Each repository that turns up adds its own rules.
    pub fn scan(&mut self, hashes: &mut HashCache) -> Result<Tree> {
        let mut seen = BTreeSet::from([RelPath::default()]);
        loop {
            let tree = scan(&self.root, &self.rules, hashes)?;
            let mut has_new_rules = false;
            for within in repositories(&tree).filter(|dir| seen.insert(dir.clone())) {
                let top = self.path.join(within.as_path());
                // What git does not take for a repository is just files.
                let Ok(repo) = Repo::open(&top, Location::nested(within)) else { continue };
                has_new_rules |= self.add_nested_repo(repo, &tree)?;
            }
            if !has_new_rules {
                self.repos.sort_by(|a, b| a.location.within.cmp(&b.location.within));
                return Ok(tree);
            }
        }
    }

    /// Adds a nested repository, and returns whether its rules change `tree`.
    fn add_nested_repo(&mut self, repo: Repo, tree: &Tree) -> Result<bool> {
        if self.repos.len() >= MAX_REPOSITORIES {
            return Err(Error::Limit(format!("there are over {MAX_REPOSITORIES} repositories")));
        }
        let within = &repo.location.within;
        let own = repo.ignore_patterns().into_iter().filter(|it| !self.outer_patterns.contains(it));
        self.rules.default_excludes.extend(own.map(|pattern| patterns::to_root(&pattern, within)));

        let ignored =
            Vec::from_iter(repo.ignored()?.iter().filter_map(|it| repo.location.locate(it)));
        let mut differs = ignored.iter().any(|path| !is_excluded(tree, path));
        self.rules.ignored.extend(ignored);
        let mut rescued = repo.tracked(&[])?;
        // The patterns that were just added must not drop a tracked file either.
        let mut ignored_too = repo.tracked(&["--ignored".into(), "--exclude-standard".into()])?;
        rescued.retain(|(path, _)| is_excluded(tree, path));
        differs |= !rescued.is_empty();
        rescued.append(&mut ignored_too);
        rescued.iter().for_each(|(path, is_dir)| self.rules.include(path, *is_dir));
        self.repos.push(repo);
        Ok(differs)
    }

    /// The rules for a scan of the sandbox's work directory that leaves out the workspace, which is
    /// at `directory` there.
    pub fn rules_outside(&self, directory: &RelPath) -> Rules {
        Rules {
            excludes: [self.rules.excludes.clone(), vec![patterns::literal(directory)]].concat(),
            use_ignore_files: true,
            default_excludes: [&self.folders[..], &self.outer_patterns].concat(),
            ..Rules::default()
        }
    }
}
