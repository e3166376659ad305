//! Detached commands, built on the plugin API's plain `Exec`, so that every provider has them.
//!
//! All their state is in the sandbox, kept by two shell scripts. The core only calls those, and
//! trusts nothing that they print, since the sandbox's user can change it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::Stream;
use leasehold_proto::provider::v1::exec_result::Status;
use leasehold_proto::provider::v1::{Capability, ExecResult};
use leasehold_proto::v1::Signal;

use super::exec::{Command, Commands};
use super::leases::Leases;
use crate::error::{Error, Reason, Result};
use crate::settings::Settings;
use crate::store::leases::Lease;
use crate::workers::Workers;

const CONTROL: &str = include_str!("control.sh");
const SUPERVISE: &str = include_str!("supervise.sh");
const READ_SIZE: u64 = 1024 * 1024;
/// Room for one read in base64, or for a list of 1000 commands.
const MAX_REPLY: usize = 2 * READ_SIZE as usize;
const MAX_PROGRAM_CHARS: usize = 200;
/// The scripts need the sandbox's own, so the command's are passed under another name.
const RENAMED: [&str; 2] = ["PATH", "TMPDIR"];
const STREAMS: [&str; 2] = ["stdout", "stderr"];

pub(crate) struct DetachedCommands {
    pub(crate) settings: Arc<Settings>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) commands: Arc<Commands>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Detached {
    pub(crate) id: String,
    pub(crate) program: String,
    pub(crate) started_at: i64,
    pub(crate) state: State,
    /// The bytes of stdout and of stderr that are still kept.
    pub(crate) kept: [std::ops::Range<u64>; 2],
}

#[derive(Debug, PartialEq)]
pub(crate) enum State {
    Running,
    Finished(ExecResult),
    Lost,
}

/// Streams are numbered as in [`Detached::kept`].
pub(crate) enum Attached {
    Bytes(usize, Bytes),
    Gap(usize, u64),
    Result(ExecResult),
}

impl DetachedCommands {
    pub(crate) async fn start(
        &self,
        lease: &Lease,
        id: &str,
        mut command: Command,
    ) -> Result<Detached> {
        for name in RENAMED {
            if let Some(value) = command.env.remove(name) {
                command.env.insert(format!("LEASEHOLD_{name}"), value);
            }
        }
        let program = command.argv.first().map_or("", String::as_str);
        let program: String = program.escape_debug().take(MAX_PROGRAM_CHARS).collect();
        let timeout =
            command.timeout.map_or("0".into(), |timeout| timeout.as_secs_f64().to_string());
        let arguments = [id, SUPERVISE, &program, &timeout];
        parse_one(&self.control(lease, "start", &arguments, command).await?)
    }

    pub(crate) async fn get(&self, lease: &Lease, id: &str) -> Result<Detached> {
        parse_one(&self.control(lease, "get", &[id], Command::default()).await?)
    }

