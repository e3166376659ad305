//! Writes GNU tar, which busybox reads too. A file is its header, its content and its padding.

use std::time::{SystemTime, UNIX_EPOCH};

use tar::{EntryType, Header};

use super::{BLOCK, Kind, Member, padding};
use crate::RelPath;

/// What ends an archive.
pub const END: [u8; 2 * BLOCK] = [0; 2 * BLOCK];

const NAME_FIELD: usize = 100;

/// Appends a whole file.
pub fn write_file(out: &mut Vec<u8>, path: RelPath, mode: u32, content: &[u8]) {
    let size = content.len() as u64;
    write_header(out, &Member { path, mode, kind: Kind::File(size) });
    out.extend_from_slice(content);
    write_padding(out, size);
}

/// Appends a member's header. Its owner is root and its time is now.
pub(crate) fn write_header(out: &mut Vec<u8>, member: &Member) {
    let (kind, size, target) = match &member.kind {
        Kind::File(size) => (EntryType::Regular, *size, &[][..]),
        Kind::Dir => (EntryType::Directory, 0, &[][..]),
        Kind::Symlink(target) => (EntryType::Symlink, 0, &target[..]),
    };
    let name = member.path.as_bytes();
    for (long, kind) in [(target, EntryType::GNULongLink), (name, EntryType::GNULongName)] {
        if long.len() >= NAME_FIELD {
            let size = long.len() as u64 + 1;
            write_block(out, kind, b"././@LongLink", &[], 0, size);
            out.extend_from_slice(long);
            out.push(0);
            write_padding(out, size);
        }
    }
    write_block(out, kind, name, target, member.mode, size);
}

/// Appends what must follow a file's `size` bytes.
pub(crate) fn write_padding(out: &mut Vec<u8>, size: u64) {
    out.extend_from_slice(&END[..padding(size)]);
}

fn write_block(out: &mut Vec<u8>, kind: EntryType, name: &[u8], link: &[u8], mode: u32, size: u64) {
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, link)] {
        let length = text.len().min(NAME_FIELD);
        field[..length].copy_from_slice(&text[..length]);
    }
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_mtime(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
    header.set_cksum();
    out.extend_from_slice(header.as_bytes());
}
