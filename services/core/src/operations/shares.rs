//! Shares: making one, handing out its tokens, and finding the lease that it stands for now.

use std::sync::Arc;

use leasehold_proto::v1::ShareTokens;
use uuid::Uuid;

use super::acquire::{Acquires, MAX_ROUNDS};
use super::leases::Leases;
use crate::caller::{Caller, Scope};
use crate::error::{Error, Reason, Result};
use crate::ids::LeaseId;
use crate::keyring::{Keyring, KeyringError};
use crate::refusals::old_replicas_would;
use crate::share_tokens;
use crate::store::Store;
use crate::store::leases::Lease;
use crate::store::shares::{Share, ShareOptions};

pub(crate) struct Shares {
    pub(crate) store: Store,
    pub(crate) keyring: Keyring,
    pub(crate) leases: Arc<Leases>,
    pub(crate) acquires: Arc<Acquires>,
}

/// The name may be a secret, so it is left out.
pub(crate) fn not_found() -> Error {
    Error::new(Reason::NotFound, "there is no such share, or it has ended").with("kind", "share")
}

impl Shares {
    pub(crate) async fn create(
        &self,
        caller: &Caller,
        lease: LeaseId,
        options: ShareOptions,
    ) -> Result<Share> {
        self.keyring.first()?;
        if self.store.has_old_replicas().await? {
            return Err(old_replicas_would("let a share pass to the sandbox's next holder"));
        }
        self.leases.get_active(caller, lease).await?;
        match self.store.insert_share(&caller.actor(), lease, options).await? {
            Some(name) => self.get(caller, name).await,
            None => {
                self.leases.get_active(caller, lease).await.and(Err(Error::conflict("the lease")))
            }
        }
    }

    pub(crate) async fn get(&self, caller: &Caller, name: Uuid) -> Result<Share> {
        let share = self.store.share(name).await?;
        if let Some(Scope::Share(sandbox, _)) = caller.scope
            && share.as_ref().is_some_and(|it| it.sandbox_id != sandbox)
        {
            return Err(share_tokens::refusal());
        }
        share.filter(|it| caller.can_access(Some(&it.tenant))).ok_or_else(not_found)
    }

    pub(crate) async fn tokens(&self, caller: &Caller, share: &Share) -> Result<ShareTokens> {
        if !share.key_ids.contains(&caller.key) {
            self.store.add_key_to_share(share.name, caller.key).await?;
        }
        Ok(share_tokens::derive(&self.keyring, share.name, caller.key)
            .next()
            .ok_or(KeyringError::Empty)?)
    }

    /// Its active lease.
    pub(crate) async fn open(&self, caller: &Caller, name: Uuid, resume: bool) -> Result<Lease> {
        caller.check_expiry()?;
        for _ in 0..MAX_ROUNDS {
            let share = self.get(caller, name).await?;
            let lease = self.leases.get(caller, share.lease_id).await?;
            let may_resume = resume && share.resume_on_use;
            let opened = if may_resume && share.kept_until.is_some() {
                Box::pin(self.acquires.resume(caller, &lease, None)).await
            } else {
                self.leases.wait_until_active(lease).await
            };
            // The sandbox may have been kept just now.
            if !(may_resume && opened.as_ref().is_err_and(|it| it.reason == Reason::LeaseEnded)) {
                return opened;
            }
        }
        Err(Error::conflict("the share"))
    }
}
