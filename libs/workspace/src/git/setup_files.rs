//! The files from which `sandbox.sh install` sets up a repository, apart from its pack.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::mask::{Checkout, Pin};
use super::{Repo, RepoBaseline};
use crate::error::Context;
use crate::{RESERVED_FOLDERS, RelPath, Result, STAGE_PREFIX, patterns};

/// The settings that affect how git converts a file on commit, with their defaults. Masks alone keep
/// a checkout clean, but without these an edit in the sandbox would be committed differently.
const CONVERSIONS: [(&str, &str); 4] = [
    ("core.autocrlf", "false"),
    ("core.eol", "native"),
    ("core.filemode", "true"),
    ("core.symlinks", "true"),
];

/// The remote that git in the sandbox says it cannot reach, when asked for a withheld blob.
const PROMISOR: &str = "left-on-the-host";

/// Files by their names.
pub(super) struct SetupFiles(BTreeMap<String, Vec<u8>>);

impl SetupFiles {
    /// All that describes the checkout.
    pub(super) fn new(checkout: &Checkout, synced: &RepoBaseline) -> Result<Self> {
        let (repo, masks) = (checkout.repo, &synced.masks);
        let absent = &checkout.absent() | &synced.withheld;
        let [mut skipped, assumed] = repo.marked()?;
        skipped.retain(|path| !path.ancestors_and_self().any(|it| absent.contains(&it)));
        let pin = |path| {
            let pattern = patterns::quoted(&patterns::literal(path));
            format!("{pattern} filter=leasehold -text -ident !working-tree-encoding")
        };
        let attributes = patterns::read(&repo.git_dir.join("info/attributes"));
        let files = [
            ("filter.sh", include_bytes!("filter.sh").to_vec()),
            ("config", lines(settings(repo, synced))),
            ("shallow", fs::read(repo.git_dir.join("shallow")).unwrap_or_default()),
            (
                "exclude",
                [lines(ignore_patterns(repo, &synced.excludes)), literals(&masks.ignored)].concat(),
            ),
            ("outer-attributes", lines(repo.config.outer_attributes(&repo.location.prefix))),
            ("attributes", lines(attributes.into_iter().chain(masks.pinned.iter().map(pin)))),
            ("absent", literals(&absent)),
            ("skipped", literals(&skipped)),
            ("assumed", literals(&(&assumed | &masks.assumed))),
        ];
        let lfs = repo.config.filters().contains("lfs").then_some(("lfs", Vec::new()));
        Ok(Self(files.into_iter().chain(lfs).map(|(name, bytes)| (name.into(), bytes)).collect()))
    }

    pub(super) fn digest(&self) -> Vec<u8> {
        let parts =
            self.0.iter().map(|(name, bytes)| [Sha256::digest(name), Sha256::digest(bytes)]);
        parts.flatten().fold(Sha256::new(), Sha256::chain_update).finalize().to_vec()
    }

    /// Writes it to `dir`, with pins and with commands for `git update-ref --stdin`.
    pub(super) fn write(
        mut self,
        dir: &Path,
        pins: &BTreeMap<RelPath, Pin>,
        refs: &[String],
    ) -> Result<()> {
        for (path, Pin { pushed, entry }) in pins {
            let name = format!("pins/{}", hex::encode(Sha256::digest(path.as_bytes())));
            self.0.insert(name, lines([format!("{} {}", hex::encode(pushed), entry.id)]));
        }
        let entries = pins.iter().flat_map(|(path, pin)| pin.entry.index_info(path));
        self.0.insert("entries".into(), entries.collect());
        self.0.insert("refs".into(), lines(refs.iter().cloned()));
        fs::create_dir(dir.join("pins")).context("write in", dir.display())?;
        let write =
            |(name, bytes)| fs::write(dir.join(name), bytes).context("write in", dir.display());
        self.0.into_iter().try_for_each(write)
    }
}

/// The git config for the sandbox, as lines of key, tab and value. No setting names a program or a
/// file.
fn settings(repo: &Repo, synced: &RepoBaseline) -> Vec<String> {
    let conversions =
        CONVERSIONS.map(|(key, default)| (key, repo.config.get(key).unwrap_or(default)));
    let hides_changes = |(key, _): &(&str, _)| {
        matches!(*key, "status.showuntrackedfiles" | "diff.ignoresubmodules")
            || (key.starts_with("submodule.") && key.ends_with(".ignore"))
    };
    let mut all =
        Vec::from_iter(conversions.into_iter().chain(repo.config.all().filter(hides_changes)));
    // Their URLs stay on the host, and without one a submodule would count as not checked out.
    if repo.top.join(".gitmodules").exists() {
        all.push(("submodule.active", "."));
    }
    if repo.config.is_partial() || !synced.withheld.is_empty() {
        all.extend([("core.repositoryformatversion", "1"), ("extensions.partialclone", PROMISOR)]);
    }
    all.retain(|(key, value)| !key.contains(char::is_control) && !value.contains(char::is_control));
    all.into_iter().map(|(key, value)| format!("{key}\t{value}")).collect()
}

/// The ignore rules that are not in pushed files, except those about the contents of sibling
/// directories.
fn ignore_patterns(repo: &Repo, excludes: &[String]) -> impl Iterator<Item = String> {
    let dirs =
        Vec::from_iter(repo.location.prefix.ancestors_and_self().chain([RelPath::default()]));
    let mut all = repo.ignore_patterns();
    all.retain(|pattern| {
        let is_direct = |it: &String| !it.trim_start_matches('!').trim_matches('/').contains('/');
        !patterns::to_subdir(pattern, &repo.location.prefix).is_empty()
            || dirs.iter().any(|dir| patterns::to_subdir(pattern, dir).iter().any(is_direct))
    });
    let reserved = RESERVED_FOLDERS.iter().map(ToString::to_string);
    // What never comes back as a file should not be swept into a commit.
    let excludes =
        excludes.iter().flat_map(|pattern| patterns::to_subdir(pattern, &repo.location.within));
    let excludes = excludes.map(|pattern| patterns::to_root(&pattern, &repo.location.prefix));
    excludes.chain(all).chain(reserved).chain([format!("{STAGE_PREFIX}*")])
}

fn literals(paths: &BTreeSet<RelPath>) -> Vec<u8> {
    lines(paths.iter().map(patterns::literal))
}

fn lines(lines: impl IntoIterator<Item = String>) -> Vec<u8> {
    lines.into_iter().flat_map(|line| (line + "\n").into_bytes()).collect()
}
