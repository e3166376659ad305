//! A stream to the sandbox's agent.
//!
//! Daytona's sessions carry only lines of text, and slowly. Its terminals carry any bytes, so the
//! stream is a tunnel through one of those. The agent's binary goes in by the file route.

use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use leasehold_agent::start::{Binaries, Verb, agent_path};
use leasehold_agent::tunnel::Tunnel;
use leasehold_agent::wire::Framing;
use leasehold_sdk::{Error, ExecInput, ExecOutput, Input, Result, TerminalSize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use crate::shell::quote;
use crate::wire::{Kind, PtyReader, PtyWriter, Toolbox, printable};

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The sandbox's end sends something each second.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// How many times in each reconnect window the sandbox hears from the worker.
const BEATS_PER_WINDOW: u32 = 8;

/// Starts the agent unless it runs, and returns its path. On UNSUPPORTED the core tries its own way.
pub(crate) async fn start(toolbox: &Toolbox, binaries: &Binaries, sandbox: Uuid) -> Result<String> {
    let line = |verb| {
        let words = binaries.command(verb, &sandbox.to_string(), Framing::Raw);
        Vec::from_iter(words.iter().map(|word| quote(word))).join(" ")
    };
    let mut finished = toolbox.execute(&line(Verb::Listen), START_TIMEOUT).await?;
    let binary = finished.output.lines().find_map(|line| binaries.for_system(line));
    if let Some(binary) = binary.filter(|_| finished.exit_code != Some(0)) {
        let upload = format!("/tmp/.leasehold-upload-{}", Uuid::new_v4().simple());
        toolbox.upload(&upload, stream::iter([binary.to_vec()]), START_TIMEOUT).await?;
        let install =
            format!("{{ rm -f {upload}; {}; }} <{upload}", line(Verb::Install(binary.len())));
        finished = toolbox.execute(&install, START_TIMEOUT).await?;
    }
    let path = agent_path(&finished.output)
        .filter(|it| finished.exit_code == Some(0) && printable(it) == *it);
    let refused =
        || Error::unsupported(format!("the agent did not start: {}", printable(&finished.output)));
    path.map(String::from).ok_or_else(refused)
}

/// Relays bytes until either side hangs up, or the two have been apart for `window`.
pub(crate) async fn relay(
    toolbox: &Toolbox,
    agent: &str,
    window: Duration,
    input: ExecInput,
    output: &ExecOutput,
) -> Result<()> {
    let name = format!("leasehold-{}", Uuid::new_v4().simple());
    let link = Link { toolbox, name: &name, window, tunnel: watch::Sender::default() };
    let outcome = tokio::select! {
        biased;
        gone = output.disconnected() => Err(gone.into()),
        ended = link.run(agent, input, output) => ended,
    };
    // This ends the sandbox's side at once. Otherwise that waits out the window.
    if let Err(failure) = toolbox.close_terminal(&name).await {
        tracing::debug!(%failure, "a terminal may be left for a while");
    }
    outcome
}

struct Link<'a> {
    toolbox: &'a Toolbox,
    name: &'a str,
    window: Duration,
    /// In a channel, so that each direction can wait for the others' changes.
    tunnel: watch::Sender<Tunnel>,
}

impl Link<'_> {
    async fn run(&self, agent: &str, input: ExecInput, output: &ExecOutput) -> Result<()> {
        let size = TerminalSize { rows: 24, columns: 1000 };
        let (mut writer, mut reader) = self.toolbox.open_terminal(self.name, size).await?;
        let (agent, socket) = (quote(agent), quote(&format!("{agent}.sock")));
        writer
            .write(format!(" exec {agent} tunnel {socket} {}\n", self.window.as_secs()).as_bytes())
            .await;
        // Until its first packet, the terminal is a shell's.
        if !matches!(timeout(START_TIMEOUT, self.hear(&mut reader)).await, Ok(Some(()))) {
            return Err(Error::unsupported("the agent did not answer on a terminal"));
        }
        output.started().await?;
        tokio::select! {
            ended = self.stay_connected(writer, reader) => ended,
            ended = self.pass_output(output) => ended,
            () = self.pass_input(input) => Ok(()),
        }
    }

    /// Waits for one packet. `None` if the connection has ended.
    async fn hear(&self, reader: &mut PtyReader) -> Option<()> {
        loop {
            let bytes = reader.next().await.ok()?;
            if self.tunnel.send_if_modified(|tunnel| tunnel.receive(&bytes)) {
                return Some(());
            }
        }
    }

    async fn stay_connected(&self, mut writer: PtyWriter, mut reader: PtyReader) -> Result<()> {
        let mut heard = Instant::now();
        loop {
            let listen = async {
                while let Ok(Some(())) = timeout(SILENCE_TIMEOUT, self.hear(&mut reader)).await {
                    heard = Instant::now();
                }
            };
            tokio::select! { () = listen => {}, () = self.transmit(&mut writer) => {} }
            (writer, reader) = loop {
                if heard.elapsed() > self.window {
                    return Err(Error::transient("lost touch with the sandbox's agent"));
                }
                sleep(RECONNECT_PAUSE).await;
                match self.toolbox.connect_terminal(self.name).await {
                    Ok(connection) => break connection,
                    Err(failure)
                        if matches!(failure.kind, Kind::Unknown | Kind::RateLimited(_)) => {}
                    // The terminal has ended, or the sandbox has.
                    Err(_) => return Ok(()),
                }
            };
            self.tunnel.send_modify(Tunnel::reconnected);
        }
    }

    async fn transmit(&self, writer: &mut PtyWriter) {
        let mut changes = self.tunnel.subscribe();
        let mut beats = tokio::time::interval(SILENCE_TIMEOUT.min(self.window / BEATS_PER_WINDOW));
        loop {
            let mut packet = None;
            self.tunnel.send_if_modified(|tunnel| {
                packet = tunnel.transmit();
                false
            });
            match packet {
                Some(packet) => writer.write(&packet).await,
                None => tokio::select! {
                    _ = changes.changed() => {}
                    _ = beats.tick() => self.tunnel.send_modify(Tunnel::beat),
                },
            }
        }
    }

    async fn pass_input(&self, mut input: ExecInput) {
        while let Some(input) = input.next().await {
            if let Input::Stdin(bytes) = input {
                _ = self.tunnel.subscribe().wait_for(Tunnel::has_room).await;
                self.tunnel.send_modify(|tunnel| tunnel.write(&bytes));
            }
        }
    }

    async fn pass_output(&self, output: &ExecOutput) -> Result<()> {
        let mut changes = self.tunnel.subscribe();
        loop {
            let has_news = |tunnel: &Tunnel| !tunnel.arrived().is_empty() || tunnel.is_closed();
            let arrived =
                changes.wait_for(has_news).await.map(|it| Bytes::copy_from_slice(it.arrived()));
            let Some(bytes) = arrived.ok().filter(|bytes| !bytes.is_empty()) else { return Ok(()) };
            output.stdout(bytes.clone()).await?;
            self.tunnel.send_modify(|tunnel| tunnel.deliver(bytes.len()));
        }
    }
}
