//! Commands in a confined local sandbox: its whole life, one exec, and bulk output.

use std::io::Read;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use leasehold_client::v1::{ExecResult, RunRequest};
use leasehold_client::{Client, Output, command};

use crate::report::Figure::Seconds;
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Figure, Report};
use crate::rig::{Rig, acquire, release};
use crate::swerex::{self, SweRex};
use crate::timing::{p50, rounds, timed};

const OUTPUT_BYTES: usize = 1 << 30;

fn succeeded(result: Option<ExecResult>) -> Result<()> {
    let status = result.and_then(|it| it.exit_code);
    ensure!(status == Some(0), "a command ended with {status:?}");
    Ok(())
}

/// Runs a command by `Run`, and returns what it printed.
pub(crate) async fn run(client: &Client, lease_id: &str, argv: &[&str]) -> Result<String> {
    // `Client::run` would use `Exec`.
    let (lease_id, command) = (lease_id.into(), Some(command(argv.iter().copied())));
    let request = RunRequest { lease_id, command, ..RunRequest::default() };
    let response = client.execs().run(request).await?.into_inner();
    succeeded(response.result).context(response.stderr)?;
    Ok(response.stdout)
}

/// Runs a command by `Exec`, and hands its output to `take`.
async fn stream(
    client: &Client,
    lease_id: &str,
    argv: &[&str],
    mut take: impl FnMut(&[u8]),
) -> Result<()> {
    let (_, mut output) = client.exec(lease_id, command(argv.iter().copied()), None).await?;
    loop {
        match output.next().await? {
            Output::Stdout(bytes) => take(&bytes),
            Output::Result(result) => return succeeded(Some(result)),
            other => anyhow::bail!("a command sent {other:?}"),
        }
    }
}

pub(crate) async fn lifecycle(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _local = rig.local().await?;
    // Each cleanup overlaps the next acquire, so its cost is included.
    let lifecycle = async || {
        let lease = acquire(&rig.caller, "local").await?;
        run(&rig.caller, &lease.id, &["true"]).await?;
        release(&rig.caller, lease, false).await
    };
    let spawn = async || {
        // Cargo's library path would slow the loader down.
        let status = Command::new("/usr/bin/true").env_clear().status()?;
        ensure!(status.success(), "`true` failed");
        Ok(())
    };
    let [ours, bare] =
        rounds(async || Ok([p50(100, lifecycle).await?, p50(500, spawn).await?])).await?;
    let (work, bare) = ("Local: acquire, run `true`, release; p50", ("a spawn", Seconds(bare)));
    report.compare(work, Seconds(ours), bare, AtMost(15.0));
    report.note_memory("local", &rig)
}

pub(crate) async fn exec(report: &mut Report) -> Result<()> {
    const TIMES: usize = 300;
    let rig = Rig::start().await?;
    let _local = rig.local().await?;
    let (client, lease) = (&rig.caller, acquire(&rig.caller, "local").await?);
    let peer = SweRex::start().await?;
    let [unary, streamed, theirs] = rounds(async || {
        Ok([
            p50(TIMES, async || run(client, &lease.id, &["true"]).await.map(drop)).await?,
            p50(TIMES, async || stream(client, &lease.id, &["true"], |_| {}).await).await?,
            match &peer {
                Some(peer) => peer.p50(TIMES).await?,
                None => f64::NAN,
            },
        ])
    })
    .await?;
    for (work, ours) in [("`Run` of `true`; p50", unary), ("`Exec` of `true`; p50", streamed)] {
        match peer {
            Some(_) => {
                report.compare(work, Seconds(ours), ("SWE-ReX", Seconds(theirs)), AtMost(0.7))
            }
            None => report.unjudged(work, Seconds(ours), swerex::MISSING),
        }
    }
    report.note_memory("exec", &rig)
}

pub(crate) async fn output(report: &mut Report) -> Result<()> {
    let rig = Rig::start().await?;
    let _local = rig.local().await?;
    let lease = acquire(&rig.caller, "local").await?;
    let argv = ["head", "-c", &OUTPUT_BYTES.to_string(), "/dev/zero"];
    let through_leasehold = async || {
        let mut received = ByteCount::default();
        stream(&rig.caller, &lease.id, &argv, |bytes| received.add(bytes)).await?;
        received.check()
    };
    let through_a_pipe = async || {
        let mut child = Command::new(argv[0]).args(&argv[1..]).stdout(Stdio::piped()).spawn()?;
        let mut pipe = child.stdout.take().context("there is no pipe")?;
        let (mut received, mut buffer) = (ByteCount::default(), vec![0; 256 << 10]);
        while let count @ 1.. = pipe.read(&mut buffer)? {
            received.add(&buffer[..count]);
        }
        child.wait()?;
        received.check()
    };
    let [ours, pipe] = rounds(async || {
        Ok([timed(through_leasehold()).await?.1, timed(through_a_pipe()).await?.1])
    })
    .await?;
    let rate = |seconds| Figure::MibPerSecond((OUTPUT_BYTES >> 20) as f64 / seconds);
    report.compare("1 GiB of exec output", rate(ours), ("a pipe", rate(pipe)), AtLeast(0.5));
    report.note_memory("output", &rig)
}

/// What has arrived of a stream of zeros.
#[derive(Default)]
struct ByteCount {
    bytes: usize,
    set_bits: u8,
}

impl ByteCount {
    fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len();
        self.set_bits = bytes.iter().fold(self.set_bits, |bits, byte| bits | byte);
    }

    fn check(self) -> Result<()> {
        ensure!(self.bytes == OUTPUT_BYTES, "{} bytes arrived", self.bytes);
        ensure!(self.set_bits == 0, "the bytes were changed on their way");
        Ok(())
    }
}
