//! Reading and renewing leases. Making one is in `placement`, and ending one in `endings`.

use std::collections::BTreeMap;
use std::time::Duration;

use sqlx::PgConnection;
use sqlx::types::Json;
use time::OffsetDateTime;

use super::batch::{Job, Mode, Outcomes};
use super::ledger::Address;
use super::paging::{Listing, Page};
use super::{Interval, Store, Written, promptly};
use crate::error::Result;
use crate::ids::{LeaseId, ResourceId, RevisionId};
use crate::states::{EndReason, KeepMode, LeaseState, Origin};

#[derive(Clone, Debug, sqlx::FromRow)]
pub(crate) struct Lease {
    pub(crate) id: LeaseId,
    pub(crate) tenant: String,
    pub(crate) environment: String,
    /// Its environment's, which may be newer than its sandbox's.
    pub(crate) current_revision_id: Option<RevisionId>,
    pub(crate) origin: Origin,
    pub(crate) replace_reason: Option<String>,
    pub(crate) holder: Option<String>,
    #[sqlx(json)]
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) request_id: Option<String>,
    pub(crate) request_sha256: Option<Vec<u8>>,
    pub(crate) reuse_key: Option<String>,
    pub(crate) on_expiry: Option<KeepMode>,
    #[sqlx(try_from = "Interval")]
    pub(crate) ttl: Duration,
    pub(crate) state: LeaseState,
    pub(crate) end_reason: Option<EndReason>,
    pub(crate) end_detail: Option<String>,
    pub(crate) error_reason: Option<String>,
    pub(crate) created_at: OffsetDateTime,
    pub(crate) expires_at: OffsetDateTime,
    pub(crate) max_expires_at: OffsetDateTime,
    pub(crate) recovered_at: Option<OffsetDateTime>,
    pub(crate) ended_at: Option<OffsetDateTime>,
    #[sqlx(flatten)]
    pub(crate) sandbox: Address,
    pub(crate) template_id: Option<ResourceId>,
    pub(crate) work_dir: String,
    pub(crate) shell: String,
}

/// The columns of a [`Lease`], from a lease `l` and its sandbox `r`.
macro_rules! lease_columns {
    () => {
        concat!(
            " l.*, r.source_id AS template_id, r.work_dir, r.shell,
              (SELECT revision_id FROM environments WHERE id = l.environment_id) AS current_revision_id,",
            address_columns!()
        )
    };
}

pub(super) use lease_columns;

macro_rules! select_leases {
    ($($condition:tt)*) => {
        concat!(
            "SELECT",
            lease_columns!(),
            "FROM leases l JOIN resources r ON r.id = l.sandbox_id WHERE ",
            $($condition)*
        )
    };
}

pub(crate) struct LeaseFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) include_ended: bool,
}

impl Job for LeaseId {
    type Kind = ();
    type Id = Self;
    type Outcome = Lease;

    fn kind(&self) {}

    fn id(&self) -> Self {
        *self
    }

    async fn run(connection: &mut PgConnection, ids: &[Self], _: Mode) -> Result<Outcomes<Self>> {
        let select = sqlx::query_as::<_, Lease>(select_leases!("l.id = ANY($1)")).bind(ids);
        Ok(select.fetch_all(connection).await?.into_iter().map(|lease| (lease.id, lease)).collect())
    }
}

/// Those of a tenant's request ids that have a lease.
pub(super) async fn used_request_ids(
    tx: &mut PgConnection,
    tenant: &str,
    ids: Vec<&str>,
) -> Result<Vec<String>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    // As `= ANY`, a plan made while the table was small would read all of the tenant's.
    let select = sqlx::query_scalar(
        "SELECT wanted FROM unnest($2) wanted
         WHERE (SELECT true FROM leases WHERE tenant = $1 AND request_id = wanted)",
    );
    Ok(select.bind(tenant).bind(ids).fetch_all(tx).await?)
}

