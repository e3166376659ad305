//! Where the console is served. The core makes links from it, and the gateway checks requests against it.

use std::str::FromStr;

use http::uri::Authority;

use crate::{PreviewUrl, origin};

/// An origin such as `https://leasehold.example`.
#[derive(Clone, Debug)]
pub struct ConsoleUrl {
    scheme: &'static str,
    authority: Authority,
}

impl FromStr for ConsoleUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, authority) = origin::parse(text, "://")
            .ok_or("write it like https://leasehold.example, with no path")?;
        Ok(Self { scheme, authority })
    }
}

impl ConsoleUrl {
    /// What tells the token of a link from a key.
    pub const SIGN_IN_PREFIX: &str = "lhi-";
    /// The same for a session's.
    pub const SESSION_PREFIX: &str = "lhc-";

    /// `http` or `https`.
    pub fn scheme(&self) -> &'static str {
        self.scheme
    }

    /// The link that signs in with this token.
    pub fn with_token(&self, token: &str) -> String {
        format!("{}://{}/console/#{token}", self.scheme, self.authority)
    }

    /// Whether this is its host name, whatever the port.
    pub fn is_at(&self, host: &Authority) -> bool {
        host.host().eq_ignore_ascii_case(self.authority.host())
    }

    /// Whether previews could set cookies for it. To browsers, each name below `localhost` is a site of its own.
    pub fn is_among(&self, previews: &PreviewUrl) -> bool {
        let (own, theirs) = (self.authority.host(), previews.host());
        own.ends_with(&format!(".{theirs}")) || own == theirs && own != "localhost"
    }
}
