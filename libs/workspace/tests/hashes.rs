//! A remembered hash never hides a write. Only on Linux are hashes remembered.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::fd::AsRawFd;
use std::path::Path;

use leasehold_workspace::{Dir, HashCache, RelPath, Rules, hash_ahead, scan};
use tempfile::TempDir;

/// Not `/tmp`, which may be in memory.
const ON_DISK: &str = env!("CARGO_TARGET_TMPDIR");

fn with_file(parent: &str) -> TempDir {
    let root = TempDir::new_in(parent).unwrap();
    fs::write(root.path().join("file"), "one").unwrap();
    root
}

fn hashed(root: &Path, names: &[&str]) -> HashCache {
    let paths: Vec<_> = names.iter().map(|it| RelPath::parse(it.as_bytes()).unwrap()).collect();
    hash_ahead(&Dir::open(root).unwrap(), &paths)
}

/// A file system that keeps whole seconds takes a while to settle.
fn settled(attempt: impl Fn() -> HashCache, files: usize) -> HashCache {
    (0..200).map(|_| attempt()).find(|it| it.files() == files).expect("they are remembered")
}

fn assert_hides_nothing(mut cache: HashCache, root: &Path) {
    let scanned = |cache: &mut _| scan(&Dir::open(root).unwrap(), &Rules::default(), cache);
    assert_eq!(scanned(&mut cache).unwrap(), scanned(&mut HashCache::default()).unwrap());
}

/// Maps `file` for good, and returns what increments its first byte.
fn map(root: &Path) -> impl Fn() {
    let file = fs::File::options().read(true).write(true).open(root.join("file")).unwrap();
    let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: it makes a new mapping, and changes no other.
    let page = unsafe { libc::mmap(std::ptr::null_mut(), 1, access, libc::MAP_SHARED, fd, 0) };
    assert_ne!(page, libc::MAP_FAILED);
    let byte = page.cast::<u8>();
    // SAFETY: the byte is mapped for writing, and is never unmapped.
    move || unsafe { byte.write_volatile(byte.read_volatile() + 1) }
}

#[test]
fn an_edit_that_restores_size_and_mtime_is_seen() {
    let root = with_file(ON_DISK);
    let scanned = || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        let mut cache = HashCache::default();
        scan(&Dir::open(root.path()).unwrap(), &Rules::default(), &mut cache).unwrap();
        cache
    };
    let cache = settled(scanned, 1);
    let file = root.path().join("file");
    let mtime = file.metadata().unwrap().modified().unwrap();
    fs::write(&file, "two").unwrap();
    fs::File::options().write(true).open(file).unwrap().set_modified(mtime).unwrap();
    assert_hides_nothing(cache, root.path());
}

#[test]
fn files_hashed_ahead_are_known_and_an_edit_right_afterwards_is_seen() {
    let root = with_file(ON_DISK);
    fs::write(root.path().join("kept"), "one").unwrap();
    let cache = settled(|| hashed(root.path(), &["kept", "file", "gone"]), 2);
    fs::write(root.path().join("file"), "two").unwrap();
    assert_hides_nothing(cache, root.path());
}

#[test]
fn a_second_write_through_a_mapping_is_seen_though_it_changes_no_time() {
    let root = with_file(ON_DISK);
    let increment = map(root.path());
    increment();
    let cache = hashed(root.path(), &["file"]);
    increment();
    assert_hides_nothing(cache, root.path());
}

#[test]
fn a_write_through_a_later_mapping_is_seen_on_tmpfs() {
    let root = with_file("/dev/shm");
    let cache = hashed(root.path(), &["file"]);
    map(root.path())();
    assert_hides_nothing(cache, root.path());
}

#[test]
fn another_users_file_is_not_remembered_since_its_writers_are_unknown() {
    let as_nobody = || {
        // SAFETY: it takes integers. The raw call changes this thread alone, and only if it is root.
        unsafe { libc::syscall(libc::SYS_setresuid, -1, 65534, -1) };
        fs::read("/bin/sh").expect("the file can be hashed");
        let shell = fs::canonicalize("/bin/sh").unwrap();
        hashed(shell.parent().unwrap(), &[shell.file_name().unwrap().to_str().unwrap()])
    };
    assert_eq!(std::thread::spawn(as_nobody).join().unwrap().files(), 0);
}
