//! Reads an untrusted ustar, GNU or PAX archive, or several in a row, as its bytes arrive.

use std::collections::HashSet;
use std::mem;

use tar::{EntryType, Header};

use super::{BLOCK, END, Kind, Member, padding};
use crate::limits::Budget;
use crate::tree::{MODE_BITS, link_target};
use crate::{Error, RelPath, Result};

/// The most that a long name or a PAX header may take.
const MAX_EXTENSION_BYTES: u64 = 64 << 10;

/// What the next bytes of an archive turned out to be.
#[derive(Debug)]
pub enum Event<'a> {
    /// A member begins. Its path stays inside the tree, and passes no link of this archive.
    Member(Member),
    /// Some of a file's content.
    Data(&'a [u8]),
    /// The end of a file, which had this size.
    EndOfFile(u64),
}

/// The state between two chunks of an archive.
#[derive(Default)]
pub struct Reader {
    state: State,
    buffer: Vec<u8>,
    padding: usize,
    next: Overrides,
    links: HashSet<RelPath>,
    budget: Budget,
}

#[derive(Default)]
enum State {
    #[default]
    Header,
    Extension(EntryType, usize),
    Content {
        size: u64,
        left: u64,
    },
}

/// What extension headers have said about the next member.
#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
}

impl Reader {
    /// Takes bytes off `input` up to the next event. `None` means that it needs more.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>> {
        loop {
            self.padding -= take(input, self.padding).len();
            let wanted = match &mut self.state {
                State::Content { size, left: 0 } => {
                    let size = *size;
                    (self.state, self.padding) = (State::Header, padding(size));
                    return Ok(Some(Event::EndOfFile(size)));
                }
                _ if input.is_empty() => return Ok(None),
                State::Content { left, .. } => {
                    let data = take(input, usize::try_from(*left).unwrap_or(usize::MAX));
                    *left -= data.len() as u64;
                    return Ok(Some(Event::Data(data)));
                }
                State::Header => BLOCK,
                State::Extension(_, size) => *size,
            };
            self.buffer.extend_from_slice(take(input, wanted - self.buffer.len()));
            if self.buffer.len() < wanted {
                return Ok(None);
            }
            let bytes = mem::take(&mut self.buffer);
            if let State::Extension(kind, _) = mem::take(&mut self.state) {
                self.padding = padding(wanted as u64);
                self.next.read(kind, bytes)?;
            } else if let Some(member) = self.header(&bytes)? {
                return Ok(Some(Event::Member(member)));
            }
        }
    }

    /// Fails if the input ended within a member.
    pub fn finish(&self) -> Result<()> {
        let between = matches!(self.state, State::Header) && self.buffer.is_empty();
        (between && self.padding == 0 && self.next.path.is_none())
            .then_some(())
            .ok_or(Error::Incomplete)
    }

    fn header(&mut self, block: &[u8]) -> Result<Option<Member>> {
        if block == &END[..BLOCK] {
            return Ok(None);
        }
        let header = Header::from_byte_slice(block);
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(malformed());
        }
        let (kind, size) = (header.entry_type(), header.entry_size().map_err(|_| malformed())?);
        if matches!(kind.as_byte(), b'L' | b'K' | b'x' | b'g') {
            if size > MAX_EXTENSION_BYTES {
                return Err(Error::Invalid("a name or header in the archive is too long".into()));
            }
            self.state = State::Extension(kind, size as usize);
            return Ok(None);
        }

        let next = mem::take(&mut self.next);
        let path = RelPath::parse(&next.path.unwrap_or_else(|| header.path_bytes().into()))?;
        if path.ancestors().chain([path.as_bytes()]).any(|above| self.links.contains(above)) {
            return Err(Error::Invalid(format!("refused `{path}`, which leads through a symlink")));
        }
        let size = next.size.unwrap_or(size);
        let target = next.target.or_else(|| header.link_name_bytes().map(Into::into));
        let target = target.unwrap_or_default();
        self.budget.spend(&path, size, &target)?;
        let kind = match kind {
            EntryType::Directory if path.is_root() => return Ok(None),
            _ if path.is_root() => return Err(malformed()),
            EntryType::Directory => Kind::Dir,
            EntryType::Regular => {
                self.state = State::Content { size, left: size };
                Kind::File(size)
            }
            EntryType::Symlink => {
                self.links.insert(path.clone());
                Kind::Symlink(link_target(&path, &target)?)
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "refused `{path}`: an archive cannot hold a hard link, a sparse file, a pipe \
                     or a device"
                )));
            }
        };
        Ok(Some(Member { path, mode: header.mode().map_err(|_| malformed())? & MODE_BITS, kind }))
    }
}

impl Overrides {
    fn read(&mut self, kind: EntryType, mut bytes: Vec<u8>) -> Result<()> {
        if bytes.last() == Some(&0) {
            bytes.pop();
        }
        match kind {
            EntryType::GNULongName => self.path = Some(bytes),
            EntryType::GNULongLink => self.target = Some(bytes),
            EntryType::XHeader => self.read_pax(&bytes).ok_or_else(malformed)?,
            _ => {}
        }
        Ok(())
    }

    /// Each record is `LENGTH KEY=VALUE\n`. A value may hold a newline.
    fn read_pax(&mut self, mut records: &[u8]) -> Option<()> {
        while !records.is_empty() {
            let space = records.iter().position(|&byte| byte == b' ')?;
            let length = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
            let (record, rest) = records.split_at_checked(length)?;
            let mut pair = record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |&b| b == b'=');
            match (pair.next()?, pair.next()?) {
                (b"path", value) => self.path = Some(value.into()),
                (b"linkpath", value) => self.target = Some(value.into()),
                (b"size", value) => self.size = Some(str::from_utf8(value).ok()?.parse().ok()?),
                (key, _) if key.starts_with(b"GNU.sparse.") => return None,
                _ => {}
            }
            records = rest;
        }
        Some(())
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let taken;
    (taken, *input) = input.split_at(most.min(input.len()));
    taken
}

fn malformed() -> Error {
    Error::Invalid("this is not a tar archive, or is compressed, sparse or damaged".into())
}
