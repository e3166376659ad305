//! What the agent costs a sandbox: its size, and its memory between calls.

use anyhow::{Context, Result, ensure};
use leasehold_client::v1::Lease;

use crate::commands::run;
use crate::report::Figure::{Megabytes, Mib};
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire};
use crate::sync;

/// A line for each of the agent's processes. A page that several share is divided among them.
const MEMORY: &str = r#"
for process in /proc/[0-9]*; do
    if grep -qx leasehold-agent "$process/comm"; then grep ^Pss: "$process/smaps_rollup"; fi
done"#;
/// A push leaves a process that hashes the new files. The agent is idle once that has ended.
const UNTIL_IDLE: &str =
    r#"until [ "$(cat /proc/[0-9]*/comm | grep -cx leasehold-agent)" = 1 ]; do sleep 0.05; done"#;

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let size = leasehold_agent::start::EMBEDDED.len();
    ensure!(size > 0, "this build has no agent");
    report.state("Size of the agent", Megabytes(size as f64 / 1e6), AtMost(4.0));

    let rig = Rig::start().await?;
    let _local = rig.local().await?;
    let lease = acquire(&rig.caller, "local").await?;
    let dir = sync::write_tree(rig.path("tree"), 5_000)?;
    sync::transfer(&rig, "push", &lease, &dir).await?;
    run(&rig.caller, &lease.id, &["timeout", "30", "sh", "-c", UNTIL_IDLE]).await?;
    report.state("Memory of an idle agent", Mib(memory(&rig, &lease).await?), AtMost(4.0));
    report.note_memory("agent", &rig)
}

/// The MiB of all of the agent's processes in a sandbox, with those that run this query.
pub(crate) async fn memory(rig: &Rig, lease: &Lease) -> Result<f64> {
    let lines = run(&rig.caller, &lease.id, &["sh", "-c", MEMORY]).await?;
    ensure!(!lines.is_empty(), "no agent runs in the sandbox");
    let kib = lines.lines().map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(kib.sum::<Option<f64>>().context(lines.clone())? / 1024.0)
}
