//! The event log: writing the events that no trigger writes, ordering them, and reading them.

use sqlx::{PgConnection, query_file, query_file_as, query_file_scalar};
use time::OffsetDateTime;

use super::paging::{Listing, Page};
use super::{BATCH, Result, Store};
use crate::ids::{LeaseId, ResourceId};

/// More than a [`BATCH`], since nobody but another reader of the log waits for these rows.
const MOVED_AT_ONCE: i64 = 2000;

pub(crate) struct Event {
    pub(crate) position: i64,
    pub(crate) created_at: OffsetDateTime,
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
    pub(super) async fn record(self, tx: &mut PgConnection) -> Result<()> {
        let Self { kind, actor, reason, tenant, environment, subject } = self;
        query_file!("queries/events/insert.sql", kind, actor, reason, tenant, environment, subject)
            .execute(tx)
            .await?;
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct EventFilter {
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) lease: Option<LeaseId>,
    pub(crate) resource: Option<ResourceId>,
    pub(crate) kinds: Vec<String>,
    pub(crate) since: Option<OffsetDateTime>,
}

impl EventFilter {
    /// The index of the filter that usually matches least.
    fn index(&self) -> &'static str {
        match self {
            Self { lease: Some(_), .. } => "lease",
            Self { resource: Some(_), .. } => "resource",
            Self { kinds, .. } if !kinds.is_empty() => "type",
            Self { environment: Some(_), .. } => "environment",
            Self { tenant: Some(_), .. } => "tenant",
            _ => "position",
        }
    }
}

impl Store {
    /// Much quicker than to find nothing to do.
    pub(crate) async fn has_new_events_or_counts(&self) -> Result<bool> {
        Ok(query_file_scalar!("queries/events/has_new.sql").fetch_one(&self.pool).await?)
    }

    /// Moves committed events to the log, and returns its last position.
    pub(crate) async fn sequence_events(&self) -> Result<i64> {
        let mut connection = self.pool.acquire().await?;
        // Bounded, so that a reader is not held up for as long as writers keep writing.
        for _ in 0..50 {
            let query = query_file_scalar!("queries/events/sequence.sql", MOVED_AT_ONCE);
            if query.fetch_one(&mut *connection).await? < MOVED_AT_ONCE {
                break;
            }
        }
        Ok(query_file_scalar!("queries/events/head.sql").fetch_one(&mut *connection).await?)
    }

    /// Why a template was sent to cleanup. Its row may have moved on, but the log remembers.
    pub(crate) async fn first_cleanup_reason(&self, template: ResourceId) -> Result<String> {
        self.sequence_events().await?;
        let query = query_file_scalar!("queries/events/first_cleanup_reason.sql", template.0);
        Ok(query.fetch_optional(&self.pool).await?.unwrap_or_default())
    }

    pub(crate) async fn list_events(
        &self,
        filter: &EventFilter,
        page: Page<i64>,
    ) -> Result<Listing<Event>> {
        self.sequence_events().await?;
        let query = query_file_as!(
            Event,
            "queries/events/list_newest_first.sql",
            0,
            page.after.unwrap_or(i64::MAX),
            page.limit(),
            filter.tenant,
            filter.environment,
            filter.lease as _,
            filter.resource as _,
            &filter.kinds,
            filter.since,
            filter.index(),
        );
        Ok(page.of(query.fetch_all(&self.pool).await?))
    }

    /// The next events after `cursor`, oldest first. Moves `cursor` past all that it looked at.
    pub(crate) async fn events_after(
        &self,
        filter: &EventFilter,
        cursor: &mut i64,
    ) -> Result<Vec<Event>> {
        let head = self.sequence_events().await?;
        let query = query_file_as!(
            Event,
            "queries/events/list_oldest_first.sql",
            *cursor,
            head + 1,
            BATCH,
            filter.tenant,
            filter.environment,
            filter.lease as _,
            filter.resource as _,
            &filter.kinds,
            filter.since,
            filter.index(),
        );
        let events = query.fetch_all(&self.pool).await?;
        *cursor = events.get(BATCH as usize - 1).map_or(head, |last| last.position);
        Ok(events)
    }

    /// Notes how far the log has come by now, so that a search by time knows where to stop.
    pub(crate) async fn mark_events(&self) -> Result<()> {
        query_file!("queries/events/mark.sql").execute(&self.pool).await?;
        Ok(())
    }
}
