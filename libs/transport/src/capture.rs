//! Fits a command's output, of any size, into one message: its start, its end, and the size of the gap.

use std::collections::VecDeque;

use leasehold_proto::v1::{ExecResult, RunResponse};

/// How much of the start of each stream a [`RunResponse`] has.
pub const RUN_LIMIT: usize = 1 << 20;
/// Kept beyond each limit, so that a character which is cut in two falls outside the text.
const MARGIN: usize = 3;

/// The start and the end of one output stream.
pub struct Capture {
    limit: usize,
    start: Vec<u8>,
    end: VecDeque<u8>,
    size: u64,
}

/// A stream as text. Bytes that are not UTF-8 are replaced.
pub struct Excerpt {
    /// Its start.
    pub head: String,
    /// How many bytes of the stream neither text has.
    pub gap: u64,
    /// Its end. Empty if `head` is the whole stream.
    pub tail: String,
}

impl Capture {
    /// Keeps `limit` bytes of the start, and a quarter as much of the end.
    pub fn new(limit: usize) -> Self {
        Self { limit, start: Vec::new(), end: VecDeque::new(), size: 0 }
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, chunk: &[u8]) {
        self.size += chunk.len() as u64;
        let room = self.limit + MARGIN - self.start.len();
        self.start.extend(&chunk[..chunk.len().min(room)]);
        self.end.extend(chunk);
        self.end.drain(..self.end.len().saturating_sub(self.tail_limit() + MARGIN));
    }

    /// The limits apply to the text, in which a replaced byte takes three.
    pub fn into_excerpt(mut self) -> Excerpt {
        let (mut head, mut gap) = (String::new(), self.size);
        for (character, size) in characters(&self.start) {
            if head.len() + character.len_utf8() > self.limit {
                break;
            }
            head.push(character);
            gap -= size as u64;
        }

        // The two ends of a short stream overlap.
        let after_head = gap.min(self.end.len() as u64) as usize;
        self.end.drain(..self.end.len() - after_head);
        let end = Vec::from(std::mem::take(&mut self.end));
        let mut excess = String::from_utf8_lossy(&end).len().saturating_sub(self.tail_limit());
        let mut tail = String::new();
        for (character, size) in characters(&end) {
            if excess > 0 {
                excess = excess.saturating_sub(character.len_utf8());
            } else {
                tail.push(character);
                gap -= size as u64;
            }
        }
        Excerpt { head, gap, tail }
    }

    fn tail_limit(&self) -> usize {
        self.limit / 4
    }
}

/// Each character, and how many bytes it stands for.
fn characters(bytes: &[u8]) -> impl Iterator<Item = (char, usize)> {
    bytes.utf8_chunks().flat_map(|chunk| {
        let valid = chunk.valid().chars().map(|character| (character, character.len_utf8()));
        let invalid = chunk.invalid().len();
        valid.chain((invalid > 0).then_some((char::REPLACEMENT_CHARACTER, invalid)))
    })
}

/// The answer for a command that has ended.
pub fn run_response(result: ExecResult, stdout: Capture, stderr: Capture) -> RunResponse {
    let (stdout, stderr) = (stdout.into_excerpt(), stderr.into_excerpt());
    RunResponse {
        result: Some(result),
        stdout_truncated: !stdout.tail.is_empty(),
        stderr_truncated: !stderr.tail.is_empty(),
        stdout: stdout.head,
        stderr: stderr.head,
        stdout_gap: stdout.gap,
        stderr_gap: stderr.gap,
        stdout_tail: stdout.tail,
        stderr_tail: stderr.tail,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn excerpt(bytes: &[u8], chunk_size: usize) -> Excerpt {
        let mut capture = Capture::new(40);
        bytes.chunks(chunk_size).for_each(|chunk| capture.push(chunk));
        capture.into_excerpt()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn text_is_cut_between_characters_and_the_sizes_add_up(text in "[aé€🦀]{0,40}", chunk_size in 1..70usize) {
            let Excerpt { head, gap, tail } = excerpt(text.as_bytes(), chunk_size);
            let (start, rest) = text.split_at(text.floor_char_boundary(40));
            let (skipped, end) = rest.split_at(rest.ceil_char_boundary(rest.len().saturating_sub(10)));
            prop_assert_eq!((&*head, gap, &*tail), (start, skipped.len() as u64, end));
        }

        #[test]
        fn any_bytes_stay_within_the_limits(bytes: Vec<u8>, chunk_size in 1..70usize) {
            let Excerpt { head, gap, tail } = excerpt(&bytes, chunk_size);
            let text = String::from_utf8_lossy(&bytes);
            prop_assert!(head.len() <= 40 && tail.len() <= 10);
            prop_assert!(text.starts_with(&head) && text.ends_with(&tail));
            prop_assert_eq!(tail.is_empty(), head == text);
            prop_assert_eq!(gap == 0, head + &tail == text);
        }
    }
}
