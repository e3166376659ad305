//! A command, and the three shell snippets that start it. Only the launcher has its variables.

use std::fmt::Write;
use std::time::Duration;

use leasehold_sdk::{Command, Error, Result};
use secrecy::ExposeSecret;
use uuid::Uuid;

use crate::shell::{quote, script_line};

const SUPERVISE: &str = include_str!("supervise.sh");
const LAUNCH: &str = include_str!("launch.sh");
/// How many times in each reconnect window the sandbox checks for a heartbeat from the worker.
const CHECKS_PER_WINDOW: u64 = 12;

pub(crate) struct Job {
    pub(super) command: Command,
    pub(super) cwd: String,
    /// The name of its session, its terminal and its directory.
    pub(super) name: String,
    /// A number that marks its descendants, so that they can be found and killed.
    mark: u64,
    /// What follows the last of its output, and on a terminal also precedes the first. It begins
    /// with a byte that text does not end in.
    pub(super) end: String,
}

impl Job {
    pub(crate) fn new(command: Command, work_dir: String) -> Result<Self> {
        let is_name = |name: &&String| {
            name.chars().all(|it| it == '_' || it.is_ascii_alphanumeric())
                && !name.starts_with(|it: char| it.is_ascii_digit())
        };
        // Only `env NAME=VALUE` could set any other, in an argument list.
        if let Some(odd) = command.env.keys().find(|name| !is_name(name)) {
            let message =
                format!("a shell cannot set the variable {odd:?}; use letters, digits and `_`");
            return Err(Error::invalid_request(message));
        }
        const LEAST_MARK: u64 = 10u64.pow(17);
        Ok(Self {
            cwd: command.cwd.clone().unwrap_or(work_dir),
            command,
            name: format!("leasehold-{}", Uuid::new_v4().simple()),
            mark: LEAST_MARK + Uuid::new_v4().as_u64_pair().1 % (9 * LEAST_MARK),
            end: format!("\x1e{:X}", Uuid::new_v4().simple()),
        })
    }

    fn dir(&self) -> String {
        format!("/tmp/.{}", self.name)
    }

    /// The session's command, which Daytona stores. It says nothing of what is to run.
    pub(super) fn supervisor(&self, window: Duration) -> String {
        let mode = if self.command.pty.is_some() { "terminal" } else { "pipes" };
        let pause = window.as_secs().div_ceil(CHECKS_PER_WINDOW).max(1);
        let [mark, pauses, pause] =
            [self.mark, window.as_secs().div_ceil(pause), pause].map(|it| it.to_string());
        script_line(SUPERVISE, &[&self.dir(), &mark, &self.end, mode, &pauses, &pause])
    }

    /// What to type into Daytona's interactive shell, for the launcher to take its place.
    pub(super) fn keystrokes(&self) -> String {
        format!(" exec sh -c 'eval \"$(cat {}/job)\"'\n", self.dir())
    }

    /// The script that starts the command.
    pub(super) fn launcher(&self) -> String {
        let mark = self.mark.to_string();
        let settings =
            [("dir", &self.dir()), ("mark", &mark), ("end", &self.end), ("cwd", &self.cwd)];
        let mut text = String::from("lh_export() { :\n");
        for (name, value) in &self.command.env {
            _ = writeln!(text, "export {name}={}", quote(value.expose_secret()));
        }
        text.push_str("}\n");
        for (name, value) in settings {
            _ = writeln!(text, "lh_{name}={}", quote(value));
        }
        let argv: Vec<_> = self.command.argv.iter().map(|it| quote(it)).collect();
        format!("{text}set -- {}\n{LAUNCH}", argv.join(" "))
    }
}
