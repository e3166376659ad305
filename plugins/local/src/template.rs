//! Templates. Every function here blocks.
//!
//! A template is its sandbox's own files as a new layer, on top of the layers that the sandbox had.
//! Where nothing can be mounted, it is a copy of the files, and each sandbox gets a copy of that.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use leasehold_sdk::{Capture, Error, Result, Template, TemplateState};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::layers::{self, Draft};
use crate::lock::Lock;
use crate::policy::Policy;
use crate::record::{self, Base};
use crate::store::{Contents, Entry, Store};
use crate::tree::{self, Fidelity};
use crate::{agent_home, sweep};

/// Each layer slows the first look at a path. A template that would have more is merged into one.
const MAX_LAYERS: usize = 8;
/// The core polls a capture that takes longer.
const CAPTURE_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Record {
    label: String,
    /// Why the capture failed, if it did.
    failure: Option<String>,
    #[serde(flatten)]
    base: Base,
}

/// Begins a capture, which goes on in a thread that holds the template's lock. A quick one is waited for.
pub(crate) fn capture(
    entry: &Entry,
    source: Entry,
    policy: Arc<Policy>,
    request: Capture,
) -> Result<Template> {
    if let Some(existing) = inspect(entry)? {
        return Ok(existing);
    }
    // Held so that a destroy cannot take files away under the copy, which would still succeed.
    let source_lock =
        source.lock_shared().or_fail("lock the sandbox")?.ok_or_else(|| source.not_found())?;
    let base = source.record::<record::Record>()?.ok_or_else(|| source.not_found())?.base;
    let lock = entry.create_and_lock(request.not_after)?;
    let (target, (capturing, ended)) = (entry.clone(), mpsc::channel::<()>());
    std::thread::Builder::new()
        .spawn(move || {
            let captured = copy(&source, base, &target, &policy);
            drop(source_lock);
            let finished = match captured {
                Ok((base, _held)) => {
                    target.write_record(&Record { label: request.label, failure: None, base })
                }
                Err(error) => target.clear(&lock).and_then(|()| {
                    let (failure, base) = (Some(error.to_string()), Base::default());
                    target.write_record(&Record { label: request.label, failure, base })
                }),
            };
            if let Err(error) = finished {
                tracing::warn!(template = %target.id, %error, "cannot finish a capture");
            }
            drop((lock, capturing));
        })
        .or_fail("begin the capture")?;
    _ = ended.recv_timeout(CAPTURE_WAIT);
    inspect(entry)?.ok_or_else(|| entry.not_found())
}

/// Returns what the template is made of, and holds that.
fn copy(
    source: &Entry,
    mut base: Base,
    to: &Entry,
    policy: &Policy,
) -> io::Result<(Base, Vec<Lock>)> {
    let (store, mut room) = (&policy.store, policy.room());
    let mut copy_to = |dir: &std::path::Path, fidelity| {
        let copy = |name| tree::copy(&source.path.join(name), &dir.join(name), fidelity, &mut room);
        base.volumes().into_iter().try_for_each(copy)?;
        agent_home::leave_out(source, dir)
    };
    let Some(confinement) = policy.confinement.as_ref().filter(|it| it.has_layers) else {
        if !base.layers.is_empty() || base.image.is_some() {
            return Err(io::Error::other(
                "the sandbox has layers, and this worker cannot mount any",
            ));
        }
        return copy_to(&to.path, Fidelity::Files(None)).map(|()| (base, Vec::new()));
    };
    let mut draft = store.template_layers().draft()?;
    copy_to(
        &draft.path,
        Fidelity::Layer { users: confinement.users, has_image: base.image.is_some() },
    )?;
    if base.layers.len() >= MAX_LAYERS {
        draft = merge(&draft, &base, policy)?;
        base.layers.clear();
        base.image.iter_mut().for_each(|image| image.layers.clear());
    }
    layers::sync(&draft.path)?;
    let _own = store.template_layers().commit(draft, &to.id.to_string())?;
    base.layers.insert(0, to.id.to_string());
    hold(store, &base).map(|held| (base, held))
}

/// One layer that has all that `top` and `base` have together.
#[cfg(target_os = "linux")]
fn merge(top: &Draft, base: &Base, policy: &Policy) -> io::Result<Draft> {
    use crate::keeper::mounts::{self, Overlay};

    let (merged, view) = (policy.store.template_layers().draft()?, top.path.join("view"));
    let users = policy.confinement.as_ref().map(|it| it.users).ok_or(io::ErrorKind::Unsupported)?;
    std::fs::create_dir(&view)?;
    // The mounts are this thread's alone, and go with it.
    mounts::unshare()?;
    for volume in base.volumes() {
        let lower = [vec![top.path.join(volume)], policy.lower_dirs(base, volume)].concat();
        Overlay { lower: &lower, upper: None, users }.mount(&view)?;
        let fidelity = Fidelity::Layer { users, has_image: base.image.is_some() };
        let copied = tree::copy(&view, &merged.path.join(volume), fidelity, &mut policy.room());
        rustix::mount::unmount(&view, rustix::mount::UnmountFlags::DETACH)?;
        copied?;
    }
    Ok(merged)
}

#[cfg(not(target_os = "linux"))]
fn merge(_: &Draft, _: &Base, _: &Policy) -> io::Result<Draft> {
    Err(io::ErrorKind::Unsupported.into())
}

fn hold(store: &Store, base: &Base) -> io::Result<Vec<Lock>> {
    let own = base.layers.iter().map(|name| store.template_layers().hold(name));
    let all = own.chain(base.image_layers().iter().map(|name| store.image_layers().hold(name)));
    all.map(|held| held?.ok_or_else(|| io::Error::other("one of its layers is gone"))).collect()
}

/// What a new sandbox gets of a template: its layers, which are held, or else a copy of its files.
pub(crate) fn take(entry: &Entry, sandbox: &Entry, policy: &Policy) -> Result<(Base, Vec<Lock>)> {
    let lock = entry.lock_shared().or_fail("lock the template")?;
    let (Some(_), Some(Record { failure: None, base, .. })) = (&lock, entry.record()?) else {
        return Err(Error::bad_config(format!("template {} is missing or has failed", entry.id)));
    };
    let mut room = policy.room();
    for name in base.volumes().into_iter().filter(|_| base.layers.is_empty()) {
        let fidelity = Fidelity::Files(policy.owner(&base));
        tree::copy(&entry.path.join(name), &sandbox.path.join(name), fidelity, &mut room)
            .or_fail("unpack the template")?;
    }
    hold(&policy.store, &base).map(|held| (base, held)).or_fail("use the template")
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

/// Fails with `WouldBlock` if the template is being copied for longer than `timeout`. Its layer stays
/// until nothing is made from it any more.
pub(crate) fn destroy(store: &Store, entry: &Entry, timeout: Duration) -> io::Result<()> {
    entry.lock(timeout)?.map_or(Ok(()), |lock| entry.remove(lock))?;
    sweep::collect_template_layers(store)
}
