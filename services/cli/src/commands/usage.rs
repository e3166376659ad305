//! `leasehold usage`: shows what sandboxes have used and cost.

use std::convert::Infallible;
use std::process::ExitCode;

use anyhow::Result;
use leasehold_client::v1::{GetUsageRequest, GetUsageResponse};
use leasehold_gateway::{usage_amounts, usage_csv, usage_name};
use prost_types::Timestamp;

use crate::output::{self, money, note, table};
use crate::session::{Action, Session, call};
use crate::{filters, flags};

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// Count from this long ago, or from a date or time such as 2030-01-31, in UTC unless it says otherwise [default: the beginning]
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Count until then; a date means its start [default: now]
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<Timestamp>,
    /// What to group by: tenant, environment, holder, label:KEY, day, hour, or for up to a day, minute
    #[arg(long, value_name = "WHAT", default_value = "environment", value_parser = group)]
    by: String,
    /// Only that of this environment
    #[arg(long, value_name = "NAME")]
    env: Option<String>,
    /// Show at most this many groups, and the rest as one
    #[arg(long, value_name = "N", default_value = "5000", value_parser = clap::value_parser!(i32).range(1..=5000))]
    limit: i32,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

fn moment(text: &str) -> Result<Timestamp, String> {
    let neither = || "write it like 7d, 2030-01-31 or 2030-01-31T09:00:00+01:00".into();
    let mut completed = ["", "-01", ":00", ":00Z"]
        .into_iter()
        .filter_map(|rest| format!("{}{rest}", text.trim()).parse().ok());
    flags::ago(text).or_else(|_| completed.next().ok_or_else(neither))
}

fn group(text: &str) -> Result<String, Infallible> {
    Ok(if text == "env" { "environment" } else { text }.into())
}

impl Action for Usage {
    async fn run(self, session: &Session) -> Result<ExitCode> {
        let request = GetUsageRequest {
            tenant: session.tenant(),
            environment: self.env.clone().unwrap_or_default(),
            start_time: self.since,
            end_time: self.until,
            group_by: self.by.clone(),
            limit: self.limit,
        };
        let report = call!(session, usage.get_usage(request));
        if report.total.is_none_or(|it| usage_amounts(Some(it))[0][0] == 0.0) {
            filters::check_environment(session, self.env.as_ref()).await?;
        }
        let [start, end] = [report.start_time, report.end_time].map(Option::unwrap_or_default);
        if self.since.is_some_and(|it| it.seconds != start.seconds && it.seconds <= end.seconds)
            || self.until.is_some_and(|it| it.seconds < end.seconds)
        {
            note(format_args!(
                "that far back only totals are kept, so this is from {start} to {end}"
            ));
        }
        if report.truncated {
            note(
                "there are more groups, which are in the rest; for all of them, ask for less at a time",
            );
        }
        if self.csv {
            output::print(usage_csv(&self.by, &report)?.trim_end())?;
            return Ok(ExitCode::SUCCESS);
        }
        session.report(&report, |it| show(&self.by, it))
    }
}

fn show(by: &str, report: &GetUsageResponse) -> String {
    let row = |first: String, usage| {
        let [[_, cpu, gib, cost], [leased, ..], [idle, ..], [owed, .., owed_cost]] =
            usage_amounts(usage);
        let [leased, idle, owed, cpu, gib] =
            [leased, idle, owed, cpu, gib].map(|it| format!("{it:.*}", usize::from(it < 100.0)));
        [first, leased, idle, owed, cpu, gib, money(cost), money(owed_cost)]
    };
    let has_tenants = report.rows.iter().any(|it| it.tenant != report.rows[0].tenant);
    let rows = report.rows.iter().map(|it| match usage_name(it) {
        name if by == "day" => row(name.replace("T00:00:00Z", ""), it.usage),
        name if it.tenant.is_empty() => row(name, it.usage),
        _ if by == "tenant" => row(it.tenant.clone(), it.usage),
        name if has_tenants => row(format!("{}/{name}", it.tenant), it.usage),
        name => row(name, it.usage),
    });
    let rest = report.rest.map(|it| row("(the rest)".into(), Some(it)));
    let first = by.to_uppercase();
    let header = [
        &*first,
        "LEASED SECONDS",
        "IDLE",
        "OWED",
        "CPU-SECONDS",
        "GIB-SECONDS",
        "COST",
        "COST OF OWED",
    ];
    table(header, rows.chain(rest).chain([row("(total)".into(), report.total)]))
}
