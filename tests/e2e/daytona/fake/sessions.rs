//! Sessions. Each is one long-lived shell that sources its commands. Their text is kept on the
//! sandbox's disk, their output is captured by line, and their input never ends.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use futures::SinkExt;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Signal, kill_process, kill_process_group};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Child;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::http::{Answer, Call, Reply, Socket, ok, refuse, upgrade};
use super::machine::{HOME, Machine, descendants};

/// Daytona passes each line through the shell's `read`.
const BYTES_PER_SECOND: u32 = 1_000_000;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;

pub(super) type Sessions = Mutex<HashMap<String, Arc<Session>>>;

pub(super) struct Session {
    /// As the sandbox names it, and as this machine does.
    dir: (String, PathBuf),
    shell: tokio::sync::Mutex<Child>,
    commands: Mutex<Vec<Arc<Command>>>,
    ended: CancellationToken,
}

struct Command {
    id: String,
    text: String,
    dir: PathBuf,
    echoes_input: bool,
    input: tokio::sync::Mutex<pipe::Sender>,
    state: watch::Sender<State>,
    /// How far any connection has got in the log.
    furthest: Mutex<usize>,
}

#[derive(Default)]
struct State {
    log: Vec<u8>,
    exit_code: Option<i32>,
}

/// `frame_size` and `breaks_after` shape the WebSocket of a log.
pub(super) async fn route(
    machine: &Machine,
    sessions: &Sessions,
    (frame_size, breaks_after): (usize, Option<usize>),
    call: &Call,
    path: &[&str],
    request: Request,
) -> Answer {
    let [id, rest @ ..] = path else { return create(machine, sessions, call) };
    let Some(session) = sessions.lock().get(*id).cloned() else {
        return refuse(if rest == ["exec"] { 500 } else { 404 }, "session not found");
    };
    let (command, rest) = match (call.method.as_str(), rest) {
        ("POST", ["exec"]) => return session.exec(call).await,
        ("GET", []) => {
            let commands: Vec<_> = session.commands.lock().iter().map(|it| it.show()).collect();
            return ok(json!({"sessionId": id, "commands": commands}));
        }
        ("DELETE", []) => {
            session.end().await;
            sessions.lock().remove(*id);
            return Ok(Reply::Empty(204));
        }
        (_, ["command", id, rest @ ..]) => {
            (session.commands.lock().iter().find(|it| it.id == *id).cloned(), rest)
        }
        _ => return Err(call.no_route()),
    };
    let Some(command) = command else { return refuse(404, "command not found") };
    match rest {
        [] => ok(command.show()),
        ["input"] => {
            let written = session.ended.run_until_cancelled(command.write(call.text("data"))).await;
            written.unwrap_or_else(|| refuse(500, "failed to write to input pipe"))
        }
        ["logs"] if call.header("upgrade").is_some() => {
            let has_markers = call.header("x-daytona-sdk-version").is_some()
                || call.header("x-daytona-split-output") == Some("true");
            upgrade(request, move |mut socket| async move {
                let follow = command.follow(&mut socket, (frame_size, has_markers), breaks_after);
                if let None | Some(Ok(())) = session.ended.run_until_cancelled(follow).await {
                    socket
                        .close(Some(CloseFrame { code: 1000.into(), reason: "".into() }))
                        .await
                        .ok();
                }
            })
        }
        ["logs"] => ok(command.logs()),
        _ => Err(call.no_route()),
    }
}

fn create(machine: &Machine, sessions: &Sessions, call: &Call) -> Answer {
    let (id, mut sessions) = (call.text("sessionId"), sessions.lock());
    if sessions.contains_key(id) {
        return refuse(409, "session already exists");
    }
    let inside = format!("{HOME}/.daytona/sessions/{id}");
    let outside = machine.outside(&inside).unwrap();
    let shell = machine.shell(&[], HOME).spawn().unwrap().into();
    let (commands, ended) = (Mutex::default(), machine.halted.child_token());
    sessions.insert(id.into(), Session { dir: (inside, outside), shell, commands, ended }.into());
    Ok(Reply::Empty(201))
}

impl Session {
    async fn exec(&self, call: &Call) -> Answer {
        let (id, is_async) = (Uuid::new_v4().to_string(), call.body["runAsync"] == true);
        let dir = self.dir.1.join(&id);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("command"), call.text("command")).unwrap();
        let [input, stdout, stderr] = ["input", "stdout", "stderr"].map(|name| {
            mkfifoat(CWD, dir.join(name), Mode::RWXU).unwrap();
            dir.join(name)
        });
        let open = |path| pipe::OpenOptions::new().open_receiver(path).unwrap();
        let (stdout, stderr) = (open(stdout), open(stderr));
        let command = Arc::new(Command {
            id: id.clone(),
            text: call.text("command").into(),
            echoes_input: call.body["suppressInputEcho"] != true,
            input: pipe::OpenOptions::new().read_write(true).open_sender(input).unwrap().into(),
            state: Default::default(),
            furthest: Mutex::default(),
            dir,
        });
        self.commands.lock().push(command.clone());

