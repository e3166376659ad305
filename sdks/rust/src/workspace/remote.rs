//! The calls of a push or a pull, as blocking functions.

use std::path::Path;

use bytes::Bytes;
use leasehold_proto::v1::sync_in_request::Part;
use leasehold_proto::v1::sync_out_response;
use leasehold_proto::v1::{self as api, ErrorReason, Lease, exec_request, exec_response};
use leasehold_workspace::limits::Budget;
use leasehold_workspace::{
    Action, Dir, Entry, HashCache, Matcher, Node, Packer, RelPath, Rules, Stage, Step, Tree, git,
};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::error::Result;
use super::report::{Changes, Direction};
use super::{Progress, SyncError, TreeError};
use crate::Client;

/// The most that the paths in one message take.
const BATCH_BYTES: usize = 512 << 10;
const QUEUED_CHUNKS: usize = 4;
const MAX_SCRIPT_OUTPUT_BYTES: usize = 64 << 20;
const MAX_STDERR_BYTES: usize = 2000;

pub(super) struct Remote {
    client: Client,
    lease_id: String,
    progress: Progress,
    runtime: Handle,
    dropped: CancellationToken,
}

impl Remote {
    /// Runs `work` on a blocking thread. If this future is dropped, its next call fails.
    pub(super) async fn run<T: Send + 'static>(
        client: &Client,
        lease_id: &str,
        progress: Progress,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A connection of its own keeps the transfer from delaying renewals, and lets us always
        // cancel it.
        let (client, _connection) = client.exclusive();
        let (lease_id, runtime) = (lease_id.to_owned(), Handle::current());
        let remote =
            Self { client, lease_id, progress, runtime, dropped: CancellationToken::new() };
        let _on_drop = remote.dropped.clone().drop_guard();
        let task = tokio::task::spawn_blocking(move || work(&remote));
        task.await.map_err(|error| TreeError::Failed(format!("the sync broke off: {error}")))?
    }

    fn wait<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
        let outcome = self.runtime.block_on(self.dropped.run_until_cancelled(call));
        outcome.ok_or(TreeError::Incomplete)?.map_err(|status| SyncError::Call(status.into()))
    }

    pub(super) fn lease(&self) -> Result<Lease> {
        let request = api::GetLeaseRequest { lease_id: self.lease_id.clone() };
        let response = self.wait(self.client.leases().get_lease(request))?;
        Ok(response.into_inner().lease.unwrap_or_default())
    }

    /// `None` if the directory does not exist.
    pub(super) fn scan(&self, directory: &RelPath, rules: &Rules) -> Result<Option<Tree>> {
        let request = api::ScanRequest {
            lease_id: self.lease_id.clone(),
            directory: bytes(directory),
            rules: Some(api::ExcludeRules {
                excludes: rules.excludes.clone(),
                includes: fit_in_a_message(rules.includes.clone()).iter().map(bytes).collect(),
                use_ignore_files: rules.use_ignore_files,
                default_excludes: rules.default_excludes.clone(),
            }),
        };
        let list = || {
            let mut responses = self.wait(self.client.files().scan(request))?.into_inner();
            let (mut listing, mut budget) = (Vec::new(), Budget::default());
            while let Some(response) = self.wait(responses.message())? {
                for api::FileEntry { path, kind, mode, size, sha256, target } in response.entries {
                    let (path, sha256) = (path.to_vec(), sha256.to_vec());
                    let entry = Entry { path, kind, mode, size, sha256, target: target.to_vec() };
                    let (path, node) = entry.parse()?;
                    budget.spend(&path, node.size(), &target)?;
                    listing.push((path, node));
                }
            }
            Ok(Matcher::new(rules)?.sanitize(listing.into_iter().collect())?)
        };
        match list() {
            Err(SyncError::Call(error)) if error.reason() == Some(ErrorReason::FileNotFound) => {
                Ok(None)
            }
            listed => listed.map(Some),
        }
    }

    /// Sends the deletions and puts of `steps`, and updates each put's `source` to the file as it was
    /// sent.
    pub(super) fn upload(
        &self,
        directory: &RelPath,
        root: &Dir,
        steps: &mut [Step],
        hashes: &HashCache,
    ) -> Result<()> {
        let deletions = steps.iter().filter(|step| step.action == Action::Delete);
        let deletions = batches(deletions.map(|step| &step.path));
        let puts = steps.iter().filter(|step| matches!(step.action, Action::Put(_)));
        self.progress.expect(puts.map(|step| step.source.as_ref().map_or(0, Node::size)));
        self.sync_in(directory, &[], |send| {
            for paths in deletions {
                send(Part::Deletions(api::Deletions { paths }))?;
            }
            pack(root, send, |packer| {
                for Step { path, action, source, .. } in steps {
                    if let Action::Put(node) = action {
                        let sent = packer.add_node(path, node, hashes)?;
                        *source = Some(sent.with_mode(source.as_ref().and_then(Node::mode)));
                    }
                }
                Ok(())
            })
        })
    }

    pub(super) fn run_commands(
        &self,
        directory: &RelPath,
        commands: &[api::Command],
    ) -> Result<()> {
        if commands.is_empty() {
            return Ok(());
        }
        let nothing = Sha256::digest([]).to_vec();
        self.sync_in(directory, commands, |send| send(Part::Sha256(nothing.into())))
    }

    fn sync_in(
        &self,
        directory: &RelPath,
        commands: &[api::Command],
        fill: impl FnOnce(&dyn Fn(Part) -> Result<(), TreeError>) -> Result<(), TreeError>,
    ) -> Result<()> {
        let (parts, requests) = mpsc::channel(QUEUED_CHUNKS);
        let (mut files, answered) = (self.client.files(), CancellationToken::new());
        let on_answer = answered.clone().drop_guard();
        let call = AbortOnDropHandle::new(self.runtime.spawn(async move {
            let _on_answer = on_answer;
            files.sync_in(ReceiverStream::new(requests)).await
        }));
        let send = |part| {
            if let Part::Archive(chunk) = &part {
                self.progress.advance(chunk.len());
            }
            let sending = parts.send(api::SyncInRequest { part: Some(part) });
            let sent = self.wait(async { Ok(answered.run_until_cancelled(sending).await) });
            if let Ok(Some(Ok(()))) = sent { Ok(()) } else { Err(TreeError::Incomplete) }
        };
        let (lease_id, commands) = (self.lease_id.clone(), commands.to_vec());
        let start = api::SyncInStart { lease_id, directory: bytes(directory), commands };
        let filled = send(Part::Start(start)).and_then(|()| fill(&send));

        // If `fill` failed, the digest is missing. The server then fails the call, after removing
        // what arrived.
        drop(parts);
        let answer =
            self.wait(async { call.await.map_err(|it| Status::internal(it.to_string()))? });
        match filled {
            Ok(()) | Err(TreeError::Incomplete) if answer.is_err() => answer.map(drop),
            filled => Ok(filled?),
        }
    }
}

