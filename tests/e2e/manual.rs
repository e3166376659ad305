//! The commands in the docs, run as they are written, with the real grpcurl.

use std::path::Path;
use std::process::Command;

use leasehold_client::v1::*;
use leasehold_proto::provider::v1::ErrorReason as Refusal;

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::dev::Home;
use crate::harness::{Behavior, Deployment, Op, Outcome, until};

/// The `sh` blocks under a heading of a page.
fn commands(page: &str, heading: &str) -> String {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let section = text.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let commands: String = blocks.collect();
    assert!(!commands.is_empty(), "{page} has no commands under {heading}");
    commands
}

/// A shell that stops at the first failure, and has `leasehold` on its PATH.
fn shell(script: &str) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_leasehold")).parent().unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", script]).env_clear();
    shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    shell
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn grpcurl_acquires_runs_lists_and_releases_by_reflection_alone() {
    let home = Home::new();
    let mut dev = home.dev("").await;
    let printed = dev.log().lines().find(|line| line.contains("grpcurl")).unwrap().to_owned();
    assert!(Outcome::of(shell(&printed), b"").await.ok().contains("LEASE_STATE_ACTIVE"));

    let address = std::fs::read_to_string(home.path().join("leasehold/address")).unwrap();
    let script = commands("README.md", "Call it")
        .replace("127.0.0.1:7420", address.trim())
        .replace("~/.local/state", "$STATE");
    let mut readme = shell(&script);
    readme.env("STATE", home.path());
    let output = Outcome::of(readme, b"").await.ok();
    for part in ["\"stdout\": \"hello\\n\"", "\"exitCode\": 0", "\"leases\"", "END_REASON_RELEASED"]
    {
        assert!(output.contains(part), "no {part} in {output}");
    }
    let describe = format!(
        "grpcurl -plaintext {} describe leasehold.v1.LeaseService.RenewLease",
        address.trim()
    );
    assert!(Outcome::of(shell(&describe), b"").await.ok().contains("Nothing else renews a lease"));
    dev.signal(rustix::process::Signal::TERM);
    dev.exit().await;
}

#[tokio::test]
#[ignore = "needs curl and python3"]
async fn the_example_of_a_preview_works() {
    run_examples(&[("ports", "Previews", "It works")]).await;
}

#[tokio::test]
#[ignore = "needs the packages that .ci/e2b installs"]
async fn by_e2bs_sdk_its_guide_works() {
    let home = Home::new();
    let mut dev = home.dev("--http-listen 127.0.0.1:0").await;
    let script = commands("docs/e2b.md", "# Moving from E2B");
    let script =
        script.replace("http://127.0.0.1:7421", &dev.word_after("E2B's SDKs can use").await);
    let python = std::env::var("LEASEHOLD_TEST_E2B").unwrap() + "/newest/bin/python";
    let mut guide = shell(&script.replace("python3", &python));
    guide.env("XDG_STATE_HOME", home.path());
    assert_eq!(Outcome::of(guide, b"").await.ok(), "Hello from Leasehold");
    dev.signal(rustix::process::Signal::TERM);
    dev.exit().await;
}

#[tokio::test]
async fn the_examples_of_usage_and_the_console_work() {
    run_examples(&[
        ("usage", "What did it cost?", "\nsearch "),
        ("usage", "Budgets", "WITHIN"),
        ("console", "# The console", "/console/#lhi-"),
    ])
    .await;
}

#[tokio::test]
async fn the_examples_of_lasting_sandboxes_forks_files_and_settings_work() {
    run_examples(&[
        ("sandboxes", "Reuse", "remembered"),
        ("sandboxes", "Templates", "from the template"),
        ("sandboxes", "Warm pools", "warm_pool_size"),
        ("sandboxes", "Quotas", "QUOTA"),
        ("sandboxes", "Quotas", "task 6 is done"),
        ("sandboxes", "Sleep", "awake again"),
        ("forks", "Forks", "from the source"),
        ("forks", "Snapshots", "from the snapshot"),
        ("sandboxes", "Detached commands", "step 3"),
        ("sandboxes", "Detached commands", "TYPED LATER"),
        ("files", "Copying", "hello"),
        ("apply", "# Setting up", "+ environment search/builds"),
        ("settings", "An environment is the ceiling", "refused"),
        ("settings", "Use, limits and refusals", "example.com"),
    ])
    .await;
}

