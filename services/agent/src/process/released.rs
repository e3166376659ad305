//! Reads what version 0.1.0 stored of its detached commands, which a shell script supervises.
//!
//! ```text
//! $TMPDIR/leasehold-execs/LEASE_ID/ID/
//!     supervisor -> PID       made when the id is taken
//!     about                   the start in seconds since 1970, and the program
//!     pid                     the command's process group
//!     stdout.N, stderr.N      see `log`
//!     status -> CODE          as the shell saw it
//!     timed-out, damaged      there if that happened
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use leasehold_proto::agent::v1::Started;
use leasehold_proto::v1::{ExecResult, Signal, exec_result};
use rustix::process::{self, Pid};

use super::record::Progress;
use crate::state::{read_value, temp_dir};

pub(super) fn root() -> PathBuf {
    temp_dir().join("leasehold-execs")
}

pub(super) fn started(dir: &Path) -> Option<Started> {
    read_value(&dir.join("supervisor"))?;
    let about = fs::read_to_string(dir.join("about")).unwrap_or_default();
    let (seconds, program) = about.trim_end().split_once(' ').unwrap_or_default();
    let start_time =
        seconds.parse().ok().map(|seconds| prost_types::Timestamp { seconds, nanos: 0 });
    Some(Started { program: program.into(), start_time, ..Started::default() })
}

pub(super) fn progress(dir: &Path) -> Progress {
    let is_supervised = is_supervised(dir);
    let Some(code) = read_value(&dir.join("status")).and_then(|it| it.parse().ok()) else {
        return if is_supervised { Progress::Running } else { Progress::Lost };
    };
    if dir.join("damaged").exists() {
        return Progress::Lost;
    }
    let status = (129..=159).contains(&code).then(|| exec_result::Status::Signal(code - 128));
    let timed_out = dir.join("timed-out").exists();
    Progress::Finished(ExecResult {
        exit_code: Some(code),
        status,
        timed_out,
        ..Default::default()
    })
}

/// After a restart of the sandbox, the supervisor's number may be another process's.
fn is_supervised(dir: &Path) -> bool {
    let id = read_value(&dir.join("supervisor")).unwrap_or_default();
    let arguments = fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default();
    let is_dir = |word| str::from_utf8(word).is_ok_and(|word| Path::new(word) == dir);
    arguments.split(|byte| *byte == 0).any(is_dir)
}

pub(super) fn signal(dir: &Path, signal: Signal) -> Option<()> {
    let group =
        fs::read_to_string(dir.join("pid")).ok()?.trim().parse().ok().filter(|id| *id > 1)?;
    let signal = process::Signal::from_named_raw(signal.into())?;
    process::kill_process_group(Pid::from_raw(group)?, signal).ok()
}
