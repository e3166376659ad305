//! GetAccess, by which a person gets into a sandbox. The suite does not log in.

use std::time::{Duration, SystemTime};

use leasehold_proto::provider::v1::ErrorReason;

use crate::assert::{Checked, Expect, ensure};
use crate::sandbox::Sandbox;
use crate::worker::{Worker, by_id, new_id};

super::table::requirements! {
    "access.ssh" [SshAccess] OnWorker(ssh):
        "GetAccess answers with what ssh needs, for the TTL at least, and its user is in no handle.";
}

pub(super) const TTL: Duration = Duration::from_secs(5 * 60 + 30);
const CLOCK_SKEW: Duration = Duration::from_secs(20);

async fn ssh(worker: &Worker) -> Checked {
    let (sandbox, asked_at) = (Sandbox::new(worker).await?, SystemTime::now());
    let ssh = worker.access(&sandbox.reference, TTL).await.succeeds("GetAccess")?;
    let is_word = |text: &str| {
        !text.is_empty() && !text.starts_with('-') && text.bytes().all(|it| it.is_ascii_graphic())
    };
    ensure(is_word(&ssh.host), "a host", &ssh.host)?;
    ensure((1..=u16::MAX.into()).contains(&ssh.port), "a port", ssh.port)?;
    // It is a secret, so a failure does not show it.
    ensure(is_word(&ssh.user), "a user of visible ASCII, not starting with `-`", "another")?;
    let expiry = ssh.expire_time.and_then(|it| SystemTime::try_from(it).ok());
    let lasts = expiry.and_then(|it| it.duration_since(asked_at).ok());
    ensure(lasts >= Some(TTL - CLOCK_SKEW), format_args!("it to last {TTL:?}"), lasts)?;

    let handle = worker.get(&sandbox.reference).await.succeeds("Get")?.handle;
    ensure(!handle.contains(&ssh.user), "the user in no handle", "it in one")?;
    worker.access(&by_id(&new_id()), TTL).await.fails_with("GetAccess", ErrorReason::NotFound)
}
