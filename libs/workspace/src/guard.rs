//! Keeps a pull from widening what later pushes send, and from changing what git runs on the host.
//!
//! A *private* path is one that the host has and a push leaves out. Nothing here is remembered: a
//! change that would expose one is never applied, so it stays private for every sandbox.

use std::collections::BTreeSet;
use std::path::Path;

use crate::scan::{Overlay, node_at, read_ignore_file, would_keep};
use crate::{
    Action, Baseline, ConflictCause, Error, IGNORE_FILE, Node, RelPath, Result, Rules, Skip, Stage,
    Step, Tree, Workspace,
};

/// What was private before a pull.
pub struct Guard<'a> {
    pub(crate) workspace: &'a Workspace,
    /// Each stands for all below it too.
    private: BTreeSet<RelPath>,
}

impl<'a> Guard<'a> {
    /// `tree` is the workspace's [scan](Workspace::scan).
    pub fn new(workspace: &'a Workspace, tree: &Tree) -> Self {
        let private = tree.iter().filter(|(path, node)| {
            **node == Node::Skipped(Skip::Excluded) && path.name() != b".git"
        });
        Self { workspace, private: private.map(|(path, _)| path.clone()).collect() }
    }

    /// Turns into conflicts the changes to the files from which git takes its settings.
    pub fn refuse_settings(&self, steps: &mut [Step]) {
        let Workspace { path: dir, config, repos, .. } = self.workspace;
        let configs = repos.iter().map(|repo| &repo.config).chain([config]);
        let files = configs.flat_map(|config| config.files());
        let within = |file: &Path| {
            RelPath::parse_entry(file.strip_prefix(dir).ok()?.as_os_str().as_encoded_bytes()).ok()
        };
        let files: BTreeSet<_> = files.filter_map(|file| within(&file)).collect();
        for step in steps.iter_mut().filter(|step| is_change(step)) {
            let is_dir = step.source.as_ref().is_some_and(Node::is_dir);
            let is_hit =
                |file: &RelPath| *file == step.path || (!is_dir && file.starts_with(&step.path));
            if files.iter().any(is_hit) {
                step.action = Action::Conflict(ConflictCause::GitSettings);
            }
        }
    }

    /// Whether [`refuse_exposure`](Self::refuse_exposure) needs this step's download.
    pub fn reads(&self, step: &Step) -> bool {
        !self.private.is_empty()
            && is_change(step)
            && step.path.name().eq_ignore_ascii_case(IGNORE_FILE)
    }

    /// Turns into conflicts the changes to ignore files after which a push would send something
    /// private. `stage` has their downloads.
    pub fn refuse_exposure(
        &self,
        steps: &mut [Step],
        stage: &Stage,
        baseline: &Baseline,
    ) -> Result<()> {
        // Leave out git's current list of ignored paths, since the steps may change it.
        let rules = Rules { ignored: Vec::new(), ..self.workspace.rules.clone() };
        // Repeat, since refusing one file can remove a pattern that another relied on.
        loop {
            let mut pending: Vec<_> = steps.iter_mut().filter(|step| self.reads(step)).collect();
            if pending.is_empty() {
                return Ok(());
            }
            let kept = overlay(&pending, stage)
                .and_then(|overlay| would_keep(&self.workspace.root, &rules, &overlay));
            // Rules that cannot be read, or that pass a limit, are not safe either.
            if let Ok(mut exposed) = kept {
                exposed.retain(|path| self.is_secret(path, baseline));
                pending.retain(|step| exposed.iter().any(|it| it.starts_with(&step.path.parent())));
            }
            if pending.is_empty() {
                return Ok(());
            }
            pending
                .into_iter()
                .for_each(|step| step.action = Action::Conflict(ConflictCause::Exposes));
        }
    }

    /// Whether the host has something private at `path`, and the sandbox does not have the same.
    pub(crate) fn is_secret(&self, path: &RelPath, baseline: &Baseline) -> bool {
        path.ancestors_and_self().any(|it| self.private.contains(&it))
            && match node_at(&self.workspace.root, path, &baseline.hashes) {
                Ok(None) => false,
                Ok(Some(Node::Dir { .. })) | Err(_) => true,
                Ok(Some(ours)) => {
                    !baseline.files().get(path).is_some_and(|it| it.same_content(&ours))
                }
            }
    }

    pub(crate) fn has_private_below(&self, dir: &RelPath) -> bool {
        self.private.iter().any(|path| path.starts_with(dir))
    }
}

fn is_change(step: &Step) -> bool {
    !matches!(step.action, Action::Keep | Action::Conflict(_))
}

/// The ignore files as these steps would leave them.
fn overlay(steps: &[&mut Step], stage: &Stage) -> Result<Overlay> {
    let is_readable = |mode: &u32| mode & 0o400 != 0;
    let mut overlay = Overlay::new();
    for step in steps {
        let text = match &step.action {
            // Whether it counts depends on the file system.
            _ if step.path.name() != IGNORE_FILE => {
                return Err(Error::Invalid(format!("`{}` has the wrong case", step.path)));
            }
            Action::SetMode(mode) if is_readable(mode) => continue,
            Action::Put(Node::File { mode, .. }) if is_readable(mode) => {
                read_ignore_file(stage.open(&step.path)?, &step.path)?
            }
            _ => Vec::new(),
        };
        overlay.insert(step.path.parent(), text);
    }
    Ok(overlay)
}
