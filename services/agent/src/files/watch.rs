//! Reports the changes in a directory.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::sync_channel;
use std::{fs, io};

use leasehold_proto::v1::{FileEvent, FileEventKind, WatchFilesRequest, WatchFilesResponse};
use leasehold_workspace::STAGE_PREFIX;
use notify::event::{ModifyKind, RenameMode};
use notify::{Config, Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use crate::channel::HEARTBEAT;
use crate::error::{Context, Result};
use crate::session::Session;

const MAX_QUEUED_EVENTS: usize = 4096;
const EVENTS_PER_MESSAGE: usize = 128;

pub(crate) fn watch(session: &mut Session, request: &WatchFilesRequest) -> Result<()> {
    let action = format!("watch {:?}", request.path);
    let top = session.resolve(&request.path).canonicalize().context(&action)?;
    fs::read_dir(&top).context(&action)?;

    let ((queue, queued), has_overflowed) =
        (sync_channel(MAX_QUEUED_EVENTS), Arc::new(AtomicBool::new(false)));
    let (dir, overflow) = (top.clone(), has_overflowed.clone());
    let handle = move |event: notify::Result<Event>| {
        let is_whole = event.is_ok_and(|event| {
            !event.need_rescan()
                && convert(&dir, &event).is_none_or(|it| queue.try_send(it).is_ok())
        });
        overflow.fetch_or(!is_whole, Relaxed);
    };
    let mode =
        if request.recursive { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
    let watcher = session.channel.while_busy(|| {
        let mut watcher =
            RecommendedWatcher::new(handle, Config::default().with_follow_symlinks(false))?;
        watcher.watch(&top, mode).map(|()| watcher)
    });
    let _watcher = watcher.map_err(io_error).context(&action)?;

    session.channel.send(&WatchFilesResponse::default())?;
    loop {
        let first = queued.recv_timeout(HEARTBEAT).ok();
        let mut events =
            Vec::from_iter(first.into_iter().chain(queued.try_iter()).take(EVENTS_PER_MESSAGE));
        events.dedup();
        if events.len() < EVENTS_PER_MESSAGE && has_overflowed.swap(false, Relaxed) {
            events.push(FileEvent { path: String::new(), kind: FileEventKind::Overflow.into() });
        }
        if !events.is_empty() {
            session.channel.send(&WatchFilesResponse { events })?;
        }
        session.channel.flush()?;
        fs::metadata(&top).context(&action)?;
    }
}

fn io_error(error: notify::Error) -> io::Error {
    match error.kind {
        notify::ErrorKind::Io(error) => error,
        _ => io::Error::other(error),
    }
}

fn convert(top: &Path, event: &Event) -> Option<FileEvent> {
    let kind = match event.kind {
        EventKind::Create(_) | EventKind::Modify(ModifyKind::Name(RenameMode::To)) => {
            FileEventKind::Created
        }
        // Each half of a rename comes by itself too.
        EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => return None,
        EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => FileEventKind::Removed,
        EventKind::Modify(ModifyKind::Metadata(_)) => FileEventKind::Attributes,
        EventKind::Modify(_) => FileEventKind::Written,
        _ => return None,
    };
    let path = event.paths.first()?.strip_prefix(top).ok()?.to_string_lossy();
    let is_draft = path.split('/').any(|name| name.starts_with(STAGE_PREFIX));
    (!is_draft).then(|| FileEvent { path: path.into(), kind: kind.into() })
}
