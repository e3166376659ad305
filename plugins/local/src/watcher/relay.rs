//! Carries one of a sandbox's connections, if it is allowed. Otherwise the sandbox gets a reset.

use std::io;
use std::net::Ipv4Addr;

use leasehold_sdk::settings::{Egress, Host, Rule};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::greeting::{self, Greeting};
use super::network::Network;
use crate::gate::Miss;

const MAX_GREETING_BYTES: usize = 64 << 10;
/// A connection that moves this much at once gets a larger pipe, of which a user has only so many.
const BULK_BYTES: usize = 32 << 10;
const BULK_PIPE_BYTES: usize = 1 << 20;

/// `host_port` is set for a connection to the machine's loopback.
pub(super) async fn run(network: &Network, mut sandbox: TcpStream, host_port: Option<u16>) {
    let outcome = match (host_port, rustix::net::sockopt::ip_original_dst(&sandbox)) {
        (Some(port), _) => match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Ok(server) => join(&mut sandbox, server, None).await,
            Err(error) => Err(error.into()),
        },
        (None, Ok(wanted)) => {
            let (exit, port) = (&network.exit, wanted.port());
            let host = network.aliases.lock().host_at(*wanted.ip());
            let is_listed = matches!((&exit.egress, &host), (Egress::Only(_), Host::Name(_)));
            let relay = async {
                exit.check(&host, Some(port))?;
                let server = exit.gate.dial(&host, port).await?;
                join(&mut sandbox, server, is_listed.then_some((network, port))).await
            };
            relay.await.inspect_err(|miss| network.note(&Rule { host, port: Some(port) }, miss))
        }
        (None, Err(error)) => Err(error.into()),
    };
    if outcome.is_err() {
        // An orderly close would make a cut download look whole.
        _ = sandbox.set_zero_linger();
    }
}

/// With `listed`, what the sandbox sends first must not name a host that is not on its list.
async fn join(
    sandbox: &mut TcpStream,
    mut server: TcpStream,
    listed: Option<(&Network, u16)>,
) -> Result<(), Miss> {
    sandbox.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
    let ((mut from_sandbox, to_sandbox), (from_server, mut to_server)) =
        (sandbox.split(), server.split());
    let outward = async {
        if let Some((network, port)) = listed {
            let first = read_greeting(&mut from_sandbox, network, port).await?;
            to_server.write_all(&first).await?;
        }
        Ok::<_, Miss>(pump(&from_sandbox, &to_server).await.is_ok())
    };
    // A server may answer and hang up before it has read everything. Its answer must still arrive.
    let inward = async { Ok(pump(&from_server, &to_sandbox).await?) };
    let (mut outward, mut inward) = (std::pin::pin!(outward), std::pin::pin!(inward));
    tokio::select! {
        is_whole = &mut outward => match is_whole? {
            true => inward.await,
            false => tokio::time::timeout(crate::gate::TIMEOUT, inward).await?,
        },
        ended = &mut inward => {
            ended?;
            outward.await.map(drop)
        }
    }
}

async fn read_greeting(
    sandbox: &mut ReadHalf<'_>,
    network: &Network,
    port: u16,
) -> Result<Vec<u8>, Miss> {
    let mut bytes = Vec::with_capacity(4096);
    while sandbox.read_buf(&mut bytes).await? > 0 {
        match greeting::parse(&bytes) {
            Greeting::Partial if bytes.len() < MAX_GREETING_BYTES => {}
            Greeting::Nameless => return Ok(bytes),
            Greeting::Names(name) => {
                return match name.parse::<Rule>() {
                    Ok(it) if network.exit.check(&it.host, Some(port)).is_ok() => Ok(bytes),
                    Ok(it) => Err(Miss::Refused(format!(
                        "it was asked for {}, which is not listed",
                        it.host
                    ))),
                    Err(_) => break,
                };
            }
            _ => break,
        }
    }
    match bytes.is_empty() {
        true => Ok(bytes),
        false => Err(Miss::Refused("the connection began with malformed TLS or HTTP".into())),
    }
}

/// Moves bytes within the kernel until their end, and passes that on.
async fn pump(from: &ReadHalf<'_>, to: &WriteHalf<'_>) -> io::Result<()> {
    let (from, to): (&TcpStream, &TcpStream) = (from.as_ref(), to.as_ref());
    let (reader, writer) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
    let (flags, mut is_bulk) = (SpliceFlags::NONBLOCK, false);
    loop {
        let fill = || Ok(splice(from, None, &writer, None, BULK_PIPE_BYTES, flags)?);
        let mut held = from.async_io(Interest::READABLE, fill).await?;
        if held == 0 {
            return Ok(rustix::net::shutdown(to, rustix::net::Shutdown::Write)?);
        }
        if held >= BULK_BYTES && !std::mem::replace(&mut is_bulk, true) {
            _ = fcntl_setpipe_size(&writer, BULK_PIPE_BYTES);
        }
        while held > 0 {
            let drain = || Ok(splice(&reader, None, to, None, held, flags)?);
            held -= to.async_io(Interest::WRITABLE, drain).await?;
        }
    }
}
