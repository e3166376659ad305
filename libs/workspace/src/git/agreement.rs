//! What the baseline remembers of one repository. Paths are from the repository's top.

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
pub(crate) struct Agreement {
    /// Where both sides last stood.
    pub(super) position: Position,
    /// The last push could not move the sandbox there, so the next one tries again.
    pub(super) is_owed: bool,
    /// The caller's patterns when the history was sent.
    pub(super) excludes: Vec<String>,
    /// The paths whose content was left out of that history.
    pub(super) withheld: BTreeSet<RelPath>,
    /// The withheld blobs that the sandbox reads as empty.
    pub(super) blanked: BTreeSet<String>,
    pub(super) masks: Masks,
    /// The blobs that were staged on the host at the last push.
    pub(super) staged: BTreeSet<String>,
    /// Of what the last push told the sandbox's git, so that it is not told again.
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
pub(crate) struct StoredAgreement {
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
    is_owed: bool,
}

impl Agreement {
    /// Both sides stand at `position`.
    pub(super) fn arrive(&mut self, position: Position) {
        (self.position, self.is_owed) = (position, false);
    }

    pub(crate) fn store(&self, top: &RelPath) -> StoredAgreement {
        let paths = |set: &BTreeSet<RelPath>| set.iter().map(|it| it.as_bytes().into()).collect();
        StoredAgreement {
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
            is_owed: self.is_owed,
        }
    }
}

impl StoredAgreement {
    pub(crate) fn load(self) -> Option<(RelPath, Agreement)> {
        let paths = |list: Vec<Vec<u8>>| -> Option<_> {
            list.iter().map(|path| RelPath::parse(path).ok()).collect()
        };
        let agreement = Agreement {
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
            is_owed: self.is_owed,
        };
        Some((RelPath::parse(&self.top).ok()?, agreement))
    }
}
