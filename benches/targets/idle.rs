//! What a deployment costs while nobody calls it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::report::Figure::{Mib, Percent};
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire, release};
use crate::timing::rounds;

const WINDOW: Duration = Duration::from_secs(10);

/// The seconds for which a process's threads have run. One that has ended counts for nothing.
fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanos = threads.filter_map(|thread| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<f64>().ok()
    });
    nanos.sum::<f64>() / 1e9
}

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let local = rig.local().await?;
    release(&rig.caller, acquire(&rig.caller, "local").await?, true).await?;

    let mut database = rig.database().await?;
    let [percent, memory] = rounds(async || {
        let backends =
            "SELECT array_agg(pid) || split_part(pg_read_file('postmaster.pid'), E'\\n', 1)::int
                        FROM pg_stat_activity WHERE pid <> pg_backend_pid()";
        let backends: Option<Vec<i32>> =
            sqlx::query_scalar(backends).fetch_one(&mut database).await?;
        let postgres =
            backends.context("Postgres has no processes")?.into_iter().map(i32::unsigned_abs);
        let pids: Vec<_> = postgres.chain([rig.core.id(), local.worker.id()]).collect();
        let before: Vec<_> = pids.iter().map(|&pid| cpu_seconds(pid)).collect();
        tokio::time::sleep(WINDOW).await;
        let used =
            pids.iter().zip(before).map(|(&pid, before)| (cpu_seconds(pid) - before).max(0.0));
        Ok([100.0 * used.sum::<f64>() / WINDOW.as_secs_f64(), rig.core.memory("VmRSS")?])
    })
    .await?;
    report.state(
        "Idle core, local worker and Postgres, of one core",
        Percent(percent),
        AtMost(1.0),
    );
    report.state("Memory of an idle core", Mib(memory), AtMost(40.0));
    report.note_memory("idle", &rig)
}
