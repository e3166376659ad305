//! Where Postgres is, and whether the way there is safe.

use std::fmt;

use leasehold_proto::transport::is_loopback;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use crate::StartError;

/// A database's address and credentials.
#[derive(Clone)]
pub struct Database(pub(crate) PgConnectOptions);

impl Database {
    /// Reads a `postgres://` URL. If the host is another machine, the URL's `sslmode` must insist
    /// on TLS, unless `allow_plaintext` is set.
    pub fn from_url(url: &str, allow_plaintext: bool) -> Result<Self, StartError> {
        let options: PgConnectOptions = Some(url)
            .filter(|url| url.starts_with("postgres://") || url.starts_with("postgresql://"))
            .and_then(|url| url.parse().ok())
            .ok_or(StartError::DatabaseUrl)?;
        let host = options.get_host();
        let is_near = options.get_socket().is_some() || host.starts_with('/') || is_loopback(host);
        let insists = matches!(
            options.get_ssl_mode(),
            PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull
        );
        if !(is_near || insists || allow_plaintext) {
            return Err(StartError::PlaintextDatabase);
        }
        Ok(Self(options))
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").field("host", &self.0.get_host()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_needs_tls_or_consent() {
        let accepts =
            |url: &str, consent| Database::from_url(&format!("postgres://{url}"), consent).is_ok();
        for url in
            ["db.test/x?sslmode=prefer", "db.test/x?sslmode=disable", "localhost/x?host=db.test"]
        {
            assert!(!accepts(url, false) && accepts(url, true), "{url}");
        }
        for url in ["db.test/x?sslmode=verify-full", "127.0.0.1/x", "[::1]/x", "h/x?host=/run"] {
            assert!(accepts(url, false), "{url}");
        }
    }
}
