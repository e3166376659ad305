//! Adding up and reading usage. A trigger writes the spans: see `record_transitions` in the migrations.

use std::ops::Range;

use sqlx::{PgConnection, query_file, query_file_as, query_file_scalar};
use time::{Duration, OffsetDateTime};

use super::{Result, Store};

const MAX_SPANS: i64 = 1000;
const MAX_BUCKETS: i64 = 50_000;
/// A replica that freezes must soon lose its lock. A burst fills `new_usage` before anything can analyze it,
/// so the plan must not be the one for an empty table.
const BEGIN_ADD_UP: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '2s'; SET LOCAL enable_seqscan = off";
/// A report and its total see the same moment. One by holder can have a group for every lease.
const BEGIN_REPORT: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL work_mem = '64MB'";
/// Longer than any period.
const ONE_STEP: Duration = Duration::days(1_000_000);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Grouping {
    None,
    Tenant,
    Environment,
    /// `holder` or `label:KEY`.
    Dimension(String),
    Step(Duration),
}

impl Grouping {
    /// How long the totals are that it is read from.
    pub(crate) fn bucket(&self) -> Duration {
        if matches!(self, Self::Dimension(_)) { Duration::DAY } else { Duration::HOUR }
    }
}

pub(crate) struct Query {
    pub(crate) tenant: Option<String>,
    pub(crate) environment: Option<String>,
    pub(crate) grouping: Grouping,
    pub(crate) limit: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub(crate) now: OffsetDateTime,
    pub(crate) pruned_until: OffsetDateTime,
}

pub(crate) struct Period {
    pub(crate) start: OffsetDateTime,
    /// The part that is read from totals.
    pub(crate) totals: Range<OffsetDateTime>,
    pub(crate) end: OffsetDateTime,
}

/// For leased, idle and owed time in turn: seconds, CPU-seconds, GiB-seconds and cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage(pub(crate) [[f64; 4]; 3]);

impl Usage {
    pub(crate) fn cost(&self) -> f64 {
        self.0.iter().map(|[.., cost]| cost).sum()
    }

    fn plus(mut self, other: &[f64], sign: f64) -> Self {
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other)
            .for_each(|(own, other)| *own += sign * other);
        self
    }
}

pub(crate) struct Group {
    pub(crate) tenant: String,
    pub(crate) name: String,
    pub(crate) start: Option<OffsetDateTime>,
    pub(crate) usage: Usage,
}

pub(crate) struct Report {
    pub(crate) period: Period,
    pub(crate) groups: Vec<Group>,
    pub(crate) total: Usage,
    pub(crate) is_truncated: bool,
}

impl Report {
    /// What is in no group.
    pub(crate) fn rest(&self) -> Usage {
        self.groups.iter().fold(self.total, |rest, it| rest.plus(it.usage.0.as_flattened(), -1.0))
    }
}

impl Store {
    /// Moves one batch of new spans to the totals. Says whether more may wait.
    pub(crate) async fn add_up_usage(&self) -> Result<bool> {
        let mut tx = self.pool.begin_with(BEGIN_ADD_UP).await?;
        if query_file_scalar!("queries/usage/lock.sql").fetch_optional(&mut *tx).await?
            != Some(true)
        {
            return Ok(false);
        }
        let query = query_file_scalar!("queries/usage/add_up.sql", MAX_SPANS, MAX_BUCKETS);
        let has_more = query.fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(has_more)
    }

    /// `period` chooses the period, and how it is read with a grouping.
    pub(crate) async fn usage(
        &self,
        query: &Query,
        period: impl Fn(&Grouping, Clock) -> Period,
    ) -> Result<Report> {
        let mut tx = self.pool.begin_with(BEGIN_REPORT).await?;
        let clock = query_file_as!(Clock, "queries/usage/clock.sql").fetch_one(&mut *tx).await?;
        let period = period(&query.grouping, clock);
        let mut groups = read(&mut tx, query, &query.grouping, &period).await?;
        let is_truncated = groups.len() > query.limit;
        let sum = |all: &[Group]| {
            all.iter().fold(Usage::default(), |sum, it| sum.plus(it.usage.0.as_flattened(), 1.0))
        };
        let total = if is_truncated || matches!(query.grouping, Grouping::Dimension(_)) {
            sum(&read(&mut tx, query, &Grouping::None, &period).await?)
        } else {
            sum(&groups)
        };
        tx.commit().await?;
        groups.truncate(if query.grouping == Grouping::None { 0 } else { query.limit });
        // The latest were read first, so that those are kept.
        groups.sort_by_key(|it| it.start);
        Ok(Report { period, groups, total, is_truncated })
    }
}

async fn read(
    tx: &mut PgConnection,
    query: &Query,
    grouping: &Grouping,
    period: &Period,
) -> Result<Vec<Group>> {
    let (dimension, step) = match grouping {
        Grouping::Dimension(dimension) => (&**dimension, None),
        Grouping::Step(step) => ("", Some(*step)),
        _ => ("", None),
    };
    let rows = query_file!(
        "queries/usage/report.sql",
        period.start,
        period.totals.start,
        period.totals.end,
        period.end,
        query.tenant,
        query.environment,
        dimension,
        !matches!(grouping, Grouping::None | Grouping::Step(_)),
        *grouping == Grouping::Environment,
        step.unwrap_or(ONE_STEP).as_seconds_f64(),
        query.limit as i64 + 1,
    );
    let groups = rows.map(|row| Group {
        tenant: row.tenant,
        name: row.name,
        start: step.map(|it| {
            OffsetDateTime::UNIX_EPOCH + Duration::seconds(it.whole_seconds() * row.step)
        }),
        usage: Usage::default().plus(&row.amounts, 1.0),
    });
    Ok(groups.fetch_all(tx).await?)
}
