//! Git names a path from the top of its repository, and a sync from the root of the workspace.

use crate::{RelPath, Result};

/// Where a repository is, relative to the workspace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    /// The workspace's root from the repository's top, if the workspace is only a part of it.
    pub(crate) prefix: RelPath,
    /// The repository's top from the workspace's root, if it is nested.
    pub(crate) within: RelPath,
    pub(crate) is_nested: bool,
}

impl Location {
    /// The repository that the workspace is, or is part of.
    pub(crate) fn outermost(prefix: RelPath) -> Self {
        Self { prefix, within: RelPath::default(), is_nested: false }
    }

    /// A submodule, or any other repository inside the workspace.
    pub(crate) fn nested(within: RelPath) -> Self {
        Self { prefix: RelPath::default(), within, is_nested: true }
    }

    /// The workspace's name for one of git's paths. `None` if that is outside it.
    pub(crate) fn locate(&self, path: &RelPath) -> Option<RelPath> {
        self.within.join(path.strip_prefix(&self.prefix)?.as_bytes()).ok()
    }

    /// The repository's top in a sandbox that has the workspace at `directory`.
    pub(crate) fn top_in_sandbox(&self, directory: &RelPath) -> Result<RelPath> {
        if self.is_nested { directory.join(self.within.as_bytes()) } else { Ok(RelPath::default()) }
    }
}
