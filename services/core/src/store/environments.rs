//! Reading and locking environments. Writing one is in `revisions`, and deleting one in `deletion`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use sqlx::PgConnection;
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes};
use super::events::NewEvent;
use super::paging::{Listing, Page, Select, SortBy};
use super::{Interval, Store, Written, promptly};
use crate::error::{Error, Reason, Result};
use crate::ids::{AccountId, EnvironmentId, ResourceId, RevisionId};
use crate::states::EnvironmentState;

/// What a tenant sets.
#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Spec {
    pub(crate) provider: String,
    #[sqlx(json)]
    pub(crate) config: Map<String, Value>,
    #[sqlx(json)]
    pub(crate) secrets: BTreeMap<String, String>,
    #[sqlx(json)]
    pub(crate) secret_env: BTreeMap<String, String>,
    #[sqlx(try_from = "Interval")]
    pub(crate) default_ttl: Duration,
    #[sqlx(try_from = "Interval")]
    pub(crate) max_ttl: Duration,
    #[sqlx(try_from = "Interval")]
    pub(crate) keep_duration: Duration,
    pub(crate) max_sandboxes: Option<i32>,
    pub(crate) warm_pool_size: i32,
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) protected: bool,
}

/// What the worker said of a spec.
#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Findings {
    /// `None` if it cannot know.
    pub(crate) account: Option<String>,
    pub(crate) pinned_secrets: Vec<i64>,
    pub(crate) withheld_capabilities: Vec<String>,
    #[sqlx(try_from = "Interval")]
    pub(crate) keep_alive_interval: Duration,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Revision {
    pub(crate) id: RevisionId,
    pub(crate) tenant: String,
    pub(crate) number: i32,
    pub(crate) generation: i32,
    pub(crate) account_id: AccountId,
    pub(crate) created_at: OffsetDateTime,
    #[sqlx(flatten)]
    pub(crate) spec: Spec,
    #[sqlx(flatten)]
    pub(crate) findings: Findings,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Environment {
    #[sqlx(rename = "environment_id")]
    pub(crate) id: EnvironmentId,
    pub(crate) name: String,
    pub(crate) state: EnvironmentState,
    pub(crate) pool_failures: i32,
    pub(super) tenant_has_quota: bool,
    #[sqlx(rename = "environment_created_at")]
    pub(crate) created_at: OffsetDateTime,
    #[sqlx(flatten)]
    pub(crate) revision: Revision,
}

impl Environment {
    pub(crate) fn ensure_active(&self) -> Result<()> {
        if self.state == EnvironmentState::Active {
            return Ok(());
        }
        let message = format!(
            "the environment {} is being deleted; use another, or create it anew once it is gone",
            self.name
        );
        Err(Error::new(Reason::EnvironmentDeleting, message))
    }

    /// Whether the two are alike in all that a new lease depends on.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let essence = |it: &Self| (it.revision.id, it.state, it.tenant_has_quota);
        essence(self) == essence(other)
    }

    pub(super) fn event<'a>(&'a self, kind: &'static str, actor: &'a str) -> NewEvent<'a> {
        let (tenant, environment) = (Some(&*self.revision.tenant), Some(&*self.name));
        NewEvent { kind, actor, tenant, environment, ..NewEvent::default() }
    }
}

macro_rules! select_environments {
    ($($condition:tt)*) => {
        concat!(
            "SELECT v.*, a.name AS account, e.tenant, e.name, e.state, e.pool_failures,
                (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = e.tenant) AS tenant_has_quota,
                e.created_at AS environment_created_at
             FROM environments e JOIN revisions v ON v.id = e.revision_id
                JOIN accounts a ON a.id = v.account_id
             WHERE e.state <> 'deleted' AND ",
            $($condition)*
        )
    };
}

/// How an environment's row is held until the transaction ends.
#[derive(Clone, Copy)]
pub(super) enum Hold {
    /// For adding a lease or a resource: no edit or delete can pass.
    Shared,
    /// For an edit or a delete: nothing can be added.
    Exclusive,
}

