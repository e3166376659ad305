//! Detached commands, and the interactive shell.

use std::io::Write;

use leasehold_client::Output;
use leasehold_client::v1::*;
use leasehold_proto::provider::v1::Capability;
use rustix::{pty, termios};

use crate::exec::{leased, sleepers};
use crate::harness::{Deployment, Outcome, Process, until};

#[tokio::test]
async fn a_detached_command_outlives_the_core_and_the_worker_and_every_byte_arrives_once() {
    let (mut deployment, mut local, lease) = leased().await;
    let script = "seq 1 100000; echo a >&2; until [ -e go ]; do sleep 0.05; done; seq 100001 200000; echo b >&2; exit 7";
    deployment.ok(&format!("exec {lease} --detach --id job -- sh -c '{script}'")).await;
    let expected: String = (1..=200_000).map(|n| format!("{n}\n")).collect();

    let mut attach = deployment.command(&format!("attach {lease} job"));
    let mut follower = attach
        .stdout(std::fs::File::create(deployment.path("out")).unwrap())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let out = deployment.path("out");
    let followed = || std::fs::read_to_string(&out).unwrap();
    until("the first half has arrived", async || followed().ends_with("\n100000\n")).await;

    deployment.cores[0].kill();
    local.worker.process.kill();
    local.worker.revive().await;
    deployment.revive_core(0).await;
    assert!(deployment.ok(&format!("execs {lease}")).await.contains("RUNNING"));
    deployment.ok(&format!("exec {lease} -- touch go")).await;

    until("the follower ends", async || follower.try_wait().unwrap().is_some()).await;
    assert!(follower.wait().unwrap().code() == Some(7) && followed() == expected);
    let again =
        deployment.cli(&format!("attach {lease} job --stdout-offset 1000 --stderr-offset 2")).await;
    assert!(again.bytes == expected.as_bytes()[1000..]);
    assert_eq!((again.code, &*again.stderr), (Some(7), "b\n"));
}

#[tokio::test]
async fn an_id_starts_its_command_once_however_often_and_at_once_it_is_sent() {
    let (deployment, _local, lease) = leased().await;
    let start = format!("exec {lease} --detach --id once -- sh -c 'echo ran >> log'");
    futures::future::join_all((0..6).map(|_| deployment.ok(&start))).await;
    deployment.ok(&format!("attach {lease} once")).await;
    deployment.ok(&start).await;
    assert_eq!(deployment.ok(&format!("exec {lease} -- cat log")).await, "ran");
    assert_eq!(
        deployment.json(&format!("execs {lease}")).await["execs"].as_array().unwrap().len(),
        1
    );
}

#[tokio::test]
async fn a_detached_command_gets_its_setting_untouched_and_faults_are_typed() {
    let (deployment, _local, lease) = leased().await;
    let flags = "--cwd /usr -e TMPDIR=/elsewhere -e PATH=/bin -e 'A=$(b) \"c\"'";
    let id = deployment
        .ok(&format!(
            "exec {lease} --detach {flags} -- sh -c 'echo $PWD $TMPDIR $PATH $A \"$0\"; cat' '*; x'"
        ))
        .await;
    assert_eq!(
        deployment.ok(&format!("attach {lease} {id}")).await,
        "/usr /elsewhere /bin $(b) \"c\" *; x"
    );

    deployment
        .fails(&format!("exec {lease} --detach -- no-such-program"), &["PROGRAM_NOT_FOUND"])
        .await;
    deployment.fails(&format!("exec {lease} --detach --id ../x -- true"), &["exec_id"]).await;
    for command in ["attach", "signal"] {
        deployment
            .fails(&format!("{command} {lease} nope"), &["no command nope", "NOT_FOUND"])
            .await;
    }
}

#[tokio::test]
async fn a_detached_command_can_be_signalled_and_its_timeout_kills_every_descendant() {
    let (deployment, _local, lease) = leased().await;
    signal_and_time_out(deployment, lease).await;
}

