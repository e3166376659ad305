//! Git LFS on the host: its pointers, and its store. The program git-lfs is not run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use super::Repo;
use super::objects::Reader;
use super::sandbox::is_id;
use crate::error::Context;
use crate::swap::Swapper;
use crate::{Baseline, Node, RelPath, Result, Stage, Workspace};

const MAX_POINTER_BYTES: u64 = 1024;

/// Replaces the LFS pointers among `written` with their content, where the host has it. A sandbox has
/// only the objects that were checked out, so checking out another version there leaves a pointer.
pub fn fill_pointers(
    workspace: &Workspace,
    baseline: &Baseline,
    written: &[RelPath],
) -> Result<()> {
    for path in written {
        let Some(node @ Node::File { size: ..=MAX_POINTER_BYTES, mode, .. }) =
            baseline.files().get(path)
        else {
            continue;
        };
        let repo = workspace.repos.iter().rfind(|repo| path.starts_with(&repo.location.within));
        let Some(repo) = repo.filter(|repo| repo.config.filters().contains("lfs")) else {
            continue;
        };
        let parent = workspace.root.descend(&path.parent())?;
        let open_object = || {
            let (mut text, (file, _)) = (Vec::new(), parent.open_file(path.name()).ok()?);
            file.take(MAX_POINTER_BYTES).read_to_end(&mut text).ok()?;
            let object = object_path(pointer_oid(&text)?).ok()?;
            let name = repo
                .location
                .prefix
                .join(path.strip_prefix(&repo.location.within)?.as_bytes())
                .ok()?;
            let filters = repo.filters([&name]).ok()?;
            File::open(repo.lfs_store().join(object.as_path()))
                .ok()
                .filter(|_| filters.values().eq(["lfs"]))
        };
        let Some(mut object) = open_object() else { continue };
        let stage = Stage::new(&parent)?;
        let mut content = stage.dir.create_file(b"content", *mode).context("write", path)?;
        io::copy(&mut object, &mut content).context("write", path)?;
        Swapper::new(stage).put(b"content", &parent, path, Some(node))?;
    }
    Ok(())
}

/// The id of the object that `text` points to, if it is a pointer.
fn pointer_oid(text: &[u8]) -> Option<&str> {
    let text = str::from_utf8(text).ok().filter(|it| it.starts_with("version https://"))?;
    text.lines().find_map(|line| line.strip_prefix("oid sha256:")).filter(|oid| is_id(oid))
}

/// Where an object is in a store. `oid` is well-formed.
pub(super) fn object_path(oid: &str) -> Result<RelPath> {
    RelPath::parse(format!("{}/{}/{oid}", &oid[..2], &oid[2..4]).as_bytes())
}

impl Repo {
    pub(super) fn lfs_store(&self) -> PathBuf {
        self.git_dir.join(self.config.get("lfs.storage").unwrap_or("lfs")).join("objects")
    }

    /// Those of `ids` that are LFS pointers, and what each points to.
    pub(super) fn lfs_pointers<'a>(
        &self,
        ids: impl Iterator<Item = &'a str>,
    ) -> Result<BTreeMap<String, String>> {
        let sizes = self.git(["cat-file", "--batch-check"]).lines(ids).text()?;
        let (mut reader, mut pointers) = (Reader::new(self)?, BTreeMap::new());
        for (id, size) in sizes.lines().filter_map(|line| line.split_once(" blob ")) {
            if size.parse().is_ok_and(|size: u64| size <= MAX_POINTER_BYTES) {
                let content = reader.read(id).context("read git's blob", id)?;
                pointers.extend(pointer_oid(&content).map(|oid| (id.to_owned(), oid.to_owned())));
            }
        }
        Ok(pointers)
    }
}
