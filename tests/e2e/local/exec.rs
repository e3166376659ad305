//! Commands: their streams, their results, and what becomes of their descendants.

use std::time::Duration;

use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::*;

use super::worker::*;

fn on_terminal(start: ExecStart) -> ExecStart {
    ExecStart { pty: Some(TerminalSize { rows: 24, columns: 80 }), ..start }
}

#[tokio::test]
async fn every_byte_value_passes_through_and_input_ends() {
    let (worker, id) = sandbox().await;
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let mut exec = worker.spawn(&id, "cat /dev/stdin > /dev/stdout").await;
    bytes.chunks(100_000).for_each(|chunk| exec.send(Input::Stdin(chunk.to_vec().into())));
    exec.send(Input::CloseStdin(CloseStdin {}));
    assert_eq!(exec.finish().await.unwrap().status, exited(0));
    assert!(exec.stdout == bytes);
}

#[tokio::test]
async fn a_timeout_kills_every_descendant_and_nothing_else() {
    for flags in [&[][..], &["--unconfined"]] {
        let worker = Worker::start(flags).await;
        let (id, bystander, doomed) = (worker.create().await, Sleeper::new(), Sleeper::new());
        worker.sh(&id, &format!("setsid {bystander} &")).await;
        bystander.reaches(1).await;
        let script = format!("{doomed} & setsid {doomed} & (setsid {doomed} &); wait");
        let timeout = Duration::from_secs(1).try_into().ok();
        let start = ExecStart { timeout, ..worker.shell(&id, &script) };
        assert!(worker.exec(start).await.unwrap().finish().await.unwrap().timed_out);
        assert_eq!((doomed.count(), bystander.count()), (0, 1));
    }
}

#[tokio::test]
async fn a_cancelled_call_kills_every_descendant_and_nothing_else() {
    let (worker, id) = sandbox().await;
    let (bystander, doomed) = (Sleeper::new(), Sleeper::new());
    let _other = worker.spawn(&id, &bystander.to_string()).await;
    let exec = worker.spawn(&id, &format!("(setsid {doomed} &); {doomed}")).await;
    doomed.reaches(2).await;
    bystander.reaches(1).await;
    drop(exec);
    doomed.reaches(0).await;
    assert_eq!(bystander.count(), 1);
}

#[tokio::test]
async fn a_command_cannot_escape_its_timeout_by_attacking_its_monitor() {
    let (worker, id) = sandbox().await;
    let doomed = Sleeper::new();
    let script = format!("kill -TERM $PPID; kill -STOP $PPID; setsid {doomed} & wait");
    let timeout = Duration::from_secs(1).try_into().ok();
    let start = ExecStart { timeout, ..worker.shell(&id, &script) };
    assert!(worker.exec(start).await.unwrap().finish().await.unwrap().timed_out);

    let mut exec = worker.spawn(&id, &format!("setsid {doomed} & read go; kill -KILL $PPID")).await;
    doomed.reaches(1).await;
    exec.send(Input::CloseStdin(CloseStdin {}));
    assert_eq!(reason(exec.finish().await), ErrorReason::Transient);
    doomed.reaches(0).await;
    assert_eq!(worker.sh(&id, "echo usable").await, "usable\n");
}

#[tokio::test]
async fn a_child_that_holds_the_output_delays_no_result_and_can_write_on() {
    let (worker, id) = sandbox().await;
    let child = Sleeper::new();
    let script = format!("mkfifo go; (read word < go; seq 1 200000 && {child}) & echo hi");
    assert_eq!(worker.sh(&id, &script).await, "hi\n");
    worker.sh(&id, "echo > go").await;
    child.reaches(1).await;
    worker.sh(&id, "yes &").await;
}

#[tokio::test]
async fn all_that_is_written_to_a_terminal_comes_before_the_result() {
    let (worker, id) = sandbox().await;
    for _ in 0..5 {
        let start = on_terminal(worker.shell(&id, "exec head -c 1048576 /dev/zero >&2"));
        let mut exec = worker.exec(start).await.unwrap();
        assert_eq!(exec.finish().await.unwrap().status, exited(0));
        assert_eq!((exec.stdout.len(), exec.stderr.len()), (1 << 20, 0));
    }
}

