//! What both ends of every gRPC connection share: addresses, TLS, HTTP/2 settings, heartbeats, and
//! how JSON configs and a command's output fit in messages.
//!
//! Both ends refuse plaintext that leaves the machine, unless they are told to allow it.

mod address;
#[cfg(feature = "api")]
pub mod capture;
mod console_url;
mod dial;
mod exclusive;
pub mod heartbeat;
pub mod json;
mod listen;
mod origin;
mod preview_url;
mod tls;

use std::time::Duration;

pub use self::address::{Address, InvalidAddress, is_loopback};
pub use self::console_url::ConsoleUrl;
pub use self::dial::{ClientIdentity, ClientSecurity, Dialer};
pub use self::exclusive::{Exclusive, ExclusivePool};
pub use self::listen::{BindError, Connection, Listener};
pub use self::preview_url::PreviewUrl;
pub use self::tls::{SecurityError, ServerSecurity};

/// The bytes that one stream may have in flight, and so the memory that a stalled reader costs.
const STREAM_WINDOW: u32 = 1 << 20;
/// Far above the stream window, so that stalled streams cannot block the others on a connection.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME_SIZE: u32 = 1 << 18;
/// It also bounds a TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Pings find a peer that vanished without closing the connection. Stock gRPC servers hang up on
/// clients that ping more often than every five minutes, so a worker's clients leave it to TCP.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// How every token of a share begins. Its name follows.
pub const SHARE_PREFIX: &str = "lhs-";
