//! Commands through the CLI or the client, the core and the real local worker.

use std::process::Stdio;

use leasehold_client::v1::exec_result::Status;
use leasehold_client::v1::*;
use leasehold_client::{Client, ExecOutput, Output, command};
use leasehold_transport::Address;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UnixStream};

use crate::harness::{Behavior, Deployment, Local, Op, Outcome, Process, reason, until};

pub(crate) async fn leased() -> (Deployment, Local, String) {
    let (deployment, local) = Deployment::with_local("").await;
    let lease = deployment.acquire("local").await.id;
    (deployment, local, lease)
}

/// How many processes in the sandbox are `sleep 300`.
pub(crate) async fn sleepers(deployment: &Deployment, lease: &str) -> usize {
    let listing = deployment
        .client
        .run(lease, command(["sh", "-c", "for p in /proc/[0-9]*; do cat $p/cmdline; echo; done"]))
        .await
        .unwrap();
    listing.stdout.lines().filter(|&line| line == "sleep\x00300\0").count()
}

async fn finish(mut output: ExecOutput) -> leasehold_client::Result<ExecResult> {
    loop {
        if let Output::Result(result) = output.next().await? {
            return Ok(result);
        }
    }
}

#[tokio::test]
async fn a_slow_reader_gets_every_byte_and_then_the_result() {
    let (deployment, _local, lease) = leased().await;
    let line = format!("exec {lease} -- sh -c 'seq 1 2000000; echo done >&2; exit 3'");
    let mut cli = tokio::process::Command::from(deployment.command(&line));
    let mut child =
        cli.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let (mut stdout, mut read) = (child.stdout.take().unwrap(), Vec::new());
    while (&mut stdout).take(50_000).read_to_end(&mut read).await.unwrap() > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    let expected: String = (1..=2_000_000).map(|n| format!("{n}\n")).collect();
    assert!(read == expected.as_bytes(), "{} bytes of {}", read.len(), expected.len());
    let rest = child.wait_with_output().await.unwrap();
    assert_eq!((rest.status.code(), &*rest.stderr), (Some(3), &b"done\n"[..]));
}

#[tokio::test]
async fn every_byte_value_goes_in_and_comes_back_and_eof_ends_the_command() {
    let (deployment, _local, lease) = leased().await;
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let outcome = Outcome::of(deployment.command(&format!("exec {lease} -- cat")), &bytes).await;
    assert!(outcome.bytes == bytes && outcome.code == Some(0), "{}", outcome.stderr);
}

#[tokio::test]
async fn the_streams_stay_apart_and_the_exit_is_the_commands() {
    let (deployment, _local, lease) = leased().await;
    let outcome = deployment
        .cli(&format!("exec {lease} -e 'A=x y' -- sh -c 'echo $A; echo err >&2; exit 7'"))
        .await;
    assert_eq!((&*outcome.stdout, &*outcome.stderr, outcome.code), ("x y", "err\n", Some(7)));
    assert_eq!(
        deployment.cli(&format!("exec {lease} -- sh -c 'kill -TERM $$'")).await.code,
        Some(143)
    );
    assert_eq!(deployment.ok(&format!("exec {lease} -- echo '$HOME; *'")).await, "$HOME; *");
}

#[tokio::test]
async fn a_timeout_is_reported_and_leaves_no_descendant() {
    let (deployment, _local, lease) = leased().await;
    for script in ["sleep 300 & wait", "setsid sleep 300 & wait"] {
        let outcome =
            deployment.cli(&format!("exec {lease} --timeout 500ms -- sh -c '{script}'")).await;
        assert_eq!(outcome.code, Some(124));
        outcome.fails_with(&["timed out"]);
        assert_eq!(sleepers(&deployment, &lease).await, 0);
    }
}

#[tokio::test]
async fn a_child_that_holds_the_pipe_does_not_hold_the_result() {
    let (deployment, _local, lease) = leased().await;
    assert_eq!(deployment.ok(&format!("exec {lease} -- sh -c 'sleep 300 & echo hi'")).await, "hi");
    until("the child runs on", async || sleepers(&deployment, &lease).await == 1).await;
}

