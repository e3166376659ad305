//! Digests of a listing, by which two sides find where theirs differ without sending them.
//!
//! A path's hash picks its bucket. A bucket's digest covers all of its entries, in any order.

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
pub struct Buckets(Vec<[u8; DIGEST_BYTES]>);

impl Buckets {
    /// The digests of a listing. A short one gets none.
    pub fn of(tree: &Tree) -> Self {
        Self::with_count(tree, (tree.len() / ENTRIES_PER_BUCKET).min(MAX_BUCKETS))
    }

    fn with_count(tree: &Tree, count: usize) -> Self {
        let mut buckets = Self(vec![[0; DIGEST_BYTES]; count]);
        for (path, node) in tree {
            let Some(index) = buckets.index(path) else { break };
            let hash = Sha256::digest(Entry::new(path, node).encode_to_vec());
            buckets.0[index as usize].iter_mut().zip(hash).for_each(|(sum, byte)| *sum ^= byte);
        }
        buckets
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes.as_chunks() {
            (digests, []) => Ok(Self(digests.to_vec())),
            _ => Err(Error::Invalid(format!("each digest must have {DIGEST_BYTES} bytes"))),
        }
    }

    /// The digests, one after another.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_flattened()
    }

    /// The bucket of a path, unless there are none.
    fn index(&self, path: &RelPath) -> Option<u32> {
        let hash = Sha256::digest(path.as_bytes());
        u32::from_be_bytes(*hash.first_chunk()?).checked_rem(self.0.len() as u32)
    }

    /// Removes from `tree` the buckets in which it has these digests, and returns those buckets.
    pub fn remove_unchanged(&self, tree: &mut Tree) -> Vec<u32> {
        let theirs = Self::with_count(tree, self.0.len());
        let is_same = |index: &u32| self.0[*index as usize] == theirs.0[*index as usize];
        tree.retain(|path, _| !self.index(path).is_some_and(|index| is_same(&index)));
        (0..self.0.len() as u32).filter(is_same).collect()
    }

    /// Undoes [`remove_unchanged`](Self::remove_unchanged), given the listing that these are of.
    pub fn restore_unchanged(&self, mut unchanged: Vec<u32>, expected: &Tree, tree: &mut Tree) {
        unchanged.sort_unstable();
        let is_kept =
            |path| self.index(path).is_some_and(|it| unchanged.binary_search(&it).is_ok());
        let kept = expected.iter().filter(|(path, _)| is_kept(path));
        tree.append(&mut kept.map(|(path, node)| (path.clone(), node.clone())).collect());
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
