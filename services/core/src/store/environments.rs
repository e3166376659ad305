//! Environments and their revisions. Deleting one is in `deletion`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes};
use super::events::NewEvent;
use super::paging::{Listing, Order, Page, Select};
use super::tenants::ensure_tenant;
use super::{Interval, Store, Written, promptly, violates};
use crate::error::{Error, Reason, Result};
use crate::ids::{AccountId, EnvironmentId, ResourceId, RevisionId};
use crate::states::{EnvironmentState, ResourceState};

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

    async fn run(pool: &PgPool, jobs: &[Self], _: Mode) -> Result<Outcomes<Self>> {
        let Self(tenant, name) = &jobs[0];
        let select = sqlx::query_as(select_environments!("e.tenant = $1 AND e.name = $2"));
        let found = select.bind(tenant).bind(name).fetch_optional(pool).await?;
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
            .page(&self.pool, Order::Descending("e.id"), page, |it: &Environment| it.id)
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

    pub(crate) async fn insert_environment(
        &self,
        actor: &str,
        tenant: &str,
        name: &str,
        spec: &Spec,
        findings: &Findings,
    ) -> Result<Environment> {
        let (id, revision) = (EnvironmentId::generate(), RevisionId::generate());
        let mut tx = self.pool.begin().await?;
        ensure_tenant(&mut tx, tenant).await?;
        let insert =
            "INSERT INTO environments (id, tenant, name, revision_id) VALUES ($1, $2, $3, $4)";
        let insert = sqlx::query(insert).bind(id).bind(tenant).bind(name).bind(revision);
        let inserted = insert.execute(&mut *tx).await;
        if inserted.as_ref().is_err_and(|error| violates(error, "environment_name")) {
            let message =
                format!("the environment {name} exists; update it, or choose another name");
            return Err(Error::new(Reason::AlreadyExists, message));
        }
        inserted?;
        let new = NewRevision { id: revision, environment: id, tenant, spec, findings };
        let created = new.insert(&mut tx, None).await?;
        created.event("environment_created", actor).record(&mut *tx).await?;
        tx.commit().await?;
        Ok(created)
    }

    /// Makes a new revision and retires the idle sandboxes that it has no use for. `None` if the
    /// environment is no longer as `old` has it.
    pub(crate) async fn revise_environment(
        &self,
        actor: &str,
        changed_fields: &str,
        old: &Environment,
        spec: &Spec,
        findings: &Findings,
    ) -> Result<Option<Environment>> {
        let mut tx = self.pool.begin().await?;
        if hold(&mut tx, old, Hold::Exclusive).await? == Written::Stale {
            return Ok(None);
        }
        let (id, tenant) = (RevisionId::generate(), &*old.revision.tenant);
        sqlx::query(
            "UPDATE environments SET revision_id = $2, pool_due_at = now(), pool_failures = 0
             WHERE id = $1",
        )
        .bind(old.id)
        .bind(id)
        .execute(&mut *tx)
        .await?;
        let new = NewRevision { id, environment: old.id, tenant, spec, findings };
        let revised = new.insert(&mut tx, Some(&old.revision)).await?;
        sqlx::query(concat!(
            "UPDATE resources SET ",
            owe_teardown!("'its environment was changed'"),
            "WHERE environment_id = $2 AND (state IN ('idle', 'parking') OR",
            in_pool!(),
            ") AND (revision_id IN (SELECT id FROM revisions WHERE environment_id = $2 AND generation < $3)
                OR id IN (SELECT id FROM resources WHERE environment_id = $2 AND",
            in_pool!(),
            "ORDER BY id OFFSET $4))"
        ))
        .bind(actor)
        .bind(old.id)
        .bind(revised.revision.generation)
        .bind(i64::from(spec.warm_pool_size))
        .execute(&mut *tx)
        .await?;
        let reason = &format!("revision {}: {changed_fields}", revised.revision.number);
        NewEvent { reason, ..revised.event("environment_updated", actor) }.record(&mut *tx).await?;
        tx.commit().await?;
        Ok(Some(revised))
    }
}

struct NewRevision<'a> {
    id: RevisionId,
    environment: EnvironmentId,
    tenant: &'a str,
    spec: &'a Spec,
    findings: &'a Findings,
}

