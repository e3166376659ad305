//! The scheme and host that the console's address and the previews' both have.

use http::uri::Authority;

/// Reads `http` or `https`, then `separator`, then a host with no user and no path.
pub(crate) fn parse(text: &str, separator: &str) -> Option<(&'static str, Authority)> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    ["https", "http"].into_iter().find_map(|scheme| {
        let host = text.strip_prefix(scheme)?.strip_prefix(separator)?;
        Some((scheme, host.parse().ok().filter(|_| !host.contains(['*', '@']))?))
    })
}
