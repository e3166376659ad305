//! Commands, on any provider.

use leasehold_client::v1::*;
use leasehold_client::{Output, command};

use super::{Leased, Subject};
use crate::exec::sleepers;
use crate::harness::{Outcome, reason, until};

pub(super) async fn check(subject: Subject<'_>) {
    let sandbox = subject.lease().await;
    a_missing_program_differs_from_one_that_cannot_run(&sandbox).await;
    a_command_does_not_outlive_its_supervisor(&sandbox).await;
    closed_input_refuses_more(&sandbox).await;
    a_result_says_what_the_command_used(&sandbox).await;
    a_long_output_keeps_its_start_and_its_end(&sandbox).await;
    an_id_stands_for_one_command(&sandbox).await;
    a_timeout_kills_a_child_that_has_left_and_cleared_its_variables(&sandbox).await;
    input_is_taken_once_however_often_it_is_sent(&sandbox).await;
    a_terminal_can_be_left_and_typed_on_again(&sandbox).await;
    a_login_shell_finds_the_users_own_tools(&sandbox, subject).await;
    commands_carry_over_to_the_next_lease(sandbox).await.release().await;
}

async fn a_missing_program_differs_from_one_that_cannot_run(sandbox: &Leased<'_>) {
    sandbox.sh("echo true >plain; printf '#!/no/such/shell\\n' >orphan; chmod +x orphan").await;
    for flags in ["", "--detach"] {
        for (program, code, reason) in [
            ("no-such-program", 127, "PROGRAM_NOT_FOUND"),
            ("./missing", 127, "PROGRAM_NOT_FOUND"),
            ("./plain", 126, "PROGRAM_NOT_EXECUTABLE"),
            ("./orphan", 126, "PROGRAM_NOT_EXECUTABLE"),
            ("/", 126, "PROGRAM_NOT_EXECUTABLE"),
        ] {
            let refused = sandbox.cli("exec", &format!("{flags} -- {program}")).await;
            assert_eq!(refused.code, Some(code), "{refused:?}");
            refused.fails_with(&[program, reason]);
        }
    }
    assert_eq!(sandbox.ok("execs", "--json").await, "{}");
}

async fn a_command_does_not_outlive_its_supervisor(sandbox: &Leased<'_>) {
    let script = "read go; echo $$ >/tmp/unwatched; kill -9 $PPID; exec sleep 600";
    sandbox.ok("exec", &format!("--detach -i --id unwatched -- sh -c '{script}'")).await;
    _ = sandbox.client.detached_input(&sandbox.id, "unwatched").write("\n".into()).await;
    sandbox.cli("attach", "unwatched").await.fails_with(&["EXEC_LOST"]);
    let arguments = "cat /proc/$(cat /tmp/unwatched)/cmdline 2>/dev/null || true";
    until("it has ended", async || sandbox.sh(arguments).await.is_empty()).await;
}

async fn closed_input_refuses_more(sandbox: &Leased<'_>) {
    sandbox.ok("exec", "--detach -i --id closed -- sleep 600").await;
    let mut input = sandbox.client.detached_input(&sandbox.id, "closed");
    input.close().await.unwrap();
    assert_eq!(reason(input.write("late".into()).await), ErrorReason::WrongState);
    sandbox.ok("signal", "closed KILL").await;
}

async fn a_result_says_what_the_command_used(sandbox: &Leased<'_>) {
    let seconds = |time: Option<prost_types::Duration>| {
        std::time::Duration::try_from(time.unwrap()).unwrap().as_secs_f64()
    };
    let run = async |script: &str| {
        sandbox
            .client
            .run(&sandbox.id, command(["sh", "-c", script]))
            .await
            .unwrap()
            .result
            .unwrap()
    };
    let large = run("x=x; for n in $(seq 24); do x=$x$x; done").await;
    let idle = run("sleep 1").await;
    assert!(
        large.peak_memory_bytes > 16 << 20 && idle.peak_memory_bytes < 16 << 20,
        "{large:?} {idle:?}"
    );
    assert!(seconds(idle.duration) >= 1.0 && seconds(idle.cpu_time) < 0.5, "{idle:?}");
    assert!(seconds(large.cpu_time) > 0.0);

    for measure in [false, true] {
        let (lease_id, command) = (sandbox.id.clone(), Some(command(["true"])));
        let request = RunRequest { lease_id, command, measure, ..Default::default() };
        let result = sandbox.client.execs().run(request).await.unwrap().into_inner().result;
        assert_eq!(result.unwrap().duration.is_some(), measure);
    }
}

async fn a_long_output_keeps_its_start_and_its_end(sandbox: &Leased<'_>) {
    let script = command(["sh", "-c", "yes | head -c 5242880; echo summary"]);
    let request =
        RunRequest { lease_id: sandbox.id.clone(), command: Some(script), ..Default::default() };
    let ran = sandbox.client.execs().run(request).await.unwrap().into_inner();
    assert!(ran.stdout.starts_with("y\n") && ran.stdout_tail.ends_with("summary\n"));
    assert_eq!(ran.stdout.len() + ran.stdout_gap as usize + ran.stdout_tail.len(), (5 << 20) + 8);
}

async fn an_id_stands_for_one_command(sandbox: &Leased<'_>) {
    let start = "--detach --id one -e A=hunter2 -- sh -c 'echo ran >>log; exit 140'";
    sandbox.ok("exec", start).await;
    assert_eq!(sandbox.cli("attach", "one").await.code, Some(140));
    sandbox.ok("exec", start).await;
    for other in
        [start.replace("140", "0"), start.replace("hunter2", "hunter3"), format!("-i {start}")]
    {
        sandbox.cli("exec", &other).await.fails_with(&["another command", "ALREADY_EXISTS"]);
    }
    assert_eq!(sandbox.sh("cat log").await, "ran\n");
    assert_eq!(sandbox.exec("one").await.result.unwrap().status, None, "140 is no signal");
    let search = r#"cd "${LEASEHOLD_AGENT_HOME:-${TMPDIR:-/tmp}}"/.leasehold-????????-*/execs; ls */one; ! grep -r hunter2 ."#;
    assert!(sandbox.sh(search).await.contains("started"));
}