/// Locks the environment `$1` if `$condition` holds. The advisory lock only makes the queue fair:
/// new sharers of a row pass an exclusive waiter, for as long as they keep coming.
macro_rules! lock {
    ($turn:literal, $strength:literal, $condition:literal) => {
        concat!(
            "WITH turn AS MATERIALIZED (SELECT ",
            $turn,
            "(hashtextextended($1::text, 0)))
             SELECT FROM environments, turn WHERE id = $1 AND ",
            $condition,
            " FOR ",
            $strength,
            " OF environments"
        )
    };
}

/// Locks the environment, if it is still active and as it was read.
pub(super) async fn hold(tx: &mut PgConnection, it: &Environment, hold: Hold) -> Result<Written> {
    macro_rules! if_unchanged {
        ($turn:literal, $strength:literal) => {
            lock!(
                $turn,
                $strength,
                "revision_id = $2 AND state = 'active'
                 AND $3 = (SELECT max_sandboxes IS NOT NULL FROM tenants WHERE name = tenant)"
            )
        };
    }
    let lock = sqlx::query(match hold {
        Hold::Shared => if_unchanged!("pg_advisory_xact_lock_shared", "SHARE"),
        Hold::Exclusive => if_unchanged!("pg_advisory_xact_lock", "UPDATE"),
    });
    Ok(lock.bind(it.id).bind(it.revision.id).bind(it.tenant_has_quota).execute(tx).await?.into())
}

/// Locks the environment exclusively, in whatever state.
pub(super) async fn seize(tx: &mut PgConnection, id: EnvironmentId) -> Result<()> {
    sqlx::query(lock!("pg_advisory_xact_lock", "UPDATE", "true")).bind(id).execute(tx).await?;
    Ok(())
}

pub(super) async fn environment_by_id(
    executor: impl sqlx::PgExecutor<'_>,
    id: EnvironmentId,
) -> Result<Option<Environment>> {
    Ok(sqlx::query_as(select_environments!("e.id = $1")).bind(id).fetch_optional(executor).await?)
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

    async fn run(connection: &mut PgConnection, jobs: &[Self], _: Mode) -> Result<Outcomes<Self>> {
        let Self(tenant, name) = &jobs[0];
        let select = sqlx::query_as(select_environments!("e.tenant = $1 AND e.name = $2"));
        let found = select.bind(tenant).bind(name).fetch_optional(connection).await?;
        Ok(found.into_iter().map(|it| ((), Arc::new(it))).collect())
    }
}

impl Store {
    pub(crate) async fn environment(&self, tenant: &str, name: &str) -> Result<Environment> {
        self.shared_environment(tenant, name).await.map(Arc::unwrap_or_clone)
    }

    pub(crate) async fn shared_environment(
        &self,
        tenant: &str,
        name: &str,
    ) -> Result<Arc<Environment>> {
        let found = self.batchers.environments.read(Named(tenant.into(), name.into())).await?;
        found.ok_or_else(|| Error::not_found("environment", name))
    }

    pub(crate) async fn environment_by_id(&self, id: EnvironmentId) -> Result<Option<Environment>> {
        environment_by_id(&self.pool, id).await
    }

    pub(crate) async fn list_environments(
        &self,
        tenant: Option<String>,
        page: Page<EnvironmentId>,
    ) -> Result<Listing<Environment>> {
        Select::new(select_environments!("true"))
            .filter("e.tenant =", tenant)
            .page(&self.pool, SortBy::Descending("e.id"), page, |it: &Environment| it.id)
            .await
    }

    /// The environments whose warm pool is short, and not backing off.
    pub(crate) async fn environments_to_refill(&self) -> Result<Vec<Environment>> {
        let select = sqlx::query_as(select_environments!(
            "e.state = 'active' AND e.pool_due_at <= now() AND v.warm_pool_size > 0
             AND v.warm_pool_size > (SELECT count(*) FROM resources WHERE environment_id = e.id AND",
            in_pool!(),
            ")"
        ));
        Ok(select.fetch_all(&self.pool).await?)
    }

    pub(crate) async fn revision(&self, id: RevisionId) -> Result<Revision> {
        let select = sqlx::query_as(
            "SELECT v.*, a.name AS account, e.tenant
             FROM revisions v JOIN environments e ON e.id = v.environment_id
                JOIN accounts a ON a.id = v.account_id
             WHERE v.id = $1",
        );
        promptly(select.bind(id).fetch_one(&self.reserve)).await
    }
}
