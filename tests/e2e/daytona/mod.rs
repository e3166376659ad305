//! `leasehold worker daytona`, against a fake Daytona on loopback. No test here knows a real one.

mod agent;
mod commands;
mod fake;
mod guards;
mod journey;
mod lifecycle;
mod limits;
mod rig;
mod settings;
mod templates;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use self::fake::{Capture, Fake, KEY};
use self::rig::Rig;
use crate::conformance::Report;
use crate::harness::{Outcome, until};

async fn conformance(rig: &Rig, flags: &str) {
    // Shorter than the suite's other work, and longer than a create takes on a busy machine.
    rig.fake.world().shortest_ttl = Some(Duration::from_secs(15));
    let report = Report::of(rig.fake.dir.path(), &rig.worker.address, flags).await;
    report.assert_passed_but_for(&[
        "settings.",
        "egress.closed",
        "worker.memory",
        "freeze.",
        "token.",
        "sync",
        "scan.",
    ]);
    assert_eq!(rig.fake.world().holds(), 0);
}

#[tokio::test]
async fn it_passes_conformance() {
    conformance(&Rig::start().await, "--jobs 8").await;
}

#[tokio::test]
#[ignore = "needs busybox"]
async fn commands_work_with_busybox() {
    let rig = Rig::start().await;
    rig.fake.world().is_busybox = true;
    let sandbox = rig.create().await;
    assert!(sandbox.shell.ends_with("busybox/sh"), "{}", sandbox.shell);
    rig.destroy(&sandbox).await;
    conformance(&rig, "--only exec,pty").await;
}

/// Daytona's own client must get on with the fake, and fall into the traps that it is known to.
#[tokio::test]
#[ignore = "needs Daytona's SDK: set LEASEHOLD_TEST_PYTHON, as .ci/daytona does"]
async fn the_official_sdk_works_with_the_fake() {
    let python = std::env::var_os("LEASEHOLD_TEST_PYTHON").expect("set LEASEHOLD_TEST_PYTHON");
    let (sound, faulty) = (Fake::start().await, Fake::start().await);
    {
        let mut world = faulty.world();
        (world.capture, world.downloads_end_after) = (Capture::FailsSilently, Some(1000));
        world.next_create_fails = Some(("no space left on device", true));
        world.frame_size = Some(2);
    }
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/daytona/official_sdk.py");
    let mut sdk = Command::new(python);
    sdk.arg("-B").arg(program).args([KEY, &sound.url(), &faulty.url()]);
    sdk.env_clear().current_dir(sound.dir.path());
    Outcome::of(sdk, b"").await.ok();
    for fake in [sound, faulty] {
        until("nothing is left", async || fake.world().holds() == 0).await;
        // It is not what the worker sends.
        fake.world().traffic.clear();
    }
}
