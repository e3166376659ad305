//! The assertions that checks use. A failed one ends its check, through `?`, with an `Outcome`.

use std::fmt::{Debug, Display};

use leasehold_proto::provider::v1::{ERROR_DOMAIN, ErrorReason};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::Outcome;

const MAX_SHOWN_CHARS: usize = 400;

/// `Err` ends a check as failed or skipped. A check that returns `Ok` has passed.
pub(crate) type Checked<T = ()> = Result<T, Outcome>;

pub(crate) fn failed(expected: impl Display, happened: impl Display) -> Outcome {
    Outcome::Failed { expected: expected.to_string(), happened: happened.to_string() }
}

pub(crate) fn skipped(reason: impl Display) -> Outcome {
    Outcome::Skipped { reason: reason.to_string() }
}

pub(crate) fn ensure(holds: bool, expected: impl Display, happened: impl Debug) -> Checked {
    if holds { Ok(()) } else { Err(failed(expected, shown(happened))) }
}

pub(crate) fn ensure_eq<A: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    actual: A,
    expected: E,
) -> Checked {
    ensure(actual == expected, format_args!("{what} to be {}", shown(&expected)), actual)
}

/// As [`ensure_eq`], for data that is too large to print.
pub(crate) fn ensure_same_bytes(what: &str, actual: &[u8], expected: &[u8]) -> Checked {
    if actual == expected {
        return Ok(());
    }
    let alike = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
    Err(failed(
        format_args!("{what} to be the right {} bytes", expected.len()),
        format_args!("{} bytes, of which the first {alike} are right", actual.len()),
    ))
}

fn shown(value: impl Debug) -> String {
    let text = format!("{value:?}");
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// An error's reason, as the core reads it.
pub(crate) fn reason(status: &Status) -> ErrorReason {
    let info = status.get_details_error_info().filter(|info| info.domain == ERROR_DOMAIN);
    match info.and_then(|info| ErrorReason::from_short_name(&info.reason)) {
        Some(reason) => reason,
        None if status.code() == Code::Unimplemented => ErrorReason::Unsupported,
        None => ErrorReason::Transient,
    }
}

pub(crate) fn describe(status: &Status) -> String {
    let (code, message) = (status.code(), shown(status.message()));
    match status.get_details_error_info() {
        Some(info) if info.domain == ERROR_DOMAIN => format!("{} {message}", info.reason),
        Some(info) => format!("an ErrorInfo of the domain {:?}, {message}", info.domain),
        None => format!("the gRPC code {code:?} with no ErrorInfo, {message}"),
    }
}

/// Assertions on the result of a call to the worker.
pub(crate) trait Expect<T> {
    fn succeeds(self, call: &str) -> Checked<T>;
    fn fails_with(self, call: &str, expected: ErrorReason) -> Checked;
}

impl<T> Expect<T> for Result<T, Status> {
    fn succeeds(self, call: &str) -> Checked<T> {
        self.map_err(|status| failed(format_args!("{call} to succeed"), describe(&status)))
    }

    fn fails_with(self, call: &str, expected: ErrorReason) -> Checked {
        let happened = match self {
            Err(status) if reason(&status) == expected => return Ok(()),
            Err(status) => describe(&status),
            Ok(_) => "success".into(),
        };
        Err(failed(format_args!("{call} to answer {}", expected.short_name()), happened))
    }
}
