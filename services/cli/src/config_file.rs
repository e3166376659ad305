//! Reads files that people write, as their editors save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};

const MAX_LEN: u64 = 1024 * 1024;

/// Reads a provider's config. The extension gives the format; without one it is found by trying.
/// `None` if the file says nothing, which `{}` does not count as.
pub(crate) fn read(path: &Path) -> Result<Option<Map<String, Value>>> {
    let extension = path.extension().and_then(|it| it.to_str()).map(str::to_ascii_lowercase);
    parse(&read_text(path)?, extension.as_deref())
        .with_context(|| format!("cannot read the config {}", path.display()))
}

/// Reads UTF-8, or UTF-16 with a byte order mark. The path `-` is standard input.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(MAX_LEN + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_LEN {
            bail!("it is larger than 1 MiB");
        }
        decode(&bytes).context("it is not text; save it as UTF-8")
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
        }
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

fn parse(text: &str, extension: Option<&str>) -> Result<Option<Map<String, Value>>> {
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    let value = match extension {
        _ if text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#')) => {
            Value::Null
        }
        Some("json") => from_json(text)?,
        Some("toml") => from_toml(text)?,
        Some("yaml" | "yml") => from_yaml(text)?,
        _ if text.trim_start().starts_with('{') => from_json(text)?,
        _ => from_toml(text).or_else(|as_toml| match from_yaml(text) {
            Ok(object @ Value::Object(_)) => Ok(object),
            _ => Err(as_toml.context(
                "it is not JSON, TOML or YAML; name it .json, .toml or .yaml to be told why",
            )),
        })?,
    };
    match value {
        Value::Null => Ok(None),
        Value::Object(object) => Ok(Some(object)),
        _ => bail!("it must be a set of keys and values"),
    }
}

fn from_json(text: &str) -> Result<Value> {
    serde_json::from_str(text).context("it is not valid JSON")
}

fn from_yaml(text: &str) -> Result<Value> {
    serde_saphyr::from_str(text).map_err(|error| anyhow!("it is not valid YAML: {error}"))
}

fn from_toml(text: &str) -> Result<Value> {
    // Serde would turn a date into an object with a private key.
    fn convert(value: toml::Value) -> Result<Value> {
        Ok(match value {
            toml::Value::Datetime(time) => time.to_string().into(),
            toml::Value::Array(items) => items.into_iter().map(convert).collect::<Result<_>>()?,
            toml::Value::Table(table) => Value::Object(
                table
                    .into_iter()
                    .map(|(key, item)| Ok((key, convert(item)?)))
                    .collect::<Result<_>>()?,
            ),
            scalar => serde_json::to_value(scalar)?,
        })
    }
    convert(toml::Value::Table(text.parse().context("it is not valid TOML")?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SAMPLES: [(&str, &str); 3] = [
        ("json", "{\n  \"image\": \"café\",\n  \"limits\": {\"cpu\": 2}\n}\n"),
        ("toml", "# note\nimage = \"café\"\n[limits]\ncpu = 2\n"),
        ("yaml", "# note\nimage: café\nlimits:\n  cpu: 2\n"),
    ];

    #[test]
    fn each_format_reads_the_same_however_it_was_saved_or_named() {
        for (extension, text) in SAMPLES {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
                for extension in [Some(extension), None] {
                    let config = parse(&decode(bytes).unwrap(), extension).unwrap().unwrap();
                    assert_eq!(Value::from(config), json!({"image": "café", "limits": {"cpu": 2}}));
                }
            }
        }
    }

    #[test]
    fn a_file_with_nothing_in_it_is_told_from_the_empty_config() {
        for (text, extension) in [("", "json"), ("# none\n", "toml"), ("# none\n", "yaml")] {
            assert_eq!(parse(text, Some(extension)).unwrap(), None);
        }
        assert_eq!(parse("{}", None).unwrap(), Some(Map::new()));
    }

    #[test]
    fn a_fault_is_reported_with_its_line() {
        for (text, extension) in
            [("{\n\"a\": }", "json"), ("a = 1\nb =", "toml"), ("a: 1\na: 2", "yaml")]
        {
            let error = format!("{:#}", parse(text, Some(extension)).unwrap_err());
            assert!(error.contains("line 2"), "{error}");
        }
    }
}
