//! Runs git on the host. Nothing else in this crate does.
//!
//! A sandbox can write any working file, and a repository's config may point hooks or filters at
//! those. So git runs without hooks or monitors, and `Repo::git` also turns filters off; only the
//! status that a push takes needs them. Git writes no working file, reaches no remote, and never starts
//! below the top of the working tree, where a planted directory could pass for a repository.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::limits::MAX_NAME_BYTES;
use crate::{Error, Result};

const MAX_STDERR_BYTES: u64 = 2000;
const MAX_MEMORY_BYTES: u64 = 512 << 20;

/// Variables that would point git at another repository, as they do within a hook, or that conflict
/// with `--literal-pathspecs`.
const UNSET_VARIABLES: &[&str] = &[
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_GLOB_PATHSPECS",
    "GIT_ICASE_PATHSPECS",
];

/// One run of git on the host.
pub(super) struct Git {
    command: Command,
    input: Vec<u8>,
    max_output: u64,
}

impl Git {
    pub(super) fn new(top: &Path, settings: &[String]) -> Self {
        let mut command = Command::new("git");
        let safe = ["core.hooksPath=/dev/null", "core.fsmonitor=", "safe.bareRepository=explicit"];
        for setting in safe.into_iter().chain(settings.iter().map(String::as_str)) {
            command.args(["-c", setting]);
        }
        command.args(["--literal-pathspecs", "--no-optional-locks"]);
        command.current_dir(top).env("GIT_CEILING_DIRECTORIES", top.parent().unwrap_or(top));
        // Keep a partial clone from fetching what it lacks. Older gits know only the second variable.
        command.env("GIT_NO_LAZY_FETCH", "1").env("GIT_ALLOW_PROTOCOL", "");
        for name in UNSET_VARIABLES {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, input: Vec::new(), max_output: u64::MAX }
    }

    pub(super) fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// Limits memory and output, for work whose size a sandbox decides: a few small trees can expand
    /// to any number of paths.
    pub(super) fn bounded(mut self) -> Self {
        let memory =
            Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: getrlimit(Resource::Data).maximum };
        // SAFETY: the closure makes one system call, and neither allocates nor locks. It fails only
        // where the limit is lower already.
        unsafe { self.command.pre_exec(move || Ok(_ = setrlimit(Resource::Data, memory))) };
        Self { max_output: MAX_NAME_BYTES, ..self }
    }

    pub(super) fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    pub(super) fn lines(self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.input(lines.into_iter().map(|line| format!("{}\n", line.as_ref())).collect::<String>())
    }

    pub(super) fn spawn(&mut self) -> Result<Child> {
        self.command.spawn().map_err(cannot_run)
    }

    pub(super) fn bytes(mut self) -> Result<Vec<u8>> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take().filter(|_| !self.input.is_empty());
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (output, errors) = thread::scope(|scope| {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its exit status tells why.
                scope.spawn(move || stdin.write_all(&self.input));
            }
            let errors = scope.spawn(|| read(stderr, MAX_STDERR_BYTES, true));
            (read(stdout, self.max_output, false), errors.join().unwrap_or_default())
        });
        let status = child.wait().map_err(cannot_run)?;
        if output.len() as u64 == self.max_output {
            return Err(Error::Failed("they change too many paths".into()));
        } else if status.success() {
            return Ok(output);
        }
        // The message may quote a name that a sandbox chose, so control characters are removed.
        let message = String::from_utf8_lossy(&errors).trim().replace(char::is_control, " ");
        Err(Error::Failed(format!("git failed on the host: {message}")))
    }

    pub(super) fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes()?).trim_end().to_owned())
    }
}

/// Reads up to `most` bytes. Unless it `drains` the rest, closing the pipe then stops git.
fn read(pipe: Option<impl Read>, most: u64, drains: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        let _ = pipe.by_ref().take(most).read_to_end(&mut bytes);
        let _ = drains.then(|| io::copy(&mut pipe, &mut io::sink()));
    }
    bytes
}

fn cannot_run(cause: io::Error) -> Error {
    Error::Failed(format!("cannot run git on the host ({cause})"))
}
