//! The part of the baseline that is about one repository. Paths are from the repository's top.

use std::collections::BTreeSet;

use crate::RelPath;

/// Where a repository's `HEAD` stands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Position {
    /// The commit, or nothing on a branch that has none yet.
    pub(super) head: String,
    /// The branch's full ref, or nothing if `HEAD` is detached.
    pub(super) branch: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RepoBaseline {
    /// Where `HEAD` was on both sides after the last sync.
    pub(super) position: Position,
    /// The last push could not move the sandbox there, so the next one tries again.
    pub(super) is_pending: bool,
    /// The caller's patterns when the history was sent.
    pub(super) excludes: Vec<String>,
    /// The paths whose content was left out of that history.
    pub(super) withheld: BTreeSet<RelPath>,
    /// The withheld blobs that the sandbox's git replaces with the empty blob.
    pub(super) blanked: BTreeSet<String>,
    pub(super) masks: Masks,
    /// The blobs that were staged on the host at the last push.
    pub(super) staged: BTreeSet<String>,
    /// The digest of the setup files that were last sent, so that the same ones are not sent again.
    pub(super) digest: Vec<u8>,
}

/// The paths that git in the sandbox would call changed, though git on the host does not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Masks {
    /// A filter turns the pushed content of these into their blobs, and back.
    pub(super) pinned: BTreeSet<RelPath>,
    /// These differ in more than content, and are assumed to be unchanged.
    pub(super) assumed: BTreeSet<RelPath>,
    /// These would be untracked.
    pub(super) ignored: BTreeSet<RelPath>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StoredRepoBaseline {
    #[prost(string, tag = 1)]
    head: String,
    #[prost(string, tag = 2)]
    branch: String,
    #[prost(bytes = "vec", tag = 3)]
    top: Vec<u8>,
    #[prost(string, repeated, tag = 4)]
    excludes: Vec<String>,
    #[prost(bytes = "vec", repeated, tag = 5)]
    withheld: Vec<Vec<u8>>,
    #[prost(string, repeated, tag = 6)]
    blanked: Vec<String>,
    #[prost(bytes = "vec", repeated, tag = 7)]
    pinned: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = 8)]
    assumed: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = 9)]
    ignored: Vec<Vec<u8>>,
    #[prost(string, repeated, tag = 10)]
    staged: Vec<String>,
    #[prost(bytes = "vec", tag = 11)]
    digest: Vec<u8>,
    #[prost(bool, tag = 12)]
    is_pending: bool,
}

impl RepoBaseline {
    /// Records that `HEAD` is at `position` on both sides.
    pub(super) fn set_position(&mut self, position: Position) {
        (self.position, self.is_pending) = (position, false);
    }

    pub(crate) fn store(&self, top: &RelPath) -> StoredRepoBaseline {
        let paths = |set: &BTreeSet<RelPath>| set.iter().map(|it| it.as_bytes().into()).collect();
        StoredRepoBaseline {
            head: self.position.head.clone(),
            branch: self.position.branch.clone(),
            top: top.as_bytes().into(),
            excludes: self.excludes.clone(),
            withheld: paths(&self.withheld),
            blanked: self.blanked.iter().cloned().collect(),
            pinned: paths(&self.masks.pinned),
            assumed: paths(&self.masks.assumed),
            ignored: paths(&self.masks.ignored),
            staged: self.staged.iter().cloned().collect(),
            digest: self.digest.clone(),
            is_pending: self.is_pending,
        }
    }
}

impl StoredRepoBaseline {
    pub(crate) fn load(self) -> Option<(RelPath, RepoBaseline)> {
        let paths = |list: Vec<Vec<u8>>| -> Option<_> {
            list.iter().map(|path| RelPath::parse(path).ok()).collect()
        };
        let repo = RepoBaseline {
            position: Position { head: self.head, branch: self.branch },
            excludes: self.excludes,
            withheld: paths(self.withheld)?,
            blanked: self.blanked.into_iter().collect(),
            masks: Masks {
                pinned: paths(self.pinned)?,
                assumed: paths(self.assumed)?,
                ignored: paths(self.ignored)?,
            },
            staged: self.staged.into_iter().collect(),
            digest: self.digest,
            is_pending: self.is_pending,
        };
        Some((RelPath::parse(&self.top).ok()?, repo))
    }
}
