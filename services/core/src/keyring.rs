//! Encryption at rest, for secrets and workers' tokens. API keys are hashed, not encrypted.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use secrecy::SecretString;
use sha2::{Digest, Sha256};

use crate::error::{Error, Reason, Result};

const KEY_LEN: usize = 32;
const NONCE_LEN: usize = 24;

/// Begins every sealed value, and says which key opens it.
pub(crate) type KeyFingerprint = [u8; 8];

/// The encryption keys. The first seals new values; any can open one.
///
/// Its text form is base64 keys of 32 bytes, separated by commas or white space.
#[derive(Clone, Default)]
pub struct Keyring {
    keys: Vec<(KeyFingerprint, XChaCha20Poly1305)>,
}

/// A text that is no [`Keyring`].
#[derive(Debug, thiserror::Error)]
#[error(
    "encryption key number {0} is not 32 bytes in base64; `leasehold secret generate-key` makes one"
)]
pub struct InvalidKeyring(usize);

impl Keyring {
    /// A new random key, in text form.
    pub fn generate_key() -> String {
        BASE64_STANDARD.encode(rand::random::<[u8; KEY_LEN]>())
    }

    pub(crate) fn has(&self, fingerprint: &[u8]) -> bool {
        self.keys.iter().any(|(known, _)| known == fingerprint)
    }

    pub(crate) fn first(&self) -> Result<&(KeyFingerprint, XChaCha20Poly1305)> {
        self.keys.first().ok_or_else(|| {
            Error::new(
                Reason::EncryptionKeyMissing,
                "the server has no encryption key; make one with `leasehold secret generate-key` \
                 and start it with --encryption-key-file",
            )
        })
    }

    /// Encrypts `value` for `owner`, so that it is of no use if copied into another's row.
    pub(crate) fn seal(&self, owner: &str, value: &str) -> Result<Vec<u8>> {
        let (fingerprint, cipher) = self.first()?;
        let nonce: [u8; NONCE_LEN] = rand::random();
        let payload = Payload { msg: value.as_bytes(), aad: owner.as_bytes() };
        let ciphertext = cipher.encrypt(&XNonce::from(nonce), payload).map_err(Error::internal)?;
        Ok([fingerprint, &nonce[..], &ciphertext].concat())
    }

    pub(crate) fn open(&self, owner: &str, sealed: &[u8]) -> Result<SecretString> {
        let open = || {
            let (fingerprint, rest) = sealed.split_first_chunk()?;
            let (nonce, msg) = rest.split_first_chunk::<NONCE_LEN>()?;
            let (_, cipher) = self.keys.iter().find(|(known, _)| known == fingerprint)?;
            let payload = Payload { msg, aad: owner.as_bytes() };
            String::from_utf8(cipher.decrypt(&XNonce::from(*nonce), payload).ok()?).ok()
        };
        open().map(SecretString::from).ok_or_else(|| {
            let message = format!(
                "none of this replica's encryption keys opens {owner}; give every replica all keys"
            );
            Error::new(Reason::EncryptionKeyMissing, message)
        })
    }
}

impl FromStr for Keyring {
    type Err = InvalidKeyring;

    fn from_str(text: &str) -> Result<Self, InvalidKeyring> {
        let is_separator = |c: char| c == ',' || c == '\u{feff}' || c.is_whitespace();
        let parse = |word: &str| {
            let key: [u8; KEY_LEN] = BASE64_STANDARD.decode(word).ok()?.try_into().ok()?;
            let fingerprint = *Sha256::digest(key).first_chunk()?;
            Some((fingerprint, XChaCha20Poly1305::new(&key.into())))
        };
        let words = text.split(is_separator).filter(|word| !word.is_empty());
        let keys = words.zip(1..).map(|(word, number)| parse(word).ok_or(InvalidKeyring(number)));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() { Err(InvalidKeyring(1)) } else { Ok(Self { keys }) }
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.keys.iter().map(|(id, _)| hex::encode(id))).finish()
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_value_opens_only_whole_for_its_owner_and_with_its_key() {
        let (old, new) = (Keyring::generate_key(), Keyring::generate_key());
        let sealed = old.parse::<Keyring>().unwrap().seal("a", "value").unwrap();
        let both: Keyring = format!("\u{feff}{new}\r\n{old}\r\n").parse().unwrap();

        assert_eq!(both.open("a", &sealed).unwrap().expose_secret(), "value");
        assert!(both.open("b", &sealed).is_err());
        assert!(new.parse::<Keyring>().unwrap().open("a", &sealed).is_err());
        assert!((0..sealed.len()).all(|cut| both.open("a", &sealed[..cut]).is_err()));
    }

    #[test]
    fn a_bad_key_is_named_by_its_place_and_not_shown() {
        let text = format!("{},hunter2", Keyring::generate_key());
        let message = text.parse::<Keyring>().unwrap_err().to_string();
        assert!(message.contains("number 2") && !message.contains("hunter2"), "{message}");
    }
}