impl NewRevision<'_> {
    async fn insert(&self, tx: &mut PgConnection, old: Option<&Revision>) -> Result<Environment> {
        let Self { spec, findings, .. } = self;
        self.hold_what_it_names(tx).await?;
        let same_place = old.filter(|old| {
            (&old.spec.provider, &old.spec.config, &old.findings.account)
                == (&spec.provider, &spec.config, &findings.account)
                && (findings.account.is_some() || old.spec.secrets == spec.secrets)
        });
        let account = match same_place {
            Some(old) => old.account_id,
            None => self.account(tx).await?,
        };
        self.check_template(tx, account).await?;
        let interchangeable =
            same_place.is_some_and(|old| old.spec.template_id == spec.template_id);

        sqlx::query(
            "INSERT INTO revisions (id, environment_id, number, generation, provider, account_id,
                config, secrets, secret_env, pinned_secrets, withheld_capabilities,
                keep_alive_interval, default_ttl, max_ttl, keep_duration, max_sandboxes,
                warm_pool_size, template_id, protected)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)",
        )
        .bind(self.id)
        .bind(self.environment)
        .bind(old.map_or(1, |old| old.number + 1))
        .bind(old.map_or(1, |old| old.generation + i32::from(!interchangeable)))
        .bind(&spec.provider)
        .bind(account)
        .bind(Json(&spec.config))
        .bind(Json(&spec.secrets))
        .bind(Json(&spec.secret_env))
        .bind(&findings.pinned_secrets)
        .bind(&findings.withheld_capabilities)
        .bind(findings.keep_alive_interval)
        .bind(spec.default_ttl)
        .bind(spec.max_ttl)
        .bind(spec.keep_duration)
        .bind(spec.max_sandboxes)
        .bind(spec.warm_pool_size)
        .bind(spec.template_id)
        .bind(spec.protected)
        .execute(&mut *tx)
        .await?;
        let inserted = environment_by_id(tx, self.environment).await?;
        inserted.ok_or_else(|| Error::conflict("the environment"))
    }

    /// Locks the provider and the secrets, so that none is removed before this commits.
    async fn hold_what_it_names(&self, tx: &mut PgConnection) -> Result<()> {
        let provider = sqlx::query("SELECT FROM providers WHERE name = $1 FOR KEY SHARE");
        if provider.bind(&self.spec.provider).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found("provider", &self.spec.provider));
        }
        let names: Vec<_> =
            self.spec.secrets.values().chain(self.spec.secret_env.values()).collect();
        let secrets = "SELECT name FROM secrets WHERE tenant = $1 AND name = ANY($2) FOR KEY SHARE";
        let found: Vec<String> =
            sqlx::query_scalar(secrets).bind(self.tenant).bind(&names).fetch_all(tx).await?;
        match names.into_iter().find(|name| !found.contains(name)) {
            Some(missing) => Err(Error::not_found("secret", missing)),
            None => Ok(()),
        }
    }

    /// Finds or makes the account, and puts it on the inventory's round.
    async fn account(&self, tx: &mut PgConnection) -> Result<AccountId> {
        let upsert = sqlx::query_scalar(
            "INSERT INTO accounts (id, provider, name, inventory_due_at) VALUES ($1, $2, $3, now())
             ON CONFLICT (provider, name)
                DO UPDATE SET inventory_due_at = coalesce(accounts.inventory_due_at, now())
             RETURNING id",
        );
        let upsert = upsert.bind(AccountId::generate()).bind(&self.spec.provider);
        Ok(upsert.bind(&self.findings.account).fetch_one(tx).await?)
    }

    async fn check_template(&self, tx: &mut PgConnection, account: AccountId) -> Result<()> {
        let Some(id) = self.spec.template_id else { return Ok(()) };
        let select = sqlx::query_as::<_, (ResourceState, AccountId)>(
            "SELECT state, account_id FROM resources
             WHERE id = $1 AND kind = 'template' AND environment_id = $2",
        );
        let problem = match select.bind(id).bind(self.environment).fetch_optional(tx).await? {
            None => return Err(Error::not_found("template", format!("{id} in this environment"))),
            Some((ResourceState::Ready, its_account)) if its_account == account => return Ok(()),
            Some((ResourceState::Ready, _)) => {
                "is in another account; clear template_id".to_owned()
            }
            Some((state, _)) => format!("is {state}; only one that is READY can be made current"),
        };
        Err(Error::new(Reason::WrongState, format!("the template {id} {problem}")))
    }
}
