//! The state directory: where things are, their records, and the locks that order changes to them.
//!
//! ```text
//! account                        this directory's id
//! sandboxes/DEPLOYMENT/ID/       record.json, workspace/, home/ or root/, tmp/, agent/, work/, and sockets
//! templates/DEPLOYMENT/ID/       record.json; workspace/ and home/ if it has no layers
//! layers/TEMPLATE/               workspace/, home/ or root/
//! images/layers/DIGEST/          root/, sources/
//! images/users/                  links to the state directories that share `images`
//! setup/HASH/                    the files that the worker adds to every sandbox
//! ```
//!
//! A directory's path carries both ids, so it is marked from the moment it exists. Its record is
//! written last and removed first, so one without a record is being changed, or was left half done.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehold_sdk::{Error, NotAfter, Page, PageRequest, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Context, if_present};
use crate::layers::Layers;
use crate::lock::{self, Lock};
use crate::tree;

pub(crate) const WORKSPACE: &str = "workspace";
pub(crate) const HOME: &str = "home";
pub(crate) const TMP: &str = "tmp";
pub(crate) const AGENT: &str = "agent";
/// What a sandbox has changed of its image.
pub(crate) const ROOT: &str = "root";
/// What a running sandbox needs beside its files, such as overlayfs's own directories.
pub(crate) const WORK: &str = "work";
const ACCOUNT: &str = "account";
const IMAGES: &str = "images";
const RECORD: &str = "record.json";
/// Version 1 has no settings and no layers.
const RECORD_VERSION: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Sandbox,
    Template,
}

#[derive(Clone)]
pub(crate) struct Store {
    pub(crate) root: PathBuf,
}

impl Store {
    /// Opens a store, and on first use makes it and gives it its id.
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        make_private_dir(root)?;
        let store = Self { root: root.canonicalize()? };
        if if_present(store.account())?.is_none() {
            let mut draft = tempfile::NamedTempFile::new_in(root)?;
            writeln!(draft, "{}", Uuid::new_v4())?;
            draft.as_file().sync_all()?;
            match draft.persist_noclobber(root.join(ACCOUNT)) {
                Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => {
                    return Err(lost.error);
                }
                _ => File::open(root)?.sync_all()?,
            }
        }
        Ok(store)
    }

    /// Whether a store at `root` has ever had a sandbox.
    pub(crate) fn has_sandboxes(root: &Path) -> bool {
        ids_in(&Self { root: root.into() }.kind_dir(Kind::Sandbox)).is_ok_and(|it| !it.is_empty())
    }

    /// Reread each time, so that an unmounted or replaced directory is not taken for empty.
    pub(crate) fn account(&self) -> io::Result<String> {
        Ok(format!("local:{}", fs::read_to_string(self.root.join(ACCOUNT))?.trim()))
    }

    pub(crate) fn template_layers(&self) -> Layers {
        Layers(self.root.join("layers"))
    }

    /// It may be a link: see [`share_images`].
    pub(crate) fn images(&self) -> PathBuf {
        self.root.join(IMAGES)
    }

    pub(crate) fn image_layers(&self) -> Layers {
        Layers(self.images().join("layers"))
    }

    /// Tells the workers that share this one's images to leave those that its records name.
    pub(crate) fn register_with_images(&self) -> io::Result<()> {
        let link = self.images().join("users").join(self.account()?);
        if self.images().is_symlink() && !fs::read_link(&link).is_ok_and(|it| it == self.root) {
            make_private_dir(&self.root.join(fs::read_link(self.images())?).join("users"))?;
            if_present(fs::remove_file(&link))?;
            symlink(&self.root, link)?;
        }
        Ok(())
    }

    /// The stores that share this one's images. Those that are gone are forgotten.
    pub(crate) fn image_users(&self) -> io::Result<Vec<Self>> {
        let mut users = vec![self.clone()];
        for link in if_present(fs::read_dir(self.images().join("users")))?.into_iter().flatten() {
            let link = link?.path();
            match if_present(link.canonicalize())? {
                Some(root) => users.push(Self { root }),
                None => _ = fs::remove_file(link),
            }
        }
        Ok(users)
    }

    /// Whether any deployment has a sandbox with this id.
    pub(crate) fn has_sandbox(&self, id: Uuid) -> io::Result<bool> {
        let deployments = ids_in(&self.kind_dir(Kind::Sandbox))?;
        Ok(deployments.into_iter().any(|it| self.entry(Kind::Sandbox, it, id).path.exists()))
    }

    fn kind_dir(&self, kind: Kind) -> PathBuf {
        self.root.join(match kind {
            Kind::Sandbox => "sandboxes",
            Kind::Template => "templates",
        })
    }

    pub(crate) fn entry(&self, kind: Kind, deployment: Uuid, id: Uuid) -> Entry {
        let path = self.kind_dir(kind).join(deployment.to_string()).join(id.to_string());
        Entry { kind, deployment, id, path }
    }

    /// The entries of every deployment.
    pub(crate) fn all(&self, kind: Kind) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for deployment in ids_in(&self.kind_dir(kind))? {
            let ids = ids_in(&self.kind_dir(kind).join(deployment.to_string()))?;
            entries.extend(ids.into_iter().map(|id| self.entry(kind, deployment, id)));
        }
        Ok(entries)
    }

    /// A page of one deployment's entries, in order of id, without those that `inspect` finds gone.
    pub(crate) fn page<T>(
        &self,
        kind: Kind,
        deployment: Uuid,
        page: &PageRequest,
        inspect: impl Fn(&Entry) -> Result<Option<T>>,
    ) -> Result<Page<T>> {
        let after = (page.token.as_deref().map(Uuid::try_parse).transpose())
            .map_err(|_| Error::invalid_request("page_token is not from this worker"))?;
        let mut ids = ids_in(&self.kind_dir(kind).join(deployment.to_string()))
            .or_fail("list the state directory")?;
        ids.retain(|id| Some(*id) > after);
        ids.sort_unstable();
        let next_token = (ids.len() > page.size).then(|| ids[page.size - 1].to_string());
        let items = (ids.into_iter().take(page.size))
            .filter_map(|id| inspect(&self.entry(kind, deployment, id)).transpose())
            .collect::<Result<_>>()?;
        Ok(Page::new(items, next_token))
    }
}

