//! Reads from Postgres's log, as `auto_explain` writes it, how much each statement read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use leasehold_postgres::Postgres;
use serde_json::Value;

pub(super) const SETTINGS: [&str; 6] = [
    "shared_preload_libraries=auto_explain",
    "auto_explain.log_analyze=on",
    "auto_explain.log_buffers=on",
    "auto_explain.log_timing=off",
    "auto_explain.log_nested_statements=on",
    "auto_explain.log_format=json",
];

pub(super) struct Log {
    file: File,
    /// The indexes that any statement has read.
    pub(super) indexes: BTreeSet<String>,
}

impl Log {
    pub(super) fn from_now(postgres: &Postgres) -> Self {
        let mut file = File::open(postgres.private_dirs()[0].join("postgres.log")).unwrap();
        file.seek(SeekFrom::End(0)).unwrap();
        Self { file, indexes: BTreeSet::new() }
    }

    /// The statements since the last call that read over `limit` rows in one scan, each with that scan.
    pub(super) fn over(&mut self, limit: u64) -> BTreeMap<String, String> {
        let (mut text, mut found) = (String::new(), BTreeMap::new());
        self.file.read_to_string(&mut text).unwrap();
        let entries = text.split(" plan:\n").skip(1).filter_map(|entry| {
            serde_json::Deserializer::from_str(entry).into_iter::<Value>().next()?.ok()
        });
        let entries = Vec::from_iter(entries);
        assert!(!entries.is_empty(), "no plan was logged");
        for entry in entries {
            let mut nodes = vec![&entry["Plan"]];
            while let Some(node) = nodes.pop() {
                nodes.extend(node["Plans"].as_array().into_iter().flatten());
                let (kind, index) = (&node["Node Type"], node["Index Name"].as_str());
                let Some(source) = index.or(node["Relation Name"].as_str()) else { continue };
                if node["Actual Loops"] != 0 {
                    self.indexes.extend(index.map(Into::into));
                }
                let rows = rows_read(node);
                if rows > limit && kind != "ModifyTable" {
                    let statement = entry["Query Text"].as_str().unwrap_or_default().to_owned();
                    found.insert(statement, format!("{kind} of {source} read {rows} rows"));
                }
            }
        }
        found
    }
}

/// A scan does not count the index entries that its own condition rejects, but they show as pages.
fn rows_read(node: &Value) -> u64 {
    let number = |name: &str| node[name].as_f64().unwrap_or_default();
    let rows = (number("Actual Rows") + number("Rows Removed by Filter")) * number("Actual Loops");
    let pages = number("Shared Hit Blocks") + number("Shared Read Blocks");
    // A subquery's pages count for the scan that first needs its answer.
    let has_subquery = !node["Plans"].is_null() || node["Index Cond"].to_string().contains("ANY");
    rows.max(if has_subquery { 0.0 } else { pages - 8.0 * (rows + number("Actual Loops")) }) as u64
}
