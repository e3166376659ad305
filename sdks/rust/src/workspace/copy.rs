//! Copies a file or a directory into a sandbox, or out of it. There is no baseline and no merge.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use leasehold_proto::v1::{
    self as api, ErrorReason, FileKind, download_file_response, upload_file_request,
};
use leasehold_workspace::{Dir, STAGE_PREFIX, Stage};

use super::error::Result;
use super::remote::Remote;
use super::{SyncError, TreeError};

const CHUNK_BYTES: u64 = 256 << 10;

pub(super) struct Copy<'a> {
    pub(super) remote: &'a Remote,
    pub(super) user: String,
}

fn failed(action: &str, path: &Path) -> impl Fn(io::Error) -> TreeError {
    move |cause| TreeError::Failed(format!("cannot {action} {path:?}: {cause}"))
}

/// Where `cp` puts `from`: in `to` if that is a directory, or is to be one, and otherwise at `to`.
fn destination(from: &Path, to: &Path, is_dir: bool) -> PathBuf {
    let ends_with = |path: &Path, end: &[u8]| path.as_os_str().as_encoded_bytes().ends_with(end);
    match from.file_name() {
        Some(name) if (is_dir || ends_with(to, b"/")) && !ends_with(from, b"/.") => to.join(name),
        _ => to.to_owned(),
    }
}

