//! How bytes cross an exec to and from `sync.sh`: as they are, or as lines of base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;

/// The bytes that make one line of 76 characters.
const LINE_BYTES: usize = 57;
const TRAILER: &[u8] = b"leasehold-status-";
const TRAILER_BYTES: usize = TRAILER.len() + 3;

#[derive(Clone, Copy)]
pub(super) enum Framing {
    Raw,
    Base64,
}

/// Frames the script's input.
pub(super) struct Encoder {
    framing: Framing,
    held: Vec<u8>,
}

impl Encoder {
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, held: Vec::new() }
    }

    pub(super) fn push(&mut self, bytes: Bytes) -> Bytes {
        if let Framing::Raw = self.framing {
            return bytes;
        }
        self.held.extend_from_slice(&bytes);
        let rest = self.held.split_off(self.held.len() / LINE_BYTES * LINE_BYTES);
        let lines = self.finish();
        self.held = rest;
        lines
    }

    pub(super) fn finish(&mut self) -> Bytes {
        let text = STANDARD.encode(std::mem::take(&mut self.held));
        let mut lines = Vec::with_capacity(text.len() + text.len() / 64 + 1);
        for line in text.as_bytes().chunks(LINE_BYTES / 3 * 4) {
            lines.extend_from_slice(line);
            lines.push(b'\n');
        }
        lines.into()
    }
}

/// Unframes the script's output, and holds back the status with which that ends.
pub(super) struct Decoder {
    framing: Framing,
    text: Vec<u8>,
    tail: Vec<u8>,
}

impl Decoder {
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, text: Vec::new(), tail: Vec::new() }
    }

    /// `None` if the output is not what the script writes.
    pub(super) fn push(&mut self, bytes: &[u8]) -> Option<Bytes> {
        match self.framing {
            Framing::Raw => self.tail.extend_from_slice(bytes),
            Framing::Base64 => {
                for line in bytes.split(|byte| *byte == b'\n') {
                    self.text.extend_from_slice(line.trim_ascii());
                }
                let rest = self.text.split_off(self.text.len() / 4 * 4);
                STANDARD
                    .decode_vec(std::mem::replace(&mut self.text, rest), &mut self.tail)
                    .ok()?;
            }
        }
        let tail = self.tail.split_off(self.tail.len().saturating_sub(TRAILER_BYTES));
        Some(std::mem::replace(&mut self.tail, tail).into())
    }

    /// The script's exit status, or `None` if the end of its output was lost.
    pub(super) fn status(&self) -> Option<u8> {
        let digits = self.tail.strip_prefix(TRAILER).filter(|digits| digits.len() == 3)?;
        str::from_utf8(digits).ok()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_survives_any_chunking_and_a_lost_tail_shows() {
        let content: Vec<u8> = (0..=255).cycle().take(1000).collect();
        let whole = [&content[..], b"leasehold-status-044"].concat();
        for (framing, size) in [(Framing::Raw, 7), (Framing::Base64, 1), (Framing::Base64, 500)] {
            let mut encoder = Encoder::new(framing);
            let mut wire = Vec::new();
            whole.chunks(size).for_each(|it| wire.extend(encoder.push(it.to_vec().into())));
            wire.extend(encoder.finish());

            let decode = |wire: &[u8]| {
                let mut decoder = Decoder::new(framing);
                let bytes = wire.chunks(size).flat_map(|it| decoder.push(it).unwrap()).collect();
                (bytes, decoder.status())
            };
            assert_eq!(decode(&wire), (content.clone(), Some(44)));
            assert_eq!(decode(&wire[..wire.len() - 3]).1, None);
        }
    }
}
