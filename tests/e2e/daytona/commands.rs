//! Commands over connections that break, and what they must not leave behind.

use std::process::Command;

use leasehold_proto::provider::v1::ErrorReason::{NotRunning, Transient};
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::exec_result::Status::{self, ExitCode};
use leasehold_proto::provider::v1::{CloseStdin, ExecStart, Signal, TerminalSize};

use super::fake::{Effect, Fake, KEY};
use super::rig::{Rig, fails};
use crate::harness::until;

const INPUT: &str = "POST /toolbox/*/process/session/*/command/*/input";
const LOGS: &str = "GET /toolbox/*/process/session/*/command/*/logs";
const TERMINAL: Option<TerminalSize> = Some(TerminalSize { rows: 24, columns: 5000 });

/// Every byte, both of the log's markers, and no final newline.
fn awkward_bytes() -> Vec<u8> {
    (0..=255)
        .chain(*b"\n\x01\x01\x01out\n\x02\x02\x02err\n!exited 0\npartial")
        .cycle()
        .take(2000)
        .collect()
}

async fn assert_echoes_exactly(rig: &Rig) {
    let (sandbox, bytes) = (rig.create().await, awkward_bytes());
    let stdin = bytes.chunks(700).map(|it| Input::Stdin(it.to_vec().into()));
    let inputs = stdin.chain([Input::CloseStdin(CloseStdin {})]).collect();
    let start = rig.script(&sandbox, "tee copy; cat copy >&2; exit 3");
    let mut command = rig.spawn(start, inputs).await.unwrap();
    assert_eq!(command.finish().await.unwrap().status.unwrap(), ExitCode(3));
    assert!(command.stdout == bytes && command.stderr == bytes, "{command:?}");
}

#[tokio::test]
async fn markers_may_be_split_over_frames() {
    let rig = Rig::start().await;
    rig.fake.world().frame_size = Some(2);
    assert_echoes_exactly(&rig).await;
}

#[tokio::test]
async fn a_socket_that_drops_and_replays_loses_and_repeats_nothing() {
    let rig = Rig::start().await;
    rig.fake.world().log_breaks_after = Some(601);
    rig.fake.on(LOGS, 4, Effect::Refuse(502, "Bad Gateway"));
    assert_echoes_exactly(&rig).await;
    assert!(rig.fake.count(LOGS) > 12);
}

#[tokio::test]
async fn input_whose_reply_is_lost_arrives_once() {
    let rig = Rig::start().await;
    for _ in 0..2 {
        rig.fake.on(INPUT, 1, Effect::Refuse(500, "failed to open input pipe"));
        rig.fake.on(INPUT, 2, Effect::LoseReply);
    }
    assert_echoes_exactly(&rig).await;

    // And now for the input itself, which begins only after the job.
    let sandbox = rig.create().await;
    let inputs = vec![Input::Stdin(vec![b'x'; 1 << 20].into()), Input::CloseStdin(CloseStdin {})];
    let start = rig.script(&sandbox, "until [ -e go ]; do sleep 0.02; done; wc -c");
    let mut command = rig.spawn(start, inputs).await.unwrap();
    rig.fake.on(INPUT, 3, Effect::LoseReply);
    let root = rig.fake.world().sandbox(&sandbox.id).root.clone();
    std::fs::write(root.join("home/daytona/workspace/go"), "").unwrap();
    assert_eq!(
        (command.finish().await.unwrap().status.unwrap(), &*command.stdout),
        (ExitCode(0), &b"1048576\n"[..])
    );
}

