//! The record of commands: who ran which program with which secrets, and how it ended. Arguments,
//! variables and output stay out.
//!
//! A command's start is committed before its caller gets anything from it. Starts that come at once share a commit.
//! An attached command's end is written with the next start, or on a timer.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use leasehold_proto::v1::exec_result::Status;
use leasehold_proto::v1::{DetachedExec, ExecResult, ExecState};
use parking_lot::Mutex;

use crate::caller::Caller;
use crate::error::{Error, Reason, Result};
use crate::store::commands::{CommandEvent, DetachedStart, Execution};
use crate::store::leases::Lease;
use crate::store::{LastUsed, Store};

const MAX_PROGRAM_CHARS: usize = 200;
/// Beyond this no command starts. The ends of those that run are bounded by the limits on calls.
const MAX_UNWRITTEN: usize = 10_000;

pub(crate) struct Audit {
    store: Store,
    unwritten: Mutex<Vec<CommandEvent>>,
    /// Held while writing, which keeps the events in order.
    writing: tokio::sync::Mutex<LastUsed>,
}

/// A command that is about to start.
pub(crate) struct Entry {
    audit: Arc<Audit>,
    execution: Arc<Execution>,
    secrets: BTreeSet<String>,
}

/// An attached command whose end is recorded when this is dropped.
pub(super) struct Running {
    entry: Entry,
    id: String,
    how: String,
}

impl Audit {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, unwritten: Mutex::default(), writing: Default::default() }
    }

    pub(crate) fn entry(
        self: &Arc<Self>,
        caller: &Caller,
        lease: &Lease,
        program: &str,
        secrets: BTreeSet<String>,
    ) -> Result<Entry> {
        if self.unwritten.lock().len() >= MAX_UNWRITTEN {
            let message =
                "earlier commands could not be put on record, so no more start; try again";
            return Err(Error::new(Reason::DatabaseUnavailable, message));
        }
        let execution = Arc::new(Execution {
            actor: caller.actor(),
            tenant: lease.tenant.clone(),
            environment: lease.environment.clone(),
            lease_id: lease.id,
            sandbox_id: lease.sandbox_id,
            // A whole command line in its place is a common mistake.
            program: program
                .chars()
                .take_while(|it| !it.is_whitespace())
                .take(MAX_PROGRAM_CHARS)
                .collect(),
        });
        Ok(Entry { audit: self.clone(), execution, secrets })
    }

    /// Writes what has gathered. What cannot be written stays for the next time.
    pub(crate) fn flush(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        // Spawned, so that a cancelled call cannot take events along.
        tokio::spawn(self.clone().write()).map(|it| it.map_err(Error::internal)?)
    }

    async fn write(self: Arc<Self>) -> Result<()> {
        let mut last = self.writing.lock().await;
        let events = std::mem::take(&mut *self.unwritten.lock());
        if events.is_empty() {
            // The timer comes here too, and so an idle replica holds no connection.
            last.give_back_if_idle();
            return Ok(());
        }
        let written = self.store.record_command_events(&mut last, &events).await;
        Ok(written.inspect_err(|_| drop(self.unwritten.lock().splice(..0, events)))?)
    }

    /// So that the next command with its id is put on record too.
    pub(super) async fn forget_detached(&self, lease: &Lease, exec: &DetachedExec) -> Result<()> {
        if exec.lease_id == lease.id.to_string() {
            self.store.forget_detached(lease.id, &exec.id).await?;
        }
        Ok(())
    }

    /// Records the ends of those that have one. If that fails, the next look or the lease's end does.
    pub(super) async fn note_detached(&self, lease: &Lease, execs: &[DetachedExec]) {
        let end = |exec: &DetachedExec| match exec.state() {
            ExecState::Lost => Some("it was lost".into()),
            _ => exec.result.as_ref().map(describe),
        };
        let own = execs.iter().filter(|it| it.lease_id == lease.id.to_string());
        let ends = Vec::from_iter(own.filter_map(|it| Some((&*it.id, end(it)?))));
        if !ends.is_empty() {
            _ = self.store.record_detached_ends(lease.id, &ends).await;
        }
    }
}

impl Entry {
    fn start_reason(&self, id: &str) -> String {
        match Vec::from_iter(self.secrets.iter().map(String::as_str)).join(", ") {
            secrets if secrets.is_empty() => format!("{id}: with no secrets"),
            secrets => format!("{id}: with the secrets {secrets}"),
        }
    }

    fn add(&self, kind: &'static str, reason: String) {
        let (of, time) = (self.execution.clone(), Instant::now());
        self.audit.unwritten.lock().push(CommandEvent { kind, of, reason, time });
    }

    /// The write overlaps the command's start, since one after the other would slow a short command by a
    /// third. Nothing may pass to or from the command until the future has succeeded.
    pub(super) fn start(self) -> (Running, impl Future<Output = Result<()>>) {
        let id = hex::encode(rand::random::<[u8; 6]>());
        self.add("command_started", self.start_reason(&id));
        let written = self.audit.flush();
        (Running { entry: self, id, how: "its caller went away".into() }, written)
    }

    /// Puts a detached command on record, and then runs `start`.
    pub(super) async fn start_detached<T>(
        self,
        id: &str,
        start: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        use Reason::*;
        let (store, lease) = (&self.audit.store, self.execution.lease_id);
        let refuse = |reason, message: String| Err(Error::new(reason, message));
        let is_new = match store
            .record_detached_start(&self.execution, id, &self.start_reason(id))
            .await?
        {
            DetachedStart::New => true,
            DetachedStart::Repeat => false,
            // The agent would say so too, but code in the sandbox can make it forget.
            DetachedStart::IdTaken => {
                return refuse(
                    AlreadyExists,
                    format!("the lease has used the id {id} for another command; choose a new id"),
                );
            }
            DetachedStart::LeaseEnded => {
                return refuse(
                    LeaseEnded,
                    format!("the lease {lease} has ended; acquire a new one"),
                );
            }
        };
        let outcome = start.await;
        if let (true, Err(error)) = (is_new, &outcome)
            && let ProgramNotFound
            | ProgramNotExecutable
            | InvalidArgument
            | QuotaExceeded
            | PermissionDenied
            | CapabilityUnsupported = error.reason
        {
            store.record_detached_ends(lease, &[(id, describe_failure(error))]).await?;
            store.forget_detached(lease, id).await?;
        }
        outcome
    }
}

impl Running {
    pub(super) fn end(mut self, outcome: Result<&ExecResult, &Error>) {
        self.how = outcome.map_or_else(describe_failure, describe);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.entry.add("command_ended", format!("{}: {}", self.id, self.how));
    }
}

fn describe(result: &ExecResult) -> String {
    match result.status {
        _ if result.timed_out => "it timed out".into(),
        _ if result.out_of_memory && result.exit_code() != 0 => "it ran out of memory".into(),
        Some(Status::Signal(signal)) => format!("it was killed by signal {signal}"),
        None => format!("it exited with {}", result.exit_code()),
    }
}

/// An error's message may quote the command.
fn describe_failure(error: &Error) -> String {
    format!("the call failed with {}", error.reason.short_name())
}
