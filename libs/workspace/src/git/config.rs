//! Git's settings on the host, and the files outside a working tree that they name.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::command::Git;
use crate::{RelPath, Result, patterns};

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    /// What relative paths start from.
    top: PathBuf,
    /// Weakest first.
    settings: Vec<Setting>,
}

#[derive(Clone, Debug)]
struct Setting {
    /// With its section and name in lower case.
    key: String,
    value: String,
    file: Option<PathBuf>,
}

impl Config {
    pub(super) fn read(top: &Path) -> Result<Self> {
        let listed =
            Git::new(top, &[]).args(["config", "--list", "--show-origin", "-z"]).bytes()?;
        let fields = Vec::from_iter(listed.split(|&byte| byte == 0));
        let settings = fields.as_chunks().0.iter().map(|[origin, setting]| {
            let setting = String::from_utf8_lossy(setting);
            let (key, value) = setting.split_once('\n').unwrap_or((&setting, "true"));
            let file = origin.strip_prefix(b"file:").map(|path| top.join(OsStr::from_bytes(path)));
            Setting { key: key.into(), value: value.into(), file }
        });
        Ok(Self { top: top.to_owned(), settings: settings.collect() })
    }

    /// The settings outside any repository. Without git there are none.
    pub(crate) fn global() -> Self {
        Self::read(Path::new("/")).unwrap_or_default()
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.all().filter(|(name, _)| *name == key).map(|(_, value)| value).last()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings.iter().map(|setting| (&*setting.key, &*setting.value))
    }

    /// The names of the filters that have a program.
    pub(super) fn filters(&self) -> BTreeSet<&str> {
        self.filter_commands().map(|(name, _)| name).collect()
    }

    fn filter_commands(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().filter_map(|(key, command)| {
            let (name, kind) = key.strip_prefix("filter.")?.rsplit_once('.')?;
            let is_program = matches!(kind, "clean" | "smudge" | "process") && !command.is_empty();
            is_program.then_some((name, command))
        })
    }

    /// Whether it is a partial clone, which lacks some of its history's objects.
    pub(super) fn is_partial(&self) -> bool {
        self.all().any(|(key, _)| key == "extensions.partialclone" || key.ends_with(".promisor"))
    }

    /// The user's own ignore or attributes file.
    fn user_file(&self, key: &str, default_name: &str) -> Option<PathBuf> {
        let xdg = env::var_os("XDG_CONFIG_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let default = || Some(xdg.or(expand("~/.config"))?.join("git").join(default_name));
        self.get(key).map_or_else(default, expand)
    }

    /// The lines of the user's own ignore file, which may be named from `dir`.
    pub(crate) fn global_ignore_patterns(&self, dir: &Path) -> Vec<String> {
        let file = self.user_file("core.excludesfile", "ignore");
        file.map(|file| patterns::read(&dir.join(file))).unwrap_or_default()
    }

    /// The ignore rules that are kept outside the directory `prefix`, written for the top of the
    /// working tree, weakest first.
    pub(crate) fn ignore_patterns(
        &self,
        top: &Path,
        git_dir: &Path,
        prefix: &RelPath,
    ) -> Vec<String> {
        let mut all = self.global_ignore_patterns(top);
        all.extend(patterns::read(&git_dir.join("info/exclude")));
        for dir in dirs_above(prefix) {
            let lines = patterns::read(&top.join(dir.as_path()).join(".gitignore"));
            all.extend(lines.iter().map(|pattern| patterns::to_root(pattern, &dir)));
        }
        all
    }

    pub(super) fn attributes_file(&self) -> Option<PathBuf> {
        Some(self.top.join(self.user_file("core.attributesfile", "attributes")?))
    }

    /// The attributes that reach into `prefix` from the user's own file and from directories above.
    pub(super) fn outer_attributes(&self, prefix: &RelPath) -> Vec<String> {
        let mut all = self.attributes_file().map(|file| patterns::read(&file)).unwrap_or_default();
        for dir in dirs_above(prefix) {
            for line in patterns::read(&self.top.join(dir.as_path()).join(".gitattributes")) {
                let Some((pattern, states)) = line.trim().split_once([' ', '\t']) else { continue };
                let lifted = patterns::to_root(pattern, &dir);
                if dir.is_root() && pattern.starts_with(['"', '[']) {
                    all.push(line.clone());
                } else if !patterns::to_subdir(&lifted, prefix).is_empty() {
                    all.push(format!("{} {states}", patterns::quoted(&lifted)));
                }
            }
        }
        all
    }

    /// The files that decide what git ignores or runs, each by its given path and with symlinks
    /// resolved.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let origins = self.settings.iter().filter_map(|setting| setting.file.clone());
        // An included file need not exist yet.
        let includes = self.settings.iter().filter_map(|Setting { key, value, file }| {
            let is_include = key.starts_with("include") && key.ends_with(".path");
            Some(file.as_ref().filter(|_| is_include)?.parent()?.join(expand(value)?))
        });
        // Filter commands are not parsed as shell. Each word, and each suffix after a `/`, is tried
        // as a path, since a path may follow a variable or a substitution.
        let is_separator = |c: char| c.is_whitespace() || "\"'`;&|<>(){}=".contains(c);
        let words =
            self.filter_commands().flat_map(move |(_, command)| command.split(is_separator));
        let ends = words
            .flat_map(|word| word.match_indices('/').map(|(at, _)| &word[at + 1..]).chain([word]));
        let scripts =
            ends.filter_map(expand).map(|path| self.top.join(path)).filter(|path| path.is_file());
        let ignore = self.user_file("core.excludesfile", "ignore").map(|it| self.top.join(it));
        let named: BTreeSet<_> = origins.chain(includes).chain(scripts).chain(ignore).collect();
        named.into_iter().flat_map(|path| {
            let in_real_dir = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
            [in_real_dir(), path.canonicalize().ok(), Some(path)].into_iter().flatten()
        })
    }
}

/// The top of the working tree, and each directory from there down to the one that holds `prefix`.
fn dirs_above(prefix: &RelPath) -> impl Iterator<Item = RelPath> {
    prefix.ancestors_and_self().filter(|path| !path.is_root()).map(|path| path.parent())
}

fn expand(path: &str) -> Option<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Some(env::home_dir()?.join(rest)),
        None => (!path.is_empty()).then(|| path.into()),
    }
}