        let at = format!("{}/{id}", self.dir.0);
        let stdin = if is_async { format!("{at}/input") } else { "/dev/null".into() };
        let line = format!(
            ": >{at}/begun; . {at}/command <{stdin} >{at}/stdout 2>{at}/stderr; echo $? >{at}/code\n"
        );
        if let Some(shell) = &mut self.shell.lock().await.stdin {
            shell.write_all(line.as_bytes()).await.ok();
        }
        let (ended, watched) = (self.ended.clone(), command.clone());
        let finished = tokio::spawn(ended.run_until_cancelled_owned(async move {
            // A child that holds an output delays the code, and an `exit` never writes one.
            tokio::join!(watched.capture(stdout, STDOUT), watched.capture(stderr, STDERR));
            let code = || fs::read_to_string(watched.dir.join("code")).ok()?.trim().parse().ok();
            while code().is_none() {
                sleep(Duration::from_millis(20)).await;
            }
            watched.state.send_modify(|state| state.exit_code = code());
        }));
        if is_async {
            return Ok(Reply::Json(202, json!({"cmdId": id, "exitCode": null, "output": null})));
        }
        finished.await.unwrap();
        let mut reply = command.logs();
        (reply["cmdId"], reply["exitCode"]) = (id.into(), command.state.borrow().exit_code.into());
        ok(reply)
    }

    async fn end(&self) {
        let mut shell = self.shell.lock().await;
        for signal in [Signal::TERM, Signal::KILL] {
            let family = shell.id().map(descendants).unwrap_or_default();
            family.first().inspect(|leader| _ = kill_process_group(**leader, signal));
            family.iter().for_each(|member| _ = kill_process(*member, signal));
            timeout(Duration::from_secs(5), shell.wait()).await.ok();
        }
        self.ended.cancel();
        fs::remove_dir_all(&self.dir.1).ok();
    }
}

impl Command {
    fn show(&self) -> Value {
        let mut shown = json!({"id": self.id, "command": self.text});
        self.state.borrow().exit_code.inspect(|code| shown["exitCode"] = (*code).into());
        shown
    }

    /// As the shell's `read` does it, but faster.
    async fn capture(&self, pipe: pipe::Receiver, marker: u8) {
        let (mut pipe, mut line, mut lines) =
            (BufReader::with_capacity(1 << 16, pipe), vec![], vec![]);
        while pipe.read_until(b'\n', &mut line).await.unwrap() > 0 {
            if line.contains(&0) {
                line.retain(|byte| *byte != 0);
            }
            lines.extend_from_slice(&[marker; 3]);
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            lines.append(&mut line);
            if !pipe.buffer().contains(&b'\n') {
                sleep(Duration::from_secs(1) * lines.len() as u32 / BYTES_PER_SECOND).await;
                self.append(&std::mem::take(&mut lines));
            }
        }
    }

    fn append(&self, lines: &[u8]) {
        let file = fs::File::options().create(true).append(true).open(self.dir.join("log"));
        file.and_then(|mut file| file.write_all(lines)).ok();
        self.state.send_modify(|state| state.log.extend_from_slice(lines));
    }

    async fn write(&self, data: &str) -> Answer {
        if self.state.borrow().exit_code.is_some() {
            return refuse(410, "command has already completed");
        }
        if !self.dir.join("begun").exists() {
            return refuse(500, "failed to open input pipe");
        }
        let line = format!("{}\n", data.strip_suffix('\n').unwrap_or(data));
        self.input.lock().await.write_all(line.as_bytes()).await.unwrap();
        if self.echoes_input {
            self.append(&[&[STDOUT; 3], line.as_bytes()].concat());
        }
        Ok(Reply::Empty(204))
    }

    fn logs(&self) -> Value {
        let output = String::from_utf8_lossy(&self.state.borrow().log).into_owned();
        let [stdout, stderr] = ["\x01\x01\x01", "\x02\x02\x02"].map(|marker| {
            output
                .split_inclusive('\n')
                .filter_map(|it| it.strip_prefix(marker))
                .collect::<String>()
        });
        json!({"output": output, "stdout": stdout, "stderr": stderr})
    }

    /// Sends the log from its first byte, and ends with the command.
    async fn follow(
        &self,
        socket: &mut Socket,
        (frame_size, has_markers): (usize, bool),
        breaks_after: Option<usize>,
    ) -> tungstenite::Result<()> {
        let limit = breaks_after.map_or(usize::MAX, |more| *self.furthest.lock() + more);
        let (mut changes, mut sent) = (self.state.subscribe(), 0);
        while sent < limit {
            let has_more = |state: &State| state.log.len() > sent || state.exit_code.is_some();
            let mut unsent = {
                let state = changes.wait_for(has_more).await.unwrap();
                state.log[sent..limit.min(state.log.len())].to_vec()
            };
            if unsent.is_empty() {
                return Ok(());
            }
            sent += unsent.len();
            if !has_markers {
                unsent.retain(|byte| ![STDOUT, STDERR].contains(byte));
            }
            for frame in unsent.chunks(frame_size) {
                socket.feed(Message::binary(frame.to_vec())).await?;
            }
            socket.flush().await?;
        }
        *self.furthest.lock() = sent;
        Err(tungstenite::Error::ConnectionClosed)
    }
}
