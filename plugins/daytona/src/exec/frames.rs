//! Decodes the framing of a command's output: `supervise.sh`'s lines, and the marks around it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use leasehold_sdk::{Error, Result};
use memchr::memmem;

use crate::wire::printable;

/// The most to buffer: one read of a pipe, plus the current line.
const MAX_READ_BYTES: usize = 2 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// What one read of the command's stream gave.
    Output(Bytes),
    Event(String),
}

/// Decodes the lines of one of the session's streams.
#[derive(Default)]
pub(super) struct Decoder(Vec<u8>);

impl Decoder {
    pub(super) fn push(&mut self, line: &[u8]) -> Result<Option<Frame>> {
        let garbled = || Error::transient("the command's log has something that is not its output");
        let (text, event) = line.split_at(memchr::memchr(b'!', line).unwrap_or(line.len()));
        if self.0.len() > MAX_READ_BYTES {
            return Err(garbled());
        }
        self.0.extend_from_slice(text);
        Ok(match event {
            [] => None,
            b"!read" => {
                let bytes = BASE64_STANDARD.decode(std::mem::take(&mut self.0));
                Some(Frame::Output(bytes.map_err(|_| garbled())?.into()))
            }
            [_, words @ ..] => Some(Frame::Event(printable(&String::from_utf8_lossy(words)))),
        })
    }
}

/// Finds marks on a terminal, where a read may end anywhere.
pub(super) struct Scanner<'a> {
    mark: &'a [u8],
    pending: Vec<u8>,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(mark: &'a str) -> Self {
        Self { mark: mark.as_bytes(), pending: Vec::new() }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    /// Takes what is known to precede the next mark, and that mark if it has come.
    pub(super) fn take(&mut self) -> (Bytes, bool) {
        let found = memmem::find(&self.pending, self.mark);
        let begun =
            (1..self.mark.len()).rfind(|length| self.pending.ends_with(&self.mark[..*length]));
        let rest = self.pending.split_off(found.unwrap_or(self.pending.len() - begun.unwrap_or(0)));
        let before = std::mem::replace(&mut self.pending, rest);
        self.pending.drain(..found.map_or(0, |_| self.mark.len()));
        (before.into(), found.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_may_land_inside_a_line_of_output() {
        let mut decoder = Decoder::default();
        let lines = ["aGVsbG8g", "d2!exited 3", "9ybGQ=", "!read"];
        let frames: Vec<_> =
            lines.iter().flat_map(|it| decoder.push(it.as_bytes()).unwrap()).collect();
        assert_eq!(frames, [Frame::Event("exited 3".into()), Frame::Output("hello world".into())]);
        assert!(decoder.push(b"sh: dd: not found!read").is_err());
    }

    #[test]
    fn marks_are_found_wherever_reads_end() {
        let reader = b"$ prompt#ENDout#Eput#ENDa child's";
        for size in 1..=reader.len() {
            let (mut scanner, mut parts) = (Scanner::new("#END"), vec![Vec::new()]);
            for read in reader.chunks(size) {
                scanner.push(read);
                loop {
                    let (bytes, is_marked) = scanner.take();
                    parts.last_mut().unwrap().extend(bytes);
                    if !is_marked {
                        break;
                    }
                    parts.push(Vec::new());
                }
            }
            assert_eq!(parts, [&b"$ prompt"[..], b"out#Eput", b"a child's"]);
        }
    }
}
