//! A report of usage as CSV, for `leasehold usage --csv` and the console.

use leasehold_client::v1::{GetUsageResponse, Usage, UsageAmounts, UsageRow};

const AMOUNTS: [&str; 4] = ["sandbox_seconds", "cpu_seconds", "gib_seconds", "cost"];

/// Seconds, CPU-seconds, GiB-seconds and cost: in all, and then of leased, idle and owed time.
pub fn usage_amounts(usage: Option<Usage>) -> [[f64; 4]; 4] {
    let Usage { leased, idle, owed } = usage.unwrap_or_default();
    let [leased, idle, owed] = [leased, idle, owed].map(|phase| {
        let UsageAmounts { sandbox_seconds, cpu_seconds, gib_seconds, cost } =
            phase.unwrap_or_default();
        [sandbox_seconds, cpu_seconds, gib_seconds, cost]
    });
    [std::array::from_fn(|it| leased[it] + idle[it] + owed[it]), leased, idle, owed]
}

/// What to call a row, beside its tenant.
pub fn usage_name(row: &UsageRow) -> String {
    match row.start_time {
        Some(time) => time.to_string(),
        None if row.tenant.is_empty() => "(orphans)".into(),
        None => row.name.clone(),
    }
}

/// A line for each row, and one with no tenant and no name for the rest, so that they add up to the total.
pub fn usage_csv(group_by: &str, report: &GetUsageResponse) -> csv::Result<String> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    let by = if matches!(group_by, "" | "tenant") { "name" } else { group_by };
    let amounts =
        ["", "leased_", "idle_", "owed_"].map(|phase| AMOUNTS.map(|it| format!("{phase}{it}")));
    csv.write_record(["tenant".into(), as_text(by)].iter().chain(amounts.as_flattened()))?;

    let rows = report.rows.iter().map(|it| (&*it.tenant, as_text(&usage_name(it)), it.usage));
    let rest = if group_by.is_empty() { report.total } else { report.rest };
    for (tenant, name, usage) in rows.chain(rest.map(|it| ("", String::new(), Some(it)))) {
        let number =
            |it: &f64| format!("{it:.9}").trim_end_matches('0').trim_end_matches('.').to_owned();
        let amounts = usage_amounts(usage);
        csv.write_record(
            [tenant.into(), name].into_iter().chain(amounts.as_flattened().iter().map(number)),
        )?;
    }
    csv.flush()?;
    Ok(String::from_utf8_lossy(csv.get_ref()).into())
}

/// A spreadsheet runs a cell that begins as a formula does, unless an apostrophe comes first. Some split
/// cells at a semicolon or a tab, so a formula after one of those gets it too.
fn as_text(text: &str) -> String {
    let is_formula = |it: &str| {
        it.trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@'])
    };
    let pieces = text.split_inclusive([';', '\t', '\r', '\n']);
    pieces.flat_map(|it| [if is_formula(it) { "'" } else { "" }, it]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula() {
        for (text, cell) in
            [("run-1", "run-1"), ("=1+1", "'=1+1"), (" @a", "' @a"), ("a;=b\n-c", "a;'=b\n'-c")]
        {
            assert_eq!(as_text(text), cell);
        }
    }
}
