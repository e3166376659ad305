//! Push and pull, beside rsync. Both are timed as commands, from start to exit, and after each one
//! the two trees are compared by their checksums.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use leasehold_client::v1::Lease;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::commands::run;
use crate::link::Link;
use crate::report::Figure::Seconds;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Rig, acquire, output, release};
use crate::rsync::{self, Rsync};
use crate::timing::{rounds, timed};

const FILE_BYTES: usize = 10_000;
/// Adds a line to one file in a hundred.
const EDIT: &str = r#"for file in */*/0; do echo edited >> "$file"; done"#;
pub(crate) const DIGEST: &str =
    "find . -name .leasehold -prune -o -type f -exec cksum {} + | LC_ALL=C sort | cksum";

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Push,
    EditAndPush,
    EditAndPull,
}

/// A local sandbox, an rsync daemon, and the way to each.
struct Peers {
    links: Option<[Link; 2]>,
    rsync: Option<Rsync>,
    _local: crate::rig::Local,
    rig: Rig,
}

/// A directory on the host, with its copy in a sandbox or else at the daemon.
struct Pair {
    dir: PathBuf,
    lease: Option<Lease>,
}

pub(crate) async fn on_loopback(report: &mut Report) -> Result<()> {
    let steps = [
        ("Push of 5,000 files, 50 MB", Step::Push, 0.7),
        ("Push after a 1% edit, the first time", Step::EditAndPush, 0.5),
        ("Push after a 1% edit, from then on", Step::EditAndPush, 0.5),
        ("Pull after a 1% edit", Step::EditAndPull, 0.5),
    ];
    let peers = Peers::start().await?;
    // Nothing is removed until the end: ext4 is slow to create files where others have just gone.
    let mut all = Vec::new();
    let seconds = rounds(async || {
        let pairs = all.push_mut(peers.pairs(5_000, FILE_BYTES).await?);
        peers.round::<8>(pairs, &steps).await
    });
    peers.report(report, &steps, &seconds.await?);
    for lease in all.into_iter().flatten().filter_map(|it| it.lease) {
        release(&peers.rig.caller, lease, true).await?;
    }
    report.note_memory("sync", &peers.rig)
}

pub(crate) async fn large(report: &mut Report) -> Result<()> {
    let steps = [
        ("Push after a 1% edit of 100,000 files", Step::EditAndPush, 0.3),
        ("Pull after a 1% edit of 100,000 files", Step::EditAndPull, 0.3),
    ];
    let peers = Peers::start().await?;
    let pairs = peers.pairs(100_000, FILE_BYTES / 10).await?;
    peers.round::<2>(&pairs, &[("The first push", Step::Push, 0.0)]).await?;
    peers.report(report, &steps, &rounds(async || peers.round::<4>(&pairs, &steps).await).await?);
    report.note_memory("large-sync", &peers.rig)
}

pub(crate) async fn over_a_link(report: &mut Report) -> Result<()> {
    let steps = [
        ("Push after a 1% edit, over 50 ms and 50 Mbit/s", Step::EditAndPush, 1.0),
        ("Pull after a 1% edit, over 50 ms and 50 Mbit/s", Step::EditAndPull, 1.0),
    ];
    let mut peers = Peers::start().await?;
    let pairs = peers.pairs(5_000, FILE_BYTES).await?;
    peers.round::<2>(&pairs, &[("The first push", Step::Push, 0.0)]).await?;
    let rsync = format!("127.0.0.1:{}", peers.rsync.as_ref().map_or(0, |it| it.port));
    peers.links = Some([Link::to(peers.rig.address.clone()).await?, Link::to(rsync).await?]);
    peers.report(report, &steps, &rounds(async || peers.round::<4>(&pairs, &steps).await).await?);
    report.note_memory("far-sync", &peers.rig)
}

/// Directories of five directories of twenty files, the same each time.
pub(crate) fn write_tree(root: PathBuf, files: usize) -> Result<PathBuf> {
    write_tree_of(root, files, FILE_BYTES)
}

fn write_tree_of(root: PathBuf, files: usize, file_bytes: usize) -> Result<PathBuf> {
    let (mut random, mut content) = (StdRng::seed_from_u64(0), vec![0; file_bytes]);
    for n in 0..files {
        let dir = root.join(format!("package-{}/module-{}", n / 100, n % 100 / 20));
        fs::create_dir_all(&dir)?;
        random.fill_bytes(&mut content);
        fs::write(dir.join((n % 100).to_string()), &content)?;
    }
    Ok(root)
}

/// The seconds that `leasehold VERB` takes.
pub(crate) async fn transfer(rig: &Rig, verb: &str, lease: &Lease, dir: &Path) -> Result<f64> {
    transfer_by(rig.cli(), rig, verb, lease, dir).await
}

