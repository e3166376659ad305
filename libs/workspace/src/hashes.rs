//! Hashes files, and remembers the hashes of those that have not been touched since.

use std::array;
use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use foldhash::HashMap;
use rustix::fs::Stat;
use sha2::{Digest, Sha256};

use crate::Hash;

const STORED_BYTES: usize = size_of::<Stamp>() + size_of::<Hash>();
const SECOND: u64 = 1_000_000_000;
/// Longer than a tick of the clock of any file system that keeps fractions of a second.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// A file's device, inode, size, mtime and ctime. No write leaves them all the same, unless it falls
/// in the same tick of the file system's clock as the one before, or goes through a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp(pub(crate) [u64; 5]);

impl Stamp {
    #[allow(clippy::unnecessary_cast)] // The fields' types vary with the platform.
    pub(crate) fn of(stat: &Stat) -> Self {
        let time = |seconds: u64, nanos: u64| seconds.wrapping_mul(SECOND).wrapping_add(nanos);
        Self([
            stat.st_dev as u64,
            stat.st_ino as u64,
            stat.st_size as u64,
            time(stat.st_mtime as u64, stat.st_mtime_nsec as u64),
            time(stat.st_ctime as u64, stat.st_ctime_nsec as u64),
        ])
    }

    pub(crate) fn size(self) -> u64 {
        self.0[2]
    }

    /// Whether the two differ in no more than a rename changes.
    pub(crate) fn is_renamed(self, other: Self) -> bool {
        self.0[..4] == other.0[..4]
    }

    /// Whether the clock has ticked since the last change, so that any later write will change the
    /// stamp.
    pub(crate) fn is_stable(self) -> bool {
        let has_whole_seconds = self.0[4].is_multiple_of(SECOND);
        self.is_older_than(if has_whole_seconds { Duration::from_secs(2) } else { TICK })
    }

    fn is_older_than(self, age: Duration) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now > Duration::from_nanos(self.0[4]) + age
    }
}

/// The hashes that the last scan of a tree found. Losing it costs only time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HashCache(pub(crate) HashMap<Stamp, Hash>);

impl HashCache {
    /// How many files it knows.
    pub fn files(&self) -> usize {
        self.0.len()
    }

    /// Adds what another knows.
    pub fn absorb(&mut self, mut other: Self) {
        if other.files() > self.files() {
            std::mem::swap(self, &mut other);
        }
        self.0.extend(other.0);
    }

    /// A form in which to store it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.files() * STORED_BYTES);
        for (Stamp(numbers), hash) in &self.0 {
            bytes.extend(numbers.map(u64::to_le_bytes).as_flattened());
            bytes.extend(hash);
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let entry = |stored: &[u8; STORED_BYTES]| {
            let (numbers, hash) = stored.split_at(size_of::<Stamp>());
            let numbers = array::from_fn(|n| u64::from_le_bytes(numbers.as_chunks().0[n]));
            (Stamp(numbers), array::from_fn(|n| hash[n]))
        };
        Self(bytes.as_chunks().0.iter().map(entry).collect())
    }

    pub(crate) fn get(&self, stamp: Stamp) -> Option<Hash> {
        self.0.get(&stamp).copied()
    }
}

/// Whether the next write to `file` is sure to change its times. One through a mapping does so only
/// if it is the first to its page, and on tmpfs not even then.
pub(crate) fn will_show_writes(file: &File, stamp: Stamp) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAY: u32 = 0x794C_7630;
    is_open_for_writing(file) == Some(false)
        && match file_system(file) {
            Some(TMPFS) => false,
            // It does not count a mapping as open. But a page is written out within half a minute,
            // and a write after that is a first one again.
            Some(OVERLAY) => stamp.is_older_than(Duration::from_secs(120)),
            _ => true,
        }
}

/// The kernel grants no read lease on a file that some process has open, or mapped, for writing.
/// `None` if it will not say, as for another user's file.
#[cfg(target_os = "linux")]
pub(crate) fn is_open_for_writing(file: &File) -> Option<bool> {
    use std::os::fd::AsRawFd;

    /// NFS and SMB refuse a lease for reasons of their own.
    const NETWORKED: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];
    const F_SETSIG: libc::c_int = 10;
    if NETWORKED.contains(&file_system(file)?) {
        return None;
    }
    // SAFETY: these commands take an integer, and touch no memory.
    let set =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // Breaking a file lease sends a signal. SIGURG is ignored by default, while SIGIO would kill us.
    set(F_SETSIG, libc::SIGURG);
    if set(libc::F_SETLEASE, libc::F_RDLCK) != 0 {
        return (io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock).then_some(true);
    }
    // While we hold it, a writer's open would wait.
    set(libc::F_SETLEASE, libc::F_UNLCK);
    Some(false)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_open_for_writing(_: &File) -> Option<bool> {
    None
}

#[allow(clippy::unnecessary_cast)] // The field's type varies with the platform.
fn file_system(file: &File) -> Option<u32> {
    Some(rustix::fs::fstatfs(file).ok()?.f_type as u32)
}

/// Hashes no more than `size` bytes, so that a file that keeps growing has an end.
pub(crate) fn hash_file(file: File, size: u64) -> io::Result<Hash> {
    let (mut file, mut hasher) = (file.take(size), Sha256::new());
    let mut buffer = vec![0; size.min(128 << 10) as usize];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().into()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
