//! Templates: copies of a sandbox's work and home directories. Every function here blocks.

use std::io;
use std::time::Duration;

use leasehold_sdk::{Capture, Error, Result, Template, TemplateState};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::store::{Contents, Entry, HOME, Lock, WORKSPACE};
use crate::tree;

#[derive(Serialize, Deserialize)]
struct Record {
    label: String,
    /// Why the capture failed, if it did.
    failure: Option<String>,
}

/// Begins a capture, which goes on in a thread that holds the template's lock.
pub(crate) fn capture(entry: &Entry, source: Entry, request: Capture) -> Result<Template> {
    if let Some(existing) = inspect(entry)? {
        return Ok(existing);
    }
    // Held so that a destroy cannot take files away under the copy, which would still succeed.
    let source_lock =
        source.lock_shared().or_fail("lock the sandbox")?.ok_or_else(|| source.not_found())?;
    let lock = entry.create_and_lock(request.not_after)?;
    let target = entry.clone();
    std::thread::Builder::new()
        .spawn(move || {
            let failure = copy(&source, &target, None).err().map(|error| error.to_string());
            drop(source_lock);
            let record = Record { label: request.label, failure };
            if let Err(error) = finish_capture(&target, &lock, &record) {
                tracing::warn!(template = %target.id, %error, "cannot finish a capture");
            }
        })
        .or_fail("begin the capture")?;
    Ok(Template::new(entry.id, TemplateState::Capturing))
}

fn finish_capture(entry: &Entry, lock: &Lock, record: &Record) -> io::Result<()> {
    if record.failure.is_some() {
        entry.clear(lock)?;
    }
    entry.write_record(record)
}

fn copy(from: &Entry, to: &Entry, owner: Option<u32>) -> io::Result<()> {
    [WORKSPACE, HOME].into_iter().try_for_each(|name| tree::copy(&from.path, &to.path, name, owner))
}

/// Copies a template's files into a new sandbox.
pub(crate) fn unpack(entry: &Entry, sandbox: &Entry, owner: Option<u32>) -> Result<()> {
    let lock = entry.lock_shared().or_fail("lock the template")?;
    match (&lock, entry.record()?) {
        (Some(_), Some(Record { failure: None, .. })) => {
            copy(entry, sandbox, owner).or_fail("unpack the template")
        }
        _ => Err(Error::bad_config(format!("template {} is missing or has failed", entry.id))),
    }
}

pub(crate) fn inspect(entry: &Entry) -> Result<Option<Template>> {
    let (state, reason) = match entry.contents()? {
        Contents::Absent => return Ok(None),
        Contents::Changing => (TemplateState::Capturing, String::new()),
        Contents::Interrupted => (TemplateState::Failed, "its capture was cut short".into()),
        Contents::Complete(Record { failure: Some(why), .. }) => (TemplateState::Failed, why),
        Contents::Complete(Record { failure: None, .. }) => (TemplateState::Ready, String::new()),
    };
    let mut template = Template::new(entry.id, state);
    template.reason = reason;
    Ok(Some(template))
}

/// Fails with `WouldBlock` if the template is being copied for longer than `timeout`.
pub(crate) fn destroy(entry: &Entry, timeout: Duration) -> io::Result<()> {
    entry.lock(timeout)?.map_or(Ok(()), |lock| entry.remove(lock))
}