#[tokio::test]
#[ignore = "needs busybox in /bin or /usr/bin"]
async fn with_busybox_a_detached_command_can_be_signalled_and_timed_out() {
    let (deployment, _local, lease) = leased().await;
    let install =
        "mkdir -p ~/.local/bin; busybox --install -s ~/.local/bin; grep --help 2>&1; true";
    assert!(deployment.ok(&format!("exec {lease} -- sh -c '{install}'")).await.contains("BusyBox"));
    signal_and_time_out(deployment, lease).await;
}

async fn signal_and_time_out(deployment: Deployment, lease: String) {
    for (signal, code) in [("INT", 130), ("term", 143), ("9", 137)] {
        let id = deployment.ok(&format!("exec {lease} --detach -- sleep 300")).await;
        assert!(deployment.ok(&format!("execs {lease}")).await.contains("RUNNING"));
        deployment.ok(&format!("signal {lease} {id} {signal}")).await;
        let ended = deployment.cli(&format!("attach {lease} {id}")).await;
        assert_eq!((ended.code, &*ended.stderr), (Some(code), ""));
        deployment.ok(&format!("signal {lease} {id}")).await;
    }
    let id = deployment.ok(&format!("exec {lease} --detach --timeout 1s -- sh -c 'setsid sleep 300 & env -i sleep 300 & wait'")).await;
    assert_eq!(deployment.cli(&format!("attach {lease} {id}")).await.code, Some(124));
    assert_eq!(sleepers(&deployment, &lease).await, 0);

    let id = deployment
        .ok(&format!("exec {lease} --detach --timeout 1h -- sh -c 'sleep 300 & echo hi'"))
        .await;
    assert_eq!(deployment.ok(&format!("attach {lease} {id}")).await, "hi");
    assert_eq!(sleepers(&deployment, &lease).await, 1);
}

#[tokio::test]
async fn output_is_bounded_and_what_was_dropped_is_reported_as_a_gap() {
    const TOTAL: u64 = 130 << 20;
    let (deployment, _local, lease) = leased().await;
    deployment
        .ok(&format!(
            "exec {lease} --detach --id flood -- sh -c 'head -c {} /dev/zero; printf end'",
            TOTAL - 3
        ))
        .await;
    deployment.until_prints(&format!("execs {lease}"), "FINISHED").await;

    let request = AttachExecRequest {
        lease_id: lease.clone(),
        exec_id: "flood".into(),
        ..Default::default()
    };
    let mut attachment = deployment.client.attach(request).await.unwrap();
    let Output::StdoutGap(gap) = attachment.next().await.unwrap() else { panic!("no gap") };
    let mut kept = Vec::new();
    while let Output::Stdout(bytes) = attachment.next().await.unwrap() {
        kept.extend_from_slice(&bytes);
    }
    assert!(gap + kept.len() as u64 == TOTAL && kept.ends_with(b"\0end"));
    assert!((64 << 20..108 << 20).contains(&kept.len()), "{} bytes are kept", kept.len());
}

#[tokio::test]
async fn output_is_exact_even_where_exec_is_not_binary_safe() {
    let (deployment, local) = Deployment::with_local("").await;
    let text_only =
        deployment.proxy("text", &local.worker.address, &[Capability::ExecBinarySafe]).await;
    deployment.register("text", &text_only.address).await;
    let lease = deployment.acquire("text").await.id;
    let escapes: String = (0..=255).map(|byte| format!("\\{byte:03o}")).collect();
    let id = deployment.ok(&format!("exec {lease} --detach -- printf '{escapes}'")).await;
    assert_eq!(
        deployment.cli(&format!("attach {lease} {id}")).await.bytes,
        (0..=255).collect::<Vec<u8>>()
    );
}