impl Store {
    pub(crate) async fn lease(&self, id: LeaseId) -> Result<Option<Lease>> {
        self.batchers.leases.read(id).await
    }

    pub(crate) async fn lease_for_request(&self, tenant: &str, id: &str) -> Result<Option<Lease>> {
        let select = sqlx::query_as(select_leases!("l.tenant = $1 AND l.request_id = $2"));
        promptly(select.bind(tenant).bind(id).fetch_optional(&self.pool)).await
    }

    pub(crate) async fn list_leases(
        &self,
        filter: LeaseFilter,
        page: Page<LeaseId>,
    ) -> Result<Listing<Lease>> {
        let index = match &filter {
            LeaseFilter { holder: Some(_), .. } => "holder",
            LeaseFilter { labels, .. }
                if !labels.is_empty() && !self.has_migration_step("lease_labels").await? =>
            {
                "label"
            }
            LeaseFilter { environment: Some(_), .. } => "environment",
            LeaseFilter { tenant: Some(_), .. } => "tenant",
            _ => "state",
        };
        let select = sqlx::query_as(select_leases!(
            "l.id = ANY(ARRAY(",
            include_str!("list_leases.sql"),
            ")) ORDER BY l.id DESC"
        ))
        .bind(page.after)
        .bind(page.limit())
        .bind(filter.include_ended)
        .bind(filter.tenant)
        .bind(filter.environment)
        .bind(filter.holder)
        .bind(Json(filter.labels))
        .bind(index);
        Ok(Listing::new(select.fetch_all(&self.pool).await?, &page, |lease: &Lease| lease.id))
    }

    /// Renews a lease unless it has ended, is at its end of life, or is another tenant's.
    ///
    /// Expiry updates the same row, so one of the two wins whole. While a lease is acquiring its
    /// TTL has not begun to run, and only the TTL's length can change.
    pub(crate) async fn renew_lease(
        &self,
        tenant: Option<&str>,
        id: LeaseId,
        ttl: Option<Duration>,
    ) -> Result<Option<Lease>> {
        let renew = sqlx::query_as(concat!(
            "WITH l AS (
                UPDATE leases SET ttl = coalesce($3, ttl), expires_at = CASE state
                    WHEN 'active' THEN least(now() + coalesce($3, ttl), max_expires_at)
                    ELSE expires_at
                END
                WHERE id = $1 AND tenant = coalesce($2, tenant)
                    AND ended_at IS NULL AND max_expires_at > now()
                RETURNING *
            )
            SELECT",
            lease_columns!(),
            "FROM l JOIN resources r ON r.id = l.sandbox_id"
        ));
        Ok(renew.bind(id).bind(tenant).bind(ttl).fetch_optional(&self.reserve).await?)
    }

    pub(crate) async fn note_recovery(&self, id: LeaseId) -> Result<Written> {
        let note = sqlx::query(
            "WITH l AS (
                UPDATE leases SET recovered_at = now() WHERE id = $1 AND state <> 'ended' RETURNING *
            )
            INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
            SELECT 'sandbox_recovered', 'system', 'recent writes may have been lost',
                tenant, environment, id, sandbox_id FROM l",
        );
        Ok(note.bind(id).execute(&self.pool).await?.into())
    }

    pub(crate) async fn note_access(
        &self,
        actor: &str,
        id: LeaseId,
        ttl: Duration,
    ) -> Result<Written> {
        let note = sqlx::query(
            "INSERT INTO new_events (type, actor, reason, tenant, environment, lease_id, resource_id)
             SELECT 'access_granted', $1, 'by SSH, for ' || $3, tenant, environment, id, sandbox_id
             FROM leases WHERE id = $2 AND state = 'active'",
        );
        let ttl = humantime::format_duration(ttl).to_string();
        Ok(note.bind(actor).bind(id).bind(ttl).execute(&self.pool).await?.into())
    }
}
