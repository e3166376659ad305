//! Reading and locking environments. Writing one is in `revisions`, and deleting one in `deletion`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use leasehold_settings::{ImagePattern, Settings};
use serde_json::{Map, Value};
use sqlx::{PgConnection, PgExecutor, query_file, query_file_as};
use time::OffsetDateTime;

use super::batch::{Job, Outcomes, column};
use super::connections::with_timeout;
use super::events::NewEvent;
use super::paging::{Listing, Page};
use super::{Error, Result, Store, Written};
use crate::ids::{AccountId, EnvironmentId, ResourceId, RevisionId};
use crate::states::EnvironmentState;

/// What a tenant sets.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Spec {
    pub(crate) provider: String,
    pub(crate) config: Map<String, Value>,
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) secret_env: BTreeMap<String, String>,
    pub(crate) default_ttl: Duration,
    pub(crate) max_ttl: Duration,
    pub(crate) keep_duration: Duration,
    pub(crate) max_sandboxes: Option<i32>,
    pub(crate) warm_pool_size: i32,
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) protected: bool,
    pub(crate) settings: Settings,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) allowed_images: Vec<ImagePattern>,
    pub(crate) template_environments: Vec<String>,
    pub(crate) max_snapshots: i32,
    pub(crate) max_snapshot_ttl: Duration,
    pub(crate) sleep_after: Option<Duration>,
    pub(crate) prices: Prices,
}

/// For an hour of a sandbox, and of each of its cores and GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Prices {
    pub(crate) sandbox: f64,
    pub(crate) cpu: f64,
    pub(crate) gib: f64,
}

/// What the worker said when it validated a spec.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Validation {
    /// `None` if it cannot know.
    pub(crate) account: Option<String>,
    pub(crate) pinned_secrets: Vec<i64>,
    pub(crate) withheld_capabilities: Vec<String>,
    pub(crate) keep_alive_interval: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Revision {
    pub(crate) id: RevisionId,
    pub(crate) tenant: String,
    /// Its name.
    pub(crate) environment: String,
    pub(crate) number: i32,
    /// Equal in two revisions of an environment exactly when their sandboxes are interchangeable.
    pub(crate) generation: i32,
    pub(crate) account_id: AccountId,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) spec: Spec,
    pub(crate) validation: Validation,
}

#[derive(Clone, Debug)]
pub(crate) struct Environment {
    pub(crate) id: EnvironmentId,
    pub(crate) name: String,
    pub(crate) state: EnvironmentState,
    pub(crate) pool_failures: i32,
    pub(super) tenant_has_quota: bool,
    /// Its own or its tenant's.
    pub(crate) is_over_budget: bool,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) revision: Revision,
}

impl Environment {
    /// Whether the two are alike in all that a new lease depends on.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.revision.id, it.state, it.tenant_has_quota, it.is_over_budget);
        key(self) == key(other)
    }

    pub(super) fn has_quota(&self) -> bool {
        self.tenant_has_quota || self.revision.spec.max_sandboxes.is_some()
    }

    pub(super) fn event<'a>(&'a self, kind: &'static str, actor: &'a str) -> NewEvent<'a> {
        let (tenant, environment) = (Some(&*self.revision.tenant), Some(&*self.name));
        NewEvent { kind, actor, tenant, environment, ..NewEvent::default() }
    }
}

/// An environment whose revision has yet to be read. Revisions never change, so that can come later.
struct Row {
    id: EnvironmentId,
    name: String,
    state: EnvironmentState,
    revision_id: RevisionId,
    pool_failures: i32,
    tenant_has_quota: bool,
    is_over_budget: bool,
    created_at: OffsetDateTime,
}

async fn revisions(
    executor: impl PgExecutor<'_>,
    ids: &[RevisionId],
) -> Result<HashMap<RevisionId, Revision>> {
    let query = query_file!("queries/revisions/get.sql", ids as _).map(|row| Revision {
        id: row.id,
        tenant: row.tenant,
        environment: row.environment,
        number: row.number,
        generation: row.generation,
        account_id: row.account_id,
        created_at: row.created_at,
        spec: Spec {
            provider: row.provider,
            config: row.config.0,
            secrets: row.secrets.0,
            secret_env: row.secret_env.0,
            default_ttl: row.default_ttl.into(),
            max_ttl: row.max_ttl.into(),
            keep_duration: row.keep_duration.into(),
            max_sandboxes: row.max_sandboxes,
            warm_pool_size: row.warm_pool_size,
            template_id: row.template_id,
            protected: row.protected,
            settings: row.settings.0,
            env: row.env.0,
            allowed_images: row.allowed_images.0,
            template_environments: row.template_environments,
            max_snapshots: row.max_snapshots,
            max_snapshot_ttl: row.max_snapshot_ttl.into(),
            sleep_after: row.sleep_after.map(Into::into),
            prices: Prices {
                sandbox: row.price_per_hour,
                cpu: row.price_per_cpu_hour,
                gib: row.price_per_gib_hour,
            },
        },
        validation: Validation {
            account: row.account,
            pinned_secrets: row.pinned_secrets,
            withheld_capabilities: row.withheld_capabilities,
            keep_alive_interval: row.keep_alive_interval.into(),
        },
    });
    Ok(query.fetch_all(executor).await?.into_iter().map(|it| (it.id, it)).collect())
}

