//! How to find a resource at its provider.

use crate::ids::{AccountId, ResourceId, RevisionId};
use crate::states::ResourceKind;

/// All that a call about a resource needs, whatever became of its environment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Locator<'a> {
    pub(crate) id: ResourceId,
    pub(crate) kind: ResourceKind,
    /// If it is empty, the worker searches by id.
    pub(crate) handle: &'a str,
    pub(crate) provider: &'a str,
    pub(crate) account_id: AccountId,
    pub(crate) revision_id: RevisionId,
    pub(crate) pinned_secrets: &'a [i64],
}

/// Gives `locator()` to a row that has these columns.
macro_rules! impl_locator {
    ($row:ty) => {
        impl $row {
            pub(crate) fn locator(&self) -> $crate::store::locator::Locator<'_> {
                $crate::store::locator::Locator {
                    id: self.id,
                    kind: self.kind,
                    handle: &self.handle,
                    provider: &self.provider,
                    account_id: self.account_id,
                    revision_id: self.revision_id,
                    pinned_secrets: &self.pinned_secrets,
                }
            }
        }
    };
}
pub(super) use impl_locator;