#[tokio::test]
async fn a_stalled_reader_stalls_the_command_and_no_other_and_memory_stays_flat() {
    let (deployment, local, lease) = leased().await;
    deployment.ok(&format!("exec {lease} -- true")).await;
    let processes = [&deployment.cores[0], &local.worker.process];
    let before = processes.map(Process::peak_memory);

    let flood = command(["sh", "-c", "echo $$ > pid; exec head -c 1073741824 /dev/zero"]);
    let (_input, mut output) = deployment.client.exec(&lease, flood, None).await.unwrap();
    let mut readings = Vec::new();
    until("the command is blocked", async || {
        let progress = command(["sh", "-c", "grep wchar /proc/$(cat pid)/io"]);
        readings.push(deployment.client.run(&lease, progress).await.unwrap().stdout);
        readings.len() > 5
            && readings
                .iter()
                .rev()
                .take(5)
                .all(|it| it.contains("wchar") && Some(it) == readings.last())
    })
    .await;

    let mut received = 0;
    let result = loop {
        match output.next().await.unwrap() {
            Output::Stdout(bytes) => received += bytes.len(),
            Output::Result(result) => break result,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!((received, result.exit_code), (1 << 30, Some(0)));
    for (process, before) in processes.into_iter().zip(before) {
        assert!(
            process.peak_memory() < before + 32,
            "from {before} MiB to {}",
            process.peak_memory()
        );
    }
}

#[tokio::test]
async fn all_that_was_written_to_a_terminal_precedes_the_result() {
    let (deployment, _local, lease) = leased().await;
    let script = r"test -t 1 && head -c 1048576 /dev/zero | tr \\0 x";
    let (_input, mut output) = deployment
        .client
        .exec(&lease, command(["sh", "-c", script]), Some(TerminalSize { rows: 24, columns: 80 }))
        .await
        .unwrap();
    let mut received = Vec::new();
    while let Output::Stdout(bytes) = output.next().await.unwrap() {
        received.extend(bytes);
    }
    assert!(received == vec![b'x'; 1 << 20], "{} bytes", received.len());
}

#[tokio::test]
async fn commands_run_side_by_side() {
    let (deployment, _local, lease) = leased().await;
    // None can end before all eight have begun.
    let script = "mkdir -p met; touch met/$0; until [ $(ls met | wc -l) = 8 ]; do sleep 0.25; done";
    let lines: Vec<_> = (0..8).map(|n| format!("exec {lease} -- sh -c '{script}' {n}")).collect();
    for outcome in futures::future::join_all(lines.iter().map(|line| deployment.cli(line))).await {
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_cwd_is_honoured_and_a_missing_program_or_cwd_is_a_typed_error() {
    let (deployment, _local, lease) = leased().await;
    let work_dir = deployment.lease(&lease).await.work_dir;
    deployment.ok(&format!("exec {lease} -- mkdir 'a dir'")).await;
    assert_eq!(
        deployment.ok(&format!("exec {lease} --cwd 'a dir' -- pwd")).await,
        format!("{work_dir}/a dir")
    );
    assert_eq!(deployment.ok(&format!("exec {lease} --cwd /usr -- pwd")).await, "/usr");

    let missing = deployment.cli(&format!("exec {lease} -- no-such-program")).await;
    assert_eq!(missing.code, Some(127));
    missing.fails_with(&["no-such-program", "PROGRAM_NOT_FOUND"]);
    deployment
        .fails(&format!("exec {lease} --cwd nowhere -- pwd"), &["nowhere", "INVALID_ARGUMENT"])
        .await;
}

#[tokio::test]
async fn run_caps_its_output_and_says_so() {
    let (deployment, _local, lease) = leased().await;
    let script = r"cat; head -c 3000000 /dev/zero | tr \\0 \\377; echo done >&2";
    let request = RunRequest {
        lease_id: lease,
        command: Some(command(["sh", "-c", script])),
        stdin: "in".into(),
        measure: false,
    };
    let ran = deployment.client.execs().run(request).await.unwrap().into_inner();
    assert!(
        ran.stdout.starts_with("in\u{fffd}") && ran.stdout.len() <= 1 << 20 && ran.stdout_truncated
    );
    assert_eq!((&*ran.stderr, ran.stderr_truncated), ("done\n", false));
    assert_eq!(ran.result.unwrap().exit_code, Some(0));
}

#[tokio::test]
async fn run_keeps_the_summary_that_ends_a_long_output() {
    let (deployment, _local, lease) = leased().await;
    let script = "echo start; yes | head -c 5242880; echo 12 passed";
    let client = &deployment.client;
    let both = command(["sh", "-c", &format!("{script}; ({script}) >&2")]);
    let request =
        RunRequest { lease_id: lease.clone(), command: Some(both.clone()), ..Default::default() };
    let ran = client.execs().run(request).await.unwrap().into_inner();
    for (head, gap, tail) in [
        (&ran.stdout, ran.stdout_gap, &ran.stdout_tail),
        (&ran.stderr, ran.stderr_gap, &ran.stderr_tail),
    ] {
        assert!(head.starts_with("start\ny\n") && tail.ends_with("y\n12 passed\n"));
        assert_eq!((head.len(), gap, tail.len()), (1 << 20, (15 << 18) + 16, 1 << 18));
    }
    assert!(ran.stdout_truncated && ran.stderr_truncated);
    let again = RunResponse { result: ran.result, ..client.run(&lease, both).await.unwrap() };
    assert!(again == ran, "the Rust client keeps the same");
}

#[tokio::test]
async fn a_caller_who_leaves_takes_the_command_along_even_with_its_input_backed_up() {
    let (deployment, _local, lease) = leased().await;
    let mut exec = deployment.command(&format!("exec {lease} -- sh -c 'setsid sleep 300 & wait'"));
    exec.stdin(std::fs::File::open("/dev/zero").unwrap());
    let mut caller = Process::spawn(exec, deployment.path("caller.log"));
    until("the command runs", async || sleepers(&deployment, &lease).await == 1).await;
    let mut readings = Vec::new();
    until("the caller can send no more", async || {
        let io =
            std::fs::read_to_string(format!("/proc/{}/io", caller.pid().as_raw_nonzero())).unwrap();
        readings.push(io.lines().next().unwrap().to_owned());
        readings.len() > 10 && readings.iter().rev().take(10).all(|it| Some(it) == readings.last())
    })
    .await;
    caller.kill();
    until("the command is gone", async || sleepers(&deployment, &lease).await == 0).await;
}

#[tokio::test]
async fn commands_in_a_row_share_a_connection_and_one_that_is_dropped_still_dies() {
    let (deployment, _local, lease) = leased().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    let client = Client::new(address, &deployment.token).unwrap();
    let Address::Unix(core) = deployment.core_address(0) else { panic!("the core is on TCP") };
    let (accepted, connections) = tokio::sync::watch::channel(0);
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            accepted.send_modify(|count| *count += 1);
            let mut far = UnixStream::connect(&core).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });

    let opens_none = async |script: &str| {
        let before = *connections.borrow();
        let started = client.exec(&lease, command(["sh", "-c", script]), None).await.unwrap();
        (*connections.borrow() == before, started)
    };
    let mut kept = None;
    until("a command starts on the connection of the one before", async || {
        // It ends with input on its way, which must not stand in the next one's.
        let (_, (input, output)) = opens_none("head -c 1 >/dev/null").await;
        let (_, result) = tokio::join!(input.write(vec![0; 16 << 20].into()), finish(output));
        assert_eq!(result.unwrap().exit_code, Some(0));
        until("the last sleeper is gone", async || sleepers(&deployment, &lease).await == 0).await;
        let (is_reused, started) = opens_none("sleep 300; true").await;
        kept = is_reused.then_some(started);
        is_reused
    })
    .await;
    let (input, output) = kept.unwrap();
    tokio::spawn(async move { input.write(vec![0; 64 << 20].into()).await });
    until("the command runs", async || sleepers(&deployment, &lease).await == 1).await;
    drop(output);
    until("the command is gone", async || sleepers(&deployment, &lease).await == 0).await;
}

#[tokio::test]
async fn ctrl_c_reaches_the_command() {
    let (deployment, _local, lease) = leased().await;
    let exec = deployment.command(&format!(
        "exec {lease} -- sh -c 'trap \"exit 9\" INT; echo armed; sleep 300 & wait'"
    ));
    let mut caller = Process::spawn(exec, deployment.path("caller.log"));
    until("the trap is set", async || caller.log().contains("armed")).await;
    caller.signal(rustix::process::Signal::INT);
    assert_eq!(caller.exit().await.code(), Some(9));
}

#[tokio::test]
async fn the_end_of_a_lease_cuts_its_streams_on_every_replica() {
    let (mut deployment, _local, _) = leased().await;
    let other_replica = deployment.add_core().await;
    // Kept running, so that it is not the cleanup that ends the command.
    let lease = deployment.acquire("local --reuse-key k").await.id;
    let (_input, output) =
        other_replica.exec(&lease, command(["sleep", "300"]), None).await.unwrap();
    deployment.ok(&format!("lease release {lease} --keep=running")).await;
    assert_eq!(reason(finish(output).await), ErrorReason::LeaseEnded);

    deployment
        .fails(&format!("exec {lease} -- true"), &["has ended (RELEASED)", "acquire a new one"])
        .await;
    let next = deployment.acquire("local --reuse-key k").await.id;
    until("the command is gone", async || sleepers(&deployment, &next).await == 0).await;
}

#[tokio::test]
async fn a_cut_stream_is_an_error_and_never_a_success() {
    let (deployment, mut local, lease) = leased().await;
    let (_input, output) =
        deployment.client.exec(&lease, command(["sleep", "300"]), None).await.unwrap();
    local.worker.process.kill();
    assert_eq!(reason(finish(output).await), ErrorReason::ProviderUnavailable);

    let simulated = deployment.simulated("sim").await;
    simulated.once(Op::Exec, Behavior::Stall);
    let ends_early = deployment.cli("run --env sim -- true").await;
    assert_eq!(ends_early.code, Some(125));
    ends_early.fails_with(&["ended without a result"]);
}

#[tokio::test]
async fn only_a_success_has_the_exit_code_0_and_old_stubs_read_a_result_as_before() {
    /// `ExecResult` as the first release had it.
    #[derive(prost::Message)]
    struct Released {
        #[prost(oneof = "Either", tags = "1, 2")]
        status: Option<Either>,
    }
    #[derive(PartialEq, prost::Oneof)]
    enum Either {
        #[prost(int32, tag = 1)]
        ExitCode(i32),
        #[prost(int32, tag = 2)]
        Signal(i32),
    }

    let (deployment, _local, lease) = leased().await;
    for (script, timeout, code, as_before) in [
        ("true", 100, 0, Either::ExitCode(0)),
        ("exit 3", 100, 3, Either::ExitCode(3)),
        ("kill -SEGV $$", 100, 139, Either::Signal(11)),
        ("sleep 100", 1, 124, Either::Signal(9)),
    ] {
        let timeout = Some(prost_types::Duration { seconds: timeout, nanos: 0 });
        let ran = deployment
            .client
            .run(&lease, Command { timeout, ..command(["sh", "-c", script]) })
            .await;
        let result = ran.unwrap().result.unwrap();
        assert_eq!(result.exit_code, Some(code));
        assert_eq!(result.status.map(|Status::Signal(signal)| signal).is_some(), code > 3);
        let read: Released =
            prost::Message::decode(&*prost::Message::encode_to_vec(&result)).unwrap();
        assert_eq!(read.status, Some(as_before));
    }
}
