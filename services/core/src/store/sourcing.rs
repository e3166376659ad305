//! Where a sandbox comes from: the plan for a new one, and the one under a reuse key. The
//! transactions that lock the environment around these statements are in `placement` and `pools`.

use std::sync::Arc;
use std::time::Duration;

use leasehold_settings::Settings;
use sqlx::types::Json;
use sqlx::{PgConnection, query_file, query_file_as};

use super::Result;
use super::environments::Environment;
use super::templates::TemplateUser;
use crate::ids::{LeaseId, ResourceId};
use crate::states::{KeepMode, ResourceState};

/// What a sandbox is made from and with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) settings: Settings,
}

/// How a new sandbox of an environment is to be made.
#[derive(Clone)]
pub(crate) struct SandboxPlan {
    pub(crate) environment: Arc<Environment>,
    pub(crate) recipe: Recipe,
    /// The recipe is the environment's own, as that of its pool is.
    pub(crate) fits_pool: bool,
    /// The time to its hard deadline, and how long before that a lease must end.
    pub(crate) lifetime: Duration,
    pub(crate) margin: Duration,
    /// How long a lease without a reuse key may use a sandbox from the pool, which lasts longer.
    pub(crate) max_use_without_key: Duration,
    pub(crate) keep_alive_interval: Option<Duration>,
    pub(crate) settle_window: Duration,
    pub(crate) acquire_timeout: Duration,
    pub(crate) claim_ttl: Duration,
}

impl SandboxPlan {
    pub(super) fn uses_pool(&self) -> bool {
        self.fits_pool && self.environment.revision.spec.warm_pool_size > 0
    }

    /// Its template, unless that is the environment's current one, which cannot be deleted.
    pub(super) fn own_template(&self) -> Option<ResourceId> {
        self.recipe.template_id.filter(|_| !self.fits_pool)
    }
}

/// Whom a sandbox is for. A pool's has neither lease nor key.
#[derive(Clone, Copy, Default)]
pub(super) struct Recipient<'a> {
    pub(super) actor: &'a str,
    pub(super) lease: Option<LeaseId>,
    pub(super) reuse_key: Option<&'a str>,
    /// What the steps on the row will be traced back to, on whichever replica they run.
    pub(super) trace_parent: Option<&'a str>,
}

/// The sandbox that has a reuse key.
#[derive(Clone, Debug)]
pub(crate) struct Kept {
    pub(crate) id: ResourceId,
    pub(crate) state: ResourceState,
    pub(crate) keep_mode: Option<KeepMode>,
    pub(crate) lease_id: Option<LeaseId>,
    pub(crate) version: i64,
    pub(crate) settings: Json<Settings>,
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) lasts_long_enough: bool,
}

pub(super) async fn lock_kept(
    tx: &mut PgConnection,
    environment: &Environment,
    key: Option<&str>,
    needed: Duration,
) -> Result<Option<Kept>> {
    let (id, Some(key)) = (environment.id, key) else { return Ok(None) };
    let query = query_file_as!(Kept, "queries/placement/lock_kept.sql", id.0, key, needed);
    Ok(query.fetch_optional(tx).await?)
}

pub(super) async fn take_kept(
    tx: &mut PgConnection,
    id: ResourceId,
    Recipient { actor, lease, trace_parent, .. }: Recipient<'_>,
    settings: &Settings,
    keeps_share: bool,
) -> Result<()> {
    query_file!(
        "queries/placement/take_kept.sql",
        id.0,
        actor,
        lease as _,
        trace_parent,
        Json(settings) as _,
        keeps_share,
    )
    .execute(tx)
    .await?;
    Ok(())
}

/// Keeps the plan's template from being deleted before the transaction's new rows depend on it.
pub(super) async fn lock_template(tx: &mut PgConnection, plan: &SandboxPlan) -> Result<()> {
    if let Some(template) = plan.own_template() {
        TemplateUser::of(&plan.environment).lock(tx, template).await?;
    }
    Ok(())
}

/// Adds rows that no new lease comes with, and returns their ids.
pub(super) async fn insert_sandboxes(
    tx: &mut PgConnection,
    plan: &SandboxPlan,
    Recipient { actor, lease, reuse_key, trace_parent }: Recipient<'_>,
    count: usize,
) -> Result<Vec<ResourceId>> {
    let ids = Vec::from_iter(std::iter::repeat_with(ResourceId::generate).take(count));
    if count > 0 {
        lock_template(tx, plan).await?;
        let query = query_file!(
            "queries/placement/insert_sandboxes.sql",
            &ids as _,
            actor,
            lease as _,
            reuse_key,
            trace_parent,
            plan.environment.revision.id.0,
            plan.lifetime,
            plan.margin,
            plan.keep_alive_interval,
            plan.acquire_timeout,
            plan.recipe.template_id as _,
            Json(&plan.recipe.settings) as _,
        );
        query.execute(tx).await?;
    }
    Ok(ids)
}