fn ids_in(dir: &Path) -> io::Result<Vec<Uuid>> {
    let mut ids = Vec::new();
    for child in if_present(fs::read_dir(dir))?.into_iter().flatten() {
        ids.extend(child?.file_name().to_str().and_then(|name| Uuid::try_parse(name).ok()));
    }
    Ok(ids)
}

/// Makes a new state directory keep its images in `cache`, which several may share.
pub fn share_images(state_dir: &Path, cache: &Path) -> io::Result<()> {
    make_private_dir(state_dir)?;
    make_private_dir(cache)?;
    symlink(cache, state_dir.join(IMAGES))
}

pub(crate) fn make_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The directory of one sandbox or template, which may not exist.
#[derive(Clone)]
pub(crate) struct Entry {
    kind: Kind,
    pub(crate) deployment: Uuid,
    pub(crate) id: Uuid,
    pub(crate) path: PathBuf,
}

/// What an entry holds at one moment.
pub(crate) enum Contents<R> {
    Absent,
    /// It is being made or removed.
    Changing,
    /// Its making or removal was cut short.
    Interrupted,
    Complete(R),
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    #[serde(flatten)]
    record: R,
}

impl Entry {
    pub(crate) fn not_found(&self) -> Error {
        Error::not_found(match self.kind {
            Kind::Sandbox => format!("there is no sandbox {}", self.id),
            Kind::Template => format!("there is no template {}", self.id),
        })
    }

    /// Makes the directory if need be, and locks it. A late request leaves nothing behind.
    pub(crate) fn create_and_lock(&self, not_after: NotAfter) -> Result<Lock> {
        loop {
            not_after.check()?;
            make_private_dir(&self.path).or_fail("write to the state directory")?;
            let Some(lock) = self.lock(lock::TIMEOUT).or_fail("lock its directory")? else {
                continue;
            };
            // Get and Destroy can see the directory by now, so a stall after this check leaks
            // nothing.
            not_after.check().inspect_err(|_| _ = fs::remove_dir(&self.path))?;
            return Ok(lock);
        }
    }

    /// Locks the entry for a change. None if it does not exist, and `WouldBlock` after `timeout`.
    pub(crate) fn lock(&self, timeout: Duration) -> io::Result<Option<Lock>> {
        lock::exclusive(&self.path, timeout)
    }

    /// Takes a shared lock, which blocks changes but not other readers.
    pub(crate) fn lock_shared(&self) -> io::Result<Option<Lock>> {
        lock::shared(&self.path, lock::TIMEOUT)
    }

    /// Looks at the entry without waiting. Not for a caller that holds its lock.
    pub(crate) fn contents<R: DeserializeOwned>(&self) -> Result<Contents<R>> {
        if let Some(record) = self.record()? {
            return Ok(Contents::Complete(record));
        }
        match lock::shared(&self.path, Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Contents::Changing),
            lock => Ok(match lock.or_fail("lock its directory")? {
                Some(_held) => self.record()?.map_or(Contents::Interrupted, Contents::Complete),
                None => Contents::Absent,
            }),
        }
    }

    /// The record, unless it is missing or was torn by a power cut.
    pub(crate) fn record<R: DeserializeOwned>(&self) -> Result<Option<R>> {
        let text = if_present(fs::read(self.path.join(RECORD))).or_fail("read its record")?;
        match serde_json::from_slice::<Versioned<serde_json::Value>>(&text.unwrap_or_default()) {
            Ok(Versioned { version: 1..=RECORD_VERSION, record }) => {
                serde_json::from_value(record).map(Some).or_fail("read its record")
            }
            Ok(_) => Err(Error::transient(format!(
                "{} was made by a newer Leasehold; upgrade this worker",
                self.id
            ))),
            Err(_) => Ok(None),
        }
    }

    pub(crate) fn write_record(&self, record: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_vec(&Versioned { version: RECORD_VERSION, record })?;
        let draft = self.path.join(RECORD).with_extension("new");
        fs::write(&draft, text).and_then(|()| fs::rename(draft, self.path.join(RECORD)))
    }

    /// Removes all that the directory holds.
    pub(crate) fn clear(&self, _: &Lock) -> io::Result<()> {
        if_present(fs::remove_file(self.path.join(RECORD)))?;
        tree::clear(&self.path)
    }

    pub(crate) fn remove(&self, lock: Lock) -> io::Result<()> {
        self.clear(&lock)?;
        fs::remove_dir(&self.path)
    }
}