/// Each is a page, a heading, and something that its commands print.
async fn run_examples(sections: &[(&str, &str, &str)]) {
    let home = Home::new();
    let mut dev = home.dev("").await;
    for (page, heading, expected) in sections {
        let mut example = shell(&commands(&format!("docs/{page}.md"), heading));
        example.env("XDG_STATE_HOME", home.path());
        let output = Outcome::of(example, b"").await.ok();
        assert!(output.contains(expected), "{heading}: {output}");
    }
    dev.signal(rustix::process::Signal::TERM);
    dev.exit().await;
}

async fn runbook(deployment: &Deployment, heading: &str, id: &str) -> String {
    let page = "docs/recovery.md";
    let mut steps = shell(&(commands(page, "Set up") + &commands(page, heading)));
    steps
        .env("LEASEHOLD_ADDR", deployment.core_address(0).to_string())
        .env("LEASEHOLD_TOKEN", &deployment.token)
        .env("ID", id);
    Outcome::of(steps, b"").await.ok()
}

#[tokio::test]
#[ignore = "needs grpcurl"]
async fn the_runbook_works_with_grpcurl_alone() {
    let mut deployment =
        Deployment::with(&format!("{LONG_COOLDOWN} --attempt-cap 1 --stuck-cooldown 30m")).await;
    let sim = deployment.simulated("cloud").await;
    deployment.ok("env create builds --provider cloud").await;
    let mut pending = Vec::new();
    for _ in 0..3 {
        pending.push(failed_cleanup(&deployment, &sim, "builds").await.sandbox_id);
    }
    let report = runbook(&deployment, "What is stuck", &pending[0]).await;
    for part in [
        "\"stuck\": \"3\"",
        &pending[2],
        "WAITING_FOR_COOLDOWN",
        "scripted failure",
        "\"number\": 1",
        "cleanup_stuck",
    ] {
        assert!(report.contains(part), "no {part} in {report}");
    }

    assert!(runbook(&deployment, "Abandon", &pending[0]).await.contains("\"sandboxes\""));
    assert_eq!(deployment.row(&pending[0]).await.state(), ResourceState::Abandoned);
    sim.once(Op::Destroy, Behavior::Fail(Refusal::Transient));
    let retried = runbook(&deployment, "Retry", &pending[1]).await;
    assert_eq!(
        (retried.matches("OUTCOME_FAILED").count(), retried.matches("OUTCOME_GONE").count()),
        (1, 2)
    );
    sim.vanish(&pending[0]);

    failed_cleanup(&deployment, &sim, "builds").await;
    deployment.acquire("builds").await;
    deployment.ok("env update builds --protected").await;
    assert_eq!(runbook(&deployment, "Delete", "").await.matches("BLOCKER_KIND").count(), 3);
    assert!(sim.ids().is_empty());

    deployment.ok("env update cloud --warm-pool 1").await;
    until("the pool is full", async || {
        deployment.sandboxes(&[ResourceState::Idle]).await.len() == 1
    })
    .await;
    let restore = crate::inventory::back_up(&deployment).await;
    let (used, forgotten) = (deployment.acquire("cloud").await, deployment.acquire("cloud").await);
    restore(&mut deployment).await;
    assert!(
        runbook(&deployment, "After a restore", "")
            .await
            .contains("\"retiredPoolSandboxes\": \"1\"")
    );
    assert!(
        runbook(&deployment, "Find orphans", &forgotten.sandbox_id)
            .await
            .contains(&forgotten.sandbox_id)
    );
    until("both are gone", async || {
        [&used, &forgotten].iter().all(|it| sim.resource(&it.sandbox_id).is_none())
    })
    .await;
}
