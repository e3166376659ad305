//! Conversions to and from the public API's messages.

use leasehold_proto::v1::{ErrorReason, ExcludeRules, FileChange, FileEntry};

use crate::{Change, Entry, Error, Node, RelPath, Result, Rules};

impl From<Entry> for FileEntry {
    fn from(Entry { path, kind, mode, size, sha256, target }: Entry) -> Self {
        let (path, sha256, target) = (path.into(), sha256.into(), target.into());
        Self { path, kind, mode, size, sha256, target, pristine: false }
    }
}

impl From<FileEntry> for Entry {
    fn from(FileEntry { path, kind, mode, size, sha256, target, .. }: FileEntry) -> Self {
        Self { path: path.into(), kind, mode, size, sha256: sha256.into(), target: target.into() }
    }
}

impl From<&Change> for FileChange {
    fn from(Change { path, before, after }: &Change) -> Self {
        let entry = |node: &Node| Entry::new(&RelPath::default(), node).into();
        let (before, after) = (before.as_ref().map(entry), after.as_ref().map(entry));
        Self { path: path.as_bytes().to_vec().into(), before, after }
    }
}

impl TryFrom<FileChange> for Change {
    type Error = Error;

    fn try_from(FileChange { path, before, after }: FileChange) -> Result<Self> {
        let node = |entry| Ok(Entry::from(FileEntry { path: path.clone(), ..entry }).parse()?.1);
        let (before, after) = (before.map(node).transpose()?, after.map(node).transpose()?);
        Ok(Self { path: RelPath::parse_entry(&path)?, before, after })
    }
}

impl TryFrom<ExcludeRules> for Rules {
    type Error = Error;

    fn try_from(rules: ExcludeRules) -> Result<Self> {
        let ExcludeRules { excludes, includes, use_ignore_files, default_excludes } = rules;
        let includes = includes.iter().map(|it| RelPath::parse_entry(it)).collect::<Result<_>>()?;
        Ok(Self { excludes, includes, use_ignore_files, default_excludes, ignored: Vec::new() })
    }
}

impl Error {
    /// The reason that a caller is given.
    pub fn reason(&self) -> ErrorReason {
        match self {
            Self::Invalid(_) => ErrorReason::InvalidArgument,
            Self::Limit(_) => ErrorReason::SyncLimitExceeded,
            Self::NotFound(_) => ErrorReason::FileNotFound,
            Self::Incomplete => ErrorReason::TransferIncomplete,
            Self::Failed(_) => ErrorReason::FileError,
        }
    }
}
