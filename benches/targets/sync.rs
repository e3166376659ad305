//! Push and pull of 5,000 files and 50 MB, beside rsync. Both are timed as commands, from start to
//! exit, and after each one the two trees are compared by their checksums.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use leasehold_client::v1::Lease;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::commands::run;
use crate::report::Figure::Seconds;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire, output, release};
use crate::rsync::{self, Rsync};
use crate::timing::{rounds, timed};

const FILES: usize = 5_000;
const FILE_BYTES: usize = 10_000;
/// Adds a line to one file in a hundred.
const EDIT: &str = r#"for file in */*/0; do echo edited >> "$file"; done"#;
pub(crate) const DIGEST: &str =
    "find . -name .leasehold -prune -o -type f -exec cksum {} + | LC_ALL=C sort | cksum";

/// What a round does, in order, and the most that each may take of rsync's time.
const STEPS: [(&str, Step, f64); 4] = [
    ("Push of 5,000 files, 50 MB", Step::Push, 1.0),
    ("Push after a 1% edit, the first time", Step::EditAndPush, 0.5),
    ("Push after a 1% edit, from then on", Step::EditAndPush, 0.5),
    ("Pull after a 1% edit", Step::EditAndPull, 0.5),
];

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Push,
    EditAndPush,
    EditAndPull,
}

/// A directory on the host and its copy elsewhere.
enum Pair<'a> {
    Leasehold(&'a Rig, &'a Lease),
    Rsync(&'a Rsync, &'a str),
}

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _local = rig.local().await?;
    let rsync = Rsync::start(&rig.path("rsync")).await?;
    // Nothing is removed until the end: ext4 is slow to create files where others have just gone.
    let mut leases = Vec::new();
    let seconds: [f64; 2 * STEPS.len()] = rounds(async || {
        let lease = acquire(&rig.caller, "local").await?;
        let mut seconds = [f64::NAN; _];
        let (ours, theirs) = seconds.split_at_mut(STEPS.len());
        let dir = write_tree(rig.path(&format!("ours-{}", lease.id)), FILES)?;
        Pair::Leasehold(&rig, &lease).round(&dir, ours).await?;
        if let Some(rsync) = &rsync {
            let dir = write_tree(rig.path(&format!("theirs-{}", lease.id)), FILES)?;
            Pair::Rsync(rsync, &lease.id).round(&dir, theirs).await?;
        }
        leases.push(lease);
        Ok(seconds)
    })
    .await?;
    for lease in leases {
        release(&rig.caller, lease, true).await?;
    }
    for (n, (work, _, most)) in STEPS.into_iter().enumerate() {
        let (ours, theirs) = (Seconds(seconds[n]), Seconds(seconds[STEPS.len() + n]));
        match rsync {
            Some(_) => report.compare(work, ours, ("rsync", theirs), AtMost(most)),
            None => report.unjudged(work, ours, rsync::MISSING),
        }
    }
    report.note_memory("sync", &rig)
}

/// Directories of five directories of twenty files, the same each time.
pub(crate) fn write_tree(root: PathBuf, files: usize) -> Result<PathBuf> {
    let (mut random, mut content) = (StdRng::seed_from_u64(0), [0; FILE_BYTES]);
    for n in 0..files {
        let dir = root.join(format!("package-{}/module-{}", n / 100, n % 100 / 20));
        fs::create_dir_all(&dir)?;
        random.fill_bytes(&mut content);
        fs::write(dir.join((n % 100).to_string()), content)?;
    }
    Ok(root)
}

/// The seconds that `leasehold VERB` takes.
pub(crate) async fn transfer(rig: &Rig, verb: &str, lease: &Lease, dir: &Path) -> Result<f64> {
    let mut command = tokio::process::Command::from(rig.cli());
    command.args([verb, &lease.id]).arg(dir).arg("--baseline-dir").arg(rig.path("baselines"));
    Ok(timed(output(&mut command)).await?.1)
}

pub(crate) async fn shell(dir: &Path, script: &str) -> Result<String> {
    output(tokio::process::Command::new("sh").args(["-c", script]).current_dir(dir)).await
}

impl Pair<'_> {
    async fn round(&self, dir: &Path, seconds: &mut [f64]) -> Result<()> {
        for ((work, step, _), seconds) in STEPS.into_iter().zip(seconds) {
            match step {
                Step::Push => {}
                Step::EditAndPush => drop(shell(dir, EDIT).await?),
                Step::EditAndPull => drop(self.in_copy(EDIT).await?),
            }
            let agree =
                async || anyhow::Ok(shell(dir, DIGEST).await? == self.in_copy(DIGEST).await?);
            ensure!(step == Step::Push || !agree().await?, "{work}: the edit changed nothing");
            // Flush first, so that neither tool pays for writing the other's files to disk.
            rustix::fs::sync();
            *seconds = self.transfer(dir, step == Step::EditAndPull).await?;
            ensure!(agree().await?, "{work}: the trees differ afterwards");
        }
        Ok(())
    }

    async fn in_copy(&self, script: &str) -> Result<String> {
        match self {
            Self::Leasehold(rig, lease) => run(&rig.caller, &lease.id, &["sh", "-c", script]).await,
            Self::Rsync(rsync, name) => shell(&rsync.served.join(name), script).await,
        }
    }

    async fn transfer(&self, dir: &Path, is_pull: bool) -> Result<f64> {
        match self {
            Self::Leasehold(rig, lease) => {
                transfer(rig, if is_pull { "pull" } else { "push" }, lease, dir).await
            }
            Self::Rsync(rsync, name) if is_pull => rsync.pull(dir, name).await,
            Self::Rsync(rsync, name) => rsync.push(dir, name).await,
        }
    }
}
