//! Times and durations, between the database's form and protobuf's.

use std::time::Duration;

use prost_types::Timestamp;
use time::OffsetDateTime;

/// No duration is longer, so that sums of times cannot overflow.
pub(crate) const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);

/// Postgres has no nanoseconds, and sqlx refuses to round them away. This also caps at [`LONGEST`].
pub(crate) fn whole_millis(duration: Duration) -> Duration {
    Duration::from_millis(duration.min(LONGEST).as_millis() as u64)
}

pub(crate) fn encode(time: OffsetDateTime) -> Timestamp {
    Timestamp { seconds: time.unix_timestamp(), nanos: time.nanosecond() as i32 }
}

/// `None` for a time that is malformed, or outside the years 1970 to 9999.
pub(crate) fn decode(timestamp: Timestamp) -> Option<OffsetDateTime> {
    let time = OffsetDateTime::from_unix_timestamp(timestamp.seconds)
        .ok()
        .filter(|_| timestamp.seconds >= 0)?;
    time.replace_nanosecond(timestamp.nanos.try_into().ok()?).ok()
}

/// `None` for a negative one. prost's own conversion can overflow on those.
pub(crate) fn decode_duration(duration: prost_types::Duration) -> Option<Duration> {
    let seconds = Duration::from_secs(duration.seconds.try_into().ok()?);
    Some(whole_millis(
        seconds.saturating_add(Duration::from_nanos(duration.nanos.try_into().ok()?)),
    ))
}
