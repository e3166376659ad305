//! References to OCI images.

use std::fmt;
use std::str::FromStr;

use crate::{Host, Malformed, Rule};

const DOCKER_HUB: &str = "docker.io";
const MAX_LEN: usize = 512;

/// An image in a registry. As with Docker, `debian` is `docker.io/library/debian:latest`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    /// `HOST[:PORT]`.
    pub registry: String,
    /// Such as `library/debian`.
    pub repository: String,
    /// A tag, or `sha256:` and a digest.
    pub version: String,
}

/// The registry, and the rest.
fn split_registry(text: &str) -> (String, String) {
    let (registry, rest) = match text.split_once('/') {
        Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
        Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
        _ => (DOCKER_HUB, text),
    };
    let is_official = registry == DOCKER_HUB && !rest.contains('/') && rest != "*";
    (
        registry.to_ascii_lowercase(),
        if is_official { format!("library/{rest}") } else { rest.into() },
    )
}

impl FromStr for Image {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (registry, rest) = split_registry(text.trim());
        let (name, digest) = rest.split_once('@').map_or((&*rest, None), |(it, id)| (it, Some(id)));
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));

        let is_word = |word: &str| {
            word.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
                && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
        };
        let is_digest = |digest: &str| {
            let is_hex = |it: u8| matches!(it, b'0'..=b'9' | b'a'..=b'f');
            digest
                .strip_prefix("sha256:")
                .is_some_and(|it| it.len() == 64 && it.bytes().all(is_hex))
        };
        let is_valid = text.len() <= MAX_LEN
            && registry.parse().is_ok_and(|it: Rule| !matches!(it.host, Host::Below(_)))
            && repository.split('/').all(is_word)
            && !repository.contains(char::is_uppercase)
            && is_word(tag)
            && digest.is_none_or(is_digest);
        if !is_valid {
            return Err(Malformed::new(
                "a reference such as debian:12 or ghcr.io/team/app:v1",
                text,
            ));
        }
        Ok(Self { registry, repository: repository.into(), version: digest.unwrap_or(tag).into() })
    }
}

impl Image {
    /// The digest, if the reference pins one.
    pub fn digest(&self) -> Option<&str> {
        Some(&*self.version).filter(|version| version.contains(':'))
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.digest().is_some() { '@' } else { ':' };
        write!(f, "{}/{}{separator}{}", self.registry, self.repository, self.version)
    }
}

/// One image, or with a final `*`, all whose references begin so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePattern(String);

impl ImagePattern {
    /// Whether it names `image`.
    pub fn matches(&self, image: &Image) -> bool {
        let image = image.to_string();
        self.0.strip_suffix('*').map_or(self.0 == image, |start| image.starts_with(start))
    }
}

impl FromStr for ImagePattern {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        match text.trim().strip_suffix('*') {
            None => Ok(Self(text.parse::<Image>()?.to_string())),
            Some("") => Ok(Self("*".into())),
            // Otherwise `ghcr.io*` would be read as a repository at Docker Hub.
            Some(start)
                if start.contains(['/', ':']) && format!("{start}x").parse::<Image>().is_ok() =>
            {
                let (registry, rest) = split_registry(text.trim());
                Ok(Self(format!("{registry}/{rest}")))
            }
            Some(_) => Err(Malformed::new("an image, or a pattern such as ghcr.io/team/*", text)),
        }
    }
}

impl fmt::Display for ImagePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(Image, ImagePattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_is_read_as_docker_reads_it() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, shown) in [
            ("debian", "docker.io/library/debian:latest"),
            ("index.docker.io/team/app:V1.2", "docker.io/team/app:V1.2"),
            ("localhost:5000/a", "localhost:5000/a:latest"),
            ("[::1]:5000/a", "[::1]:5000/a:latest"),
            (&format!("GHCR.io/a:v@{digest}"), &format!("ghcr.io/a@{digest}")),
        ] {
            assert_eq!(text.parse::<Image>().unwrap().to_string(), shown);
        }
        for text in
            ["", "App", "a:", "a@sha256:1", "x.io/../a", "x.io/a?b", "u@x.io/a", "http://x.io/a"]
        {
            assert!(text.parse::<Image>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_pattern_matches_whole_references() {
        for (pattern, image, is_match) in [
            ("*", "x.io/a", true),
            ("python:*", "python:3.13", true),
            ("python:*", "python-evil:3", false),
            ("python", "python:3", false),
            ("docker.io/*", "team/app", true),
            ("x.io/team/*", "x.io/team/a/b:1", true),
            ("x.io/team/*", "x.io/teammate/a", false),
        ] {
            let parsed: ImagePattern = pattern.parse().unwrap();
            assert_eq!(parsed.matches(&image.parse().unwrap()), is_match, "{pattern} and {image}");
        }
        assert!("x.io*".parse::<ImagePattern>().is_err());
    }
}
