//! Addresses, and HTTP/2 set up alike at both ends of every connection.

use std::future::Future;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs, io};

use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

/// What one stream may have in flight, and so what a stalled reader costs in memory.
const STREAM_WINDOW: u32 = 1 << 20;
/// Far above the stream window, so that stalled streams cannot block the others on a connection.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME_SIZE: u32 = 1 << 18;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Pings find a peer that vanished without closing the connection. Stock gRPC servers hang up on
/// clients that ping more often than every five minutes, so clients leave it to TCP.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// A peer may cancel this many calls at once without being taken for an attacker.
const MAX_PENDING_RESETS: usize = 1024;

/// Where a server listens: `HOST:PORT` or `unix:///PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// A host and a port.
    Tcp(http::uri::Authority),
    /// The absolute path of a Unix socket.
    Unix(PathBuf),
}

/// A text that is no [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address; write HOST:PORT or unix:///ABSOLUTE/PATH")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let address = match text.strip_prefix("unix://") {
            Some(path) if path.starts_with('/') && !path.contains('\0') => {
                Some(Self::Unix(path.into()))
            }
            Some(_) => None,
            None => (text.strip_prefix("http://").unwrap_or(text).parse().ok())
                .filter(|it: &http::uri::Authority| it.port().is_some() && !it.host().is_empty())
                .filter(|it| !it.as_str().contains('@'))
                .map(Self::Tcp),
        };
        address.ok_or_else(|| InvalidAddress(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(authority) => write!(f, "{authority}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

impl Address {
    /// A channel that connects on first use, and again after a failure.
    pub fn channel(&self) -> Channel {
        self.channel_until(CancellationToken::new())
    }

    /// A channel that hangs up when `hang_up` is cancelled.
    ///
    /// hyper cannot reset a call whose request stream is blocked by flow control, so a call with
    /// unbounded input can be cancelled for sure only by closing a connection of its own.
    pub fn channel_until(&self, hang_up: CancellationToken) -> Channel {
        let authority = match self {
            Self::Tcp(authority) => authority.clone(),
            Self::Unix(_) => http::uri::Authority::from_static("localhost"),
        };
        let uri = http::Uri::builder().scheme("http").authority(authority).path_and_query("/");
        let endpoint = Endpoint::from(uri.build().expect("all three parts are valid"))
            .executor(SpawnUntil(hang_up))
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(Some(PING_INTERVAL))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_SIZE);
        match self.clone() {
            Self::Tcp(_) => endpoint.connect_lazy(),
            Self::Unix(path) => {
                endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
                    let path = path.clone();
                    async move { UnixStream::connect(path).await.map(TokioIo::new) }
                }))
            }
        }
    }

    /// Starts to listen. A Unix socket is private to its owner, and replaces a dead one.
    pub async fn bind(&self) -> Result<Listener, BindError> {
        let bound = match self {
            Self::Tcp(authority) => bind_tcp(authority.as_str()).await,
            Self::Unix(path) => bind_unix(path).await,
        };
        bound.map_err(|cause| BindError { address: self.clone(), cause })
    }
}

/// Runs a channel's tasks, which own its socket, until the token is cancelled.
#[derive(Clone)]
struct SpawnUntil(CancellationToken);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for SpawnUntil {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

async fn bind_tcp(authority: &str) -> io::Result<Listener> {
    let listener = TcpListener::bind(authority).await?;
    let address = listener.local_addr()?.to_string().parse().map_err(io::Error::other)?;
    Ok(Listener { address, socket: Socket::Tcp(listener) })
}

async fn bind_unix(path: &Path) -> io::Result<Listener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).await.is_err_and(refused) {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(Listener { address: Address::Unix(path.to_owned()), socket: Socket::Unix(listener) })
}

/// An address could not be listened on.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; {}", self.remedy())]
pub struct BindError {
    address: Address,
    cause: io::Error,
}

impl BindError {
    fn remedy(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::AddrInUse => {
                "stop what is using it, or choose another address with --listen"
            }
            _ => "choose another address with --listen",
        }
    }
}

/// A bound socket, not yet served.
#[derive(Debug)]
pub struct Listener {
    address: Address,
    socket: Socket,
}

#[derive(Debug)]
enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// The address that was bound, with the real port if port 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Serves `routes` until `shutdown` completes, then gives open calls `grace` to finish.
    pub async fn serve(
        self,
        routes: Routes,
        shutdown: impl Future<Output = ()>,
        grace: Duration,
    ) -> Result<(), tonic::transport::Error> {
        let router = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_SIZE)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_INTERVAL))
            .http2_max_pending_accept_reset_streams(Some(MAX_PENDING_RESETS))
            .add_routes(routes);
        let draining = CancellationToken::new();
        let serving = async {
            match self.socket {
                Socket::Tcp(listener) => {
                    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
                    router.serve_with_incoming_shutdown(incoming, draining.cancelled()).await
                }
                Socket::Unix(listener) => {
                    let incoming = UnixListenerStream::new(listener);
                    router.serve_with_incoming_shutdown(incoming, draining.cancelled()).await
                }
            }
        };
        let out_of_patience = async {
            shutdown.await;
            draining.cancel();
            tokio::time::sleep(grace).await;
        };
        tokio::select! {
            result = serving => result,
            () = out_of_patience => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_as_written() {
        for text in ["127.0.0.1:7420", "[::1]:1", "core.internal:443", "unix:///run/a b.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn what_is_no_address_is_refused() {
        for text in ["", "host", ":80", "host:99999", "a:b@host:1", "unix://relative", "ftp://h:1"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
