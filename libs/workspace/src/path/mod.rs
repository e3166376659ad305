//! Paths that cannot name anything outside a tree.

mod parse;

use std::borrow::Borrow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A path from the root of a tree, in any bytes, with no `.`, `..` or empty name. The default is
/// the root itself. A directory sorts before all that it holds.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelPath(Box<[u8]>);

impl RelPath {
    /// Its bytes, which are none for the root.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The same, as a relative [`Path`].
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// Whether it is the root.
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Its last name.
    pub fn name(&self) -> &[u8] {
        self.names().next_back().unwrap_or_default()
    }

    /// The directory that holds it. The root is its own parent.
    pub fn parent(&self) -> Self {
        Self(self.0[..self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0)].into())
    }

    /// The directories above it, outermost first, without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = &[u8]> {
        let slashes = self.0.iter().enumerate().filter(|(_, byte)| **byte == b'/');
        slashes.map(|(at, _)| &self.0[..at])
    }

    /// The directories above it and then itself, outermost first.
    pub(crate) fn ancestors_and_self(&self) -> impl Iterator<Item = Self> {
        self.ancestors().chain([self.as_bytes()]).map(|path| Self(path.into()))
    }

    /// The rest of it, if it is `dir` or lies below that.
    pub fn strip_prefix(&self, dir: &Self) -> Option<Self> {
        let rest = self.as_path().strip_prefix(dir.as_path()).ok()?;
        Some(Self(rest.as_os_str().as_bytes().into()))
    }

    /// Whether it is `dir` or lies below that.
    pub(crate) fn starts_with(&self, dir: &Self) -> bool {
        self.as_path().starts_with(dir.as_path())
    }

    /// The same path, with the name `new` in place of `old`, which is itself or a directory above it.
    /// The result may be longer than a parsed path can be.
    pub(crate) fn rebased(&self, old: &[u8], new: &str) -> Self {
        Self([new.as_bytes(), &self.0[old.len()..]].concat().into())
    }

    pub(crate) fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }
}

/// Whether some file system would take `name` for `.git`: macOS folds case and drops joiners.
pub(crate) fn is_git_name(name: &[u8]) -> bool {
    let ignorable = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    // Most names are ruled out by their first byte.
    name.first().is_some_and(|first| *first == b'.' || !first.is_ascii())
        && str::from_utf8(name).is_ok_and(|name| {
            name.chars()
                .filter(|c| !ignorable(c))
                .map(|c| c.to_ascii_lowercase())
                .eq(".git".chars())
        })
}

impl Borrow<[u8]> for RelPath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// Safe to show on a terminal: control characters and bytes that are not UTF-8 are escaped.
impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() {
            return f.write_char('.');
        }
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                if c.is_control() { write!(f, "{}", c.escape_default())? } else { f.write_char(c)? }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{self}`")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn paths_are_normalized_or_refused() {
        assert_eq!(RelPath::parse(b"./a//b/./").unwrap().as_bytes(), b"a/b");
        for bad in [&b"/etc"[..], b"../x", b"a/../b", b"a\0b", &[b'x'; 5000]] {
            assert!(matches!(RelPath::parse(bad), Err(Error::Invalid(_))));
        }
    }

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(RelPath::parse(b"\x1b[2J\n\xff").unwrap().to_string(), r"\u{1b}[2J\n\xff");
    }

    #[test]
    fn every_spelling_of_dot_git_is_known() {
        assert!([".git", ".GiT", ".g\u{200c}it"].iter().all(|name| is_git_name(name.as_bytes())));
        assert!(!is_git_name(b".gitignore"));
    }
}
