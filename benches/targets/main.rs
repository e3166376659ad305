//! Measures Leasehold against its targets, each beside a yardstick from the same run.
//!
//! `cargo bench` runs every group, and `cargo bench -- drain idle` those that are named.
//! docs/performance.md has the method and the figures.

mod agent;
mod commands;
mod containers;
mod drain;
mod forks;
mod idle;
mod instant;
mod kubernetes;
mod ledger;
mod link;
mod pgbench;
mod ports;
mod python;
mod report;
mod rig;
mod rsync;
mod scale;
mod startup;
mod swerex;
mod sync;
mod timing;
mod usage;

use anyhow::Result;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::report::Report;

type Group = fn(&mut Report) -> LocalBoxFuture<'_, Result<()>>;

const GROUPS: &[(&str, Group)] = &[
    ("cycle", |report| ledger::cycle(report).boxed_local()),
    ("drain", |report| drain::instant(report).boxed_local()),
    ("slow-drain", |report| drain::slow(report).boxed_local()),
    ("renew", |report| ledger::renew(report).boxed_local()),
    ("pool", |report| ledger::pool(report).boxed_local()),
    ("local", |report| commands::lifecycle(report).boxed_local()),
    ("startup", |report| startup::measure(report).boxed_local()),
    ("exec", |report| commands::exec(report).boxed_local()),
    ("python", |report| python::measure(report).boxed_local()),
    ("output", |report| commands::output(report).boxed_local()),
    ("sync", |report| sync::on_loopback(report).boxed_local()),
    ("large-sync", |report| sync::large(report).boxed_local()),
    ("far-sync", |report| sync::over_a_link(report).boxed_local()),
    ("agent", |report| agent::measure(report).boxed_local()),
    ("ports", |report| ports::measure(report).boxed_local()),
    ("fork", |report| forks::measure(report).boxed_local()),
    ("containers", |report| containers::measure(report).boxed_local()),
    ("kubernetes", |report| kubernetes::measure(report).boxed_local()),
    ("scale", |report| scale::measure(report).boxed_local()),
    ("usage", |report| usage::measure(report).boxed_local()),
    ("idle", |report| idle::measure(report).boxed_local()),
];

fn main() -> Result<()> {
    if let Some(outcome) = instant::serve_if_asked().or_else(ports::serve_if_asked) {
        return outcome;
    }
    // Without this flag it is `cargo test --benches`, on a build that is not worth measuring.
    if std::env::args().all(|it| it != "--bench") {
        return Ok(());
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let names: Vec<_> = GROUPS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = chosen.iter().find(|it| !names.contains(&it.as_str())) {
        anyhow::bail!("there is no group {unknown}; choose from {}", names.join(", "));
    }

    let (runtime, mut report) = (tokio::runtime::Runtime::new()?, Report::default());
    for (name, group) in GROUPS {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            eprintln!("measuring {name}");
            runtime.block_on(group(&mut report))?;
        }
    }
    report.print();
    Ok(())
}
