//! Which part of a period is read from totals, and which from spans.

use time::{Duration, OffsetDateTime};

use crate::states::BudgetPeriod;
use crate::store::usage::{Clock, Grouping, Period};

/// Totals are kept by the bucket, so a period's ragged ends need their spans. Where those have been pruned,
/// the end moves out to its bucket's.
pub(crate) fn period(
    (start, end): (Option<OffsetDateTime>, Option<OffsetDateTime>),
    grouping: &Grouping,
    Clock { now, pruned_until }: Clock,
) -> Period {
    let bucket = grouping.bucket().whole_seconds();
    let floor = |it: OffsetDateTime| {
        it.truncate_to_second() - Duration::seconds(it.unix_timestamp() % bucket)
    };
    let ceil =
        |it: OffsetDateTime| if floor(it) == it { it } else { floor(it) + grouping.bucket() };
    let mut end = end.map_or(now, |it| it.min(now));
    let mut start = start.unwrap_or(OffsetDateTime::UNIX_EPOCH).min(end);
    if *grouping == Grouping::Step(Duration::MINUTE) {
        let start = start.max(pruned_until).min(end);
        return Period { start, totals: end..end, end };
    }
    if start < pruned_until && start < end {
        start = floor(start);
        if floor(end) < pruned_until {
            end = ceil(end).min(now);
        }
    }
    // The last bucket has nothing that is later than now.
    let first = ceil(start).min(end);
    Period { start, totals: first..if end == now { end } else { floor(end).max(first) }, end }
}

pub(crate) fn start_of(period: BudgetPeriod, now: OffsetDateTime) -> OffsetDateTime {
    let days = match period {
        BudgetPeriod::Day => 0,
        BudgetPeriod::Month => now.day() - 1,
    };
    now.truncate_to_day() - Duration::days(days.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_are_exact_until_their_spans_are_pruned() {
        let at = |minutes| OffsetDateTime::UNIX_EPOCH + Duration::minutes(minutes);
        for (asked, pruned_until, expected) in [
            ((70, 250), 0, [70, 120, 240, 250]),
            ((70, 80), 65, [70, 80, 80, 80]),
            ((70, 999), 0, [70, 120, 610, 610]),
            ((605, 999), 0, [605, 610, 610, 610]),
            ((70, 250), 100, [60, 60, 240, 250]),
            ((70, 250), 245, [60, 60, 300, 300]),
            ((605, 608), 607, [600, 600, 610, 610]),
            ((700, 800), 0, [610; 4]),
        ] {
            let clock = Clock { now: at(610), pruned_until: at(pruned_until) };
            let Period { start, totals, end } =
                period((Some(at(asked.0)), Some(at(asked.1))), &Grouping::Tenant, clock);
            assert_eq!([start, totals.start, totals.end, end], expected.map(at), "{asked:?}");
        }
    }

    #[test]
    fn a_budgets_period_begins_at_midnight() {
        let at = |days, hours| {
            OffsetDateTime::UNIX_EPOCH + Duration::days(days) + Duration::hours(hours)
        };
        assert_eq!(start_of(BudgetPeriod::Day, at(40, 23)), at(40, 0));
        assert_eq!(start_of(BudgetPeriod::Month, at(40, 23)), at(31, 0));
    }
}
