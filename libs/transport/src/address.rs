//! Parses and prints the address of a server.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use http::uri::Authority;

/// Where a server listens: `HOST:PORT`, `https://HOST:PORT` or `unix:///PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// A host and a port, in plaintext.
    Tcp(Authority),
    /// A host and a port, with TLS.
    Tls(Authority),
    /// The absolute path of a Unix socket.
    Unix(PathBuf),
}

/// Text that is not a valid [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address; write HOST:PORT, https://HOST:PORT or unix:///ABSOLUTE/PATH")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let address = match text.split_once("://") {
            Some(("unix", path)) if path.starts_with('/') && !path.contains('\0') => {
                Some(Self::Unix(path.into()))
            }
            Some(("https", rest)) => {
                let rest = rest.strip_suffix('/').unwrap_or(rest);
                authority(rest).or_else(|| authority(&format!("{rest}:443"))).map(Self::Tls)
            }
            Some(("http", rest)) => {
                authority(rest.strip_suffix('/').unwrap_or(rest)).map(Self::Tcp)
            }
            Some(_) => None,
            None => authority(text).map(Self::Tcp),
        };
        address.ok_or_else(|| InvalidAddress(text.to_owned()))
    }
}

fn authority(text: &str) -> Option<Authority> {
    let is_complete = |it: &Authority| it.port().is_some() && !it.host().is_empty();
    text.parse().ok().filter(is_complete).filter(|_| !text.contains('@'))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(authority) => write!(f, "{authority}"),
            Self::Tls(authority) => write!(f, "https://{authority}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

impl Address {
    /// Whether a connection to it leaves this machine, as far as its name alone can tell.
    pub fn is_remote(&self) -> bool {
        match self {
            Self::Tcp(authority) | Self::Tls(authority) => !is_loopback(authority.host()),
            Self::Unix(_) => false,
        }
    }
}

/// Whether a connection to this host stays on this machine, as far as its name alone can tell.
pub fn is_loopback(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip.to_canonical().is_loopback() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_back_as_written() {
        for text in ["127.0.0.1:7420", "[::1]:1", "https://core.test:1", "unix:///run/a b.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!("https://h/".parse::<Address>().unwrap().to_string(), "https://h:443");
    }

    #[test]
    fn what_is_no_address_is_refused() {
        let texts =
            "|host|:80|host:99999|a:b@host:1|unix://relative|ftp://h:1|https://|https://h:x";
        for text in texts.split('|') {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_this_machines_own_names_are_loopback() {
        for host in ["127.8.0.1", "[::1]", "::ffff:127.0.0.1", "LocalHost", "0.0.0.0"] {
            assert!(is_loopback(host), "{host}");
        }
        for host in ["192.0.2.1", "localhost.test", "127.0.0.1.test", ""] {
            assert!(!is_loopback(host), "{host}");
        }
    }
}
