//! Digests of a listing, by which two sides find where theirs differ without sending them.
//!
//! A path's hash picks its bucket. A bucket's digest covers all of its entries, in any order.

use foldhash::HashSet;
use prost::Message;
use sha2::{Digest, Sha256};

use crate::{Entry, Error, RelPath, Result, Tree};

const DIGEST_BYTES: usize = 16;
/// Fewer would make the digests larger, and more would send more entries for each that changed.
const ENTRIES_PER_BUCKET: usize = 8;
/// Leaves room for the exclude rules in the same message.
const MAX_BUCKETS: usize = 65_536;

/// One digest for each bucket.
#[derive(Debug, Default)]
pub struct Buckets {
    digests: Vec<[u8; DIGEST_BYTES]>,
    /// The bucket of each entry of the listing, if that is known and there are any.
    of_entries: Vec<u32>,
}

impl Buckets {
    /// The digests of a listing. A short one gets none.
    pub fn of(tree: &Tree) -> Self {
        Self::with_count(tree, (tree.len() / ENTRIES_PER_BUCKET).min(MAX_BUCKETS))
    }

    fn with_count(tree: &Tree, count: usize) -> Self {
        let (mut digests, mut entry, mut encoded) =
            (vec![[0; DIGEST_BYTES]; count], Entry::default(), Vec::new());
        let add = |(path, node): (&RelPath, _)| {
            let index = u32::from_be_bytes(*Sha256::digest(path.as_bytes()).first_chunk()?)
                .checked_rem(count as u32)?;
            encoded.clear();
            entry.set(path, node).encode(&mut encoded).ok()?;
            digests[index as usize]
                .iter_mut()
                .zip(Sha256::digest(&encoded))
                .for_each(|(sum, byte)| *sum ^= byte);
            Some(index)
        };
        let of_entries = tree.iter().map_while(add).collect();
        Self { digests, of_entries }
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes.as_chunks() {
            (digests, []) => Ok(Self { digests: digests.to_vec(), of_entries: Vec::new() }),
            _ => Err(Error::Invalid(format!("each digest must have {DIGEST_BYTES} bytes"))),
        }
    }

    /// The digests, one after another.
    pub fn as_bytes(&self) -> &[u8] {
        self.digests.as_flattened()
    }

    /// Removes from `tree` the buckets in which it has these digests, and returns those buckets.
    pub fn remove_unchanged(&self, tree: &mut Tree) -> Vec<u32> {
        let theirs = Self::with_count(tree, self.digests.len());
        let is_same =
            |index: &u32| self.digests[*index as usize] == theirs.digests[*index as usize];
        let mut indexes = theirs.of_entries.iter();
        *tree = std::mem::take(tree)
            .into_iter()
            .filter(|_| !indexes.next().is_some_and(is_same))
            .collect();
        (0..self.digests.len() as u32).filter(is_same).collect()
    }

    /// Undoes [`remove_unchanged`](Self::remove_unchanged), given the listing that these were made [`of`](Self::of).
    pub fn restore_unchanged(&self, unchanged: Vec<u32>, expected: &Tree, tree: &mut Tree) {
        let unchanged = HashSet::from_iter(unchanged);
        let kept =
            expected.iter().zip(&self.of_entries).filter(|(_, index)| unchanged.contains(index));
        let kept = kept.map(|((path, node), _)| (path.clone(), node.clone()));
        *tree = std::mem::take(tree).into_iter().chain(kept).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Node;

    #[test]
    fn few_entries_cross_and_the_listing_comes_out_whole() {
        let path = |n: u32| RelPath::parse(n.to_string().as_bytes()).unwrap();
        let expected: Tree = (0..4000).map(|n| (path(n), Node::Dir { mode: 0o755 })).collect();
        let mut actual = expected.clone();
        actual.remove(&path(1));
        actual.extend([2, 9999].map(|n| (path(n), Node::Dir { mode: 0o700 })));

        let (buckets, mut sent) = (Buckets::of(&expected), actual.clone());
        let unchanged = Buckets::parse(buckets.as_bytes()).unwrap().remove_unchanged(&mut sent);
        assert!(sent.len() < 50, "{}", sent.len());
        buckets.restore_unchanged(unchanged, &expected, &mut sent);
        assert_eq!(sent, actual);
    }
}
