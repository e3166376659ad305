//! Where previews are served. The core makes their URLs from it, and the gateway reads them.

use std::str::FromStr;

use http::uri::Authority;

use crate::origin;

/// A pattern such as `https://*.preview.example`, whose `*` is a preview's token.
#[derive(Clone, Debug)]
pub struct PreviewUrl {
    scheme: &'static str,
    domain: Authority,
}

impl FromStr for PreviewUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, domain) = origin::parse(text, "://*.")
            .ok_or("write it like https://*.preview.example, with no path")?;
        Ok(Self { scheme, domain })
    }
}

impl PreviewUrl {
    /// What tells a preview's token from a key, and from any other host's name.
    pub const TOKEN_PREFIX: &str = "lhp-";

    /// `http` or `https`.
    pub fn scheme(&self) -> &'static str {
        self.scheme
    }

    /// A preview's URL.
    pub fn with_token(&self, token: &str) -> String {
        format!("{}://{token}.{}/", self.scheme, self.domain)
    }

    /// The domain, with its port if it has one.
    pub fn domain(&self) -> &str {
        self.domain.as_str()
    }

    pub(crate) fn host(&self) -> &str {
        self.domain.host()
    }

    /// The first label of a host name that is directly below the domain, whatever its port.
    pub fn label_of(&self, host: &Authority) -> Option<String> {
        let host = host.host().to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        (label.len() < 64 && domain == self.domain.host()).then(|| label.into())
    }

    /// The same, if it is a preview's token.
    pub fn token_of(&self, host: &Authority) -> Option<String> {
        self.label_of(host).filter(|label| label.starts_with(Self::TOKEN_PREFIX))
    }
}
