//! The agent's files in one sandbox.
//!
//! ```text
//! .leasehold-SANDBOX_ID/
//!     agent-BUILD, agent-BUILD.sock    see start.sh
//!     epoch -> "EPOCH LEASE_ID"        the lease that has the sandbox
//!     born -> NANOSECONDS              files that last changed before then came with the sandbox
//!     work_dir -> PATH
//!     never_had                        recorded files that the sandbox's template lacks
//!     first_dirs                       the directories at the top of its workspace, with their inodes
//!     execs/LEASE_ID/ID/               see process::record
//!     watches/ID                       see files::kept_watch
//!     frozen                           see activity
//!     hashes-DIRECTORY                 a cache for scans
//! ```
//!
//! Small values are symlinks, which appear whole, are read in one call, and fit on a full disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, process};

use leasehold_proto::agent::v1::Hello;
use leasehold_workspace::{Dir, RelPath, record};

const PREFIX: &str = ".leasehold-";
const EPOCH: &str = "epoch";
const BORN: &str = "born";
const FIRST_DIRS: &str = "first_dirs";
const MAX_FIRST_DIRS: usize = 1000;
const NEVER_HAD: &str = "never_had";
const WORK_DIR: &str = "work_dir";
const CLOCK_TICK_NANOS: i128 = 10_000_000;
/// What a login shell needs, since `/etc/profile` replaces the PATH that it is given.
pub const PROFILE: &str = r#"case :$PATH: in *:"$HOME/.local/bin":*) ;; *) PATH=$HOME/.local/bin:$PATH ;; esac
"#;

/// The name of the directory that has the agent's files.
pub fn dir_name(sandbox_id: &str) -> String {
    format!("{PREFIX}{sandbox_id}")
}

pub(crate) struct State {
    pub(crate) dir: PathBuf,
    pub(crate) work_dir: PathBuf,
    pub(crate) lease_id: String,
    epoch: i64,
    born: Option<i128>,
    /// In nanoseconds: how long ago the sandbox was handed out.
    age: i128,
}

/// Tells whether a lease still has the sandbox.
pub(crate) struct Fence {
    link: PathBuf,
    lease_id: String,
}

impl Fence {
    pub(crate) fn holds(&self) -> bool {
        self.lease_id.is_empty()
            || read_epoch(&self.link).is_none_or(|(_, lease_id)| lease_id == self.lease_id)
    }
}

fn read_epoch(link: &Path) -> Option<(i64, String)> {
    let text = read_value(link)?;
    let (epoch, lease_id) = text.split_once(' ')?;
    Some((epoch.parse().ok()?, lease_id.into()))
}

pub(crate) fn read_value(link: &Path) -> Option<String> {
    fs::read_link(link).ok()?.into_os_string().into_string().ok()
}