#[tokio::test]
async fn a_command_whose_processes_vanished_is_lost_also_to_the_next_lease() {
    let (deployment, _local, _) = leased().await;
    let lease = deployment.acquire("local --reuse-key k").await.id;
    deployment
        .ok(&format!("exec {lease} --detach --id job -- sh -c 'echo before; echo $PPID >supervisor; sleep 300'"))
        .await;
    until("it runs", async || sleepers(&deployment, &lease).await == 1).await;
    deployment.ok(&format!("exec {lease} -- sh -c 'kill -KILL $(cat supervisor)'")).await;
    let lost = deployment.cli(&format!("attach {lease} job")).await;
    assert_eq!((&*lost.stdout, lost.code), ("before", Some(125)));
    lost.fails_with(&["EXEC_LOST"]);

    deployment.ok(&format!("lease release {lease} --keep=running")).await;
    let next = deployment.acquire("local --reuse-key k").await.id;
    assert!(deployment.ok(&format!("execs {next}")).await.contains("LOST"));
    Outcome::of(deployment.command(&format!("attach {lease} job")), b"")
        .await
        .fails_with(&["LEASE_ENDED"]);
}

#[tokio::test]
async fn the_shell_has_a_raw_terminal_that_resizes_takes_ctrl_c_and_can_be_left() {
    let (deployment, _local, lease) = leased().await;
    let terminal =
        pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
            .unwrap();
    pty::unlockpt(&terminal).unwrap();
    let resize = |ws_row, ws_col| {
        termios::tcsetwinsize(
            &terminal,
            termios::Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap()
    };
    resize(30, 100);
    let flags = pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC;
    let open = |screen| {
        let mut command = deployment.command(&format!("shell {lease}"));
        command.stdin(pty::ioctl_tiocgptpeer(&terminal, flags).unwrap());
        Process::spawn(command, deployment.path(screen))
    };
    let mut shell = open("screen");
    let is_raw = || {
        !termios::tcgetattr(&terminal).unwrap().local_modes.contains(termios::LocalModes::ICANON)
    };
    let press = |keys: &str| {
        std::fs::File::from(terminal.try_clone().unwrap()).write_all(keys.as_bytes()).unwrap()
    };
    until("the terminal is raw", async || is_raw()).await;

    press("stty size\r");
    until("it has the size", async || shell.log().contains("30 100")).await;
    resize(40, 120);
    shell.signal(rustix::process::Signal::WINCH);
    until("it has the new size", async || {
        press("stty size\r");
        shell.log().contains("40 120")
    })
    .await;

    press("sleep 300\r");
    until("it sleeps", async || sleepers(&deployment, &lease).await == 1).await;
    press("\x03");
    until("it is interrupted", async || sleepers(&deployment, &lease).await == 0).await;

    // Left by Ctrl-], and then by a signal, it is still the same shell.
    press("code=3\r\x1d");
    assert!(shell.exit().await.success() && !is_raw());
    let mut shell = open("second screen");
    until("the terminal is raw again", async || is_raw()).await;
    press("echo back$code\r");
    until("it answers", async || shell.log().contains("back3")).await;
    shell.signal(rustix::process::Signal::TERM);
    assert!(shell.exit().await.success() && !is_raw());
    let mut shell = open("third screen");
    until("the terminal is raw once more", async || is_raw()).await;
    press("exit $code\r");
    assert_eq!(shell.exit().await.code(), Some(3));
    assert!(!is_raw());
}

#[tokio::test]
async fn output_that_could_not_be_stored_is_never_passed_off_as_whole() {
    let (deployment, _local, lease) = leased().await;
    let script = "chmod 500 $LEASEHOLD_AGENT_HOME/.leasehold-*/execs/*/job; head -c 7000000 /dev/zero && chmod 700 $LEASEHOLD_AGENT_HOME/.leasehold-*/execs/*/job && touch finished";
    deployment.ok(&format!("exec {lease} --detach --id job -- sh -c '{script}'")).await;
    deployment.fails(&format!("attach {lease} job"), &["EXEC_LOST"]).await;
    deployment.ok(&format!("exec {lease} -- test -e finished")).await;
}