#[tokio::test]
async fn a_terminal_resizes_ends_its_input_and_interrupts() {
    let (worker, id) = sandbox().await;
    let script = "tty; stty size; cat > /dev/null; stty size < /dev/tty; exec sleep 300";
    let mut exec = worker.exec(on_terminal(worker.shell(&id, script))).await.unwrap();
    exec.read_until("/dev/pts/0\r\n24 80").await;
    exec.send(Input::Resize(TerminalSize { rows: 50, columns: 132 }));
    exec.send(Input::Stdin("half a line".into()));
    exec.send(Input::CloseStdin(CloseStdin {}));
    exec.read_until("50 132").await;

    let mut exec = worker.exec(on_terminal(worker.shell(&id, "echo up; read x"))).await.unwrap();
    exec.read_until("up").await;
    exec.send(Input::Stdin("\x03".into()));
    assert_eq!(exec.finish().await.unwrap().status, Some(exec_result::Status::Signal(2)));
}

#[tokio::test]
async fn a_signal_reaches_the_process_group_past_input_that_is_not_read() {
    let (worker, id) = sandbox().await;
    let child = Sleeper::new();
    let mut exec = worker.spawn(&id, &format!("{child} & wait")).await;
    child.reaches(1).await;
    exec.send(Input::Stdin(vec![0; 1 << 20].into()));
    exec.send(Input::Signal(Signal::Term.into()));
    assert_eq!(exec.finish().await.unwrap().status, Some(exec_result::Status::Signal(15)));
    child.reaches(0).await;
}

#[tokio::test]
async fn a_command_leads_a_session_with_default_signals_and_is_found_in_its_own_path() {
    let (worker, id) = sandbox().await;
    let report =
        r#"grep -E "^Sig(Blk|Ign)" /proc/self/status; [ $(cut -d" " -f6 /proc/$$/stat) = $$ ]"#;
    let write = format!(
        "mkdir bin; cd bin; echo '{report}' > bare; {{ echo '#!/bin/sh'; cat bare; }} > marked; chmod +x *"
    );
    worker.sh(&id, &write).await;
    for program in ["marked", "bare"] {
        let env = [("PATH".into(), "/workspace/bin:/usr/bin:/bin".into())].into();
        let start = ExecStart { argv: vec![program.into()], env, ..worker.shell(&id, "") };
        let mut exec = worker.exec(start).await.unwrap();
        assert_eq!(exec.finish().await.unwrap().status, exited(0), "{program}");
        // The C library keeps signals 32 and 33 for itself.
        let standard = |line: &str| u64::from_str_radix(&line[8..], 16).unwrap() & 0x7fff_ffff;
        assert_eq!(Vec::from_iter(exec.text().lines().map(standard)), [0, 0], "{program}");
    }
}

#[tokio::test]
async fn a_cwd_is_honoured_and_what_cannot_start_gets_a_typed_error() {
    let (worker, id) = sandbox().await;
    assert_eq!(worker.sh(&id, "pwd; touch plain").await, "/workspace\n");
    let pwd = worker.shell(&id, "pwd");
    let mut exec = worker.exec(ExecStart { cwd: "/usr".into(), ..pwd.clone() }).await.unwrap();
    exec.read_until("/usr\n").await;

    let running = |program: &str| ExecStart { argv: vec![program.into()], ..pwd.clone() };
    for (start, expected) in [
        (running("no-such-program"), ErrorReason::ProgramNotFound),
        (running("./plain"), ErrorReason::ProgramNotFound),
        (running("a\0b"), ErrorReason::InvalidRequest),
        (ExecStart { argv: vec![], ..pwd.clone() }, ErrorReason::InvalidRequest),
        (ExecStart { cwd: "/nowhere".into(), ..pwd.clone() }, ErrorReason::InvalidRequest),
        (ExecStart { sandbox: by_id("../.."), ..pwd.clone() }, ErrorReason::InvalidRequest),
        (ExecStart { sandbox: by_id(&new_id()), ..pwd.clone() }, ErrorReason::NotFound),
    ] {
        assert_eq!(reason(worker.exec(start).await), expected);
    }
}

#[tokio::test]
async fn a_variable_reaches_its_command_and_no_argument_list_file_or_log() {
    let (worker, id) = sandbox().await;
    let secret = new_id();
    let env = [("SECRET".to_owned(), secret.clone())].into();
    let start = ExecStart { env, ..worker.shell(&id, "echo $SECRET; read x") };
    let mut exec = worker.exec(start).await.unwrap();
    exec.read_until(&secret).await;
    assert!(!command_lines().any(|(_, line)| line.contains(&secret)));
    let mut grep = std::process::Command::new("grep");
    let found = grep.args(["-rl", &secret]).arg(worker.dir.path()).status().unwrap();
    assert_eq!(found.code(), Some(1));

    let env = worker.sh(&id, "env").await;
    assert!(env.contains("HOME=") && !env.contains(&secret) && !env.contains(CANARY), "{env}");
}
