//! Tar, as far as a sync needs it: files, directories and symlinks, with any name.
//!
//! The reader and the writer do no I/O, so they serve blocking and async code alike in constant
//! memory. The `tar` crate encodes the headers; its own reader would buffer a long name of any size.

mod read;
mod rewrite;
mod write;

pub use read::{Event, Reader};
pub use rewrite::Joiner;
pub use write::{END, write_file};
pub(crate) use write::{write_header, write_padding};

use crate::RelPath;

const BLOCK: usize = 512;

/// One thing in an archive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Where it goes. Never the root.
    pub path: RelPath,
    /// Its permission bits.
    pub mode: u32,
    /// What it is.
    pub kind: Kind,
}

/// What a member is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A file of this many bytes.
    File(u64),
    /// A directory.
    Dir,
    /// A symlink to this target.
    Symlink(Box<[u8]>),
}

fn padding(size: u64) -> usize {
    size.wrapping_neg() as usize % BLOCK
}

#[cfg(test)]
mod tests {
    use tar::{EntryType, Header};

    use super::*;
    use crate::{Error, Result};

    fn read(archive: &[u8], chunk: usize) -> Result<Vec<(Member, Vec<u8>)>> {
        let (mut reader, mut members) = (Reader::default(), Vec::new());
        for mut input in archive.chunks(chunk) {
            while let Some(event) = reader.next(&mut input)? {
                match event {
                    Event::Member(member) => members.push((member, Vec::new())),
                    Event::Data(data) => members.last_mut().unwrap().1.extend(data),
                    Event::EndOfFile(_) => {}
                }
            }
        }
        reader.finish().map(|()| members)
    }

    fn raw(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name("/tmp").unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o4755);
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    #[test]
    fn what_is_written_reads_back_in_chunks_of_any_size() {
        let long = RelPath::parse(&b"\xff long/".repeat(40)).unwrap();
        let member =
            |name: &[u8], kind| Member { path: long.join(name).unwrap(), mode: 0o640, kind };
        let members = [
            (member(b"dir", Kind::Dir), vec![]),
            (member(b"link", Kind::Symlink([b'x'; 300].into())), vec![]),
            (member(b"empty", Kind::File(0)), vec![]),
            (member(b"file", Kind::File(700)), vec![7; 700]),
        ];
        let mut archive = Vec::new();
        for (member, content) in &members {
            write_header(&mut archive, member);
            archive.extend(content);
            write_padding(&mut archive, content.len() as u64);
        }
        archive.extend(END);
        for chunk in [1, 511, 513, 1 << 20] {
            assert_eq!(read(&archive, chunk).unwrap(), members);
        }
        let cut = &archive[..archive.len() - END.len() - 400];
        assert!(matches!(read(cut, 512), Err(Error::Incomplete)));
        assert_eq!(tar::Archive::new(&archive[..]).entries().unwrap().count(), members.len());
    }

    #[test]
    fn pax_names_are_read_and_setuid_is_dropped() {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions([("mtime", &b"1.5"[..]), ("path", b"a\nb")]).unwrap();
        let archive = [builder.get_ref().clone(), raw("x", EntryType::Regular, 0)].concat();
        let (member, _) = &read(&archive, 100).unwrap()[0];
        assert_eq!((member.path.as_bytes(), member.mode), (&b"a\nb"[..], 0o755));
    }

    #[test]
    fn hostile_archives_are_refused_at_their_headers() {
        let file = |name| raw(name, EntryType::Regular, 0);
        let link = raw("out", EntryType::Symlink, 0);
        for (archive, reason) in [
            (file("../x"), "`..`"),
            (file("/tmp/x"), "absolute"),
            ([link.clone(), file("out/x")].concat(), "symlink"),
            ([link, file("out")].concat(), "symlink"),
            (raw("x", EntryType::Link, 0), "hard link"),
            (raw("x", EntryType::Char, 0), "device"),
            (raw("x", EntryType::GNULongName, 1 << 32), "too long"),
            (raw("x", EntryType::Regular, 1 << 40), "20 GiB"),
            (vec![1; 512], "not a tar"),
        ] {
            let error = read(&archive, 512).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
