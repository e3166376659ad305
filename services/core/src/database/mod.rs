//! Where Postgres is, and whether the way there is safe.

mod tunnel;

use std::{env, fmt, fs};

use leasehold_transport::is_loopback;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

use self::tunnel::Destination;
pub(crate) use self::tunnel::Tunnel;
use crate::start_error::StartError;

/// The parameters that sqlx reads. It logs any other, with its value.
const UNDERSTOOD: &[&str] = &[
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];

/// A database's address and credentials.
#[derive(Clone)]
pub struct Database {
    options: PgConnectOptions,
    /// Set if the server's certificate must come from an authority that was named.
    verified: Option<Destination>,
}

impl Database {
    /// Reads a `postgres://` URL. If the host is another machine, the URL's `sslmode` must insist
    /// on TLS, unless `allow_plaintext` is set.
    pub fn from_url(url: &str, allow_plaintext: bool) -> Result<Self, StartError> {
        let url =
            Url::parse(url).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
        let url = without_foreign_parameters(url.ok_or(StartError::DatabaseUrl)?)?;
        let options = PgConnectOptions::from_url(&url).or(Err(StartError::DatabaseUrl))?;
        let host = options.get_host();
        let is_socket = options.get_socket().is_some() || host.starts_with('/');
        let address = parameter(&url, &["hostaddr"], "PGHOSTADDR").unwrap_or_else(|| host.into());
        let insists = matches!(
            options.get_ssl_mode(),
            PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull
        );
        if !(is_socket || is_loopback(&address) || insists || allow_plaintext) {
            return Err(StartError::PlaintextDatabase);
        }
        if is_socket || !insists {
            return Ok(Self { options, verified: None });
        }

        let usual =
            env::home_dir().map(|home| home.join(".postgresql/root.crt")).filter(|it| it.exists());
        let authority =
            parameter(&url, &["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
        match (authority.or(usual.map(|it| it.display().to_string())).as_deref(), options.get_ssl_mode()) {
            (Some("system"), _) => {
                let options = options.ssl_mode(PgSslMode::VerifyFull).ssl_root_cert_from_pem(Vec::new());
                Ok(Self { options, verified: None })
            }
            (Some(authority), _) => {
                let verified = destination(&url, &options, &address, authority)?;
                Ok(Self { options, verified: Some(verified) })
            }
            (None, PgSslMode::VerifyCa) => Err(StartError::DatabaseSecurity(
                "sslmode=verify-ca needs sslrootcert, or anyone with a public certificate would pass".into(),
            )),
            (None, _) => Ok(Self { options, verified: None }),
        }
    }

    /// How to connect, for as long as the tunnel lives, if there is one.
    pub(crate) fn open(&self) -> Result<(PgConnectOptions, Option<Tunnel>), StartError> {
        let options = self.options.clone();
        let Some(destination) = self.verified.clone() else { return Ok((options, None)) };
        let tunnel = Tunnel::open(destination).map_err(|cause| {
            StartError::DatabaseSecurity(format!("cannot make a socket in TMPDIR: {cause}"))
        })?;
        Ok((options.socket(tunnel.path()).ssl_mode(PgSslMode::Disable), Some(tunnel)))
    }
}

/// Drops the parameters that sqlx does not know, and refuses those with which psql would trust less.
fn without_foreign_parameters(mut url: Url) -> Result<Url, StartError> {
    let mut parameters = Vec::from_iter(url.query_pairs().into_owned());
    let restricts = |(key, value): &&(String, String)| match key.as_str() {
        "channel_binding" | "gssencmode" | "sslcertmode" => value == "require",
        "ssl_min_protocol_version" => value == "TLSv1.3",
        key => matches!(key, "require_auth" | "requirepeer" | "sslcrl" | "sslcrldir"),
    };
    if let Some((key, _)) = parameters.iter().find(restricts) {
        return Err(StartError::DatabaseSecurity(format!(
            "Leasehold cannot enforce {key}; remove it"
        )));
    }
    parameters.retain(|(key, _)| {
        let is_understood = UNDERSTOOD.contains(&key.as_str()) || key.starts_with("options[");
        if !is_understood {
            tracing::warn!(key, "a parameter of the database URL is ignored");
        }
        is_understood
    });
    url.query_pairs_mut().clear().extend_pairs(parameters);
    Ok(url)
}

fn parameter(url: &Url, keys: &[&str], variable: &str) -> Option<String> {
    let given = url.query_pairs().filter(|(key, _)| keys.contains(&&**key)).last();
    given
        .map(|(_, value)| value.into())
        .or_else(|| env::var(variable).ok())
        .filter(|it| !it.is_empty())
}

fn destination(
    url: &Url,
    options: &PgConnectOptions,
    address: &str,
    authority: &str,
) -> Result<Destination, StartError> {
    let unusable = |cause: &dyn fmt::Display| StartError::DatabaseSecurity(cause.to_string());
    // As sqlx has it, a variable may hold the PEM itself.
    let read = |name: &str, source: &str| match source.contains("-----BEGIN") {
        true => Ok(source.as_bytes().to_vec()),
        // Not by its path, which may be a key that is not quite PEM.
        false => fs::read(source)
            .map_err(|cause| unusable(&format!("cannot read the file that {name} names: {cause}"))),
    };
    let chain = parameter(url, &["sslcert", "ssl-cert"], "PGSSLCERT");
    let identity = match (chain, parameter(url, &["sslkey", "ssl-key"], "PGSSLKEY")) {
        (Some(chain), Some(key)) => Some((read("sslcert", &chain)?, read("sslkey", &key)?)),
        (None, None) => None,
        _ => return Err(unusable(&"sslcert and sslkey go together")),
    };
    let checks_name = matches!(options.get_ssl_mode(), PgSslMode::VerifyFull);
    let tls = tunnel::connector(&read("sslrootcert", authority)?, checks_name, identity).map_err(
        |cause| {
            unusable(&format!(
                "sslrootcert, sslcert and sslkey must be PEM, and not encrypted: {cause}"
            ))
        },
    )?;
    let bare = |host: &str| host.trim_matches(['[', ']']).to_owned();
    let name = bare(options.get_host()).try_into().map_err(|cause| unusable(&cause))?;
    Ok(Destination { address: (bare(address), options.get_port()), name, tls })
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").field("host", &self.options.get_host()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_enforced_is_refused_by_its_name_alone() {
        let read = |query| {
            Database::from_url(&format!("postgres://db.test/x?sslmode=require&{query}"), false)
        };
        for query in ["channel_binding=require", "sslcrl=hunter2", "sslmode=verify-ca&sslrootcert="]
        {
            assert!(!read(query).unwrap_err().to_string().contains("hunter2"), "{query}");
        }
        assert!(read("channel_binding=prefer&connect_timeout=5&sslrootcert=system").is_ok());
    }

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
