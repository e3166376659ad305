//! Checks of requests' fields, and the limits on them. An error names the field, says what would be
//! right, and never repeats a value that might be a secret.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use prost_types::FieldMask;

use crate::error::{Error, Result};
use crate::timestamps::decode_duration;

const MAX_NAME_LEN: usize = 63;
const MAX_TEXT_LEN: usize = 256;
const MAX_NOTE_LEN: usize = 1024;
const MAX_MAP_ENTRIES: usize = 64;

/// Enough of a value to recognize it by.
fn quoted(value: &str) -> String {
    format!("{:?}", value.chars().take(80).collect::<String>())
}

pub(super) fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(field, "is required"))
}

pub(super) fn optional_id<T: FromStr>(field: &str, value: &str) -> Result<Option<T>> {
    let malformed = |_| {
        Error::invalid(field, format!("must be a UUID as Leasehold gave it, not {}", quoted(value)))
    };
    (!value.is_empty()).then(|| value.parse().map_err(malformed)).transpose()
}

/// The id of what a call is about, which is also noted in the call's span.
pub(super) fn id<T: FromStr>(field: &str, value: &str) -> Result<T> {
    let id = required(field, optional_id(field, value)?)?;
    tracing::Span::current().record("id", value);
    Ok(id)
}

pub(super) fn optional_name(field: &str, value: &str) -> Result<Option<String>> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    match value {
        "" => Ok(None),
        _ if value.len() <= MAX_NAME_LEN
            && value.starts_with(is_plain)
            && value.chars().all(|c| is_plain(c) || "-_.".contains(c)) =>
        {
            Ok(Some(value.to_owned()))
        }
        _ => Err(Error::invalid(
            field,
            format!(
                "must be up to {MAX_NAME_LEN} of a-z, 0-9, '-', '_' and '.', starting with a letter or a digit, not {}",
                quoted(value)
            ),
        )),
    }
}

pub(super) fn name(field: &str, value: &str) -> Result<String> {
    required(field, optional_name(field, value)?)
}

pub(super) fn bounded(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.len() > limit {
        Err(Error::invalid(field, format!("has {} bytes; the most is {limit}", value.len())))
    } else if value.contains('\0') {
        Err(Error::invalid(field, "must not contain a NUL character"))
    } else {
        Ok(())
    }
}

/// A caller's own short text, such as a holder.
pub(super) fn text(field: &str, value: &str) -> Result<Option<String>> {
    bounded(field, value, MAX_TEXT_LEN)?;
    Ok(Some(value.to_owned()).filter(|value| !value.is_empty()))
}

/// A sentence or two for people, such as a reason.
pub(super) fn note(field: &str, value: &str) -> Result<Option<String>> {
    bounded(field, value, MAX_NOTE_LEN)?;
    Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()))
}

/// Checks the size of a map, and each entry with `check(field, key, value)`.
fn map(
    field: &str,
    entries: BTreeMap<String, String>,
    check: impl Fn(&str, &str, &str) -> Result<()>,
) -> Result<BTreeMap<String, String>> {
    if entries.len() > MAX_MAP_ENTRIES {
        return Err(Error::invalid(
            field,
            format!("has {} entries; the most is {MAX_MAP_ENTRIES}", entries.len()),
        ));
    }
    for (key, value) in &entries {
        required(&format!("a key of {field}"), text(field, key)?)?;
        check(&format!("{field}[{}]", quoted(key)), key, value)?;
    }
    Ok(entries)
}

pub(super) fn labels(labels: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    map("labels", labels, |field, _, value| bounded(field, value, MAX_TEXT_LEN))
}

/// A map to the names of secrets. A value that is no name may be the secret itself, by mistake.
pub(super) fn secret_names(
    field: &str,
    entries: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    map(field, entries, |field, _, value| {
        let unnamed = |_| {
            Error::invalid(
                field,
                "must be the name of a secret, as `leasehold secret set` stored it",
            )
        };
        name(field, value).map(drop).map_err(unnamed)
    })
}

pub(super) fn secret_env(entries: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    entries.keys().try_for_each(|key| variable("secret_env", key))?;
    secret_names("secret_env", entries)
}

/// Shells drop variables with other names, so they would reach some commands and not others.
pub(super) fn variable(field: &str, name: &str) -> Result<()> {
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_word && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Ok(());
    }
    Err(Error::invalid(
        field,
        "has a variable's name that is not letters, digits and '_', starting with no digit",
    ))
}

pub(super) fn time(
    field: &str,
    value: Option<prost_types::Timestamp>,
) -> Result<Option<time::OffsetDateTime>> {
    let decode = |it| {
        crate::timestamps::decode(it)
            .ok_or_else(|| Error::invalid(field, "must be a time from 1970 on"))
    };
    value.map(decode).transpose()
}

/// A duration of at least a millisecond, if one is given.
pub(super) fn duration(
    field: &str,
    value: Option<prost_types::Duration>,
) -> Result<Option<Duration>> {
    let positive = |value| decode_duration(value).filter(|it| !it.is_zero());
    let refusal = || Error::invalid(field, "must be at least 1ms; leave it unset for the default");
    value.map(|value| positive(value).ok_or_else(refusal)).transpose()
}

/// An enum's value. Zero means none.
pub(super) fn choice<T: TryFrom<i32>>(field: &str, number: i32) -> Result<Option<T>> {
    let unknown = |_| {
        Error::invalid(field, format!("has the value {number}, which this server does not know"))
    };
    (number != 0).then(|| T::try_from(number).map_err(unknown)).transpose()
}

/// A limit for which zero means none.
pub(super) fn quota(field: &str, value: i32) -> Result<Option<i32>> {
    match value {
        ..0 => Err(Error::invalid(field, "must not be negative; zero means no limit")),
        0 => Ok(None),
        1.. => Ok(Some(value)),
    }
}

/// A price or a budget. Within these bounds no product overflows or underflows, which Postgres would refuse.
pub(super) fn money(field: &str, value: f64) -> Result<f64> {
    match value {
        0.0 => Ok(0.0),
        1e-9..=1e12 => Ok(value),
        _ => Err(Error::invalid(
            field,
            "must be zero, or a number from 0.000000001 to 1000000000000",
        )),
    }
}

/// The fields that an update replaces. `fields` has each one's name, and whether it is set.
pub(super) fn update_mask(
    mask: Option<FieldMask>,
    fields: &[(&'static str, bool)],
) -> Result<Vec<&'static str>> {
    let paths = mask.map(|mask| mask.paths).unwrap_or_default();
    let names = || fields.iter().map(|(name, _)| *name);
    if let Some(unknown) =
        paths.iter().find(|path| *path != "*" && names().all(|name| name != *path))
    {
        let known = names().collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(
            "update_mask",
            format!("has {}; the fields are {known}", quoted(unknown)),
        ));
    }
    let is_chosen = |(name, is_set): &&(&str, bool)| match paths.as_slice() {
        [] => *is_set,
        paths => paths.iter().any(|path| path == "*" || path == name),
    };
    match fields.iter().filter(is_chosen).map(|(name, _)| *name).collect::<Vec<_>>() {
        chosen if chosen.is_empty() => {
            Err(Error::invalid("update_mask", "is empty, and no field is set; say what to change"))
        }
        chosen => Ok(chosen),
    }
}
