//! Checks untrusted bytes, and makes a [`RelPath`] of them.

use super::RelPath;
use crate::limits::MAX_PATH_BYTES;
use crate::{Error, Result};

impl RelPath {
    /// Drops `.` and extra slashes, and refuses what could lead outside.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let names = || bytes.split(|&byte| byte == b'/');
        let is_filler = |name: &[u8]| matches!(name, b"" | b".");
        let fault = if bytes.len() > MAX_PATH_BYTES {
            "is too long"
        } else if bytes.starts_with(b"/") {
            "is absolute"
        } else if bytes.contains(&0) {
            "holds a NUL byte"
        } else if names().any(|name| name == b"..") {
            "holds `..`"
        } else if !names().any(is_filler) {
            return Ok(Self(bytes.into()));
        } else {
            let names: Vec<_> = names().filter(|name| !is_filler(name)).collect();
            return Ok(Self(names.join(&b'/').into()));
        };
        let shown = Self(bytes[..bytes.len().min(200)].into());
        Err(Error::Invalid(format!("refused the path `{shown}`, which {fault}")))
    }

    /// As [`parse`](Self::parse), but refuses the root.
    pub fn parse_entry(bytes: &[u8]) -> Result<Self> {
        let path = Self::parse(bytes)?;
        if path.is_root() {
            return Err(Error::Invalid("a path is empty; name something in the directory".into()));
        }
        Ok(path)
    }

    /// This path followed by a name that a directory has listed, and that so needs no check.
    pub(crate) fn child(&self, name: &[u8]) -> Result<Self> {
        match self.is_root() || self.0.len() + name.len() >= MAX_PATH_BYTES {
            true => self.join(name),
            false => Ok(Self([&self.0, name].join(&b'/').into())),
        }
    }

    /// This path followed by `rest`.
    pub fn join(&self, rest: &[u8]) -> Result<Self> {
        if self.is_root() { Self::parse(rest) } else { Self::parse(&[&self.0, rest].join(&b'/')) }
    }
}