impl Copy<'_> {
    pub(super) fn upload(&self, from: &Path, to: &str) -> Result<String> {
        let source = fs::metadata(from).map_err(failed("read", from))?;
        let is_dir = match self.stat(to) {
            Err(SyncError::Call(error)) if error.reason() == Some(ErrorReason::FileNotFound) => {
                false
            }
            found => found?.kind() == FileKind::Directory,
        };
        let to = destination(from, Path::new(if to.is_empty() { "." } else { to }), is_dir);
        let not_text =
            |_| TreeError::Invalid(format!("the name of {from:?} is not UTF-8; give it another"));
        let to = to.into_os_string().into_string().map_err(not_text)?;
        if source.is_dir() {
            self.remote.progress.expect(sizes_below(from).into_iter());
            // Only for the mode, which must let its owner fill it. The upload reports any failure.
            _ = self.make_directory(&to, source.permissions().mode() & 0o777 | 0o700);
            let start = api::SyncInStart {
                root: to.clone(),
                user: self.user.clone(),
                ..Default::default()
            };
            self.remote.upload_tree(start, &Dir::open(from)?)?;
        } else {
            self.remote.progress.expect_bytes(source.len());
            // The mode of a pipe says nothing of its content.
            let mode = if source.is_file() { source.permissions().mode() & 0o777 } else { 0 };
            self.upload_file(from, &to, mode)?;
        }
        Ok(to)
    }

    fn upload_file(&self, from: &Path, to: &str, mode: u32) -> Result<()> {
        use upload_file_request::Part;
        let (file, mut files) =
            (File::open(from).map_err(failed("read", from))?, self.remote.files());
        let (lease_id, path, user) = (self.remote.lease_id.clone(), to.into(), self.user.clone());
        let start = api::WriteFileRequest { lease_id, path, mode, user, ..Default::default() };
        let call = |requests| async move { files.upload_file(requests).await };
        let sent = self.remote.send_all(call, |send| {
            let (send, mut size) = (|part| send(api::UploadFileRequest { part: Some(part) }), 0);
            send(Part::Start(start))?;
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                match (&file)
                    .take(CHUNK_BYTES)
                    .read_to_end(&mut chunk)
                    .map_err(failed("read", from))?
                {
                    0 => return send(Part::Size(size)),
                    length => size += length as u64,
                }
                self.remote.progress.advance(chunk.len());
                send(Part::Content(chunk.into()))?;
            }
        });
        sent.map(drop)
    }

    pub(super) fn download(&self, from: &str, to: &Path) -> Result<PathBuf> {
        let from = if from.is_empty() { "." } else { from };
        let (source, named) = (self.stat(from)?, to);
        let to = destination(Path::new(from), named, named.is_dir());
        // An earlier copy may have brought it, and it could lead anywhere.
        if to != named && to.is_symlink() {
            let message = format!("{to:?} is a symlink; remove it, or name what it points to");
            return Err(TreeError::Failed(message).into());
        }
        if source.kind() != FileKind::Directory {
            self.remote.progress.expect_bytes(source.size);
            return self.download_file(from, &to, source.mode).map(|()| to);
        }
        self.expect_tree(from)?;
        let is_new = !to.exists();
        fs::create_dir_all(&to).map_err(failed("create", &to))?;
        let mut stage = Stage::new(&Dir::open(&to)?)?;
        let request = api::SyncOutRequest {
            root: from.into(),
            user: self.user.clone(),
            ..Default::default()
        };
        let digest = self.remote.sync_out(request, &mut stage)?;
        stage.verify(&digest)?;
        stage.check_directories()?;
        stage.commit(&[])?;
        if is_new {
            let mode = Permissions::from_mode(source.mode & 0o777);
            fs::set_permissions(&to, mode).map_err(failed("set the mode of", &to))?;
        }
        Ok(to)
    }

    fn download_file(&self, from: &str, to: &Path, mode: u32) -> Result<()> {
        let (lease_id, path, user) = (self.remote.lease_id.clone(), from.into(), self.user.clone());
        let request = api::DownloadFileRequest { lease_id, path, user, ..Default::default() };
        let mut responses =
            self.remote.wait(self.remote.files().download_file(request))?.into_inner();
        let mut copy_into = |mut file: &File| {
            while let Some(response) = self.remote.wait(responses.message())? {
                if let Some(download_file_response::Part::Content(bytes)) = response.part {
                    self.remote.progress.advance(bytes.len());
                    file.write_all(&bytes).map_err(failed("write", to))?;
                }
            }
            Ok(())
        };
        // As for /dev/stdout, which must not be replaced.
        let is_stream =
            ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|it| to.starts_with(it));
        if is_stream || fs::metadata(to).is_ok_and(|it| !it.is_file()) {
            return copy_into(&File::options().append(true).open(to).map_err(failed("write", to))?);
        }
        let to = &to.canonicalize().unwrap_or_else(|_| to.to_owned());
        let dir = to.parent().filter(|dir| *dir != "").unwrap_or(Path::new("."));
        let draft = fs::create_dir_all(dir)
            .and_then(|()| tempfile::Builder::new().prefix(STAGE_PREFIX).tempfile_in(dir));
        let draft = draft.map_err(failed("write", to))?;
        copy_into(draft.as_file())?;
        let placed = (draft.as_file().set_permissions(Permissions::from_mode(mode & 0o777)))
            .and_then(|()| Ok(draft.persist(to)?));
        Ok(placed.map(drop).map_err(failed("write", to))?)
    }

    fn make_directory(&self, path: &str, mode: u32) -> Result<()> {
        let (lease_id, path, user) = (self.remote.lease_id.clone(), path.into(), self.user.clone());
        let request = api::MakeDirectoryRequest { lease_id, path, parents: true, mode, user };
        self.remote.wait(self.remote.files().make_directory(request)).map(drop)
    }

    fn stat(&self, path: &str) -> Result<api::FileInfo> {
        let (lease_id, path, user) = (self.remote.lease_id.clone(), path.into(), self.user.clone());
        let request = api::StatFileRequest { lease_id, path, user, no_follow: false };
        Ok(self
            .remote
            .wait(self.remote.files().stat_file(request))?
            .into_inner()
            .file
            .unwrap_or_default())
    }

    fn expect_tree(&self, path: &str) -> Result<()> {
        let (lease_id, path, user) = (self.remote.lease_id.clone(), path.into(), self.user.clone());
        let request = api::ListFilesRequest { lease_id, path, user, depth: u32::MAX };
        let mut responses = self.remote.wait(self.remote.files().list_files(request))?.into_inner();
        while let Some(api::ListFilesResponse { files }) = self.remote.wait(responses.message())? {
            let size = |it: &api::FileInfo| if it.kind() == FileKind::File { it.size } else { 0 };
            self.remote.progress.expect(files.iter().map(size));
        }
        Ok(())
    }
}

/// For progress alone, so what cannot be read is left out.
fn sizes_below(top: &Path) -> Vec<u64> {
    let (mut sizes, mut dirs) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Ok(file) = entry.metadata() else { continue };
            dirs.extend(file.is_dir().then(|| entry.path()));
            sizes.push(if file.is_file() { file.len() } else { 0 });
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_goes_where_cp_would_put_it() {
        for (from, to, is_dir, expected) in [
            ("a/b", "c", false, "c"),
            ("a/b", "c", true, "c/b"),
            ("a/b/", "c", true, "c/b"),
            ("a/b", "c/", false, "c/b"),
            ("a/b/.", "c", true, "c"),
            (".", "c", true, "c"),
            ("..", "c", true, "c"),
        ] {
            assert_eq!(
                destination(from.as_ref(), to.as_ref(), is_dir),
                Path::new(expected),
                "{from} {to}"
            );
        }
    }
}
