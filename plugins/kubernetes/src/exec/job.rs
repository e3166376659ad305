//! A command, and the shell code that passes it to `launch.sh`.

use std::time::Duration;

use leasehold_sdk::{Command, Error, Result, Secrets, TerminalSize};
use secrecy::ExposeSecret;

use crate::manifests::WORK_DIR;

pub(crate) struct Job {
    pub(super) argv: Vec<String>,
    pub(super) cwd: String,
    env: Secrets,
    pub(super) timeout: Option<Duration>,
    pub(super) pty: Option<TerminalSize>,
}

impl TryFrom<Command> for Job {
    type Error = Error;

    fn try_from(Command { argv, cwd, env, timeout, pty, .. }: Command) -> Result<Self> {
        // `env NAME=VALUE` could set the others, and would show the value in an argument list.
        if let Some(name) = env.keys().find(|name| !is_identifier(name)) {
            return Err(Error::invalid_request(format!(
                "a pod's shell cannot set {name:?}; name variables with letters, digits and `_`"
            )));
        }
        Ok(Self { argv, cwd: cwd.unwrap_or_else(|| WORK_DIR.into()), env, timeout, pty })
    }
}

fn is_identifier(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_ascii_digit())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
}

impl Job {
    /// One of the worker's own scripts, run in the work directory.
    pub(crate) fn script(script: &str, argument: &str) -> Self {
        let argv = ["sh", "-c", script, "leasehold", argument].map(String::from).into();
        Self { argv, cwd: WORK_DIR.into(), env: Secrets::new(), timeout: None, pty: None }
    }

    /// What `launch.sh` must be told of the command.
    pub(super) fn preamble(&self) -> Vec<u8> {
        let mut text = [b"lh_cwd=", &quote(&self.cwd)[..], b"\nset --"].concat();
        for argument in &self.argv {
            text.push(b' ');
            text.extend(quote(argument));
        }
        text.extend(b"\nlh_export() { :\n");
        for (name, value) in &self.env {
            let value = quote(value.expose_secret());
            text.extend([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat());
        }
        text.extend(b"}\n");
        if let Some(TerminalSize { rows, columns }) = self.pty {
            // The resize message may arrive only after the command has read its size.
            text.extend(format!("stty rows {rows} cols {columns} 2>/dev/null\n").bytes());
        }
        text
    }
}

/// Any bytes but NUL, as one word of a shell.
pub(super) fn quote(text: impl AsRef<[u8]>) -> Vec<u8> {
    let pieces: Vec<_> = text.as_ref().split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}
