//! Runs a command in a sandbox.
//!
//! A command in one of Daytona's sessions has its text stored, its output cut into lines and an
//! input that never ends, and it cannot be signalled. So the session runs a supervisor instead:
//!
//! ```text
//! worker ──calls, as the session's input──▶ supervise.sh ──job──▶ launch.sh ──▶ command
//!        ◀──events and output, in its log──              ◀─pipes, or one of Daytona's terminals─
//! ```
//!
//! Calls are numbered and the log is replayed, so a lost connection loses nothing. The sandbox can
//! write anything into the log, and gains nothing by that.

mod frames;
mod job;
mod running;
mod supervisor;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use leasehold_sdk::{Error, ErrorReason, ExecInput, ExecOutput, Exit, Result};
use tokio::time::timeout;

pub(crate) use self::job::Job;
use self::running::Running;
use self::supervisor::{Progress, Queue, Supervisor};
use crate::wire::Toolbox;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const KILL_TIMEOUT: Duration = Duration::from_secs(15);

/// Why a command has no result.
pub(crate) enum ExecError {
    /// The toolbox failed before the command was sent, so it is safe to try again.
    NotSent(Error),
    Final(Error),
}

/// `window` is how long the worker and the sandbox may be disconnected.
pub(crate) async fn run(
    toolbox: &Toolbox,
    job: &Job,
    input: ExecInput,
    output: &ExecOutput,
    window: Duration,
) -> Result<Exit, ExecError> {
    let outcome = match toolbox.open_session(&job.name, &job.supervisor(window)).await {
        Ok(command) => {
            let (supervisor, queue) = Supervisor::new(toolbox, command, window);
            supervise(&supervisor, queue, job, input, output).await
        }
        Err(failure) => Err(ExecError::NotSent(failure.into())),
    };
    // This erases the log, and makes the supervisor kill a command that still runs.
    let mut closed = toolbox.close_session(&job.name).await;
    if job.command.pty.is_some() {
        closed = closed.and(toolbox.close_terminal(&job.name).await);
    }
    if let Err(failure) = closed {
        tracing::debug!(%failure, "a session may be left until its sandbox stops");
    }
    outcome
}

async fn supervise(
    supervisor: &Supervisor<'_>,
    queue: Queue,
    job: &Job,
    input: ExecInput,
    output: &ExecOutput,
) -> Result<Exit, ExecError> {
    let is_sent = AtomicBool::new(false);
    // Once it is sent the command may have run, so the core must not be told to try again.
    let lost = |error: Error| match error.reason() {
        _ if !is_sent.load(Relaxed) => ExecError::NotSent(error),
        ErrorReason::InvalidRequest | ErrorReason::ProgramNotFound => ExecError::Final(error),
        _ => ExecError::Final(Error::transient(format!("lost touch with the command: {error}"))),
    };
    let execute = async {
        let too_slow = |_| Error::transient("the sandbox did not start the command in a minute");
        let running = timeout(START_TIMEOUT, launch(supervisor, job, &is_sent)).await;
        let running = running.map_err(too_slow)??;
        output.started().await?;
        tokio::select! {
            exit = running.finish(queue, input, output) => exit,
            Err(error) = supervisor.send_heartbeats() => Err(error),
        }
    };
    let execute_or_kill = async {
        let outcome = tokio::select! {
            biased;
            gone = output.disconnected() => Err(ExecError::Final(gone.into())),
            exit = execute => exit.map_err(lost),
        };
        if outcome.is_err() && is_sent.load(Relaxed) {
            _ = timeout(KILL_TIMEOUT, supervisor.kill()).await;
        }
        outcome
    };
    tokio::select! {
        biased;
        outcome = execute_or_kill => outcome,
        Err(error) = supervisor.listen(&job.end) => Err(lost(error)),
    }
}

async fn launch<'a>(
    supervisor: &'a Supervisor<'a>,
    job: &'a Job,
    is_sent: &AtomicBool,
) -> Result<Running<'a>> {
    // Wait for `ready`: until then the input pipe may not exist.
    let ready = |it: &Progress| refusal(it, job).map(Err).or(it.is_ready.then_some(Ok(())));
    supervisor.until(ready).await?;
    let mut terminal = None;
    if let Some(size) = job.command.pty {
        let (writer, _) = terminal.insert(supervisor.toolbox.open_terminal(&job.name, size).await?);
        writer.write(job.keystrokes().as_bytes()).await;
    }
    is_sent.store(true, Relaxed);
    supervisor.call_with("run", job.launcher().as_bytes()).await?;
    let group =
        supervisor.until(|it| it.group.map(Ok).or_else(|| refusal(it, job).map(Err))).await?;
    Ok(Running { supervisor, job, group, terminal, signals: 0.into() })
}

/// For a command that has not started: why it never will, if that is known.
fn refusal(progress: &Progress, job: &Job) -> Option<Error> {
    let Some(event) = progress.refusal.as_deref() else {
        let refused =
            |_| Error::invalid_request("the sandbox's shell refused one of the variables");
        return progress.status.map(refused);
    };
    Some(match event.strip_prefix("lacks ") {
        Some(what) => Error::bad_config(format!(
            "the sandbox lacks {what}; commands need /tmp, and busybox or else coreutils, grep and util-linux"
        )),
        None if event == "no-cwd" => {
            Error::invalid_request(format!("cannot enter the directory {:?}", job.cwd))
        }
        None => Error::program_not_found(format!(
            "{:?} is missing or not executable",
            job.command.argv[0]
        )),
    })
}
