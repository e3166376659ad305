//! Writes a file. The content first goes to a draft, so that a cut changes nothing.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use leasehold_proto::v1::upload_file_request::Part;
use leasehold_proto::v1::{UploadFileRequest, WriteFileRequest, WriteFileResponse};
use leasehold_workspace::STAGE_PREFIX;
use rustix::fs::Access;
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::{look, make_parents, require_regular};
use crate::error::{Context, Result};
use crate::session::Session;
use crate::state::temp_dir;

const MAX_SYMLINKS: usize = 40;
/// An append of this much or less is one write, which no other can split.
const APPEND_BYTES: usize = 4 << 20;

pub(crate) fn write(session: &mut Session, request: &WriteFileRequest) -> Result<()> {
    let draft = Draft::begin(session, request)?;
    draft.finish(session, request)
}

pub(crate) fn upload(session: &mut Session, request: &WriteFileRequest) -> Result<()> {
    let mut draft = Draft::begin(session, request)?;
    let mut received = request.content.len() as u64;
    loop {
        match session.channel.receive_request::<UploadFileRequest>()?.part {
            Some(Part::Content(bytes)) => {
                draft.file.write_all(&bytes).context(action(request))?;
                received += bytes.len() as u64;
            }
            Some(Part::Size(size)) if size == received => return draft.finish(session, request),
            _ => return Err(leasehold_workspace::Error::Incomplete.into()),
        }
    }
}

fn action(request: &WriteFileRequest) -> String {
    format!("write {:?}", request.path)
}

struct Draft {
    file: NamedTempFile,
    /// With no symlink at its end.
    path: PathBuf,
    old: Option<Metadata>,
}

impl Draft {
    fn begin(session: &Session, request: &WriteFileRequest) -> Result<Self> {
        let begin = || {
            let (path, old) = follow_symlinks(session.resolve(&request.path))?;
            if let Some(old) = &old {
                require_regular(old)?;
                rustix::fs::access(&path, Access::WRITE_OK)?;
            } else if request.path.ends_with('/') {
                return Err(ErrorKind::IsADirectory.into());
            }
            // No scan lists a file with this prefix.
            let draft_in =
                |dir: &Path| tempfile::Builder::new().prefix(STAGE_PREFIX).tempfile_in(dir);
            let nearest = path.ancestors().skip(1).find(|dir| dir.exists()).unwrap_or(&path);
            let mut file = match draft_in(nearest) {
                // A file can be writable in a directory that is not.
                Err(_) if old.is_some() => draft_in(&temp_dir()),
                beside => beside,
            }?;
            file.write_all(&request.content)?;
            Ok::<_, io::Error>(Self { file, path, old })
        };
        begin().context(action(request))
    }

    fn finish(self, session: &mut Session, request: &WriteFileRequest) -> Result<()> {
        session.channel.while_busy(|| self.put(request)).context(action(request))?;
        let file = look(session, &request.path, true)?;
        session.channel.answer(&WriteFileResponse { file })
    }

    fn put(self, request: &WriteFileRequest) -> io::Result<()> {
        let Self { mut file, path, old } = self;
        make_parents(&path)?;
        let old_mode = old.as_ref().map(|old| old.mode() & 0o777);
        let mode = Some(request.mode).filter(|mode| *mode != 0).or(old_mode).unwrap_or(0o644);
        // Only a file that keeps its owner is replaced. Any other is written where it is.
        let keeps_owner = |file: &NamedTempFile| {
            old.as_ref().is_none_or(|it| fchown(file, Some(it.uid()), Some(it.gid())).is_ok())
        };
        if !request.append && keeps_owner(&file) {
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file = match file.persist(&path) {
                Ok(_) => return Ok(()),
                Err(refused) if old.is_some() && cannot_be_replaced(&refused.error) => refused.file,
                Err(refused) => return Err(refused.error),
            };
        }
        let target = File::options().create(true).append(true).open(&path)?;
        if !request.append {
            target.set_len(0)?;
        }
        append(file.as_file(), &target)?;
        if old_mode != Some(mode) {
            target.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

/// As for a file that is a mount point, or whose directory is closed.
fn cannot_be_replaced(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::BUSY | Errno::XDEV | Errno::ACCESS | Errno::PERM | Errno::ROFS))
}

/// Appends all of `draft`, or on a full disk none of it.
fn append(mut draft: &File, mut target: &File) -> io::Result<()> {
    let (size, mut buffer) = (target.metadata()?.len(), Vec::new());
    draft.rewind()?;
    while draft.take(APPEND_BYTES as u64).read_to_end(&mut buffer)? > 0 {
        target.write_all(&buffer).inspect_err(|_| _ = target.set_len(size))?;
        buffer.clear();
    }
    Ok(())
}

/// Where a path leads, and what is there. Unlike `canonicalize`, it allows for nothing being there.
fn follow_symlinks(mut path: PathBuf) -> io::Result<(PathBuf, Option<Metadata>)> {
    for _ in 0..MAX_SYMLINKS {
        match fs::symlink_metadata(&path) {
            Ok(link) if link.is_symlink() => path = path.with_file_name(fs::read_link(&path)?),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((path, None)),
            found => return Ok((path, Some(found?))),
        }
    }
    Err(Errno::LOOP.into())
}
