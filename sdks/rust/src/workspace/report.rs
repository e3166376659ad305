//! What a push or a pull did, or in a dry run would do.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use leasehold_proto::v1::Lease;
use leasehold_workspace::git::Received;
use leasehold_workspace::{Action, ConflictCause, Node, RelPath, Skip, Step, Tree};

use super::SyncError;

/// The outcome of a push.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Pushed {
    /// The workspace, if one was named.
    pub workspace: Option<Staged>,
    /// Each asset, by its name.
    pub assets: BTreeMap<String, Staged>,
    /// Each source, or why it failed, by its id.
    pub sources: BTreeMap<String, Result<Staged, SyncError>>,
}

/// One tree in a sandbox.
#[derive(Debug)]
#[non_exhaustive]
pub struct Staged {
    /// Its absolute path there.
    pub directory: String,
    /// What it took to get there.
    pub changes: Changes,
}

impl Staged {
    pub(super) fn at(lease: &Lease, directory: &RelPath, changes: Changes) -> Self {
        let mut path = Path::new(&lease.work_dir).to_owned();
        path.extend(directory.as_path());
        Self { directory: path.to_string_lossy().into_owned(), changes }
    }
}

/// The outcome of a pull.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// What became of the files.
    pub changes: Changes,
    /// What became of the commits. The files come back even if these cannot.
    pub commits: Result<Received, SyncError>,
    /// The same for each submodule or other repository inside the workspace that had commits.
    pub nested: BTreeMap<RelPath, Result<Received, SyncError>>,
}

impl Pulled {
    /// Whether all the sandbox's work is now on the host, in place or as a conflict's copy. If not,
    /// releasing the lease would lose some.
    pub fn is_complete(&self) -> bool {
        self.commits.is_ok()
            && self.nested.values().all(Result::is_ok)
            && !self.changes.notices.iter().any(Notice::leaves_work_behind)
    }
}

/// What moved between two trees.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// What was created, replaced or given a new mode.
    pub written: Vec<RelPath>,
    /// What was removed.
    pub deleted: Vec<RelPath>,
    /// Where the two sides disagree. The receiving side's version is still in place.
    pub conflicts: Vec<Conflict>,
    /// What the sending side has that the exclude rules leave out.
    pub excluded: Vec<RelPath>,
    /// Whatever else a person should know.
    pub notices: Vec<Notice>,
    /// The size of the files whose content moved.
    pub bytes: u64,
}

/// A path on which the host and the sandbox disagree.
#[derive(Debug)]
#[non_exhaustive]
pub struct Conflict {
    /// The path.
    pub path: RelPath,
    /// How they disagree.
    pub kind: ConflictKind,
    /// Where a pull has put the sandbox's version.
    pub saved_as: Option<RelPath>,
}

/// How the host and the sandbox disagree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConflictKind {
    /// Each has put something else there.
    BothChanged,
    /// The host deleted what the sandbox changed.
    DeletedOnHost,
    /// The sandbox deleted what the host changed.
    DeletedInSandbox,
    /// The sandbox's ignore file or commit would let a push send what the host ignores.
    WouldExpose,
    /// The sandbox changed a file from which git on the host takes settings, or that it runs.
    GitSettings,
}

impl ConflictKind {
    /// Its name for programs, such as `BOTH_CHANGED`.
    pub fn name(self) -> &'static str {
        match self {
            Self::BothChanged => "BOTH_CHANGED",
            Self::DeletedOnHost => "DELETED_ON_HOST",
            Self::DeletedInSandbox => "DELETED_IN_SANDBOX",
            Self::WouldExpose => "WOULD_EXPOSE",
            Self::GitSettings => "GIT_SETTINGS",
        }
    }
}

