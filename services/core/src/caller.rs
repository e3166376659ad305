//! Who is calling, and which tenants they can access. Which calls a role may make is in `api::rpcs`.

use std::sync::Arc;

use leasehold_proto::v1::SignedFile;
use time::OffsetDateTime;

use crate::error::{Error, Reason, Result};
use crate::ids::{KeyId, LeaseId, ResourceId};
use crate::states::Role;
use crate::store::keys::TokenHash;
use crate::store::leases::Lease;

pub(crate) const DEFAULT_TENANT: &str = "default";

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) key: KeyId,
    pub(crate) role: Role,
    /// `None` for an operator.
    pub(crate) tenant: Option<String>,
    /// For a token that stands in for a key. `key` is then the key that it was given to.
    pub(crate) scope: Option<Scope>,
    /// For the console, which has all the rights of `key`.
    pub(crate) session: Option<Session>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Session {
    pub(crate) hash: TokenHash,
    pub(crate) expires_at: OffsetDateTime,
}

/// All that a token opens.
#[derive(Clone, Debug)]
pub(crate) enum Scope {
    Preview(LeaseId, u16),
    Share(ResourceId, Grant),
    SignIn(TokenHash),
}

/// What a share's token may do in its sandbox.
#[derive(Clone, Debug)]
pub(crate) enum Grant {
    Everything,
    Ports,
    File(Arc<SignedFile>),
}

impl Caller {
    /// How the event log names this caller.
    pub(crate) fn actor(&self) -> String {
        format!("key:{}", self.key)
    }

    /// Empty for an operator.
    pub(crate) fn own_tenant(&self) -> &str {
        self.tenant.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.role == Role::Operator
    }

    pub(crate) fn can_access(&self, tenant: Option<&str>) -> bool {
        self.is_operator() || self.tenant.as_deref() == tenant
    }

    pub(crate) fn can_use(&self, lease: &Lease) -> bool {
        match self.scope {
            Some(Scope::Preview(id, _)) => id == lease.id,
            Some(Scope::Share(sandbox, _)) => sandbox == lease.sandbox_id,
            Some(Scope::SignIn(_)) => false,
            None => self.can_access(Some(&lease.tenant)),
        }
    }

    /// Refuses a token that was signed for another file, or whose time is over.
    pub(crate) fn check_file(&self, path: &str, user: &str) -> Result<()> {
        let Some(Scope::Share(_, Grant::File(signed))) = &self.scope else { return Ok(()) };
        if (&*signed.path, &*signed.user) != (path, user) {
            return Err(bad_signature("is for another file or user"));
        }
        self.check_expiry()
    }

    pub(crate) fn check_expiry(&self) -> Result<()> {
        let Some(Scope::Share(_, Grant::File(signed))) = &self.scope else { return Ok(()) };
        if signed.expire_time.is_some_and(|it| it < OffsetDateTime::now_utc().unix_timestamp()) {
            return Err(bad_signature("has expired"));
        }
        Ok(())
    }

    /// The tenant to which a call on many things is limited. `None` is all of them.
    pub(crate) fn tenant_filter(&self, asked: Option<String>) -> Result<Option<String>> {
        match (&self.tenant, asked) {
            (Some(own), Some(asked)) if *own != asked => Err(Error::new(
                Reason::PermissionDenied,
                format!("this key belongs to the tenant {own}; leave `tenant` empty"),
            )),
            (own, asked) => Ok(own.clone().or(asked)),
        }
    }

    /// The tenant in which a name is looked up.
    pub(crate) fn tenant(&self, asked: Option<String>) -> Result<String> {
        Ok(self.tenant_filter(asked)?.unwrap_or_else(|| DEFAULT_TENANT.to_owned()))
    }
}

fn bad_signature(problem: &str) -> Error {
    Error::new(Reason::Unauthenticated, format!("the signature {problem}; sign a new one"))
}
