//! The event log: writing the events that no trigger writes, ordering them, and reading them.

use sqlx::PgExecutor;
use time::OffsetDateTime;

use super::paging::{Listing, Page, Select, SortBy};
use super::{BATCH, Store};
use crate::error::Result;
use crate::ids::{LeaseId, ResourceId};

/// More than a [`BATCH`], since nobody but another reader of the log waits for these rows.
const MOVED_AT_ONCE: i64 = 2000;

#[derive(sqlx::FromRow)]
pub(crate) struct Event {
    pub(crate) position: i64,
    pub(crate) created_at: OffsetDateTime,
    #[sqlx(rename = "type")]
    pub(crate) kind: String,
    pub(crate) actor: String,
    pub(crate) reason: String,
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) lease_id: Option<LeaseId>,
    pub(crate) resource_id: Option<ResourceId>,
    pub(crate) subject: Option<String>,
}

#[derive(Default)]
pub(super) struct NewEvent<'a> {
    pub(super) kind: &'static str,
    pub(super) actor: &'a str,
    pub(super) reason: &'a str,
    pub(super) tenant: Option<&'a str>,
    pub(super) environment: Option<&'a str>,
    pub(super) subject: Option<&'a str>,
}

impl NewEvent<'_> {
    pub(super) async fn record(self, transaction: impl PgExecutor<'_>) -> Result<()> {
        sqlx::query(
            "INSERT INTO new_events (type, actor, reason, tenant, environment, subject)
             VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(self.kind)
        .bind(self.actor)
        .bind(self.reason)
        .bind(self.tenant)
        .bind(self.environment)
        .bind(self.subject)
        .execute(transaction)
        .await?;
        Ok(())
    }
}

pub(crate) struct EventFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) lease: Option<LeaseId>,
    pub(crate) resource: Option<ResourceId>,
    pub(crate) kinds: Vec<String>,
    pub(crate) since: Option<OffsetDateTime>,
}

impl EventFilter {
    fn select(&self) -> Select {
        Select::new("SELECT * FROM events WHERE true")
            .filter("tenant =", self.tenant.as_ref())
            .filter("environment =", self.environment.as_ref())
            .filter("lease_id =", self.lease)
            .filter("resource_id =", self.resource)
            .filter("type = ANY", Some(&self.kinds).filter(|kinds| !kinds.is_empty()))
            .filter("created_at >=", self.since)
    }
}

impl Store {
    /// Moves committed events to the log, and returns its last position.
    ///
    /// The lock on `event_head` is held until commit, so positions become visible in order. Of two who
    /// do this at once, the later waits at the first event that the earlier has taken.
    pub(crate) async fn sequence_events(&self) -> Result<i64> {
        let mut connection = self.pool.acquire().await?;
        // Bounded, so that a reader is not held up for as long as writers keep writing.
        for _ in 0..50 {
            let sequence = sqlx::query_scalar::<_, i64>(
                "WITH batch AS (
                    SELECT count(*), max(id) FROM (SELECT id FROM new_events ORDER BY id LIMIT $1) oldest
                ), moved AS (
                    DELETE FROM new_events WHERE id <= (SELECT max FROM batch) RETURNING *
                ), head AS (
                    UPDATE event_head SET position = position + (SELECT count(*) FROM moved)
                    WHERE EXISTS (SELECT FROM moved)
                    RETURNING position - (SELECT count(*) FROM moved) AS before
                ), placed AS (
                    INSERT INTO events
                    SELECT (SELECT before FROM head) + row_number() OVER (ORDER BY id), created_at,
                        type, actor, reason, tenant, environment, lease_id, resource_id, subject
                    FROM moved
                )
                SELECT count FROM batch",
            );
            if sequence.bind(MOVED_AT_ONCE).fetch_one(&mut *connection).await? < MOVED_AT_ONCE {
                break;
            }
        }
        Ok(sqlx::query_scalar("SELECT position FROM event_head")
            .fetch_one(&mut *connection)
            .await?)
    }

    /// Why a template was sent to cleanup. Its row may have moved on, but the log remembers.
    pub(crate) async fn why_first_owed(&self, template: ResourceId) -> Result<String> {
        self.sequence_events().await?;
        let select = sqlx::query_scalar(
            "SELECT reason FROM events
             WHERE resource_id = $1 AND type = 'template_pending_cleanup'
             ORDER BY position LIMIT 1",
        );
        Ok(select.bind(template).fetch_optional(&self.pool).await?.unwrap_or_default())
    }

    pub(crate) async fn list_events(
        &self,
        filter: &EventFilter,
        page: Page<i64>,
    ) -> Result<Listing<Event>> {
        self.sequence_events().await?;
        let order = SortBy::Descending("position");
        filter.select().page(&self.pool, order, page, |event: &Event| event.position).await
    }

    /// The next events after `cursor`, oldest first. Moves `cursor` past all that it looked at.
    pub(crate) async fn events_after(
        &self,
        filter: &EventFilter,
        cursor: &mut i64,
    ) -> Result<Vec<Event>> {
        let head = self.sequence_events().await?;
        let page = Page { size: BATCH as usize, after: Some(*cursor) };
        let select = filter.select().filter("position <=", Some(head));
        let order = SortBy::Ascending("position");
        let listing = select.page(&self.pool, order, page, |event: &Event| event.position).await?;
        *cursor = match listing.items.last() {
            Some(last) if !listing.next_page_token.is_empty() => last.position,
            _ => head,
        };
        Ok(listing.items)
    }
}
