//! Formats output. Results go to standard output, and notes to standard error.
//!
//! Text that users or providers wrote is escaped, so that it cannot drive the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use leasehold_client::v1::{self, ErrorReason};
use leasehold_transport::json::from_struct;
use prost::Name;
use prost_reflect::{DescriptorPool, DynamicMessage, ReflectMessage};
use serde_json::Value;

/// The same exit codes as `docker run` and shells use.
const OUR_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const BROKEN_PIPE: u8 = 141;

pub(crate) static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(v1::FILE_DESCRIPTOR_SET).expect("the descriptors are compiled in")
});

/// Prints a text and a newline, or nothing for an empty text.
pub(crate) fn print(text: &str) -> io::Result<()> {
    if text.is_empty() { Ok(()) } else { writeln!(io::stdout(), "{text}") }
}

pub(crate) fn note(message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(escape).collect();
    writeln!(io::stderr(), "leasehold: {}", lines.join("\n")).ok();
}

/// Prints the error. Commands that pass on a sandbox command's exit code fail with reserved codes.
pub(crate) fn report_failure(error: &anyhow::Error, forwards_exit_code: bool) -> ExitCode {
    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
        return BROKEN_PIPE.into();
    }
    note(format_args!("{error:#}"));
    match error.downcast_ref().and_then(leasehold_client::Error::reason) {
        _ if !forwards_exit_code => ExitCode::FAILURE,
        Some(ErrorReason::ProgramNotFound) => NOT_FOUND.into(),
        Some(ErrorReason::ProgramNotExecutable) => NOT_EXECUTABLE.into(),
        _ => OUR_FAILURE.into(),
    }
}

pub(crate) fn exit_code(is_success: bool) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub(crate) fn escape(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_unsafe = |c: char| c.is_control() || reorders(c);
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// Quotes a word so that it can be pasted into a shell.
pub(crate) fn quote(word: impl Display) -> String {
    let word = word.to_string();
    shlex::try_quote(&word).map_or_else(|_| word.clone(), Into::into)
}

pub(crate) fn dynamic<T: Name>(message: &T) -> Result<DynamicMessage> {
    let descriptor =
        DESCRIPTORS.get_message_by_name(&T::full_name()).context("an unknown message")?;
    Ok(DynamicMessage::decode(descriptor, message.encode_to_vec().as_slice())?)
}

pub(crate) fn json(message: &impl Name) -> Result<String> {
    let text = serde_json::to_string_pretty(&dynamic(message)?)?;
    Ok(text.split('\n').map(without_fraction).collect::<Vec<_>>().join("\n"))
}

/// Prints `1.0` as `1`, since protobuf stores a config's numbers as doubles. In indented JSON, only a
/// number can end a line with `.0`.
fn without_fraction(line: &str) -> String {
    let (value, comma) = line.strip_suffix(',').map_or((line, ""), |value| (value, ","));
    format!("{}{comma}", value.strip_suffix(".0").unwrap_or(value))
}

pub(crate) fn json_line(message: &impl Name) -> Result<String> {
    Ok(serde_json::to_string(&dynamic(message)?)?)
}

/// Every field that is set, one to a line.
pub(crate) fn details(message: &Option<impl Name>) -> String {
    details_with(message, [])
}

/// The same, and then `more`.
pub(crate) fn details_with(
    message: &Option<impl Name>,
    more: impl IntoIterator<Item = [String; 2]>,
) -> String {
    let mut rows = Vec::new();
    if let Some(Ok(message)) = message.as_ref().map(dynamic) {
        add_fields(&message, &mut rows);
    }
    rows.extend(more);
    columns(rows)
}

fn add_fields(message: &DynamicMessage, rows: &mut Vec<[String; 2]>) {
    let as_json = serde_json::to_value(message).unwrap_or_default();
    for (field, value) in message.fields() {
        let text = match (value.as_message(), &as_json[field.json_name()], field.kind().as_enum()) {
            (Some(inner), ..) if field.name() == "spec" => {
                add_fields(inner, rows);
                continue;
            }
            (_, Value::Object(settings), _) if field.name() == "settings" => {
                let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
                rows.extend(settings.iter().map(|(name, value)| [name.clone(), text(value)]));
                continue;
            }
            (Some(inner), ..) if inner.descriptor().full_name() == "google.protobuf.Struct" => {
                Value::from(from_struct(inner.transcode_to().unwrap_or_default())).to_string()
            }
            (_, Value::String(name), Some(of)) => without_prefix(name, of.default_value().name()),
            (_, Value::String(text), _) => text.clone(),
            (_, other, _) => other.to_string(),
        };
        rows.push([field.name().to_owned(), text]);
    }
}

fn without_prefix(name: &str, unspecified: &str) -> String {
    name.trim_start_matches(unspecified.trim_end_matches("UNSPECIFIED"))
        .trim_end_matches("UNSPECIFIED")
        .to_owned()
}

/// An enum's value without its prefix, as in `PENDING_CLEANUP`. Empty if it is unspecified.
pub(crate) fn name<E: Default>(value: E, as_str_name: fn(&E) -> &'static str) -> String {
    without_prefix(as_str_name(&value), as_str_name(&E::default()))
}

pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns(std::iter::once(header.map(String::from)).chain(rows))
}

fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    for row in rows {
        table.add_row(row.map(|cell| if cell.is_empty() { "-".into() } else { escape(&cell) }));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// With two places, or with more for an amount that those would hide.
pub(crate) fn money(amount: f64) -> String {
    format!("{amount:.*}", if amount > 0.0 && amount < 0.1 { 6 } else { 2 })
}

/// A time as seen from now, such as `in 14m` or `3h ago`.
pub(crate) fn when(time: Option<prost_types::Timestamp>) -> String {
    match time.and_then(|time| SystemTime::try_from(time).ok()).map(|time| time.elapsed()) {
        None => String::new(),
        Some(Ok(past)) if past.as_secs() > 0 => format!("{} ago", roughly(past)),
        Some(Err(future)) if future.duration().as_secs() > 0 => {
            format!("in {}", roughly(future.duration()))
        }
        Some(_) => "now".into(),
    }
}

fn roughly(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(24 * 60 * 60, 'd'), (60 * 60, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_configs_whole_numbers_are_shown_whole() {
        let written = r#"{"cpu":0.5,"image":"app:1.0","ports":[80,443],"user":1000}"#;
        let config = leasehold_transport::json::to_struct(serde_json::from_str(written).unwrap());
        let spec = v1::EnvironmentSpec { config: Some(config), ..Default::default() };
        let printed: Value = serde_json::from_str(&json(&spec).unwrap()).unwrap();
        assert_eq!(printed["config"], serde_json::from_str::<Value>(written).unwrap());
        assert_eq!(details(&Some(spec)), format!("config  {written}"));
    }

    #[test]
    fn a_table_shows_control_characters_instead_of_obeying_them() {
        let rows = [["a\n\x1b[2Jb\u{202e}".to_owned(), String::new()]];
        assert_eq!(
            table(["HOLDER", "KEY"], rows),
            "HOLDER                 KEY\na\\n\\u{1b}[2Jb\\u{202e}  -"
        );
    }
}
