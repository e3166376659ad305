//! What becomes of a command's processes: which must be killed, and which must be left alone.

use std::time::Duration;

use futures::future::try_join_all;
use leasehold_proto::provider::v1::exec_request::Input;
use leasehold_proto::provider::v1::{self as pb, Signal};

use crate::assert::{Checked, ensure, ensure_eq};
use crate::sandbox::Sandbox;

super::table::requirements! {
    "exec.timeout" [Exec] InSandbox(timeout):
        "A timeout kills every descendant, also in a new session, and is reported as such.";
    "exec.cancel" [Exec] InSandbox(cancel):
        "A cancel kills every descendant, also in a new session, and no other command's.";
    "exec.signal" [Exec] InSandbox(signal):
        "A signal reaches the command's process group.";
    "exec.background-child" [Exec] InSandbox(background_child):
        "The result does not wait for a child that holds the output, and the child runs on.";
    "exec.side-by-side" [Exec] InSandbox(side_by_side):
        "Commands run side by side, and each can signal the others' processes.";
    "exec.detachable" [Exec] InSandbox(detachable):
        "The sandbox has what the core's detached commands need.";
}

/// A child, one in a new session, and an orphan in a new session. Says `up` once they all run.
const PROCESS_TREE: &str = r#"echo $$ > parent.pid
    sleep 3600 & echo $! > child.pid
    setsid sh -c 'echo $$ > session.pid; exec sleep 3600' &
    (setsid sh -c 'echo $$ > orphan.pid; exec sleep 3600' &)
    until [ -s session.pid ] && [ -s orphan.pid ]; do sleep 0.05; done
    echo up; wait"#;

async fn timeout(sandbox: &Sandbox) -> Checked {
    let limited = |script, limit: Duration| pb::ExecStart {
        timeout: limit.try_into().ok(),
        ..sandbox.script(script)
    };
    sandbox.output(limited("sleep 0.2", sandbox.worker.timeout)).await?;
    // If the timeout fires before all the processes have started, retry with a longer one.
    let mut limit = Duration::from_secs(1);
    loop {
        let mut command = sandbox.spawn(limited(PROCESS_TREE, limit)).await?;
        let result = command.finish().await?;
        ensure(result.timed_out, "`timed_out`", (result, command.both_streams()))?;
        if command.text() == "up\n" {
            return sandbox.await_no_processes("after the timeout").await;
        }
        limit *= 2;
        ensure(limit < sandbox.worker.timeout, "the output so far", command.both_streams())?;
        sandbox.sh("rm -f *.pid").await?;
    }
}

async fn cancel(sandbox: &Sandbox) -> Checked {
    let mut bystander = sandbox.spawn(sandbox.program(&["cat"])).await?;
    let mut command = sandbox.spawn(sandbox.script(PROCESS_TREE)).await?;
    command.read_until("up").await?;
    ensure_eq("the number of its processes", sandbox.live_processes().await?.len(), 4)?;
    drop(command);
    sandbox.await_no_processes("after the cancel").await?;
    bystander.close_stdin();
    bystander.exits_with(0).await
}

async fn signal(sandbox: &Sandbox) -> Checked {
    for signal in [Signal::Term, Signal::Kill] {
        let script = "sh -c 'echo $$ > child.pid; echo up; exec sleep 3600' & wait";
        let mut command = sandbox.spawn(sandbox.script(script)).await?;
        command.read_until("up").await?;
        command.send(Input::Signal(signal.into()));
        command.killed_by(signal).await?;
        ensure_eq("stdout and stderr", command.both_streams(), ["up\n", ""])?;
        sandbox.await_no_processes("in the group after the signal").await?;
    }
    // A command that a shell started with `&` could not catch SIGINT.
    for (signal, name) in [(Signal::Int, "INT"), (Signal::Usr1, "USR1")] {
        let script = format!("trap 'exit 7' {name}; echo up; while :; do sleep 0.1; done");
        let mut command = sandbox.spawn(sandbox.script(&script)).await?;
        command.read_until("up").await?;
        command.send(Input::Signal(signal.into()));
        command.exits_with(7).await?;
    }
    Ok(())
}

async fn background_child(sandbox: &Sandbox) -> Checked {
    let said = sandbox.sh("sleep 3600 & echo $! > child.pid; echo hi").await?;
    ensure_eq("the output", said, "hi\n")?;
    sandbox.sh("sleep 0.5").await?;
    ensure_eq("what still runs", sandbox.live_processes().await?, ["child.pid"])?;
    sandbox.sh("kill $(cat child.pid)").await.map(drop)
}

async fn side_by_side(sandbox: &Sandbox) -> Checked {
    let rendezvous = ": > $$.here; until [ $(ls | wc -l) -ge 8 ]; do sleep 0.1; done";
    try_join_all((0..8).map(|_| sandbox.sh(rendezvous))).await?;

    let script = "echo $$ > other.pid; echo up; exec sleep 3600";
    let mut other = sandbox.spawn(sandbox.script(script)).await?;
    other.read_until("up").await?;
    sandbox.sh("kill $(cat other.pid)").await?;
    other.killed_by(Signal::Term).await
}

async fn detachable(sandbox: &Sandbox) -> Checked {
    let script = r#"for tool in setsid mkfifo dd; do command -v $tool >/dev/null || echo $tool; done
        sleep 0.01 2>/dev/null || echo 'sleep with fractions'
        [ -r /proc/$$/cmdline ] || echo /proc"#;
    ensure_eq("what it lacks", sandbox.sh(script).await?, "")
}