/// Something that did not go the usual way.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// A socket, a pipe or a device was skipped.
    Special(RelPath),
    /// A file or a directory could not be read, and was skipped.
    Unreadable(RelPath),
    /// A symlink of the sandbox was refused, as it could lead out of the workspace.
    OutwardLink(RelPath),
    /// The host's file system refused the sandbox's change, for this reason.
    Unwritten(RelPath, String),
    /// The sandbox has written a file outside the workspace. The path is from its work directory.
    Outside(RelPath),
    /// A command that is still running in the sandbox removed or renamed this file during the pull.
    Vanished(RelPath),
    /// The sandbox was recovered from a failure, so the baseline was set aside.
    Recovered,
    /// Only files were pushed, as the sandbox has no git.
    NoGit,
    /// The sandbox's branch was left alone, as it has commits that were not pulled, or is in a merge.
    SandboxAhead,
    /// In a dry run: there are commits to move.
    CommitsPending,
}

impl Notice {
    /// In a pull: whether it tells of work that only the sandbox has.
    pub fn leaves_work_behind(&self) -> bool {
        matches!(
            self,
            Self::Unreadable(_) | Self::OutwardLink(_) | Self::Unwritten(..) | Self::Outside(_)
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Push,
    Pull,
}

impl Changes {
    pub(super) fn note_skipped(&mut self, source: &Tree) {
        for (path, node) in source {
            match node {
                Node::Skipped(Skip::Excluded)
                    if !matches!(path.name(), b".git" | b".leasehold") =>
                {
                    self.excluded.push(path.clone());
                }
                Node::Skipped(Skip::Special) => self.notices.push(Notice::Special(path.clone())),
                Node::Skipped(Skip::Unreadable) => {
                    self.notices.push(Notice::Unreadable(path.clone()));
                }
                _ => {}
            }
        }
    }

    pub(super) fn note(&mut self, step: &Step, direction: Direction, saved_as: Option<RelPath>) {
        let path = step.path.clone();
        match &step.action {
            Action::Keep => {}
            Action::Delete => self.deleted.push(path),
            Action::SetMode(_) => self.written.push(path),
            Action::Put(node) => {
                self.bytes += node.size();
                self.written.push(path);
            }
            Action::Conflict(cause) => {
                let kind = match (cause, direction) {
                    (ConflictCause::BothChanged, _) => ConflictKind::BothChanged,
                    (ConflictCause::Exposes, _) => ConflictKind::WouldExpose,
                    (ConflictCause::GitSettings, _) => ConflictKind::GitSettings,
                    (ConflictCause::DeletedInSource, Direction::Push)
                    | (ConflictCause::DeletedInDest, Direction::Pull) => {
                        ConflictKind::DeletedOnHost
                    }
                    _ => ConflictKind::DeletedInSandbox,
                };
                if direction == Direction::Pull {
                    self.bytes += step.download().map_or(0, Node::size);
                }
                self.conflicts.push(Conflict { path, kind, saved_as });
            }
        }
    }
}

impl fmt::Display for ConflictKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BothChanged => "changed on both sides",
            Self::DeletedOnHost => "deleted on the host and changed in the sandbox",
            Self::DeletedInSandbox => "deleted in the sandbox and changed on the host",
            Self::WouldExpose => {
                "refused, since a push would then send what is ignored on the host"
            }
            Self::GitSettings => "refused, since git on the host runs it or takes settings from it",
        })
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Special(path) => write!(f, "skipped {path}: it is a socket, a pipe or a device"),
            Self::Unreadable(path) => write!(f, "skipped {path}: it cannot be read"),
            Self::OutwardLink(path) => {
                write!(f, "refused {path}: the symlink could lead out of the workspace")
            }
            Self::Unwritten(path, why) => write!(f, "skipped {path}: {why}"),
            Self::Outside(path) => {
                write!(f, "left {path} in the sandbox: it is outside the directory that was pushed")
            }
            Self::Vanished(path) => {
                write!(f, "skipped {path}: something in the sandbox has just removed or renamed it")
            }
            Self::Recovered => f.write_str(
                "the sandbox was recovered from a failure and may have lost writes, so nothing is \
                 deleted and whatever differs is a conflict",
            ),
            Self::NoGit => f.write_str("git cannot run in the sandbox, so only files went in"),
            Self::SandboxAhead => f.write_str(
                "the sandbox has commits or staged work that were not pulled, or is in the middle of a \
                 merge, so its branch stays; the host's commit is there as refs/leasehold/host",
            ),
            Self::CommitsPending => f.write_str("commits would move too"),
        }
    }
}