async fn transfer_by(
    cli: Command,
    rig: &Rig,
    verb: &str,
    lease: &Lease,
    dir: &Path,
) -> Result<f64> {
    let mut command = tokio::process::Command::from(cli);
    command.args([verb, &lease.id]).arg(dir).arg("--baseline-dir").arg(rig.path("baselines"));
    Ok(timed(output(&mut command)).await?.1)
}

pub(crate) async fn shell(dir: &Path, script: &str) -> Result<String> {
    output(tokio::process::Command::new("sh").args(["-c", script]).current_dir(dir)).await
}

impl Peers {
    async fn start() -> Result<Self> {
        let rig = Rig::start().await?;
        let (_local, rsync) = (rig.local().await?, Rsync::start(&rig.path("rsync")).await?);
        Ok(Self { links: None, rsync, _local, rig })
    }

    /// Ours, and rsync's if it is installed.
    async fn pairs(&self, files: usize, file_bytes: usize) -> Result<Vec<Pair>> {
        let lease = acquire(&self.rig.caller, "local").await?;
        let tree =
            |side| write_tree_of(self.rig.path(&format!("{side}-{}", lease.id)), files, file_bytes);
        let mut pairs = vec![Pair { dir: tree("ours")?, lease: Some(lease.clone()) }];
        if self.rsync.is_some() {
            pairs.push(Pair { dir: tree("theirs")?, lease: None });
        }
        Ok(pairs)
    }

    /// The seconds of each of our steps, and then of each of rsync's.
    async fn round<const N: usize>(
        &self,
        pairs: &[Pair],
        steps: &[(&str, Step, f64)],
    ) -> Result<[f64; N]> {
        let mut seconds = [f64::NAN; N];
        let turns = pairs.iter().flat_map(|pair| steps.iter().map(move |step| (pair, step)));
        for ((pair, &(work, step, _)), seconds) in turns.zip(&mut seconds) {
            match step {
                Step::Push => {}
                Step::EditAndPush => drop(shell(&pair.dir, EDIT).await?),
                Step::EditAndPull => drop(self.in_copy(pair, EDIT).await?),
            }
            let agree = async || {
                anyhow::Ok(shell(&pair.dir, DIGEST).await? == self.in_copy(pair, DIGEST).await?)
            };
            ensure!(step == Step::Push || !agree().await?, "{work}: the edit changed nothing");
            // Flush first, so that neither tool pays for writing the other's files to disk.
            rustix::fs::sync();
            *seconds = self.transfer(pair, step == Step::EditAndPull).await?;
            ensure!(agree().await?, "{work}: the trees differ afterwards");
        }
        Ok(seconds)
    }

    /// Each step comes with the most that it may take of rsync's time.
    fn report(&self, report: &mut Report, steps: &[(&str, Step, f64)], seconds: &[f64]) {
        for (n, &(work, _, most)) in steps.iter().enumerate() {
            let (ours, theirs) = (Seconds(seconds[n]), Seconds(seconds[steps.len() + n]));
            match self.rsync {
                Some(_) => report.compare(work, ours, ("rsync", theirs), AtMost(most)),
                None => report.unjudged(work, ours, rsync::MISSING),
            }
        }
    }

    async fn in_copy(&self, pair: &Pair, script: &str) -> Result<String> {
        match (&pair.lease, &self.rsync) {
            (Some(lease), _) => run(&self.rig.caller, &lease.id, &["sh", "-c", script]).await,
            (None, rsync) => {
                shell(&rsync.as_ref().context(rsync::MISSING)?.served.join(pair.name()), script)
                    .await
            }
        }
    }

    async fn transfer(&self, pair: &Pair, is_pull: bool) -> Result<f64> {
        let Some(lease) = &pair.lease else {
            let (port, flag) = match &self.links {
                Some([_, link]) => (link.port, "--compress"),
                None => (self.rsync.as_ref().context(rsync::MISSING)?.port, "--whole-file"),
            };
            return rsync::copy(port, flag, &pair.dir, &pair.name(), is_pull).await;
        };
        let mut cli = self.rig.cli();
        if let Some([link, _]) = &self.links {
            // The client takes this spelling of loopback for another machine, and so compresses.
            cli.env("LEASEHOLD_ADDR", format!("127.1:{}", link.port))
                .env("LEASEHOLD_ALLOW_PLAINTEXT", "true");
        }
        transfer_by(cli, &self.rig, if is_pull { "pull" } else { "push" }, lease, &pair.dir).await
    }
}

impl Pair {
    fn name(&self) -> String {
        self.dir.file_name().unwrap_or_default().display().to_string()
    }
}
