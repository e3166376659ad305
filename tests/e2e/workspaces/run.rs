//! `leasehold run --workspace`, with no server to talk to.

use std::path::Path;

use super::job::sh;
use crate::harness::{Outcome, Process, leasehold, scratch, until};

async fn cli(home: &Path, arguments: &[&str]) -> Outcome {
    let mut command = leasehold(home);
    command.args(arguments).current_dir(home).env("TMPDIR", home.join("tmp"));
    Outcome::of(command, b"").await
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
    let printed = |verb: &str| {
        let mut lines = ran.stderr.lines().filter_map(|line| line.strip_prefix("  leasehold "));
        shlex::split(lines.find(|line| line.starts_with(verb)).expect(&ran.stderr)).unwrap()
    };
    // Another run must not take it for litter.
    cli(home.path(), &["run", "--", "true"]).await.ok();

    let mut dev = leasehold(home.path());
    dev.args(printed("dev")).args(["--listen", "127.0.0.1:0"]);
    let mut dev = Process::spawn(dev, home.path().join("dev.log"));
    until("dev is found", async || cli(home.path(), &["lease", "list"]).await.code == Some(0))
        .await;
    for (verb, flag) in [("pull", "--exclude=huge"), ("lease", "--wait")] {
        let words = printed(verb);
        cli(home.path(), &Vec::from_iter(words.iter().map(String::as_str).chain([flag])))
            .await
            .ok();
    }
    assert_eq!(sh(home.path(), "cat project/work"), "precious\n");
    dev.signal(rustix::process::Signal::INT);
    dev.exit().await;
}
