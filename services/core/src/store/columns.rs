//! The types that `sqlx.toml` gives to columns for which sqlx has no fitting one.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehold_settings::{ImagePattern, Settings};
use sqlx::postgres::types::PgInterval;
use sqlx::types::Json;

use super::placement::Choices;

pub(super) type StringMap = Json<BTreeMap<String, String>>;
pub(super) type StoredSettings = Json<Settings>;
pub(super) type StoredChoices = Json<Choices>;
pub(super) type ImagePatterns = Json<Vec<ImagePattern>>;
pub(super) type JsonObject = Json<serde_json::Map<String, serde_json::Value>>;

/// Reads an `interval` as a `Duration`, which sqlx can only write.
#[derive(Debug, sqlx::Type)]
#[sqlx(transparent)]
pub(super) struct Interval(PgInterval);

impl From<Interval> for Duration {
    fn from(Interval(interval): Interval) -> Self {
        let days = i64::from(interval.days) + 30 * i64::from(interval.months);
        let micros = interval.microseconds.saturating_add(days.saturating_mul(86_400_000_000));
        Self::from_micros(micros.try_into().unwrap_or(0))
    }
}