impl git::Remote for Remote {
    type Error = SyncError;

    fn upload_all(&self, directory: &RelPath, dir: &Path) -> Result<()> {
        let root = Dir::open(dir)?;
        let files = std::fs::read_dir(dir).into_iter().flatten().flatten();
        self.progress.expect(files.filter_map(|file| Some(file.metadata().ok()?.len())));
        self.sync_in(directory, &[], |send| {
            pack(&root, send, |it| it.add_tree(&RelPath::default()))
        })
    }

    fn download<'a>(
        &self,
        directory: &RelPath,
        files: impl Iterator<Item = (&'a RelPath, &'a Node)> + Clone,
        stage: &mut Stage,
    ) -> Result<()> {
        self.progress.expect(files.clone().map(|(_, node)| node.size()));
        let mut unsent = files.clone();
        for paths in batches(files.map(|(path, _)| path)) {
            stage.expect(unsent.by_ref().take(paths.len()));
            let (lease_id, directory) = (self.lease_id.clone(), bytes(directory));
            let request = api::SyncOutRequest { lease_id, directory, paths };
            let mut responses = self.wait(self.client.files().sync_out(request))?.into_inner();
            loop {
                match self.wait(responses.message())?.and_then(|response| response.part) {
                    Some(sync_out_response::Part::Archive(chunk)) => {
                        self.progress.advance(chunk.len());
                        stage.write(&chunk)?;
                    }
                    Some(sync_out_response::Part::Sha256(digest)) => {
                        break stage.verify(&digest)?;
                    }
                    None => return Err(TreeError::Incomplete.into()),
                }
            }
        }
        Ok(())
    }

    fn script(&self, script: &str, arguments: Vec<String>, input: &str) -> Result<Option<Vec<u8>>> {
        let argv =
            ["sh", "-c", script, "sh"].map(String::from).into_iter().chain(arguments).collect();
        let command = Some(api::Command { argv, ..Default::default() });
        let start = api::ExecStart { lease_id: self.lease_id.clone(), command, pty: None };
        let input = input.as_bytes().chunks(BATCH_BYTES).map(Bytes::copy_from_slice);
        let requests: Vec<_> = std::iter::once(exec_request::Input::Start(start))
            .chain(input.map(exec_request::Input::Stdin))
            .map(|input| api::ExecRequest { input: Some(input) })
            .collect();
        let run = || {
            let mut execs = self.client.execs();
            let mut responses = self.wait(execs.exec(tokio_stream::iter(requests)))?.into_inner();
            let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
            while stdout.len() <= MAX_SCRIPT_OUTPUT_BYTES {
                match self.wait(responses.message())?.ok_or(TreeError::Incomplete)?.output {
                    Some(exec_response::Output::Stdout(bytes)) => stdout.extend_from_slice(&bytes),
                    Some(exec_response::Output::Stderr(bytes)) => {
                        stderr.extend(bytes.iter().take(MAX_STDERR_BYTES - stderr.len()));
                    }
                    Some(exec_response::Output::Result(result)) if result.exit_code == Some(0) => {
                        return Ok(stdout);
                    }
                    Some(exec_response::Output::Result(_)) => break,
                    _ => {}
                }
            }
            let message = String::from_utf8_lossy(&stderr).trim().replace(char::is_control, " ");
            Err(TreeError::Failed(format!("git failed in the sandbox: {message}")).into())
        };
        match run() {
            Err(SyncError::Call(error))
                if error.reason() == Some(ErrorReason::CapabilityUnsupported) =>
            {
                Ok(None)
            }
            ran => ran.map(Some),
        }
    }
}

