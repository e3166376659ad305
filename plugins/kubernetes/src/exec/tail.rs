//! Finds the mark with which `launch.sh` ends a stream, wherever the chunks are cut.

use bytes::Bytes;

/// What is left of one stream after its command has exited.
pub(super) struct Tail<'a> {
    mark: &'a [u8],
    /// Bytes that may be the start of the mark. None once it has come.
    held: Option<Vec<u8>>,
}

impl<'a> Tail<'a> {
    pub(super) fn new(mark: &'a str) -> Self {
        Self { mark: mark.as_bytes(), held: Some(Vec::new()) }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.held.is_none()
    }

    /// Takes the next chunk, and returns what is now known to be output.
    pub(super) fn push(&mut self, chunk: &[u8]) -> Bytes {
        let Some(mut bytes) = self.held.take() else { return Bytes::new() };
        bytes.extend_from_slice(chunk);
        match memchr::memmem::find(&bytes, self.mark) {
            Some(end) => bytes.truncate(end),
            None => self.held = Some(bytes.split_off(bytes.len().saturating_sub(self.mark.len()))),
        }
        bytes.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_before_the_mark_is_output_and_nothing_after() {
        let stream = b"some output that ends in MAMARK and a child's";
        for size in 1..=stream.len() {
            let mut tail = Tail::new("MARK");
            let output: Vec<u8> = stream.chunks(size).flat_map(|chunk| tail.push(chunk)).collect();
            assert_eq!((&*output, tail.is_complete()), (&b"some output that ends in MA"[..], true));
        }
    }
}
