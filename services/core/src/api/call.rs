//! What the layers and the handlers know of a call beyond its message.

use tokio::time::Instant;

use super::parse;
use super::rpcs::Policy;
use crate::caller::Caller;
use crate::error::{Error, Result};

/// The `access` layer puts it in the request's extensions.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) caller: Caller,
    pub(super) policy: Policy,
    /// When a call that waits must stop, so that its answer still beats the caller's own deadline.
    pub(super) deadline: Instant,
}

impl Call {
    pub(super) fn split<T>(request: tonic::Request<T>) -> Result<(Self, T)> {
        let (_, mut extensions, message) = request.into_parts();
        let call = extensions
            .remove()
            .ok_or_else(|| Error::internal("a call bypassed the access layer"))?;
        Ok((call, message))
    }

    /// Parses a `tenant` field of a call that looks up a name.
    pub(super) fn tenant(&self, field: &str) -> Result<String> {
        self.caller.tenant(parse::optional_name("tenant", field)?)
    }

    /// Parses a `tenant` field of a call on many things.
    pub(super) fn tenant_filter(&self, field: &str) -> Result<Option<String>> {
        self.caller.tenant_filter(parse::optional_name("tenant", field)?)
    }
}
