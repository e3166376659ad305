//! Lists what the engine has of Leasehold's, and removes what no core will ask about.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::models::ContainerSummary;
use bollard::query_parameters::{ListContainersOptions, ListImagesOptions, PruneImagesOptions};
use leasehold_sdk::Result;

use crate::engine::{Answer, Engine};
use crate::provider::Containers;
use crate::specs::{self, Identity, LOADED, PULLED, SANDBOX, SANDBOXES};

/// How soon an overdue sandbox is removed. Its agent has ended its processes on time.
const INTERVAL: Duration = Duration::from_secs(30);

impl Engine {
    /// The containers that have a label, which is `NAME` or `NAME=VALUE`.
    pub(crate) async fn labelled(
        &self,
        label: String,
    ) -> Result<Vec<(Identity, ContainerSummary)>> {
        let filters = Some(HashMap::from([("label".into(), vec![label])]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let all = self.api.list_containers(Some(options)).await.or_fail("list containers")?;
        Ok(all
            .into_iter()
            .filter_map(|it| Some((Identity::of_container(it.labels.as_ref()?)?, it)))
            .collect())
    }

    /// The tags in a repository, and when each one's image was made.
    pub(crate) async fn tags(&self, repository: &str) -> Result<Vec<(String, SystemTime)>> {
        let filters = Some(HashMap::from([("reference".into(), vec![repository.to_owned()])]));
        let all =
            self.api.list_images(Some(ListImagesOptions { filters, ..Default::default() })).await;
        let tags = all.or_fail("list images")?.into_iter().flat_map(|image| {
            let made = UNIX_EPOCH + Duration::from_secs(image.created.try_into().unwrap_or(0));
            image.repo_tags.into_iter().map(move |tag| (tag, made))
        });
        Ok(tags.filter(|(tag, _)| tag.starts_with(&format!("{repository}:"))).collect())
    }
}

impl Containers {
    pub(crate) async fn sweep_forever(&self) -> ! {
        loop {
            if let Err(error) = self.sweep().await {
                tracing::warn!(%error, "cannot remove overdue sandboxes and old images");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        let now = SystemTime::now();
        for (identity, container) in self.engine.labelled(SANDBOX.into()).await? {
            if container.labels.as_ref().and_then(specs::deadline).is_some_and(|it| it <= now)
                && let Err(error) = self.remove(identity).await
            {
                tracing::warn!(%error, id = %identity.id, "cannot remove an overdue sandbox");
            }
        }
        for (tag, made) in self.engine.tags(PULLED).await? {
            if made.elapsed().is_ok_and(|age| age > self.options.containers.image_ttl) {
                // A sandbox has a tag of its own. The engine keeps the image of a sidecar.
                _ = self.engine.untag(&tag).await;
            }
        }
        // An image loses its tag to a second load or commit, or to an engine that dies as it removes it.
        // A young one may be about to get its tag.
        let age = format!("{}ms", self.options.settle_window.as_millis());
        let filters = [("dangling", "true"), ("label", LOADED), ("until", &age)];
        let filters = Some(filters.map(|(name, value)| (name.into(), vec![value.into()])).into());
        let pruned = self.engine.api.prune_images(Some(PruneImagesOptions { filters })).await;
        // 409 is another prune.
        pruned.unless(&[409], "remove untagged images").map(drop)
    }
}

/// Destroys the sandboxes that a worker has made with this `--label`. No such worker may be running.
pub async fn destroy_labelled(socket: &Path, label: &str) -> Result<()> {
    let engine = Engine::connect(socket).await?;
    let mut containers = engine.labelled(label.into()).await?;
    // Podman keeps a sidecar for as long as its sandbox is there.
    containers
        .sort_by_key(|(_, it)| it.names.iter().flatten().any(|name| name.ends_with("-egress")));
    for (identity, container) in containers {
        engine.remove_container(&container.id.unwrap_or_default()).await?;
        engine.untag(&identity.tag(SANDBOXES)).await?;
        engine.remove_volume(&identity.volume()).await?;
    }
    Ok(())
}