async fn a_timeout_kills_a_child_that_has_left_and_cleared_its_variables(sandbox: &Leased<'_>) {
    let escape =
        r#"(setsid env -i "$(command -v sh)" -c "echo left; exec sleep 300" &); sleep 300"#;
    let id = sandbox.ok("exec", &format!("--detach --timeout 2s -- sh -c '{escape}'")).await;
    let ended = sandbox.cli("attach", &id).await;
    assert_eq!((ended.code, &*ended.stdout), (Some(124), "left"));
    assert_eq!(sleepers(sandbox.deployment, &sandbox.id).await, 0);
}

async fn input_is_taken_once_however_often_it_is_sent(sandbox: &Leased<'_>) {
    sandbox.ok("exec", "--detach -i --id cat -- cat").await;
    let write = async |exec_id: &str, writer_id: &str, offset, text: &'static str| {
        let (lease_id, exec_id, writer_id) = (sandbox.id.clone(), exec_id.into(), writer_id.into());
        let request = WriteExecRequest {
            lease_id,
            exec_id,
            writer_id,
            offset,
            stdin: text.into(),
            close_stdin: false,
        };
        sandbox.client.execs().write_exec(request).await
    };
    for (writer, offset, text) in
        [("a", 0, "12"), ("a", 0, "12"), ("b", 0, "x"), ("a", 1, "234"), ("", 0, "!"), ("", 0, "!")]
    {
        write("cat", writer, offset, text).await.unwrap();
    }
    assert_eq!(reason(write("cat", "a", 5, "gap").await), ErrorReason::InvalidArgument);
    assert_eq!(reason(write("one", "a", 0, "deaf").await), ErrorReason::WrongState);

    // Far more than is held for a command that is not reading.
    let rest = Vec::from_iter((0..=255).cycle().take(3 << 20));
    let typed =
        Outcome::of(sandbox.deployment.command(&sandbox.line("attach", "cat -i")), &rest).await;
    assert!(
        typed.code == Some(0) && typed.bytes == [&b"12x34!!"[..], &rest].concat(),
        "{}",
        typed.stderr
    );
}

/// Types on a terminal through a connection of its own, and leaves once `expected` is shown.
async fn type_and_see(sandbox: &Leased<'_>, id: &str, keys: &str, expected: &str) {
    let stdout_offset = sandbox.exec(id).await.stdout_size;
    let request = AttachExecRequest {
        lease_id: sandbox.id.clone(),
        exec_id: id.into(),
        stdout_offset,
        stderr_offset: 0,
    };
    let (mut screen, mut shown) = (sandbox.client.attach(request).await.unwrap(), String::new());
    sandbox.client.detached_input(&sandbox.id, id).write(keys.to_owned().into()).await.unwrap();
    while !shown.contains(expected) {
        let next = tokio::time::timeout(crate::harness::WAIT_TIMEOUT, screen.next()).await;
        let Ok(Ok(Output::Stdout(bytes))) = next else { panic!("{next:?} after {shown:?}") };
        shown += &String::from_utf8_lossy(&bytes);
    }
}

async fn a_terminal_can_be_left_and_typed_on_again(sandbox: &Leased<'_>) {
    sandbox.ok("exec", "--detach -t --id terminal -- sh").await;
    type_and_see(sandbox, "terminal", "n=$((6 * 7)); echo set$n\n", "set42").await;
    let size = Some(TerminalSize { rows: 31, columns: 97 });
    let request =
        ResizeExecRequest { lease_id: sandbox.id.clone(), exec_id: "terminal".into(), size };
    sandbox.client.execs().resize_exec(request).await.unwrap();
    type_and_see(sandbox, "terminal", "echo $n $(stty size)\n", "42 31 97").await;
}

async fn a_login_shell_finds_the_users_own_tools(sandbox: &Leased<'_>, subject: Subject<'_>) {
    sandbox
        .sh("mkdir -p ~/.local/bin; cd ~/.local/bin; echo 'echo found' >tool; chmod +x tool")
        .await;
    assert_eq!(sandbox.ok("exec", "-- tool").await, "found");
    let shell = if subject.has_tools { "bash" } else { "sh" };
    assert_eq!(sandbox.ok("exec", &format!("-- {shell} -lc tool")).await, "found");
}

async fn commands_carry_over_to_the_next_lease(first: Leased<'_>) -> Leased<'_> {
    first.ok("exec", "--detach --id sleeper -- sleep 300").await;
    assert_eq!(first.exec("sleeper").await.state(), ExecState::Running);
    let earlier = first.id.clone();
    let next = first.keep_and_resume("running").await;

    type_and_see(&next, "terminal", "echo again$n\n", "again42").await;
    assert_eq!(next.cli("attach", "one").await.code, Some(140));
    assert_eq!(next.exec("sleeper").await.lease_id, earlier);

    next.ok("exec", "--detach --id sleeper -- echo new").await;
    assert_eq!(next.ok("attach", "sleeper").await, "new");
    let shadowed = format!("{earlier}/sleeper");
    assert!(next.ok("execs", "").await.contains(&shadowed));
    next.ok("signal", &shadowed).await;
    assert_eq!(next.cli("attach", &shadowed).await.code, Some(143));
    until("it is gone", async || sleepers(next.deployment, &next.id).await == 0).await;
    next
}
