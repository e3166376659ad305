//! `leasehold run` with no server, from start to exit.

use anyhow::Result;

use crate::report::Figure::Seconds;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{leasehold, output};
use crate::timing::{rounds, timed};

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let dir = tempfile::Builder::new().prefix("leasehold-bench-").tempdir_in("/var/tmp")?;
    let run = async |cache: &std::path::Path| {
        let mut command = tokio::process::Command::from(leasehold());
        // With no state directory, it finds no `dev`.
        command.env("XDG_STATE_HOME", dir.path()).env("LEASEHOLD_CACHE_DIR", cache);
        anyhow::Ok(timed(output(command.args(["run", "--", "true"]))).await?.1)
    };
    let cache = dir.path().join("cache");
    run(&cache).await?;
    let [uncached, ours] =
        rounds(async || Ok([run("/dev/null".as_ref()).await?, run(&cache).await?])).await?;
    let work = "`leasehold run -- true` with no server, after the first time";
    report.compare(work, Seconds(ours), ("without its cache", Seconds(uncached)), AtMost(0.5));
    Ok(())
}
