//! The client's end of a connection.

use std::fmt;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::address::{Address, is_loopback};
use crate::tls::{self, SecurityError};
use crate::{CONNECT_TIMEOUT, CONNECTION_WINDOW, MAX_FRAME_SIZE, PING_INTERVAL, STREAM_WINDOW};

const PONG_TIMEOUT: Duration = Duration::from_secs(20);

/// A client's TLS settings. The default trusts the system's certificate authorities.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ClientSecurity {
    /// The authorities to trust in place of the system's, in PEM.
    pub ca_cert: Option<String>,
    /// What to show to a server that asks for a certificate.
    pub identity: Option<ClientIdentity>,
    /// Allows an address without TLS although it is not on this machine.
    pub allow_plaintext: bool,
}

impl fmt::Debug for ClientSecurity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientSecurity").finish_non_exhaustive()
    }
}

impl ClientSecurity {
    fn tls(&self) -> Result<ClientTlsConfig, SecurityError> {
        let mut config = match &self.ca_cert {
            Some(pem) => {
                tls::root_store("the CA certificate", pem.as_bytes())?;
                ClientTlsConfig::new()
                    .ca_certificate(Certificate::from_pem(tls::without_bom(pem.as_bytes())))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(ClientIdentity { cert, key }) = &self.identity {
            tls::identity("the client", cert.as_bytes(), key.as_bytes())?;
            let [cert, key] = [cert, key].map(|pem| tls::without_bom(pem.as_bytes()));
            config = config.identity(Identity::from_pem(cert, key));
        }
        Ok(config.timeout(CONNECT_TIMEOUT))
    }
}

/// A client's certificate chain and its private key.
#[derive(Clone)]
pub struct ClientIdentity {
    cert: String,
    key: String,
}

impl ClientIdentity {
    /// Validates neither: [`Address::dialer`] does that.
    pub fn from_pem(cert: impl Into<String>, key: impl Into<String>) -> Self {
        Self { cert: cert.into(), key: key.into() }
    }
}

impl fmt::Debug for ClientIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientIdentity").finish_non_exhaustive()
    }
}

/// An address, and the settings with which to connect to it.
#[derive(Clone, Debug)]
pub struct Dialer {
    address: Address,
    endpoint: Endpoint,
}

impl Address {
    /// Checks that a connection would be safe. It connects to nothing.
    pub fn dialer(&self, security: &ClientSecurity) -> Result<Dialer, SecurityError> {
        let endpoint = match self {
            Self::Tcp(it) if !is_loopback(it.host()) && !security.allow_plaintext => {
                return Err(SecurityError::Plaintext(self.clone()));
            }
            Self::Tcp(authority) => Endpoint::from_shared(format!("http://{authority}")),
            Self::Tls(authority) => {
                let name = authority.host().trim_matches(['[', ']']);
                let config = security.tls()?.domain_name(name);
                Endpoint::from_shared(self.to_string()).and_then(|it| it.tls_config(config))
            }
            Self::Unix(_) => Ok(Endpoint::from_static("http://localhost")),
        };
        let endpoint = (endpoint.map_err(|error| SecurityError::unusable(self, &error))?)
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_keepalive(Some(PING_INTERVAL))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_SIZE);
        Ok(Dialer { address: self.clone(), endpoint })
    }
}

impl Dialer {
    /// Where it connects to.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Fails the open calls of a connection that stops answering. Only for a server that allows
    /// frequent pings, as the core does and a worker need not.
    pub fn with_pings(self) -> Self {
        let endpoint =
            self.endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PONG_TIMEOUT);
        Self { endpoint, ..self }
    }

    /// A channel that connects on first use, and again after a failure.
    pub fn channel(&self) -> Channel {
        self.channel_until(CancellationToken::new())
    }

    /// A channel that hangs up when `hang_up` is cancelled.
    pub(super) fn channel_until(&self, close: CancellationToken) -> Channel {
        let endpoint = self.endpoint.clone().executor(SpawnUntil(close));
        let Address::Unix(path) = self.address.clone() else { return endpoint.connect_lazy() };
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        }))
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
