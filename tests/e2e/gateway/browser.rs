//! A real Vite in a sandbox of `dev`, in a real Chromium. `.ci/browser` installs both.

use std::process::Command;

use crate::dev::Home;
use crate::harness::Outcome;

#[tokio::test]
#[ignore = "needs Chromium, Playwright and Vite: run .ci/browser"]
async fn vite_loads_and_hot_reloads_and_previews_share_no_cookie() {
    let [python, vite] =
        ["LEASEHOLD_TEST_PYTHON", "LEASEHOLD_TEST_VITE"].map(|it| std::env::var(it).expect(it));
    let home = Home::new();
    let mut dev = home.dev(&format!("--allow-read {vite}")).await;
    let mut browse = Command::new(python);
    browse.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/gateway/browse.py"));
    browse.args([env!("CARGO_BIN_EXE_leasehold"), &format!("{vite}/node_modules/.bin/vite")]);
    browse.arg(dev.word_after("The console is at").await);
    browse.env("XDG_STATE_HOME", home.path());
    let outcome = Outcome::of(browse, b"").await;
    home.cli("lease release --holder browser --wait").await.ok();
    dev.signal(rustix::process::Signal::TERM);
    dev.exit().await;
    assert_eq!(outcome.ok(), "done");
}
