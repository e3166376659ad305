//! `leasehold run --workspace`, with a private stack and with a server.

use std::path::Path;
use std::process::Command;

use leasehold_proto::provider::v1::Capability;

use super::job::{Site, sh};
use crate::harness::{Deployment, Outcome, Process, leasehold, scratch, until};

async fn cli(home: &Path, arguments: &[&str]) -> Outcome {
    let mut command = leasehold(home);
    command.args(arguments).current_dir(home).env("TMPDIR", home.join("tmp"));
    Outcome::of(command, b"").await
}

/// The commands that a message suggests.
fn printed(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("  ")).collect()
}

/// A shell in which `leasehold` is this command.
fn in_shell(leasehold: Command, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", &format!("leasehold() {{ \"$0\" \"$@\"; }}\n{script}")])
        .arg(leasehold.get_program());
    shell.envs(leasehold.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

#[tokio::test]
async fn the_commit_and_the_edits_come_home_even_if_the_command_fails() {
    let home = scratch();
    sh(
        home.path(),
        "mkdir tmp; git init -q repo; cd repo; mkdir app; echo 1 >app/f; git add .
        git -c user.name=A -c user.email=a@example.com commit -qm first",
    );
    let script = "echo 2 >f; git commit -qam second; echo 3 >draft; exit 7";
    let ran = cli(home.path(), &["run", "--workspace", "repo/app", "--", "sh", "-c", script]).await;
    assert_eq!(ran.code, Some(7), "{ran:?}");
    let state =
        "find tmp leasehold/sync -mindepth 1; cd repo; git log --format=%s; git status --short";
    assert_eq!(sh(home.path(), state), "second\nfirst\n?? app/draft\n");
}

#[tokio::test]
async fn work_that_cannot_come_back_is_kept_and_the_printed_commands_recover_it() {
    let home = scratch();
    sh(home.path(), "mkdir tmp project");
    let script = "echo precious >work; truncate -s 21G huge";
    let ran = cli(home.path(), &["run", "--workspace", "project", "--", "sh", "-c", script]).await;
    assert_eq!(ran.code, Some(125), "{ran:?}");
    // Another run must not take it for litter.
    cli(home.path(), &["run", "--", "true"]).await.ok();

    let mut dev = leasehold(home.path());
    dev.args(&shlex::split(printed(&ran).pop().unwrap()).unwrap()[1..])
        .args(["--listen", "127.0.0.1:0"]);
    let mut dev = Process::spawn(dev, home.path().join("dev.log"));
    until("dev is found", async || cli(home.path(), &["lease", "list"]).await.code == Some(0))
        .await;
    let [resume, pull, release, _] = printed(&ran)[..] else { panic!("{ran:?}") };
    // As printed, the pull fails again, and must not cost the sandbox.
    let mended = pull.replace(" &&", " --exclude=huge &&");
    let script = [resume, pull, release, &mended, release].join("\n");
    Outcome::of(in_shell(leasehold(home.path()), &script), b"").await.ok();
    assert_eq!(sh(home.path(), "cat project/work"), "precious\n");
    dev.signal(rustix::process::Signal::INT);
    dev.exit().await;
}

#[tokio::test]
async fn a_sandbox_with_work_left_is_kept_even_if_it_cannot_stop_or_be_resumed() {
    let site = Site::start().await;
    let deployment = &site.deployment;
    let proxy = deployment.proxy("endless", &site.local.worker.address, &[Capability::Stop]).await;
    deployment.register("endless", &proxy.address).await;
    deployment.ok("env create brief --provider local --default-ttl 23h30m").await;
    for (environment, place) in
        [("local", "reuse key"), ("endless", "reuse key"), ("brief", "lease")]
    {
        sh(deployment.dir.path(), &format!("mkdir \"{environment}'s\""));
        let run =
            format!("run --env {environment} --workspace \"{environment}'s\" -- ln -s /etc link");
        let ran = deployment.cli(&run).await;
        assert_eq!(ran.code, Some(125), "{ran:?}");
        assert!(
            ran.stderr.contains(&format!("kept under the {place}"))
                && ran.stderr.contains("until 2"),
            "{ran:?}"
        );

        let mut lines = printed(&ran);
        let lease = lines.last().unwrap().split(' ').next_back().unwrap();
        let mend = format!("leasehold exec {lease} -- sh -c 'readlink link >target; rm link'");
        lines.insert(lines.len() - 2, &mend);
        Outcome::of(in_shell(deployment.command(""), &lines.join("\n")), b"").await.ok();
        assert_eq!(sh(deployment.dir.path(), &format!("cat {environment}?s/target")), "/etc\n");
    }
    until("none is left", async || deployment.sandboxes(&[]).await.is_empty()).await;
}

#[tokio::test]
async fn a_conflict_is_not_a_success() {
    let (deployment, _local) = Deployment::with_local("").await;
    sh(deployment.dir.path(), "mkdir project; cd project; echo .env >.gitignore; echo host >.env");
    let ran =
        deployment.cli("run --workspace project -- sh -c ': >.gitignore; echo 1 >.env'").await;
    assert_eq!(ran.code, Some(1), "{ran:?}");
    assert_eq!(sh(deployment.dir.path(), "cat project/.env project/.env.sandbox-*"), "host\n1\n");
}

#[tokio::test]
async fn a_command_is_stopped_in_time_to_pull_before_the_lease_must_end() {
    let (deployment, _local) = Deployment::with_local("--lifetime 20s").await;
    sh(deployment.dir.path(), "mkdir project");
    let ran = deployment.cli("run --workspace project -- sh -c 'echo done >work; sleep 100'").await;
    assert_eq!(ran.code, Some(124), "{ran:?}");
    assert!(ran.stderr.contains("max_expire_time"), "{ran:?}");
    assert_eq!(sh(deployment.dir.path(), "cat project/work"), "done\n");
}
