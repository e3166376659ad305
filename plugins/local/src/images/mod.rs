//! Pulls OCI images into layers, each of which is unpacked once for all sandboxes.
//!
//! Having a layer is no reason to hand it out. An owner gets an image only from the registry's own
//! answer to that owner's credentials. And since a manifest can name any digest, a cached layer serves
//! it only if the same repository has delivered that layer before.

mod credentials;
mod manifest;
mod registry;
mod unpack;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use futures::{StreamExt, TryStreamExt};
use leasehold_sdk::settings::Image;
use leasehold_sdk::{Error, ErrorReason, Result, Secrets};
use moka::sync::Cache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{StreamReader, SyncIoBridge};
use uuid::Uuid;

pub(crate) use self::credentials::Logins;
use self::manifest::{Descriptor, Manifest};
pub(crate) use self::registry::Access;
use self::registry::Registry;
use crate::error::{Context, blocking};
use crate::layers::{self, Layers};
use crate::lock::Lock;
use crate::record::ImageLayers;
use crate::room::Room;
use crate::store::ROOT;
use crate::users::Users;

/// How long a registry's answer is used without asking again. After that it is used only while the
/// registry cannot be reached.
const FRESH_FOR: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: u64 = 1000;
const LAYERS_AT_ONCE: usize = 3;
const QUEUED_CHUNKS: usize = 16;
/// In a layer: an empty file for each repository that has delivered it.
const SOURCES: &str = "sources";

pub(crate) struct Images {
    layers: Layers,
    users: Users,
    room: Room,
    access: Access,
    /// What registries have answered, by a hash of the owner, the image and the credentials.
    grants: Cache<String, (Instant, Arc<Manifest>)>,
    /// Held while a repository's layer is downloaded, so that others wait for that.
    downloads: Cache<String, Arc<tokio::sync::Mutex<()>>>,
    /// By sandbox.
    pulls: Mutex<HashMap<Uuid, Weak<Pull>>>,
}

/// Who wants an image, and for which sandbox.
pub(crate) struct Request<'a> {
    pub(crate) image: &'a Image,
    pub(crate) sandbox: Uuid,
    pub(crate) deployment: Uuid,
    pub(crate) owner: &'a str,
    pub(crate) secrets: &'a Secrets,
}

struct Pull {
    image: Image,
    total_bytes: AtomicU64,
    done_bytes: AtomicU64,
}

impl Images {
    pub(crate) fn new(layers: Layers, users: Users, room: Room, access: Access) -> Self {
        let (grants, downloads) = (Cache::new(MAX_REMEMBERED), Cache::new(MAX_REMEMBERED));
        Self { layers, users, room, access, grants, downloads, pulls: Mutex::default() }
    }

    /// Returns the image once all its layers are here, and holds them.
    pub(crate) async fn pull(&self, request: Request<'_>) -> Result<(ImageLayers, Vec<Lock>)> {
        let Request { image, sandbox, deployment, owner, secrets } = request;
        let (total_bytes, done_bytes) = Default::default();
        let pull = Arc::new(Pull { image: image.clone(), total_bytes, done_bytes });
        self.pulls.lock().retain(|_, pull| pull.strong_count() > 0);
        self.pulls.lock().insert(sandbox, Arc::downgrade(&pull));

        let login = Logins::of_tenant(secrets)?.find(&image.registry);
        let grant = hash(&format!("{deployment} {owner:?} {image} {login:?}"));
        let registry = Registry::new(&self.access, image, login)?;
        let manifest = self.manifest(&registry, grant).await?;
        pull.total_bytes.store(manifest.layers.iter().map(|it| it.size).sum(), Relaxed);
        let layers =
            Vec::from_iter(manifest.layers.iter().map(|it| self.layer(&registry, it, &pull)));
        let held = futures::stream::iter(layers).buffered(LAYERS_AT_ONCE).try_collect().await?;
        let layers = manifest.layers.iter().map(|it| it.name().to_owned()).collect();
        Ok((ImageLayers { layers, env: manifest.env.clone() }, held))
    }

