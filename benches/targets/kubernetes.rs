//! A command and a push in a pod of a real cluster, beside `kubectl exec` into the same pod.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use leasehold_client::v1::EnvironmentSpec;
use leasehold_transport::json::to_struct;
use serde_json::Map;
use tokio::process::Command;

use crate::commands::run;
use crate::report::Figure::{Mib, Seconds};
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::rig::{Process, Rig, acquire, leasehold, output, release};
use crate::timing::{p50, rounds, timed};
use crate::{agent, sync};

const FILES: usize = 3_000;
/// `$1` is the directory, and `$2` the pod.
const TAR: &str = r#"tar -cC "$1" . | kubectl exec -i "$2" -- tar -xC /tmp/copy"#;

pub(crate) async fn measure(report: &mut Report) -> Result<()> {
    let settings = ["LEASEHOLD_TEST_KUBECONFIG", "LEASEHOLD_TEST_IMAGES"].map(env::var);
    let [Ok(kubeconfig), Ok(images)] = settings else {
        report.skipped("Kubernetes", "set LEASEHOLD_TEST_KUBECONFIG and LEASEHOLD_TEST_IMAGES");
        return Ok(());
    };
    let rig = Rig::start().await?;
    let socket = rig.path("kubernetes.sock");
    let mut worker = leasehold();
    worker.args(["worker", "kubernetes", "--listen", &format!("unix://{}", socket.display())]);
    let _worker = Process::spawn(worker.env("KUBECONFIG", &kubeconfig))?;
    rig.register_provider("pods", &socket).await?;
    let image = images.rsplit(',').next().context("there is no image")?;
    let config = Some(to_struct(Map::from_iter([("image".into(), image.into())])));
    let spec = EnvironmentSpec { provider: "pods".into(), config, ..Default::default() };
    rig.add_environment("pods", spec).await?;

    let lease = acquire(&rig.caller, "pods").await?;
    let pod = Pod { kubeconfig, name: format!("leasehold-{}", lease.sandbox_id) };
    let dir = sync::write_tree(rig.path("tree"), FILES)?;
    let measured = async {
        sync::transfer(&rig, "push", &lease, &dir).await?;
        pod.exec(&["mkdir", "/tmp/copy"]).await?;
        pod.copy(&dir).await?;
        let figures = rounds(async || {
            Ok([
                p50(100, async || run(&rig.caller, &lease.id, &["true"]).await.map(drop)).await?,
                p50(10, async || pod.exec(&["true"]).await.map(drop)).await?,
                sync::transfer(&rig, "push", &lease, &dir).await?,
                timed(pod.copy(&dir)).await?.1,
            ])
        })
        .await?;
        let here = sync::shell(&dir, sync::DIGEST).await?;
        for there in [lease.work_dir.as_str(), "/tmp/copy"] {
            let digest = format!(r#"cd "$0" && {}"#, sync::DIGEST);
            ensure!(pod.exec(&["sh", "-c", &digest, there]).await? == here, "{there} differs");
        }
        anyhow::Ok((figures, agent::memory(&rig, &lease).await?))
    };
    // The pod would outlive a failure.
    let measured = measured.await;
    release(&rig.caller, lease, true).await?;
    let ([command, exec, push, tar], memory) = measured?;

    let work = "Kubernetes: `Run` of `true`; p50";
    report.compare(work, Seconds(command), ("kubectl exec", Seconds(exec)), AtMost(0.2));
    let work = "Kubernetes: push of 3,000 unchanged files";
    report.compare(work, Seconds(push), ("tar through kubectl", Seconds(tar)), AtMost(0.2));
    report.state("Kubernetes: memory of an idle agent", Mib(memory), AtMost(4.0));
    report.note_memory("kubernetes", &rig)
}

struct Pod {
    kubeconfig: String,
    name: String,
}

impl Pod {
    async fn exec(&self, argv: &[&str]) -> Result<String> {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["exec", &self.name, "--"]).args(argv);
        output(kubectl.env("KUBECONFIG", &self.kubeconfig)).await
    }

    async fn copy(&self, dir: &Path) -> Result<()> {
        let mut shell = Command::new("sh");
        shell.args(["-c", TAR, "sh"]).arg(dir).arg(&self.name);
        output(shell.env("KUBECONFIG", &self.kubeconfig)).await.map(drop)
    }
}
