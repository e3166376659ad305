//! Times, between the database's form and protobuf's.

use prost_types::Timestamp;
use time::OffsetDateTime;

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
