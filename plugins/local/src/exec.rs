//! The worker's side of an exec: hands the job to the keeper, and passes the call's input on.
//! Output is `output`'s job. Killing is the monitor's, which it does when this side hangs up.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use leasehold_agent::os::spawn;
use leasehold_sdk::{Error, ExecInput, ExecOutput, Exit, Input, Result, Signal};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::WriteHalf;
use tokio::sync::{Mutex, mpsc, watch};

use crate::control::{self, Job, Outcome};
use crate::error::Context;
use crate::output::relay;

/// How far signals can overtake input that the command is not reading.
const QUEUED_INPUTS: usize = 8;
const END_OF_FILE_KEY: u8 = 0x04;

/// Runs `job` through a new connection to a keeper.
pub(crate) async fn run(
    keeper: std::os::unix::net::UnixStream,
    job: Job,
    input: ExecInput,
    output: &ExecOutput,
) -> Result<Exit> {
    let (mut monitor, streams) = submit(keeper, &job).await.or_fail("start the command")?;
    let mut streams = streams.into_iter();
    let (Some(stdin), Some(stdout), stderr) = (streams.next(), streams.next(), streams.next())
    else {
        return outcome(&mut monitor).await;
    };
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    let stdin = unsafe { AsyncFd::register(stdin) }
        .map_err(io::Error::from)
        .or_fail("start the command")?;
    let (stdout, stderr) = (Arc::new(stdout), stderr.map(Arc::new));
    output.started().await?;

    let (from_monitor, to_monitor) = monitor.split();
    let terminal = job.terminal.map(|_| &*stdout);
    let (has_ended, ended) = watch::channel(false);
    let finish = async {
        let exit = async {
            let exit = outcome(from_monitor).await;
            has_ended.send_replace(true);
            Ok(exit)
        };
        let stdout = relay(Some(&stdout), ended.clone(), |bytes| output.stdout(bytes.into()));
        let stderr = relay(stderr.as_ref(), ended.clone(), |bytes| output.stderr(bytes.into()));
        tokio::try_join!(exit, stdout, stderr)
    };
    let (exit, (), ()) = tokio::select! {
        finished = finish => finished?,
        never = forward(input, stdin, terminal, to_monitor) => match never {},
    };
    _ = monitor.write_all(&[control::RELEASE]).await;
    exit
}

async fn submit(
    keeper: std::os::unix::net::UnixStream,
    job: &Job,
) -> io::Result<(UnixStream, Vec<OwnedFd>)> {
    keeper.set_nonblocking(true)?;
    let mut monitor = UnixStream::from_std(keeper)?;
    monitor.write_all(&control::encode(job)?).await?;
    let streams =
        monitor.async_io(Interest::READABLE, || control::receive_streams(&monitor)).await?;
    streams.iter().try_for_each(|stream| rustix::io::ioctl_fionbio(stream, true))?;
    Ok((monitor, streams))
}

async fn outcome(monitor: impl AsyncRead + Unpin) -> Result<Exit> {
    let mut line = Vec::new();
    _ = BufReader::new(monitor).read_until(b'\n', &mut line).await;
    match serde_json::from_slice(&line) {
        Ok(Outcome::Exited(code)) => Ok(Exit::Code(code)),
        Ok(Outcome::Killed(signal)) => Ok(Exit::Signal(signal)),
        Ok(Outcome::TimedOut) => Ok(Exit::TimedOut),
        Ok(Outcome::NoProgram(why)) => Err(Error::program_not_found(why)),
        Ok(Outcome::BadRequest(why)) => Err(Error::invalid_request(why)),
        Ok(Outcome::Failed(why)) => Err(Error::transient(why)),
        Err(_) => Err(Error::transient("the sandbox's processes were ended under the command")),
    }
}

/// Passes on the caller's input for as long as it is polled.
async fn forward(
    mut input: ExecInput,
    stdin: AsyncFd<OwnedFd>,
    terminal: Option<&OwnedFd>,
    monitor: WriteHalf<'_>,
) -> Infallible {
    let monitor = Mutex::new(monitor);
    let send_byte = async |byte| _ = monitor.lock().await.write_all(&[byte]).await;
    let (queue, queued) = mpsc::channel(QUEUED_INPUTS);
    let dispatch = async {
        while let Some(input) = input.next().await {
            match (input, terminal) {
                (Input::Signal(signal), _) => send_byte(native(signal)).await,
                (Input::Resize(size), Some(terminal)) => {
                    _ = spawn::resize(terminal, (size.rows, size.columns));
                }
                (input @ (Input::Stdin(_) | Input::CloseStdin), _) => _ = queue.send(input).await,
                _ => {}
            }
        }
    };
    tokio::join!(dispatch, async {
        _ = feed(queued, stdin, terminal.is_some()).await;
        send_byte(control::CLOSE_STDIN).await;
    });
    std::future::pending().await
}

/// Writes to the command's input until that is closed, from either end.
async fn feed(
    mut queued: mpsc::Receiver<Input>,
    stdin: AsyncFd<OwnedFd>,
    is_terminal: bool,
) -> io::Result<()> {
    let mut mid_line = false;
    while let Some(Input::Stdin(bytes)) = queued.recv().await {
        mid_line = bytes.last().map_or(mid_line, |last| !b"\r\n".contains(last));
        write_all(&stdin, &bytes).await?;
    }
    if is_terminal {
        // In the middle of a line, the first Ctrl-D only flushes that line.
        write_all(&stdin, &[END_OF_FILE_KEY; 2][..1 + usize::from(mid_line)]).await?;
    }
    Ok(())
}

async fn write_all(stream: &AsyncFd<OwnedFd>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut ready = stream.writable().await?;
        // A full terminal that nobody has open stays both "ready" and unwritable.
        if ready.ready().is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Ok(written) = ready.try_io(|stream| Ok(rustix::io::write(stream, bytes)?)) {
            bytes = &bytes[written?..];
        }
    }
    Ok(())
}

/// The API numbers signals as Linux does, and other systems differ on these two.
fn native(signal: Signal) -> u8 {
    match signal {
        Signal::Usr1 => libc::SIGUSR1 as u8,
        Signal::Usr2 => libc::SIGUSR2 as u8,
        other => other as u8,
    }
}