async fn with_revisions(executor: impl PgExecutor<'_>, rows: Vec<Row>) -> Result<Vec<Environment>> {
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let mut revisions = revisions(executor, &column(&rows, |it| it.revision_id)).await?;
    let complete = |row: Row| {
        let Row {
            id,
            name,
            state,
            revision_id,
            pool_failures,
            tenant_has_quota,
            is_over_budget,
            created_at,
        } = row;
        let revision = revisions.remove(&revision_id)?;
        Some(Environment {
            id,
            name,
            state,
            pool_failures,
            tenant_has_quota,
            is_over_budget,
            created_at,
            revision,
        })
    };
    Ok(rows.into_iter().filter_map(complete).collect())
}

pub(super) async fn get(tx: &mut PgConnection, id: EnvironmentId) -> Result<Option<Environment>> {
    let query = query_file_as!(Row, "queries/environments/get.sql", id.0);
    let rows = query.fetch_all(&mut *tx).await?;
    Ok(with_revisions(tx, rows).await?.pop())
}

/// For adding a lease or a resource: no edit or delete can pass until the transaction ends. It is
/// `Stale` if the environment is not active, or no longer as it was read.
pub(super) async fn lock_shared(tx: &mut PgConnection, it: &Environment) -> Result<Written> {
    let (revision, has_quota) = (it.revision.id.0, it.tenant_has_quota);
    let query = query_file!(
        "queries/environments/lock_shared.sql",
        it.id.0,
        revision,
        has_quota,
        it.is_over_budget
    );
    Ok(query.execute(tx).await?.into())
}

/// For an edit or a delete: nothing can be added. Returns the environment as it now is.
pub(super) async fn lock_exclusive(
    tx: &mut PgConnection,
    id: EnvironmentId,
) -> Result<Option<Environment>> {
    query_file!("queries/environments/lock_exclusive.sql", id.0).execute(&mut *tx).await?;
    get(tx, id).await
}

/// A tenant and a name. Those who ask for the same environment at once share the answer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Named(String, String);

impl Job for Named {
    type Kind = Self;
    type Id = ();
    type Outcome = Arc<Environment>;

    fn kind(&self) -> Self {
        self.clone()
    }

    fn id(&self) {}

    async fn run(connection: &mut PgConnection, jobs: &[Self]) -> Result<Outcomes<Self>> {
        let Self(tenant, name) = &jobs[0];
        let query = query_file_as!(Row, "queries/environments/get_by_name.sql", tenant, name);
        let rows = query.fetch_all(&mut *connection).await?;
        let found = with_revisions(connection, rows).await?;
        Ok(found.into_iter().map(|it| ((), Arc::new(it))).collect())
    }
}

impl Store {
    pub(crate) async fn environment(&self, tenant: &str, name: &str) -> Result<Arc<Environment>> {
        let found = self.batchers.environments.read(Named(tenant.into(), name.into())).await?;
        found.ok_or_else(|| Error::NotFound("environment", name.into()))
    }

    pub(crate) async fn environment_by_id(&self, id: EnvironmentId) -> Result<Option<Environment>> {
        get(&mut *self.pool.acquire().await?, id).await
    }

    pub(crate) async fn list_environments(
        &self,
        tenant: Option<String>,
        page: Page<EnvironmentId>,
    ) -> Result<Listing<Environment>> {
        let (after, limit) = (page.after, page.limit());
        let query = query_file_as!(Row, "queries/environments/list.sql", after as _, limit, tenant);
        Ok(page.of(with_revisions(&self.pool, query.fetch_all(&self.pool).await?).await?))
    }

    pub(crate) async fn environments_with_short_pool(&self) -> Result<Vec<Environment>> {
        let query = query_file_as!(Row, "queries/environments/list_with_short_pool.sql");
        with_revisions(&self.pool, query.fetch_all(&self.pool).await?).await
    }

    pub(crate) async fn revision(&self, id: RevisionId) -> Result<Revision> {
        let found = with_timeout(revisions(&self.reserve, &[id])).await?.remove(&id);
        found.ok_or_else(|| Error::Internal(format!("the revision {id} is missing")))
    }
}
