//! Terminals. Each runs an interactive login shell. Nothing is replayed, a reader that falls behind
//! is dropped, and what is still on its way when the shell ends is lost. Then the terminal is gone.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use axum::extract::Request;
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;

use super::http::{Answer, Call, Refusal, Reply, Socket, ok, refuse, upgrade};
use super::machine::{HOME, Machine, descendants};

pub(super) type Terminals = Mutex<HashMap<String, Arc<Terminal>>>;

pub(super) struct Terminal {
    master: OwnedFd,
    /// The connection takes it.
    shell: Mutex<Option<Child>>,
    pid: u32,
}

pub(super) fn route(
    machine: &Machine,
    terminals: &Terminals,
    breaks_after: Option<usize>,
    call: &Call,
    path: &[&str],
    request: Request,
) -> Answer {
    let mut terminals = terminals.lock();
    let [id, rest @ ..] = path else {
        terminals.insert(call.text("id").into(), Terminal::open(machine, &call.body)?.into());
        return Ok(Reply::Json(201, json!({"sessionId": call.text("id")})));
    };
    terminals.retain(|_, terminal| !terminal.has_ended());
    let Some(terminal) = terminals.get(*id).cloned() else {
        return refuse(404, "PTY session not found");
    };
    match (call.method.as_str(), rest) {
        ("GET", ["connect"]) => {
            upgrade(request, move |socket| terminal.serve(socket, breaks_after))
        }
        ("POST", ["resize"]) => {
            resize(&terminal.master, &call.body)?;
            ok(json!({
                "id": id, "active": true, "lazyStart": true, "cwd": HOME, "envs": {},
                "rows": call.body["rows"], "cols": call.body["cols"], "createdAt": "2026-01-01T00:00:00Z",
            }))
        }
        ("DELETE", []) => {
            terminals.remove(*id);
            descendants(terminal.pid).into_iter().for_each(|it| _ = kill_process(it, Signal::KILL));
            ok(json!({"message": "PTY session deleted"}))
        }
        _ => Err(call.no_route()),
    }
}

fn resize(master: &OwnedFd, size: &Value) -> Result<(), Refusal> {
    let [ws_row, ws_col] = ["rows", "cols"].map(|side| size[side].as_u64().unwrap() as u16);
    if ws_row.max(ws_col) > 1000 {
        return refuse(400, "rows and cols must be less than 1000");
    }
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    Ok(())
}

impl Terminal {
    fn open(machine: &Machine, size: &Value) -> Result<Self, Refusal> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        resize(&master, size)?;
        fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        let side = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut shell = machine.shell(&["--ctty"], HOME);
        shell.args(["-i", "-l"]).env("TERM", "xterm-256color");
        let shell = shell.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        Ok(Self { master, pid: shell.id().unwrap(), shell: Some(shell).into() })
    }

    fn has_ended(&self) -> bool {
        self.shell.lock().as_mut().is_some_and(|shell| shell.try_wait().unwrap().is_some())
    }

    async fn serve(self: Arc<Self>, socket: Socket, breaks_after: Option<usize>) {
        let Some(mut shell) = self.shell.lock().take() else { return };
        let master = || self.master.try_clone().unwrap();
        let mut screen = pipe::Receiver::from_owned_fd_unchecked(master()).unwrap();
        let mut keyboard = pipe::Sender::from_owned_fd_unchecked(master()).unwrap();
        let ((mut to_client, mut from_client), (queue, mut queued)) =
            (socket.split(), mpsc::channel(256));
        queue.try_send(Message::text(r#"{"type":"control","status":"connected"}"#)).unwrap();
        let read = async {
            let mut buffer = vec![0; 32 << 10];
            while let Ok(length @ 1..) = screen.read(&mut buffer).await
                && queue.try_send(Message::binary(buffer[..length].to_vec())).is_ok()
            {
                tokio::task::yield_now().await;
            }
        };
        let send = async {
            let mut left = breaks_after.unwrap_or(usize::MAX);
            while let Some(message) = queued.recv().await
                && left.checked_sub(message.len()).map(|rest| left = rest).is_some()
                && to_client.send(message).await.is_ok()
            {}
        };
        let write = async {
            while let Some(Ok(message)) = from_client.next().await {
                if message.is_binary() || message.is_text() {
                    keyboard.write_all(&message.into_data()).await.ok();
                }
            }
        };
        tokio::select! {
            _ = shell.wait() => {}
            () = read => {}
            () = send => {}
            () = write => {}
        }
        // The shell outlives its connection.
        *self.shell.lock() = Some(shell);
    }
}
