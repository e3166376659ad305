//! TLS to Postgres that trusts one authority and no other.
//!
//! sqlx adds `sslrootcert` to the system's authorities, where psql uses it in their place. So sqlx
//! talks to a private Unix socket, and this carries each connection on with TLS of its own.

use std::error::Error;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

/// The message with which a client asks Postgres for TLS.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY_WAIT: Duration = Duration::from_millis(100);

/// A server, and how to tell that it is the right one.
#[derive(Clone)]
pub(super) struct Destination {
    pub(super) address: (String, u16),
    pub(super) name: ServerName<'static>,
    pub(super) tls: TlsConnector,
}

/// `identity` is a certificate chain and its key. All are in PEM.
pub(super) fn connector(
    authorities: &[u8],
    checks_name: bool,
    identity: Option<(Vec<u8>, Vec<u8>)>,
) -> Result<TlsConnector, Box<dyn Error>> {
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(authorities) {
        roots.add(certificate?)?;
    }
    let roots = Arc::new(roots);
    let full =
        WebPkiServerVerifier::builder_with_provider(roots.clone(), crypto.clone()).build()?;
    let verifier: Arc<dyn ServerCertVerifier> =
        if checks_name { full } else { Arc::new(AnyName { full, roots, crypto: crypto.clone() }) };
    let config =
        ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
    let config = config.dangerous().with_custom_certificate_verifier(verifier);
    let config = match identity {
        None => config.with_no_client_auth(),
        Some((chain, key)) => config.with_client_auth_cert(
            CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?,
            PrivateKeyDer::from_pem_slice(&key)?,
        )?,
    };
    Ok(Arc::new(config).into())
}

/// It takes connections until it is dropped.
pub(crate) struct Tunnel {
    dir: TempDir,
    _accepting: AbortOnDropHandle<()>,
}

impl Tunnel {
    pub(super) fn open(to: Destination) -> io::Result<Self> {
        let private = std::fs::Permissions::from_mode(0o700);
        let dir =
            tempfile::Builder::new().prefix("leasehold-tls-").permissions(private).tempdir()?;
        let listener = UnixListener::bind(dir.path().join(format!(".s.PGSQL.{}", to.address.1)))?;
        let accepting = tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((near, _)) => drop(tokio::spawn(carry(near, to.clone()))),
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_WAIT).await,
                }
            }
        });
        Ok(Self { dir, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// The directory of its socket.
    pub(super) fn path(&self) -> &Path {
        self.dir.path()
    }
}

async fn carry(mut near: UnixStream, to: Destination) -> io::Result<()> {
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, connect(to)).await? {
        Ok(mut far) => {
            // Not a half-close: a server that has gone silent would never end the other direction.
            let ((mut near_in, mut near_out), (mut far_in, mut far_out)) =
                (near.split(), tokio::io::split(&mut far));
            tokio::select! {
                sent = tokio::io::copy(&mut near_in, &mut far_out) => sent.map(drop),
                received = tokio::io::copy(&mut far_in, &mut near_out) => received.map(drop),
            }
        }
        Err(cause) => {
            // As an error of Postgres's own, which sqlx reports.
            let fields = format!("SFATAL\0VFATAL\0C08006\0M{cause}\0\0");
            let length = (fields.len() as u32 + 4).to_be_bytes();
            near.write_all(&[b"E", &length[..], fields.as_bytes()].concat()).await?;
            tokio::io::copy(&mut near, &mut tokio::io::sink()).await.map(drop)
        }
    }
}

async fn connect(to: Destination) -> io::Result<TlsStream<TcpStream>> {
    let mut stream = TcpStream::connect(to.address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&SSL_REQUEST).await?;
    if stream.read_u8().await? != b'S' {
        return Err(io::Error::other("the server does not offer TLS"));
    }
    to.tls.connect(to.name, stream).await
}

/// `sslmode=verify-ca`: the authority counts, and the name does not.
#[derive(Debug)]
struct AnyName {
    full: Arc<WebPkiServerVerifier>,
    roots: Arc<RootCertStore>,
    crypto: Arc<CryptoProvider>,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (leaf, algorithms) =
            (ParsedCertificate::try_from(leaf)?, self.crypto.signature_verification_algorithms.all);
        verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.roots,
            intermediates,
            now,
            algorithms,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.full.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.full.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.full.supported_verify_schemes()
    }
}
