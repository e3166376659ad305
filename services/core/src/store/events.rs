//! The event log: writing the events that no trigger writes, ordering them, and reading them.

use sqlx::{AssertSqlSafe, PgExecutor};
use time::OffsetDateTime;

use super::paging::{Listing, Page};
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

#[derive(Clone, Copy)]
enum Order {
    OldestFirst,
    NewestFirst,
}

impl Store {
    /// Moves committed events to the log, and returns its last position.
    ///
    /// The lock on `event_head` is held until commit, so positions become visible in order. Those who
    /// do this at once take turns, or they could lock the same events in different orders.
    pub(crate) async fn sequence_events(&self) -> Result<i64> {
        let mut connection = self.pool.acquire().await?;
        // Bounded, so that a reader is not held up for as long as writers keep writing.
        for _ in 0..50 {
            let sequence = sqlx::query_scalar::<_, i64>(
                "WITH batch AS MATERIALIZED (
                    SELECT count(*), min(id), max(id), pg_advisory_xact_lock(hashtextextended('events', 0))
                    FROM (SELECT id FROM new_events ORDER BY id LIMIT (SELECT $1)) oldest
                ), moved AS (
                    DELETE FROM new_events WHERE id BETWEEN (SELECT min FROM batch) AND (SELECT max FROM batch)
                    RETURNING *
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
             WHERE indexed_by('events_of_resource', position) AND resource_id = $1 AND type = 'template_pending_cleanup'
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
        let range = (0, page.after.unwrap_or(i64::MAX));
        let events = self.events_between(filter, range, Order::NewestFirst, page.limit()).await?;
        Ok(Listing::new(events, &page, |event| event.position))
    }

    /// The next events after `cursor`, oldest first. Moves `cursor` past all that it looked at.
    pub(crate) async fn events_after(
        &self,
        filter: &EventFilter,
        cursor: &mut i64,
    ) -> Result<Vec<Event>> {
        let head = self.sequence_events().await?;
        let range = (*cursor, head + 1);
        let events = self.events_between(filter, range, Order::OldestFirst, BATCH).await?;
        *cursor = events.get(BATCH as usize - 1).map_or(head, |last| last.position);
        Ok(events)
    }

    /// Neither end is included.
    async fn events_between(
        &self,
        filter: &EventFilter,
        (after, before): (i64, i64),
        order: Order,
        limit: i64,
    ) -> Result<Vec<Event>> {
        let index = match filter {
            EventFilter { lease: Some(_), .. } => "lease",
            EventFilter { resource: Some(_), .. } => "resource",
            EventFilter { kinds, .. } if !kinds.is_empty() => "type",
            EventFilter { environment: Some(_), .. } => "environment",
            EventFilter { tenant: Some(_), .. } => "tenant",
            _ => "position",
        };
        let order = match order {
            Order::OldestFirst => "ASC",
            Order::NewestFirst => "DESC",
        };
        let select =
            sqlx::query_as(AssertSqlSafe(format!(include_str!("list_events.sql"), order = order)))
                .bind(after)
                .bind(before)
                .bind(limit)
                .bind(&filter.tenant)
                .bind(&filter.environment)
                .bind(filter.lease)
                .bind(filter.resource)
                .bind(&filter.kinds)
                .bind(filter.since)
                .bind(index);
        Ok(select.fetch_all(&self.pool).await?)
    }

    /// Notes how far the log has come by now, so that a search by time knows where to stop.
    pub(crate) async fn mark_events(&self) -> Result<()> {
        let mark = "INSERT INTO event_marks SELECT position FROM event_head ON CONFLICT DO NOTHING";
        sqlx::query(mark).execute(&self.pool).await?;
        Ok(())
    }
}