/// Sends the archive that `add` fills, and its digest.
fn pack(
    root: &Dir,
    send: &dyn Fn(Part) -> Result<(), TreeError>,
    add: impl FnOnce(&mut Packer) -> Result<(), TreeError>,
) -> Result<(), TreeError> {
    let mut sink = |chunk: Vec<u8>| send(Part::Archive(chunk.into()));
    let mut packer = Packer::new(root, &mut sink);
    add(&mut packer)?;
    send(Part::Sha256(packer.finish()?.to_vec().into()))
}

fn bytes(path: &RelPath) -> Bytes {
    Bytes::copy_from_slice(path.as_bytes())
}

fn wire_size(path: &RelPath) -> usize {
    path.as_bytes().len() + 4
}

fn batches<'a>(paths: impl Iterator<Item = &'a RelPath>) -> Vec<Vec<Bytes>> {
    let (mut batches, mut room) = (Vec::new(), 0);
    for path in paths {
        if room < wire_size(path) {
            batches.push(Vec::new());
            room = BATCH_BYTES;
        }
        room -= wire_size(path);
        batches.last_mut().into_iter().for_each(|batch| batch.push(bytes(path)));
    }
    batches
}

/// If there are too many includes, names their directories instead. That can only add to the listing.
fn fit_in_a_message(mut includes: Vec<RelPath>) -> Vec<RelPath> {
    while includes.iter().map(wire_size).sum::<usize>() > 4 * BATCH_BYTES {
        let deepest = includes.iter().map(|path| path.ancestors().count()).max();
        if deepest == Some(0) {
            break;
        }
        for path in includes.iter_mut().filter(|path| Some(path.ancestors().count()) == deepest) {
            *path = path.parent();
        }
        includes.sort_unstable();
        includes.dedup();
    }
    includes
}

/// Records the steps in `changes`, and keeps only those that an upload can carry out.
pub(super) fn prepare_upload(steps: &mut Vec<Step>, changes: &mut Changes) {
    steps.retain_mut(|step| {
        // An archive can change a mode only by sending the content too. If the sandbox has changed
        // that, the mode waits for the next pull to bring it.
        if let Action::SetMode(_) = step.action {
            match (&step.source, &step.dest) {
                (Some(ours), Some(theirs)) if ours.same_content(theirs) => {
                    step.action = Action::Put(ours.clone());
                }
                _ => return false,
            }
        }
        changes.note(step, Direction::Push, None);
        !matches!(step.action, Action::Conflict(_))
    });
}
