//! The tokens of a share. Each is a MAC of the share and of the key that asked for it, under the
//! encryption key. So none is stored, and yet a signature that was made with one can be checked.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use leasehold_proto::v1::{ShareTokens, SignedFile};
use leasehold_transport::SHARE_PREFIX;
use prost::Message;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use crate::caller::{Caller, Grant, Scope};
use crate::error::{Error, Reason, Result};
use crate::ids::KeyId;
use crate::keyring::Keyring;
use crate::states::Role;
use crate::store::shares::Share;

const NAME_LEN: usize = 32;

/// One pair for each encryption key, the one to hand out first.
pub(crate) fn derive(
    keyring: &Keyring,
    name: Uuid,
    key: KeyId,
) -> impl Iterator<Item = ShareTokens> {
    keyring.macs(&format!("share {name} of the key {key}")).into_iter().map(move |mac| {
        let token = |half: &[u8]| format!("{SHARE_PREFIX}{}-{}", name.simple(), hex::encode(half));
        ShareTokens { token: token(&mac[..16]), port_token: token(&mac[16..]) }
    })
}

/// The share that a token claims to be of.
pub(crate) fn name_in(token: &str) -> Option<Uuid> {
    token.strip_prefix(SHARE_PREFIX)?.get(..NAME_LEN)?.parse().ok()
}

/// Who calls with `token`, whose name is that of `share`.
pub(crate) fn verify(keyring: &Keyring, share: Share, token: &str) -> Result<Caller> {
    let proof = &token[SHARE_PREFIX.len() + NAME_LEN..];
    let file = proof.strip_prefix('.').and_then(|it| BASE64_URL_SAFE_NO_PAD.decode(it).ok());
    let file = file.and_then(|bytes| SignedFile::decode(&*bytes).ok());
    let is = |other: &str| token.as_bytes().ct_eq(other.as_bytes()).into();
    let grant_by = |tokens: ShareTokens| match &file {
        Some(file) => is_signed(file, &tokens.token).then(|| Grant::File(file.clone().into())),
        None if is(&tokens.token) => Some(Grant::Everything),
        None => (is(&tokens.port_token) || proof.is_empty() && share.public_ports)
            .then_some(Grant::Ports),
    };
    let mut keys = share.key_ids.iter();
    let found =
        keys.find_map(|&key| Some((key, derive(keyring, share.name, key).find_map(grant_by)?)));
    let (key, grant) = found.ok_or_else(refusal)?;
    let scope = Some(Scope::Share(share.sandbox_id, grant));
    Ok(Caller { key, role: Role::Caller, tenant: Some(share.tenant), scope, session: None })
}

pub(crate) fn refusal() -> Error {
    let message =
        "this is no valid token of the share, or its key is revoked; get the share's tokens again";
    Error::new(Reason::Unauthenticated, message)
}

fn is_signed(
    SignedFile { path, user, write, expire_time, signature }: &SignedFile,
    token: &str,
) -> bool {
    let operation = if *write { "write" } else { "read" };
    let expiry = expire_time.map(|time| format!(":{time}")).unwrap_or_default();
    let expected = Sha256::digest(format!("{path}:{operation}:{user}:{token}{expiry}"));
    // With a colon, the same text could be split into another path and operation.
    !user.contains(':') && expected.as_slice().ct_eq(signature).into()
}
