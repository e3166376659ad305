//! The way into a sandbox's toolbox, and its plain `execute`.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use rustix::process::{Signal, kill_process_group};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::http::{Answer, Call, Refusal, ok, refuse};
use super::machine::{HOME, Machine, descendants};
use super::world::{Daemon, Key, Shared};
use super::{files, sessions, terminals};

pub(super) async fn route(
    world: &Shared,
    key: &Key,
    id: &str,
    call: &Call,
    path: &[&str],
    request: Request,
) -> Answer {
    let daemon = enter(world, key, id)?;
    let machine = &daemon.machine;
    match (call.method.as_str(), path) {
        ("GET", ["work-dir"]) => ok(json!({"dir": world.lock().work_dir.unwrap_or(HOME)})),
        ("GET", ["user-home-dir"]) => ok(json!({"dir": HOME})),
        ("POST", ["process", "execute"]) => execute(machine, call).await,
        (_, ["process", "session", rest @ ..]) => {
            let frame_size = world.lock().frame_size.unwrap_or(1024);
            let logs = (frame_size, world.lock().log_breaks_after);
            sessions::route(machine, &daemon.sessions, logs, call, rest, request).await
        }
        (_, ["process", "pty", rest @ ..]) => {
            let breaks_after = world.lock().terminals_break_after;
            terminals::route(machine, &daemon.terminals, breaks_after, call, rest, request)
        }
        (_, ["files", rest @ ..]) => files::route(world, machine, call, rest, request).await,
        _ => Err(call.no_route()),
    }
}

fn enter(world: &Shared, key: &Key, id: &str) -> Result<Arc<Daemon>, Refusal> {
    let mut world = world.lock();
    let (now, is_busybox) = (world.now(), world.is_busybox);
    match world.sandboxes.iter_mut().find(|it| it.id == id && it.organization == key.organization) {
        Some(sandbox) if ["started", "snapshotting"].contains(&sandbox.state) => {
            sandbox.active_at = now;
            let boot = || {
                let (sessions, terminals) = Default::default();
                Daemon { machine: Machine::boot(&sandbox.root, is_busybox), sessions, terminals }
                    .into()
            };
            Ok(sandbox.daemon.get_or_insert_with(boot).clone())
        }
        Some(_) => refuse(400, "failed to resolve container IP. Is the Sandbox started?"),
        None => refuse(401, "unauthorized: authentication failed"),
    }
}

/// The command is the shell's standard input, and both outputs go to one pipe.
async fn execute(machine: &Machine, call: &Call) -> Answer {
    let cwd = call.body["cwd"].as_str().unwrap_or(HOME);
    if machine.outside(cwd).is_some_and(|dir| !dir.is_dir()) {
        return ok(json!({"exitCode": -1, "result": ""}));
    }
    let mut shell = machine.shell(&[], cwd);
    for (name, value) in call.body["envs"].as_object().into_iter().flatten() {
        shell.env(name, value.as_str().unwrap());
    }
    let mut child = shell.stdout(Stdio::piped()).spawn().unwrap();
    let (pid, script) = (child.id().unwrap(), format!("exec 2>&1\n{}", call.text("command")));
    child.stdin.take().unwrap().write_all(script.as_bytes()).await.ok();
    // Hanging up does not end it.
    let finished = tokio::spawn(child.wait_with_output());
    let limit = call.body["timeout"].as_u64().filter(|it| *it > 0).unwrap_or(u32::MAX.into());
    let Ok(output) = tokio::time::timeout(Duration::from_secs(limit), finished).await else {
        descendants(pid).first().inspect(|shell| _ = kill_process_group(**shell, Signal::KILL));
        return refuse(408, "command execution timeout");
    };
    let output = output.unwrap().unwrap();
    ok(
        json!({"exitCode": output.status.code().unwrap_or(-1), "result": String::from_utf8_lossy(&output.stdout)}),
    )
}