/// The sandbox's temporary directory, as the shell's `${TMPDIR:-/tmp}` has it.
pub(crate) fn temp_dir() -> PathBuf {
    variable("TMPDIR").unwrap_or_else(|| "/tmp".into())
}

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl State {
    pub(crate) fn new(hello: &Hello) -> Self {
        let base = variable("LEASEHOLD_AGENT_HOME").unwrap_or_else(temp_dir);
        Self {
            dir: base.join(dir_name(&hello.sandbox_id)),
            work_dir: hello.work_dir.clone().into(),
            lease_id: hello.lease_id.clone(),
            epoch: hello.epoch,
            // If the agent is new to a sandbox that has been used, any file may be somebody's work.
            born: hello.is_used.then_some(0),
            age: i128::from(hello.age_millis) * 1_000_000,
        }
    }

    pub(crate) fn fence(&self) -> Fence {
        Fence { link: self.dir.join(EPOCH), lease_id: self.lease_id.clone() }
    }

    /// Takes the sandbox for this lease, unless a later one has it. Then it returns that one's epoch.
    pub(crate) fn claim(&mut self) -> io::Result<Option<i64>> {
        let dir = open_private_dir(&self.dir)?;
        if self.lease_id.is_empty() {
            return Ok(None);
        }
        dir.lock()?;
        let born = match read_value(&self.dir.join(BORN)).and_then(|it| it.parse().ok()) {
            Some(born) => born,
            None => self.set_up()?,
        };
        self.born = Some(born);
        match read_epoch(&self.dir.join(EPOCH)) {
            Some((_, lease_id)) if lease_id == self.lease_id => {}
            Some((epoch, _)) if epoch > self.epoch => return Ok(Some(epoch)),
            _ => self.write_value(EPOCH, format!("{} {}", self.epoch, self.lease_id))?,
        }
        _ = self.write_profile();
        Ok(None)
    }

    /// Puts the directory back if a command has removed it.
    pub(crate) fn repair(&mut self) {
        if !self.dir.join(EPOCH).is_symlink() {
            _ = self.claim();
        }
    }

    /// Returns the time of the sandbox's birth.
    fn set_up(&self) -> io::Result<i128> {
        self.write_value(WORK_DIR, &self.work_dir)?;
        // By the clock that stamps files, which lags the system's.
        let now = change_time(&fs::symlink_metadata(self.dir.join(WORK_DIR))?);
        // The sandbox may have been at work before now, and have removed this directory.
        let born = self.born.unwrap_or(now.min(now - self.age + CLOCK_TICK_NANOS));
        self.note_first_files()?;
        self.write_value(BORN, born.to_string())?;
        self.remove_copies();
        Ok(born)
    }

    /// Notes what later changes would hide: which recorded files are missing, and which directories
    /// the work directory has.
    fn note_first_files(&self) -> io::Result<()> {
        let write = |name, items: Vec<Vec<u8>>| match items.is_empty() {
            true => Ok(()),
            false => fs::write(self.dir.join(name), items.join(&0)),
        };
        let missing = Dir::open(&self.work_dir).map(|it| record::missing(&it)).unwrap_or_default();
        write(NEVER_HAD, missing.iter().map(|path| path.as_bytes().into()).collect())?;
        let entries = fs::read_dir(&self.work_dir).into_iter().flatten().flatten();
        let dirs = entries
            .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
            .take(MAX_FIRST_DIRS);
        write(
            FIRST_DIRS,
            dirs.filter_map(|it| Some(identity(&it.path(), it.metadata().ok()?.ino()))).collect(),
        )
    }

    /// The paths in a template's push record that the template itself did not have.
    pub(crate) fn never_had(&self) -> Vec<RelPath> {
        let paths = fs::read(self.dir.join(NEVER_HAD)).unwrap_or_default();
        paths.split(|byte| *byte == 0).filter_map(|path| RelPath::parse(path).ok()).collect()
    }

    /// Removes what a template brought of another sandbox's agent. Sandboxes that merely share a
    /// temporary directory have different work directories.
    fn remove_copies(&self) {
        let siblings = self.dir.parent().and_then(|base| fs::read_dir(base).ok());
        for other in siblings.into_iter().flatten().flatten() {
            if other.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && other.path() != self.dir
                && fs::read_link(other.path().join(WORK_DIR)).is_ok_and(|it| it == self.work_dir)
            {
                _ = fs::remove_dir_all(other.path());
            }
        }
    }

    fn write_profile(&self) -> io::Result<()> {
        let path = self.bash_env().or_else(|| Some(variable("HOME")?.join(".profile")));
        path.map_or(Ok(()), |path| File::create_new(path)?.write_all(PROFILE.as_bytes()))
    }

    /// Where the profile is if the home directory is in the workspace, where it would count as work.
    /// Only bash can be told of it.
    pub(crate) fn bash_env(&self) -> Option<PathBuf> {
        variable("HOME")?.starts_with(&self.work_dir).then(|| self.dir.join("profile"))
    }

    fn write_value(&self, name: &str, value: impl AsRef<Path>) -> io::Result<()> {
        let draft = self.dir.join(format!("{name}.{}", process::id()));
        _ = fs::remove_file(&draft);
        symlink(value, &draft)?;
        fs::rename(draft, self.dir.join(name))
    }

    /// Whether a path came with the sandbox's image or template, and has not been touched since.
    pub(crate) fn is_pristine(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|file| Some(change_time(&file)) < self.born)
    }

    /// Whether a directory seems to have been moved here, which leaves the times of what it holds
    /// as they were. Adding or removing an entry would have set both of its own times.
    ///
    /// Overlayfs leaves the same times on a directory below which something has changed. So a move must
    /// also have touched the parent, and at the top, where that says little, have changed the inode.
    pub(crate) fn was_moved(&self, dir: &Path) -> bool {
        let (Ok(own), Some(Ok(parent))) =
            (fs::symlink_metadata(dir), dir.parent().map(fs::metadata))
        else {
            return false;
        };
        let was_here = || {
            let first = fs::read(self.dir.join(FIRST_DIRS)).unwrap_or_default();
            first.split(|byte| *byte == 0).any(|it| it == identity(dir, own.ino()))
        };
        Some(change_time(&own)) >= self.born
            && (own.mtime(), own.mtime_nsec()) != (own.ctime(), own.ctime_nsec())
            && Some(nanos(parent.mtime(), parent.mtime_nsec())) >= self.born
            && !was_here()
    }
}

fn identity(dir: &Path, inode: u64) -> Vec<u8> {
    [format!("{inode} ").as_bytes(), dir.as_os_str().as_encoded_bytes()].concat()
}

fn nanos(seconds: i64, nanos: i64) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
}

fn change_time(file: &fs::Metadata) -> i128 {
    nanos(file.ctime(), file.ctime_nsec())
}

/// Opens a directory that only this user can enter, and makes it if it is missing.
fn open_private_dir(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let found = fs::symlink_metadata(path)?;
    if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    File::open(path)
}
