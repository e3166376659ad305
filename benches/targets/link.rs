//! A slow link on loopback: a relay that delays bytes, and limits their rate, in each direction.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

const ROUND_TRIP: Duration = Duration::from_millis(50);
const BYTES_PER_SECOND: f64 = 50e6 / 8.0;
const PACKET_BYTES: usize = 16 << 10;
/// Several times what the link holds.
const MAX_PACKETS: usize = 256;

pub(crate) struct Link {
    pub(crate) port: u16,
    _relay: AbortOnDropHandle<()>,
}

impl Link {
    pub(crate) async fn to(address: String) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let relay = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                connections.spawn(connect(near, address.clone()));
            }
        });
        Ok(Self { port, _relay: AbortOnDropHandle::new(relay) })
    }
}

async fn connect(near: TcpStream, address: String) -> Result<()> {
    // TCP's handshake.
    sleep(ROUND_TRIP).await;
    let far = TcpStream::connect(address).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
    tokio::try_join!(carry(from_near, to_far), carry(from_far, to_near)).map(drop)
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> Result<()> {
    let (in_flight, mut arriving) = mpsc::channel(MAX_PACKETS);
    let send = async move {
        let (mut buffer, mut free_at) = (vec![0; PACKET_BYTES], Instant::now());
        while let count @ 1.. = from.read(&mut buffer).await? {
            free_at = free_at.max(Instant::now())
                + Duration::from_secs_f64(count as f64 / BYTES_PER_SECOND);
            in_flight.send((free_at + ROUND_TRIP / 2, buffer[..count].to_vec())).await?;
        }
        anyhow::Ok(())
    };
    let deliver = async move {
        while let Some((arrives_at, packet)) = arriving.recv().await {
            sleep_until(arrives_at).await;
            to.write_all(&packet).await?;
        }
        Ok(())
    };
    tokio::try_join!(send, deliver).map(drop)
}
