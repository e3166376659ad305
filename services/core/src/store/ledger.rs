//! Reading the ledger, and the changes to it that need no claim.

use sqlx::PgConnection;
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes};
use super::environments::environment_by_id;
use super::paging::{Listing, Page};
use super::{BATCH, Store, Written, begin, promptly};
use crate::caller::SYSTEM;
use crate::error::{Error, Reason, Result};
use crate::ids::{AccountId, EnvironmentId, LeaseId, ResourceId, RevisionId};
use crate::states::{ResourceKind, ResourceState};

/// All that it takes to reach a resource at its provider, whatever became of its environment.
#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Address {
    #[sqlx(rename = "resource_id")]
    pub(crate) id: ResourceId,
    pub(crate) kind: ResourceKind,
    pub(crate) handle: String,
    pub(crate) provider: String,
    pub(crate) account_id: AccountId,
    pub(crate) revision_id: RevisionId,
    pub(crate) pinned_secrets: Vec<i64>,
}

impl Address {
    /// The same, for a search by id: what a late create made has a handle that we never saw.
    pub(crate) fn without_handle(&self) -> Self {
        Self { handle: String::new(), ..self.clone() }
    }
}

/// A row of the ledger.
#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Resource {
    #[sqlx(flatten)]
    pub(crate) address: Address,
    pub(crate) tenant: Option<String>,
    pub(crate) environment_id: Option<EnvironmentId>,
    pub(crate) environment: Option<String>,
    pub(crate) revision: i32,
    pub(crate) account: Option<String>,
    pub(crate) state: ResourceState,
    pub(crate) reason: String,
    pub(crate) version: i64,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) state_changed_at: OffsetDateTime,
    pub(crate) due_at: Option<OffsetDateTime>,
    pub(crate) tries: i32,
    pub(crate) last_error: Option<String>,
    pub(crate) expires_at: Option<OffsetDateTime>,
    pub(crate) create_settles_at: Option<OffsetDateTime>,
    pub(crate) source_id: Option<ResourceId>,
    pub(crate) label: Option<String>,
    pub(crate) lease_id: Option<LeaseId>,
    pub(crate) reuse_key: Option<String>,
    pub(crate) hard_deadline: Option<OffsetDateTime>,
    pub(crate) attempts: i32,
    pub(crate) attempt_started_at: Option<OffsetDateTime>,
    pub(crate) stuck_at: Option<OffsetDateTime>,
    pub(crate) is_claimed: bool,
    pub(crate) has_dependent: bool,
    pub(crate) is_current_template: bool,
    /// When this was read.
    pub(crate) now: OffsetDateTime,
}

macro_rules! select_resources {
    ($($condition:tt)*) => {
        concat!(
            "SELECT r.*, r.id AS resource_id, now(),
                (SELECT number FROM revisions WHERE id = r.revision_id) AS revision,
                (SELECT name FROM accounts WHERE id = r.account_id) AS account,
                r.claim IS NOT NULL AND r.due_at > now() AS is_claimed,
                r.state IN ('pending_cleanup', 'parking') AND",
            has_dependent!(),
            "AS has_dependent,
                r.state = 'ready' AND EXISTS (
                    SELECT FROM environments e JOIN revisions current ON current.id = e.revision_id
                    WHERE e.id = r.environment_id AND current.template_id = r.id
                ) AS is_current_template
            FROM resources r WHERE ",
            $($condition)*
        )
    };
}

#[derive(Default)]
pub(crate) struct ResourceFilter {
    pub(crate) kind: Option<ResourceKind>,
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) provider: Option<String>,
    pub(crate) account: Option<AccountId>,
    pub(crate) reuse_key: Option<String>,
    /// Empty means all but `Destroyed`.
    pub(crate) states: Vec<ResourceState>,
    pub(crate) stuck_only: bool,
}

impl Job for ResourceId {
    type Kind = ();
    type Id = Self;
    type Outcome = Resource;

    fn kind(&self) {}

    fn id(&self) -> Self {
        *self
    }

    async fn run(connection: &mut PgConnection, ids: &[Self], _: Mode) -> Result<Outcomes<Self>> {
        let select = sqlx::query_as::<_, Resource>(select_resources!("r.id = ANY($1)")).bind(ids);
        Ok(select
            .fetch_all(connection)
            .await?
            .into_iter()
            .map(|row| (row.address.id, row))
            .collect())
    }
}

impl Store {
    pub(crate) async fn resource(&self, id: ResourceId) -> Result<Option<Resource>> {
        self.batchers.resources.read(id).await
    }

    /// In any order.
    pub(crate) async fn resources(&self, ids: &[ResourceId]) -> Result<Vec<Resource>> {
        match ids {
            [id] => Ok(self.resource(*id).await?.into_iter().collect()),
            _ => Ok(Job::run(&mut *self.reserve.acquire().await?, ids, Mode::Together)
                .await?
                .into_values()
                .collect()),
        }
    }