#[tokio::test]
async fn no_secret_is_stored_shown_or_logged_and_no_session_is_left() {
    const SECRET: &str = "a-secret-of-the-command";
    let rig = Rig::start().await;
    let sandbox = rig.create().await;
    let root = rig.fake.world().sandbox(&sandbox.id).root.clone();
    let is_on_disk = |text: &str| {
        Command::new("grep")
            .args(["-rqF", "-D", "skip", text])
            .arg(&root)
            .status()
            .unwrap()
            .success()
    };
    for pty in [None, TERMINAL] {
        let script =
            r#"cat /proc/[0-9]*/cmdline > arguments; echo "up ${#TOKEN}"; exec sleep 3600"#;
        let env = [("TOKEN".into(), SECRET.into())].into();
        let start = ExecStart { env, pty, ..rig.script(&sandbox, script) };
        let mut command = rig.spawn(start, vec![]).await.unwrap();
        command.read_until(&format!("up {}", SECRET.len())).await;
        // The stored command is there to be found, and the job is not, even in base64.
        assert!(is_on_disk("lh_serve") && !is_on_disk(SECRET) && !is_on_disk("bGhfZXhwb3J0"));
        drop(command);
        let is_empty = |dir| root.join(dir).read_dir().unwrap().next().is_none();
        until("nothing is left", async || {
            is_empty("tmp") && is_empty("home/daytona/.daytona/sessions")
        })
        .await;
    }
    let left =
        r"grep -ls 'lh_[s]erve\|sleep.360[0]\|leasehold-.*/jo[b]' /proc/[0-9]*/cmdline | wc -l";
    let own: u32 = rig.sh(&rig.create().await, left).await.trim().parse().unwrap();
    until("no process is left", async || {
        rig.sh(&sandbox, left).await.trim().parse::<u32>().unwrap() <= own
    })
    .await;
    let log = rig.worker.process.log();
    assert!(log.contains("Daytona answered"));
    for secret in [SECRET, KEY, "a-variable-in-clear"] {
        assert!(!log.contains(secret), "{secret}");
    }
}

#[tokio::test]
async fn a_command_on_a_terminal_takes_signals() {
    let rig = Rig::start().await;
    let sandbox = rig.create().await;
    for signal in [Signal::Term, Signal::Kill] {
        let start = ExecStart { pty: TERMINAL, ..rig.script(&sandbox, "exec sleep 3600") };
        let mut command = rig.spawn(start, vec![Input::Signal(signal.into())]).await.unwrap();
        assert_eq!(
            (command.finish().await.unwrap().status.unwrap(), &*command.stdout),
            (Status::Signal(signal.into()), &b""[..])
        );
    }
}

#[tokio::test]
async fn a_command_ends_with_its_worker_and_a_child_that_was_left_writes_on() {
    let mut rig = Rig::before(Fake::start().await, "--reconnect-window 3s").await;
    let sandbox = rig.create().await;
    rig.sh(&sandbox, "(while echo noise; do echo >> pulse; sleep 0.1; done) &").await;
    let start = rig.script(&sandbox, "echo $$ > pid; echo up; exec sleep 3600");
    let mut command = rig.spawn(start, vec![]).await.unwrap();
    command.read_until("up").await;
    rig.restart().await;
    rig.sh(&sandbox, "while [ -e /proc/$(cat pid) ]; do sleep 0.1; done").await;
    rig.sh(&sandbox, "rm pulse; until [ -e pulse ]; do sleep 0.05; done").await;
}

#[tokio::test]
async fn only_a_command_that_has_not_been_sent_is_told_that_the_sandbox_does_not_run() {
    let rig = Rig::start().await;
    let sandbox = rig.create().await;
    let mut command = rig.spawn(rig.script(&sandbox, "exec sleep 3600"), vec![]).await.unwrap();
    rig.stop(&sandbox).await.unwrap();
    fails(command.finish().await, Transient, "lost touch");

    rig.make_run(&sandbox).await.unwrap();
    let sessions = rig.fake.count("POST /toolbox/*/process/session");
    rig.fake.on(LOGS, usize::MAX, Effect::Refuse(502, "Bad Gateway"));
    let stop = async {
        until("it has a session", async || {
            rig.fake.count("POST /toolbox/*/process/session") > sessions
        })
        .await;
        rig.fake.world().sandbox(&sandbox.id).put_in("stopped", "stopped");
        rig.fake.world().forget_faults();
    };
    fails(
        tokio::join!(rig.spawn(rig.script(&sandbox, ":"), vec![]), stop).0,
        NotRunning,
        "stopped",
    );
}