    pub(crate) async fn list(&self, lease: &Lease) -> Result<Vec<Detached>> {
        let reply = self.control(lease, "list", &[], Command::default()).await?;
        let lines = String::from_utf8_lossy(&reply);
        let mut all = lines
            .lines()
            .map(|line| parse(line).ok_or_else(damaged))
            .collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|it| it.started_at);
        Ok(all)
    }

    pub(crate) async fn signal(&self, lease: &Lease, id: &str, signal: Signal) -> Result<()> {
        let name = signal.as_str_name().trim_start_matches("SIGNAL_");
        self.control(lease, "signal", &[id, name], Command::default()).await.map(drop)
    }

    /// The output from these offsets on, and then the result.
    pub(crate) fn attach(
        self: Arc<Self>,
        lease: Lease,
        id: String,
        mut offsets: [u64; 2],
    ) -> impl Stream<Item = Result<Attached>> {
        async_stream::try_stream! {
            loop {
                let [stdout, stderr] = offsets.map(|offset| offset.to_string());
                let now = parse_one(&self.control(&lease, "await", &[&id, &stdout, &stderr], Command::default()).await?)?;
                let mut is_drained = true;
                for (stream, kept) in now.kept.iter().enumerate() {
                    let offset = &mut offsets[stream];
                    if *offset < kept.start {
                        yield Attached::Gap(stream, kept.start - *offset);
                        *offset = kept.start;
                    }
                    while *offset < kept.end {
                        let bytes = self.read(&lease, &id, stream, *offset, kept.end - *offset).await?;
                        if bytes.is_empty() {
                            // It was dropped just now. The next look shows the gap.
                            is_drained = false;
                            tokio::time::sleep(self.settings.poll_interval).await;
                            break;
                        }
                        *offset += bytes.len() as u64;
                        yield Attached::Bytes(stream, bytes);
                    }
                }
                match now.state {
                    State::Finished(result) if is_drained => {
                        yield Attached::Result(result);
                        return;
                    }
                    State::Lost if is_drained => {
                        let message = format!(
                            "the command {id} has no result to give: its sandbox was restarted, or its disk was full; \
                             start it again under a new id"
                        );
                        Err(Error::new(Reason::ExecLost, message))?;
                    }
                    _ => {}
                }
            }
        }
    }

    async fn read(
        &self,
        lease: &Lease,
        id: &str,
        stream: usize,
        offset: u64,
        wanted: u64,
    ) -> Result<Bytes> {
        let is_raw =
            self.workers.describe_for(lease.revision_id).await?.can(Capability::ExecBinarySafe);
        let (offset, limit) = (offset.to_string(), wanted.min(READ_SIZE));
        let arguments = [
            id,
            STREAMS[stream],
            &offset,
            &limit.to_string(),
            if is_raw { "cat" } else { "base64" },
        ];
        let mut bytes = self.control(lease, "read", &arguments, Command::default()).await?;
        if !is_raw {
            bytes.retain(|byte| !byte.is_ascii_whitespace());
            bytes = BASE64_STANDARD.decode(bytes).map_err(|_| damaged())?;
        }
        if bytes.len() as u64 > limit { Err(damaged()) } else { Ok(bytes.into()) }
    }

    /// Runs a verb of the control script in the setting of `command`, and returns what it printed.
    async fn control(
        &self,
        lease: &Lease,
        verb: &str,
        arguments: &[&str],
        mut command: Command,
    ) -> Result<Vec<u8>> {
        let (program, lease_id) =
            (command.argv.first().cloned().unwrap_or_default(), lease.id.to_string());
        let script = ["sh", "-c", CONTROL, "leasehold-control", verb, &lease_id];
        command.argv.splice(..0, script.iter().chain(arguments).map(|&word| word.to_owned()));
        command.timeout = Some(self.settings.call_timeout.max(std::time::Duration::from_secs(60)));
        // An attachment may have been stalled for any length of time.
        self.leases.ensure_not_ended(lease).await?;
        let finished = self.commands.run(lease, command, Bytes::new(), MAX_REPLY).await?;
        let (reason, message) = match finished.result.status {
            Some(Status::ExitCode(0)) => return finished.stdout.into_whole().ok_or_else(damaged),
            Some(Status::ExitCode(3)) => {
                let id = arguments.first().unwrap_or(&"");
                let message = format!(
                    "the lease has no command {id}; `leasehold execs {lease_id}` lists them"
                );
                return Err(Error::new(Reason::NotFound, message).with("kind", "exec"));
            }
            Some(Status::ExitCode(4)) => (
                Reason::ProgramNotFound,
                format!(
                    "the program {program:?} was not found; check its name and the sandbox's PATH"
                ),
            ),
            Some(Status::ExitCode(5)) => (
                Reason::QuotaExceeded,
                "a lease can have 1000 detached commands; acquire another".into(),
            ),
            _ => {
                let stderr = finished.stderr.into_excerpt().head;
                let cause: String = stderr.trim().escape_debug().take(500).collect();
                (
                    Reason::ProviderUnavailable,
                    format!("the sandbox could not {verb} the command: {cause}"),
                )
            }
        };
        Err(Error::new(reason, message))
    }
}

fn damaged() -> Error {
    let message = "the sandbox's record of its detached commands is damaged; leave $TMPDIR/leasehold-execs alone";
    Error::new(Reason::ExecLost, message)
}

fn parse_one(reply: &[u8]) -> Result<Detached> {
    parse(String::from_utf8_lossy(reply).trim_end()).ok_or_else(damaged)
}

/// Reads `ID STATE TIMED_OUT STDOUT_FIRST STDOUT_END STDERR_FIRST STDERR_END STARTED_AT PROGRAM`.
fn parse(line: &str) -> Option<Detached> {
    let mut words = line.splitn(9, ' ');
    let (id, state, timed_out) = (words.next()?, words.next()?, words.next()? == "1");
    // Shells count in signed 64 bits.
    let mut number = || words.next()?.parse::<i64>().ok().and_then(|it| u64::try_from(it).ok());
    let kept = [number()?..number()?, number()?..number()?];
    let started_at = number()?.try_into().ok()?;
    let state = match state {
        "running" => State::Running,
        "lost" => State::Lost,
        code => {
            let status = match code.parse().ok()? {
                code @ 129..=159 => Status::Signal(code - 128),
                code => Status::ExitCode(code),
            };
            State::Finished(ExecResult { status: Some(status), timed_out, out_of_memory: false })
        }
    };
    Some(Detached {
        id: id.into(),
        program: words.next().unwrap_or_default().into(),
        started_at,
        state,
        kept,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_read_whole_or_not_at_all() {
        let killed =
            ExecResult { status: Some(Status::Signal(9)), timed_out: true, out_of_memory: false };
        let expected = Detached {
            id: "build".into(),
            program: "my tool".into(),
            started_at: 17,
            state: State::Finished(killed),
            kept: [8..20, 0..3],
        };
        assert_eq!(parse("build 137 1 8 20 0 3 17 my tool"), Some(expected));
        for line in [
            "",
            "build",
            "build 0 0 0 -1 0 0 17 x",
            "build done 0 0 0 0 0 17 x",
            "build 0 0 0 0 0 0",
        ] {
            assert_eq!(parse(line), None, "{line}");
        }
    }
}