    /// How far the pull for a sandbox has come, if one is under way.
    pub(crate) fn progress(&self, sandbox: Uuid) -> Option<String> {
        let Pull { image, total_bytes, done_bytes } =
            &*self.pulls.lock().get(&sandbox)?.upgrade()?;
        let [done, total] =
            [done_bytes, total_bytes].map(|it| it.load(Relaxed) as f64 / f64::from(1 << 20));
        Some(format!("pulling {image}: {done:.1} of {total:.1} MiB"))
    }

    async fn manifest(&self, registry: &Registry<'_>, grant: String) -> Result<Arc<Manifest>> {
        let earlier = self.grants.get(&grant);
        if let Some((_, manifest)) = earlier.as_ref().filter(|(time, _)| time.elapsed() < FRESH_FOR)
        {
            return Ok(manifest.clone());
        }
        let manifest = match (Manifest::fetch(registry).await, earlier) {
            (Ok(manifest), _) => Arc::new(manifest),
            (Err(error), Some((_, manifest))) if error.reason() == ErrorReason::Transient => {
                manifest
            }
            (Err(error), _) => {
                self.grants.invalidate(&grant);
                return Err(error);
            }
        };
        self.grants.insert(grant, (Instant::now(), manifest.clone()));
        Ok(manifest)
    }

    async fn layer(&self, registry: &Registry<'_>, blob: &Descriptor, pull: &Pull) -> Result<Lock> {
        let source = hash(&format!("{}/{}", pull.image.registry, pull.image.repository));
        let turn = self.downloads.get_with(format!("{source} {}", blob.digest), Arc::default);
        let _turn = turn.lock().await;
        let (layers, name) = (self.layers.clone(), blob.name().to_owned());
        let marker = layers.path(&name).join(SOURCES).join(source);
        let cached =
            blocking(move || layers.hold(&name).or_fail("read the image's layers")).await?;
        let held = match cached {
            Some(held) if marker.exists() => {
                pull.done_bytes.fetch_add(blob.size, Relaxed);
                return Ok(held);
            }
            Some(held) => {
                registry.download(blob, &pull.done_bytes, async |_| ()).await.map(|()| held)?
            }
            None => self.download(registry, blob, pull).await?,
        };
        fs::write(marker, "").map(|()| held).or_fail("keep the image's layer")
    }

    async fn download(
        &self,
        registry: &Registry<'_>,
        blob: &Descriptor,
        pull: &Pull,
    ) -> Result<Lock> {
        let (sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
        let archive =
            SyncIoBridge::new(StreamReader::new(ReceiverStream::new(chunks).map(io::Result::Ok)));
        let (layers, users, mut room) = (self.layers.clone(), self.users, self.room.clone());
        let unpacking = tokio::task::spawn_blocking(move || {
            let draft = layers.draft()?;
            fs::create_dir(draft.path.join(SOURCES))?;
            unpack::unpack(archive, &draft.path.join(ROOT), users, &mut room).map(|()| draft)
        });
        // An archive may end before its blob does. If the digest is wrong, that is the error to give.
        let pass_on = async move |chunk| _ = sender.send(chunk).await;
        let downloaded = registry.download(blob, &pull.done_bytes, pass_on).await;
        let unpacked = unpacking.await.or_fail("unpack the image")?;

        let (layers, name, image) =
            (self.layers.clone(), blob.name().to_owned(), pull.image.clone());
        blocking(move || {
            let draft = downloaded.and(unpacked.or_else(|error| match error.kind() {
                io::ErrorKind::StorageFull => Err(error).or_fail("unpack the image"),
                _ => Err(Error::bad_config(format!(
                    "the layer {name} of {image} is malformed: {error}"
                ))),
            }))?;
            layers::sync(&draft.path)
                .and_then(|()| layers.commit(draft, &name))
                .or_fail("keep the layer")
        })
        .await
    }
}

fn hash(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}