    pub(crate) async fn resource_versions(
        &self,
        ids: &[ResourceId],
    ) -> Result<Vec<(ResourceId, i64)>> {
        let select = sqlx::query_as("SELECT id, version FROM resources WHERE id = ANY($1)");
        promptly(select.bind(ids).fetch_all(&self.reserve)).await
    }

    pub(crate) async fn list_resources(
        &self,
        filter: &ResourceFilter,
        page: Page<ResourceId>,
    ) -> Result<Listing<Resource>> {
        let index = match filter {
            ResourceFilter { stuck_only: true, .. } => "stuck",
            ResourceFilter { reuse_key: Some(_), .. } => "reuse_key",
            ResourceFilter { environment: Some(_), .. }
            | ResourceFilter { tenant: Some(_), provider: Some(_), .. } => "environment",
            ResourceFilter { provider: Some(_), .. } | ResourceFilter { account: Some(_), .. } => {
                "account"
            }
            ResourceFilter { tenant: Some(_), .. } => "tenant",
            _ => "state",
        };
        let select = sqlx::query_as(select_resources!(
            "r.id = ANY(ARRAY(",
            include_str!("list_resources.sql"),
            ")) ORDER BY r.id DESC"
        ))
        .bind(page.after)
        .bind(page.limit())
        .bind(&filter.states)
        .bind(filter.kind)
        .bind(&filter.tenant)
        .bind(&filter.environment)
        .bind(&filter.provider)
        .bind(filter.account)
        .bind(&filter.reuse_key)
        .bind(filter.stuck_only)
        .bind(index);
        Ok(Listing::new(select.fetch_all(&self.pool).await?, &page, |it: &Resource| it.address.id))
    }

    /// Sends a resource that has no unended lease to cleanup, if it is still as `seen` has it.
    /// `handle` is what the provider was seen to know it by, if that is news.
    pub(crate) async fn retire(
        &self,
        actor: &str,
        reason: &str,
        seen: &Resource,
        handle: Option<&str>,
    ) -> Result<Written> {
        let retire = sqlx::query(concat!(
            "UPDATE resources SET handle = coalesce($5, handle), ",
            owe_teardown!("$2"),
            "WHERE id = $3 AND version = $4"
        ));
        let retire = retire.bind(actor).bind(reason).bind(seen.address.id).bind(seen.version);
        Ok(retire.bind(handle).execute(&self.pool).await?.into())
    }

    /// Sends a template to cleanup, unless it is its environment's current one.
    pub(crate) async fn retire_template(&self, actor: &str, template: &Resource) -> Result<()> {
        let (id, Some(environment)) = (template.address.id, template.environment_id) else {
            return Ok(());
        };
        let mut tx = begin(&self.pool).await?;
        let lock = sqlx::query("SELECT FROM environments WHERE id = $1 FOR SHARE");
        lock.bind(environment).execute(&mut *tx).await?;
        let environment = environment_by_id(&mut *tx, environment).await?;
        let is_current = |it: &super::environments::Environment| {
            it.ensure_active().is_ok() && it.revision.spec.template_id == Some(id)
        };
        if let Some(environment) = environment.filter(is_current) {
            let message = format!(
                "the template {id} is the current one of the environment {}; use another, or none, first",
                environment.name
            );
            return Err(Error::new(Reason::InUse, message));
        }
        sqlx::query(concat!(
            "UPDATE resources SET ",
            owe_teardown!("'it was deleted'"),
            "WHERE id = $2 AND state IN ('creating', 'ready')"
        ))
        .bind(actor)
        .bind(id)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// Sends to cleanup a batch of the rows that have waited, or been in the making, for too long.
    pub(crate) async fn retire_expired(&self) -> Result<Vec<Address>> {
        let retire = sqlx::query_as(concat!(
            "UPDATE resources r SET ",
            owe_teardown!(
                "CASE state
                    WHEN 'creating' THEN 'PROVIDER_TIMEOUT: it was not ready in time'
                    ELSE 'nobody came for it in time'
                END"
            ),
            "WHERE id = ANY(ARRAY(
                SELECT id FROM resources WHERE indexed_by('expiring_resources', id) AND expires_at <= now()
                ORDER BY expires_at LIMIT (SELECT $2) FOR UPDATE SKIP LOCKED))
             RETURNING",
            address_columns!()
        ));
        promptly(retire.bind(SYSTEM).bind(BATCH).fetch_all(&self.reserve)).await
    }

    pub(crate) async fn retire_pools(&self, actor: &str, provider: Option<&str>) -> Result<i64> {
        let retire = sqlx::query(concat!(
            "UPDATE resources SET ",
            owe_teardown!("'the database was restored, so it may have been used'"),
            "WHERE provider = coalesce($2, provider) AND",
            in_pool!()
        ));
        Ok(retire.bind(actor).bind(provider).execute(&self.pool).await?.rows_affected() as i64)
    }
}
