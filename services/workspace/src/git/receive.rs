//! Brings a sandbox's commits to the host, after its files.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use super::repo::{paths_below, run, run_with};
use super::{Position, Repo, Sandbox};
use crate::Result;
use crate::error::Doing;

/// Where [`PACK_SCRIPT`] leaves its pack, from the work directory.
pub const PACK: &str = ".git/leasehold.pack";

/// A script for `sh -c`, in the work directory, that reads a [`Fetch`]'s revisions. Its argument is
/// a commit that the host has, and that the sandbox may have dropped.
pub const PACK_SCRIPT: &str = r#"
export GIT_DIR=.git
{ cat; ! git cat-file -e "$1" 2>/dev/null || echo "^$1"; } |
    git pack-objects --quiet --revs --stdout --delta-base-offset >.git/leasehold.pack
"#;

/// The objects that the host lacks.
#[derive(Debug)]
pub struct Fetch {
    /// The input of [`PACK_SCRIPT`].
    pub revisions: String,
    /// Its argument.
    pub base: String,
}

/// What became of a sandbox's commits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The refs under `refs/leasehold/` that were made or moved.
    pub refs: Vec<String>,
    /// What became of the host's branch.
    pub branch: Branch,
}

/// What became of the host's branch, or of its detached `HEAD`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Branch {
    /// The sandbox has nothing new on it.
    #[default]
    Unchanged,
    /// It now stands at this commit.
    FastForwarded(String),
    /// The sandbox has commits for it, but it stays where it was, for this reason.
    Stayed(&'static str),
}

impl Repo {
    /// `None` if the host has every object that the sandbox's refs name.
    pub fn missing(&self, sandbox: &Sandbox, agreed: Option<&Position>) -> Result<Option<Fetch>> {
        let base = agreed.map(|agreed| &agreed.head).filter(|head| !head.is_empty());
        let known = self.known(sandbox.refs.values().chain(base))?;
        let line = |id: &String| format!("{}{id}\n", if known.contains(id) { "^" } else { "" });
        Ok(sandbox.refs.values().any(|id| !known.contains(id)).then(|| Fetch {
            revisions: sandbox.refs.values().map(line).collect(),
            base: base.filter(|id| known.contains(*id)).cloned().unwrap_or_default(),
        }))
    }

    /// Adds a sandbox's pack, unless an object in it is malformed, names a `.git`, or refers to one
    /// that is missing.
    pub fn add_pack(&self, pack: &Path) -> Result<()> {
        let mut command = self.git(&["index-pack", "--stdin", "--strict"]);
        command.stdin(File::open(pack).doing("read", pack.display())?);
        run(command).map(drop)
    }

    /// Records the sandbox's refs under `refs/leasehold/<name>/`, and fast-forwards the host's branch
    /// if it still stands where the two `agreed`, which is then brought up to date.
    pub fn receive(
        &self,
        sandbox: &Sandbox,
        name: &str,
        agreed: &mut Option<Position>,
    ) -> Result<Received> {
        let refs = self.record(sandbox, &format!("refs/leasehold/{name}"), agreed.as_ref())?;
        let branch = match agreed {
            Some(agreed) => self.fast_forward(sandbox, agreed)?,
            None => Branch::Unchanged,
        };
        Ok(Received { refs, branch })
    }

    fn record(
        &self,
        sandbox: &Sandbox,
        home: &str,
        agreed: Option<&Position>,
    ) -> Result<Vec<String>> {
        let ours = self.refs(&["refs/heads", "refs/tags", home])?;
        let mut updates = BTreeMap::new();
        for (name, id) in &sandbox.refs {
            let to = format!("{home}/{}", name.trim_start_matches("refs/"));
            let is_old = ours.get(name) == Some(id)
                || ours.get(&to) == Some(id)
                || agreed.is_some_and(|agreed| agreed.head == *id);
            if !is_old && (name != "HEAD" || sandbox.branch.is_empty()) {
                updates.insert(to, id);
            }
        }
        // What an earlier pull brought stays reachable, even if the sandbox has since rewritten it.
        let mut displaced = String::new();
        for (old_name, old) in ours.iter().filter(|(name, _)| name.starts_with(home)) {
            let nests = |a: &str, b: &str| a.strip_prefix(b).is_some_and(|it| it.starts_with('/'));
            let in_the_way = updates.iter().any(|(name, id)| match name == old_name {
                true => !self.is_ancestor(old, id),
                false => nests(name, old_name) || nests(old_name, name),
            });
            if in_the_way {
                run_with(self.update_refs(), &format!("update {home}/replaced/{old} {old}\n"))?;
                displaced += &format!("delete {old_name}\n");
            }
        }
        let updated = updates.iter().map(|(name, id)| format!("update {name} {id}\n")).collect();
        for commands in [displaced, updated].iter().filter(|commands| !commands.is_empty()) {
            run_with(self.update_refs(), commands)?;
        }
        Ok(updates.into_keys().collect())
    }

    fn update_refs(&self) -> std::process::Command {
        self.git(&["update-ref", "--stdin"])
    }

    /// Moves the ref and the index. The working files are the merge's business.
    fn fast_forward(&self, sandbox: &Sandbox, agreed: &mut Position) -> Result<Branch> {
        let theirs = match agreed.branch.as_str() {
            "" => sandbox.refs.get("HEAD").filter(|_| sandbox.branch.is_empty()),
            branch => sandbox.refs.get(branch),
        };
        let Some(new) = theirs.filter(|id| **id != agreed.head) else {
            return Ok(Branch::Unchanged);
        };
        let (ours, arrived) = (self.position()?, Position { head: new.clone(), ..agreed.clone() });
        if ours == arrived {
            *agreed = arrived;
        }
        if self.is_ancestor(new, &ours.head) {
            return Ok(Branch::Unchanged);
        }
        if ours != *agreed {
            return Ok(Branch::Stayed("it has moved since the push"));
        }
        if !ours.head.is_empty() && !self.is_ancestor(&ours.head, new) {
            return Ok(Branch::Stayed("the sandbox's commits do not continue it"));
        }

        let empty_tree = self.text(&["hash-object", "-t", "tree", "--stdin"])?;
        let old = if ours.head.is_empty() { &empty_tree } else { &ours.head };
        let changed = run(self.git(&["diff-tree", "-r", "-z", "--name-only", old, new]))?;
        let mut changed = changed.split_inclusive(|&byte| byte == 0);
        if changed.any(|path| paths_below(path, &self.prefix).is_empty()) {
            return Ok(Branch::Stayed("the commits change files outside the workspace"));
        }
        let mut switch = self.git(&["read-tree", "-i", "-m", "--no-recurse-submodules", old, new]);
        switch.env("GIT_ATTR_SOURCE", &empty_tree);
        if run(switch).is_err() {
            return Ok(Branch::Stayed(
                "the index is locked, or has staged changes to the same files",
            ));
        }
        self.text(&["update-ref", "-m", "leasehold pull: fast-forward", "HEAD", new, &ours.head])?;
        let head = new.clone();
        *agreed = Position { head: head.clone(), ..ours };
        Ok(Branch::FastForwarded(head))
    }
}
