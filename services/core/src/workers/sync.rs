//! The streams of native sync to and from a worker. Archives pass through unread: the end that
//! unpacks one checks it.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use leasehold_proto::provider::v1::sync_in_response::Progress;
use leasehold_proto::provider::v1::{self as pb, sync_in_request, sync_out_response};
use leasehold_workspace::{Change, Entry, RelPath, Rules};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use super::credentials::Purpose;
use super::{CallError, Client, Endpoint, Workers};
use crate::error::Result;
use crate::store::locator::Locator;

/// A scan may hash the largest tree before its first message.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type Answers<T> = BoxStream<'static, Result<T, CallError>>;

/// A part of a transfer into a sandbox. The digest comes last.
pub(crate) enum Inbound {
    Archive(Bytes),
    Deletions(Vec<RelPath>),
    Changes(Vec<Change>),
    Sha256(Bytes),
}

/// A part of a transfer out of one. The digest comes last.
pub(crate) enum Outbound {
    Archive(Bytes),
    Sha256(Bytes),
}

/// A transfer for which the worker is ready.
pub(crate) struct Upload {
    parts: mpsc::Sender<sync_in_request::Part>,
    answers: Answers<pb::SyncInResponse>,
    provider: String,
}

impl Workers {
    pub(crate) async fn scan(
        &self,
        resource: Locator<'_>,
        directory: &RelPath,
        rules: &Rules,
    ) -> Result<Answers<Vec<Entry>>, CallError> {
        let rules = &pb::ExcludeRules {
            excludes: rules.excludes.clone(),
            includes: wire_paths(&rules.includes),
            use_ignore_files: rules.use_ignore_files,
            default_excludes: rules.default_excludes.clone(),
        };
        let call = |mut client: Client, place| async move {
            let request = pb::ScanRequest { place: Some(place), rules: Some(rules.clone()) };
            Ok(((), client.scan(request).await?))
        };
        let entry = |pb::FileEntry { path, kind, mode, size, sha256, target }| Entry {
            path: path.into(),
            sha256: sha256.into(),
            target: target.into(),
            kind,
            mode,
            size,
        };
        let ((), answers) = self.open_sync(resource, directory, call).await?;
        Ok(answers.map_ok(move |answer| answer.entries.into_iter().map(entry).collect()).boxed())
    }

    pub(crate) async fn sync_out(
        &self,
        resource: Locator<'_>,
        directory: &RelPath,
        paths: &[RelPath],
    ) -> Result<Answers<Outbound>, CallError> {
        let call = |mut client: Client, place| async move {
            let request = pb::SyncOutRequest { place: Some(place), paths: wire_paths(paths) };
            Ok(((), client.sync_out(request).await?))
        };
        let ((), answers) = self.open_sync(resource, directory, call).await?;
        let part = |answer: pb::SyncOutResponse| match answer.part {
            Some(sync_out_response::Part::Archive(bytes)) => Outbound::Archive(bytes),
            Some(sync_out_response::Part::Sha256(digest)) => Outbound::Sha256(digest),
            None => Outbound::Archive(Bytes::new()),
        };
        Ok(answers.map_ok(part).boxed())
    }

    pub(crate) async fn sync_in(
        &self,
        resource: Locator<'_>,
        directory: &RelPath,
    ) -> Result<Upload, CallError> {
        let call = |mut client: Client, place| async move {
            let (parts, later) = mpsc::channel(1);
            let requests = stream::iter([sync_in_request::Part::Start(place)])
                .chain(ReceiverStream::new(later))
                .map(|part| pb::SyncInRequest { part: Some(part) });
            Ok((parts, client.sync_in(requests).await?))
        };
        let (parts, answers) = self.open_sync(resource, directory, call).await?;
        Ok(Upload { parts, answers, provider: resource.provider.into() })
    }

    /// Makes a call and waits for its first message, by which a stopped sandbox has been reported.
    /// Dropping the answers cuts the call.
    async fn open_sync<S, T: Send + 'static, F>(
        &self,
        resource: Locator<'_>,
        directory: &RelPath,
        call: impl Fn(Client, pb::Place) -> F,
    ) -> Result<(S, Answers<T>), CallError>
    where
        F: Future<Output = Result<(S, Response<Streaming<T>>), Status>>,
    {
        let send = |endpoint: Endpoint, scope: pb::Scope| {
            let secrets: Vec<_> = scope.secrets.values().cloned().collect();
            let directory = Bytes::copy_from_slice(directory.as_bytes());
            let place = pb::Place { scope: Some(scope), sandbox: resource.to_ref(), directory };
            let (client, connection) = endpoint.stream_client();
            let opening = call(client, place);
            async move {
                let (sender, response) = opening.await?;
                let mut rest = response.into_inner();
                let first = rest.message().await?;
                let rest = rest.map_err(move |status| {
                    let _until_dropped = &connection;
                    CallError::from_status(&endpoint.provider, &status, &secrets)
                });
                Ok((sender, stream::iter(first.map(Ok)).chain(rest).boxed()))
            }
        };
        self.scoped(resource, Purpose::Use, FIRST_MESSAGE_TIMEOUT, send).await
    }
}

impl Upload {
    /// If `parts` fails, the worker gets no digest, and has cleared the rest away when this returns.
    pub(crate) async fn send(
        self,
        mut parts: BoxStream<'static, Result<Inbound>>,
    ) -> Result<(), CallError> {
        let Self { parts: sender, mut answers, provider } = self;
        let mut input_error = None;
        let feed = async {
            while let Some(part) = parts.try_next().await.unwrap_or_else(|error| {
                input_error = Some(error.into());
                None
            }) {
                let part = match part {
                    Inbound::Archive(bytes) => sync_in_request::Part::Archive(bytes),
                    Inbound::Sha256(digest) => sync_in_request::Part::Sha256(digest),
                    Inbound::Deletions(paths) => sync_in_request::Part::Deletions(pb::Deletions {
                        paths: wire_paths(&paths),
                    }),
                    // A worker checks nothing, and its archive has the rest.
                    Inbound::Changes(mut changes) => {
                        changes.retain(|it| it.before.is_some() && it.after.is_none());
                        let paths = Vec::from_iter(changes.into_iter().map(|it| it.path));
                        sync_in_request::Part::Deletions(pb::Deletions {
                            paths: wire_paths(&paths),
                        })
                    }
                };
                // If the worker has stopped reading, its answer is on its way.
                sender.send(part).await.ok();
            }
            drop(sender);
            std::future::pending().await
        };
        let done = async {
            // `ready`, and then `done`.
            for _ in 0..2 {
                if let Some(Progress::Done(_)) =
                    answers.try_next().await?.and_then(|it| it.progress)
                {
                    return Ok(());
                }
            }
            Err(CallError::invalid_response(&provider, "no `done` at the end of a transfer"))
        };
        let outcome = tokio::select! { never = feed => never, outcome = done => outcome };
        outcome.map_err(|theirs| input_error.unwrap_or(theirs))
    }
}

fn wire_paths(paths: &[RelPath]) -> Vec<Bytes> {
    paths.iter().map(|path| Bytes::copy_from_slice(path.as_bytes())).collect()
}
