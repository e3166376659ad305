//! Local sandboxes with an image, default limits and the default network: their life beside crun's and
//! Docker's, their idle memory, and a download through their egress.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use leasehold_client::v1::EnvironmentSpec;
use tokio::process::Command;

use crate::commands::run;
use crate::report::Figure::{Mib, MibPerSecond, Seconds};
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::rig::{Rig, acquire, find_program, output, release};
use crate::timing::{p50, rounds, timed};

const LIFE: &str = "With an image: acquire, run `true`, release; p50";
const IDLE_SANDBOXES: usize = 1000;
const DOWNLOAD_BYTES: usize = 2 << 30;
/// Of the machine that `benches/containers.sh` makes.
const ADDRESS: &str = "198.51.100.1";

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let Some(bundle) = std::env::var_os("LEASEHOLD_TEST_BUNDLE") else {
        report.skipped(LIFE, "needs benches/containers.sh");
        return Ok(());
    };
    let (rig, image) = (Rig::start().await?, "127.0.0.1:5000/debian");
    let _local =
        rig.local_with(&["--allow-registry=127.0.0.1:5000", "--allow-egress", ADDRESS]).await?;
    let spec =
        EnvironmentSpec { provider: "local".into(), image: image.into(), ..Default::default() };
    rig.add_environment("image", spec).await?;
    release(&rig.caller, acquire(&rig.caller, "image").await?, true).await?;

    life(report, &rig, bundle.as_ref(), image).await?;
    download(report, &rig).await?;
    idle(report, &rig).await?;
    report.note_memory("containers", &rig)
}

async fn life(report: &mut Report, rig: &Rig, bundle: &Path, image: &str) -> Result<()> {
    // As in the group `local`, each cleanup overlaps the next acquire.
    let ours = async || {
        let lease = acquire(&rig.caller, "image").await?;
        run(&rig.caller, &lease.id, &["true"]).await?;
        release(&rig.caller, lease, false).await
    };
    let crun = async || {
        output(Command::new("crun").args(["run", "bench"]).current_dir(bundle)).await.map(drop)
    };
    let docker = async || {
        output(Command::new("docker").args(["run", "--rm", image, "true"])).await.map(drop)
    };
    let [ours, crun, docker] =
        rounds(async || Ok([p50(60, ours).await?, p50(60, crun).await?, p50(5, docker).await?]))
            .await?;
    report.compare(LIFE, Seconds(ours), ("`crun run`", Seconds(crun)), AtMost(1.0));
    report.compare(LIFE, Seconds(ours), ("`docker run --rm`", Seconds(docker)), AtMost(0.05));
    Ok(())
}

async fn download(report: &mut Report, rig: &Rig) -> Result<()> {
    let server = TcpListener::bind((ADDRESS, 0))?;
    let url = format!("http://{}/", server.local_addr()?);
    std::thread::spawn(move || {
        let chunk = vec![0; 1 << 20];
        for mut client in server.incoming().flatten() {
            _ = client.read(&mut [0; 1024]);
            _ = write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {DOWNLOAD_BYTES}\r\n\r\n");
            _ = (0..DOWNLOAD_BYTES >> 20).try_for_each(|_| client.write_all(&chunk));
        }
    });
    // The machine's own curl on both sides. It fails unless every byte comes.
    let curl = find_program("curl").context("it needs curl")?.display().to_string();
    let (lease, argv) = (acquire(&rig.caller, "local").await?, [&curl, "-fsSo", "/dev/null", &url]);
    let [ours, direct] = rounds(async || {
        let ours = timed(run(&rig.caller, &lease.id, &argv)).await?.1;
        Ok([ours, timed(output(Command::new(&curl).args(&argv[1..]))).await?.1])
    })
    .await?;
    let rate = |seconds| MibPerSecond((DOWNLOAD_BYTES >> 20) as f64 / seconds);
    report.compare(
        "A download through the egress",
        rate(ours),
        ("direct", rate(direct)),
        AtLeast(0.5),
    );
    Ok(())
}

/// By what the whole machine loses, so that the kernel's, the worker's and the core's shares count.
async fn idle(report: &mut Report, rig: &Rig) -> Result<()> {
    let available = || {
        let text = fs::read_to_string("/proc/meminfo")?;
        let kib =
            text.lines().find_map(|it| it.strip_prefix("MemAvailable:")?.split_whitespace().next());
        anyhow::Ok(kib.context("no MemAvailable")?.parse::<f64>()? / 1024.0)
    };
    let (before, mut leases) = (available()?, Vec::new());
    for _ in 0..IDLE_SANDBOXES {
        let lease = acquire(&rig.caller, "image").await?;
        run(&rig.caller, &lease.id, &["true"]).await?;
        leases.push(lease);
    }
    let each = (before - available()?) / IDLE_SANDBOXES as f64;
    report.state("Memory of each of 1,000 idle sandboxes", Mib(each), AtMost(5.0));
    for lease in leases {
        ensure!(run(&rig.caller, &lease.id, &["echo", "alive"]).await? == "alive\n");
        release(&rig.caller, lease, false).await?;
    }
    Ok(())
}
