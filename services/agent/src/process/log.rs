//! One output of a detached command, in files that are named by the offset of their first byte. Only
//! the newest are kept.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Stream;
use crate::os::spawn::CHUNK_BYTES;

const FILE_BYTES: u64 = 8 << 20;
/// So that at least 64 MiB are kept.
const MAX_FILES: usize = 9;

fn name(stream: Stream) -> &'static str {
    match stream {
        Stream::Stdout => "stdout.",
        Stream::Stderr => "stderr.",
    }
}

fn file(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{}{start}", name(stream)))
}

pub(super) struct Writer {
    dir: PathBuf,
    stream: Stream,
    starts: VecDeque<u64>,
    last: Option<File>,
    end: u64,
}

impl Writer {
    pub(super) fn new(dir: &Path, stream: Stream) -> Self {
        Self { dir: dir.into(), stream, starts: VecDeque::new(), last: None, end: 0 }
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut last = match (self.last.take(), self.starts.back()) {
            (Some(last), Some(start)) if self.end - start < FILE_BYTES => last,
            _ => self.begin_file()?,
        };
        last.write_all(bytes)?;
        (self.last, self.end) = (Some(last), self.end + bytes.len() as u64);
        Ok(())
    }

    fn begin_file(&mut self) -> io::Result<File> {
        if self.starts.len() == MAX_FILES
            && let Some(oldest) = self.starts.pop_front()
        {
            _ = fs::remove_file(file(&self.dir, self.stream, oldest));
        }
        self.starts.push_back(self.end);
        File::create(file(&self.dir, self.stream, self.end))
    }
}

/// The files as they were at one moment.
pub(super) struct Reader<'a> {
    dir: &'a Path,
    stream: Stream,
    /// In order.
    starts: Vec<u64>,
    /// The offsets of the bytes that are kept.
    pub(super) kept: Range<u64>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(dir: &'a Path, stream: Stream) -> Self {
        let start = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(name(stream))?.parse::<u64>().ok()
        };
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let mut starts = Vec::from_iter(entries.filter_map(start));
        starts.sort_unstable();
        let [first, last] = [starts.first(), starts.last()].map(|it| it.copied().unwrap_or(0));
        let size = fs::metadata(file(dir, stream, last)).map_or(0, |file| file.len());
        Self { dir, stream, starts, kept: first..last.saturating_add(size) }
    }

    /// Some bytes from `offset` on. `None` if they have been dropped since.
    pub(super) fn read(&self, offset: u64) -> Option<Vec<u8>> {
        let start = *self.starts.iter().rfind(|start| **start <= offset)?;
        let mut bytes = vec![0; (self.kept.end - offset).min(CHUNK_BYTES as u64) as usize];
        let file = File::open(file(self.dir, self.stream, start)).ok()?;
        let length = file.read_at(&mut bytes, offset - start).ok().filter(|length| *length > 0)?;
        bytes.truncate(length);
        Some(bytes)
    }
}
