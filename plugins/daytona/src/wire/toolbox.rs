//! The routes of the toolbox, the daemon in each sandbox: commands, terminals and files.

use std::convert::Infallible;
use std::time::Duration;

use futures::{Stream, StreamExt};
use leasehold_sdk::TerminalSize;
use reqwest::multipart::{Form, Part};
use reqwest::{Body, Method};
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::{Endpoint, Request};
use super::{Kind, Log, PtyReader, PtyWriter, Result, sockets, tolerate};

/// This header selects how the toolbox behaves: without it, logs do not tell the streams apart.
const VERSION_HEADER: (&str, &str) = ("X-Daytona-SDK-Version", "0.190.0");
const NOT_FOUND: &[Kind] = &[Kind::Missing, Kind::NoRoute];
const MAX_TERMINAL_SIDE: u32 = 1000;
/// How much longer than a script's own timeout its answer may take.
const MARGIN: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct Toolbox {
    endpoint: Endpoint,
    sandbox: String,
}

/// A command that a session has been given.
pub(crate) struct SessionCommand {
    session: String,
    id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Finished {
    /// None must not be taken for 0.
    pub(crate) exit_code: Option<i32>,
    /// Both streams, as text.
    #[serde(default, rename = "result")]
    pub(crate) output: String,
}

impl Toolbox {
    pub(super) fn new(endpoint: Endpoint, sandbox: &str) -> Self {
        Self { endpoint, sandbox: sandbox.into() }
    }

    fn request(&self, action: &'static str, method: Method, path: &[&str]) -> Request<'_> {
        let path = [&[self.sandbox.as_str()], path].concat();
        let (name, version) = VERSION_HEADER;
        self.endpoint.request(action, method, &path).with(|it| it.header(name, version))
    }

    fn command_request(
        &self,
        SessionCommand { session, id }: &SessionCommand,
        action: &'static str,
        method: Method,
        rest: &[&str],
    ) -> Request<'_> {
        self.request(
            action,
            method,
            &[&["process", "session", session, "command", id], rest].concat(),
        )
    }

    /// The image's working directory and its user's home, in that order, as far as they are known.
    pub(crate) async fn base_dirs(&self) -> Result<impl Iterator<Item = String>> {
        let dirs = tokio::try_join!(self.directory("work-dir"), self.directory("user-home-dir"))?;
        Ok(dirs.0.into_iter().chain(dirs.1))
    }

    async fn directory(&self, route: &str) -> Result<Option<String>> {
        let request = self.request("find a directory", Method::GET, &[route]);
        let answer: Option<Value> = tolerate(request.json().await, NOT_FOUND)?;
        Ok(answer.and_then(|it| Some(it["dir"].as_str()?.into())))
    }

    /// Runs a line of the sandbox's shell to its end. Hanging up does not stop it.
    pub(crate) async fn execute(&self, line: &str, limit: Duration) -> Result<Finished> {
        let body = json!({"command": line, "timeout": limit.as_secs()});
        let request = self.request("run a script", Method::POST, &["process", "execute"]);
        request.body(&body).timeout(limit + MARGIN).json().await
    }

    /// Makes a session, and starts `line` in it. The sandbox stores that text.
    pub(crate) async fn open_session(&self, session: &str, line: &str) -> Result<SessionCommand> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Accepted {
            cmd_id: String,
        }
        let request = self.request("open a session", Method::POST, &["process", "session"]);
        let request = request.body(&json!({"sessionId": session})).idempotent();
        tolerate(request.done().await, &[Kind::Conflict])?;
        let body = json!({"command": line, "runAsync": true, "suppressInputEcho": true});
        let path = ["process", "session", session, "exec"];
        let request = self.request("start the command", Method::POST, &path);
        let Accepted { cmd_id } = request.body(&body).json().await?;
        Ok(SessionCommand { session: session.into(), id: cmd_id })
    }

    /// Ends a session's processes, and erases its log.
    pub(crate) async fn close_session(&self, session: &str) -> Result<()> {
        self.remove("close the session", &["process", "session", session]).await
    }

    pub(crate) async fn send_input(&self, command: &SessionCommand, lines: String) -> Result<()> {
        let request = self.command_request(command, "reach the command", Method::POST, &["input"]);
        request.body(&json!({"data": lines})).done().await
    }

    pub(crate) async fn has_ended(&self, command: &SessionCommand) -> Result<bool> {
        let request = self.command_request(command, "ask after the command", Method::GET, &[]);
        Ok(request.json::<Finished>().await?.exit_code.is_some())
    }

    /// Reconnects `log`, which continues where it left off.
    pub(crate) async fn follow(&self, command: &SessionCommand, log: &mut Log) -> Result<()> {
        let request = self.command_request(command, "follow the command", Method::GET, &["logs"]);
        log.resume(sockets::connect(request.query("follow", true)).await?);
        Ok(())
    }

    /// Makes a terminal, in which Daytona starts an interactive shell.
    pub(crate) async fn open_terminal(
        &self,
        id: &str,
        size: TerminalSize,
    ) -> Result<(PtyWriter, PtyReader)> {
        let mut body = size_json(size);
        // What the shell wrote before a connection is not replayed.
        (body["id"], body["lazyStart"]) = (id.into(), true.into());
        self.request("open a terminal", Method::POST, &["process", "pty"])
            .body(&body)
            .done()
            .await?;
        self.connect_terminal(id).await
    }

    /// A terminal outlives its connections, but not its shell.
    pub(crate) async fn connect_terminal(&self, id: &str) -> Result<(PtyWriter, PtyReader)> {
        let request =
            self.request("open a terminal", Method::GET, &["process", "pty", id, "connect"]);
        Ok(sockets::split(sockets::connect(request).await?))
    }

    pub(crate) async fn resize(&self, id: &str, size: TerminalSize) -> Result<()> {
        let path = ["process", "pty", id, "resize"];
        let request = self.request("resize the terminal", Method::POST, &path);
        request.body(&size_json(size)).idempotent().done().await
    }

    pub(crate) async fn close_terminal(&self, id: &str) -> Result<()> {
        self.remove("close the terminal", &["process", "pty", id]).await
    }

    /// Success does not prove that the file was written, so check its size.
    pub(crate) async fn upload(
        &self,
        path: &str,
        content: impl Stream<Item = Vec<u8>> + Send + 'static,
        limit: Duration,
    ) -> Result<()> {
        let content = Body::wrap_stream(content.map(Ok::<_, Infallible>));
        // The path must come first.
        let form = Form::new()
            .text("files[0].path", path.to_owned())
            .part("files[0].file", Part::stream(content).file_name("upload"));
        let request = self.request("upload a file", Method::POST, &["files", "bulk-upload"]);
        request.with(|it| it.multipart(form)).timeout(limit).done().await
    }

    async fn remove(&self, action: &'static str, path: &[&str]) -> Result<()> {
        tolerate(self.request(action, Method::DELETE, path).idempotent().done().await, NOT_FOUND)
            .map(drop)
    }
}

fn size_json(TerminalSize { rows, columns }: TerminalSize) -> Value {
    let [rows, cols] = [rows, columns].map(|count| count.clamp(1, MAX_TERMINAL_SIDE));
    json!({"rows": rows, "cols": cols})
}
